"""What the commands share: their flags, and how they run kernels, report and exit. Importing it needs no torch."""

import contextlib
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ..ranks.server import shared_server
from ..report.files import ReportFiles
from ..report.model import KernelReport, Measurement, exit_status
from ..settings import COMPILE_FACTOR, DEFAULT_CASES, Settings, rank_counts
from ..spec.discovery import Target

if TYPE_CHECKING:
    from ...fixtures import Case

TARGET_HELP = "file.py, file.py:name, module:name or a built-in kernel's name."

Cases = Annotated[
    int | None,
    typer.Option(metavar="N", help=f"Cases to draw per kernel, after the fixed ones. check draws {DEFAULT_CASES}."),
]
Seconds = Annotated[float | None, typer.Option(metavar="N", help="Draw for this long per kernel instead.")]
CaseNames = Annotated[
    list[str] | None,
    typer.Option("--case", metavar="NAME", help="Only this model-sized case, from `kernvet list`. May be repeated."),
]
Seed = Annotated[int, typer.Option(metavar="N", help="The same seed gives the same cases.")]
Timeout = Annotated[
    float, typer.Option(metavar="N", help="Seconds that a check of one case may take before it counts as hung.")
]
CompileTimeout = Annotated[
    float | None,
    typer.Option(
        metavar="N", help=f"The same for the first call at a new size, which may compile. {COMPILE_FACTOR} x timeout."
    ),
]
Ranks = Annotated[
    str | None, typer.Option(metavar="N,N", help="Rank counts for context-parallel kernels, such as 2,4.")
]
Device = Annotated[
    str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. By default a GPU, if there is one.")
]
Huge = Annotated[bool, typer.Option("--huge", help="Add cases past 2^31 and 2^32 elements.")]
Strict = Annotated[bool, typer.Option("--strict", help="Count imprecise as a failure.")]
ExitFirst = Annotated[bool, typer.Option("--exitfirst", "-x", help="Leave each kernel at its first failure.")]
Json = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as JSON.")]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as JUnit XML, for CI.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as one self-contained page.")]


def prepare(files: ReportFiles, ranks: str | None = None, **flags: Any) -> Settings:
    """Refuses bad flags and paths before any time is spent."""
    settings = Settings(ranks=rank_counts(ranks), **flags)
    files.ensure_writable()
    shared_server()  # it imports torch while this process does
    return settings


def verify_and_exit(
    targets: Sequence[Target], settings: Settings, files: ReportFiles, replayed: Sequence["Case"] = ()
) -> NoReturn:
    from ..engine.run import verify
    from ..report.terminal import Live, console

    reports: list[KernelReport] = []
    try:
        with contextlib.closing(Live(console())) as live:
            for target in targets:
                reports.append(verify(target, settings, live, replayed))
                if reports[-1].interrupted:
                    break
    finally:
        publish(reports, files)
    leave(reports, endless=settings.fuzz)


def publish(reports: Sequence[KernelReport], files: ReportFiles, benchmark: Sequence[Measurement] = ()) -> None:
    """Prints the table of verdicts, and writes the files that were asked for."""
    from ..report.terminal import console, print_table

    if reports:
        print_table(console(), reports)
    if reports or benchmark:
        files.write(reports, benchmark)


def leave(reports: Sequence[KernelReport], endless: bool = False) -> NoReturn:
    """Ctrl-C is how an `endless` run is meant to end."""
    status = exit_status(reports)
    unfinished = any(report.interrupted for report in reports) and not endless
    raise typer.Exit(128 + signal.SIGINT if unfinished and status != 1 else status)

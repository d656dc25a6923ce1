"""What the commands share: their flags, and how they run kernels, report and exit. Importing it needs no torch."""

import contextlib
import gc
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer

from ..ranks.server import shared_server
from ..report.exit_status import exit_status
from ..report.files import ReportFiles
from ..report.model import KernelReport
from ..settings import COMPILE_FACTOR, INTERPRETER, Settings, rank_counts
from ..spec.discovery import Target

if TYPE_CHECKING:
    from ...fixtures import Case

TARGET_HELP = "file.py, file.py:name, module:name or a built-in kernel's name."

Cases = Annotated[
    int | None,
    typer.Option(metavar="N", help="Cases to draw per kernel, after the fixed ones, instead of covering ones."),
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
    str | None, typer.Option(metavar="D", help="cpu, cuda, cuda:N, npu, xpu... By default a GPU, if there is one.")
]
Jobs = Annotated[
    int | None,
    typer.Option("--jobs", "-j", metavar="N", help="Cases of one kernel to run at once. By default, as many as fit."),
]
Interpret = Annotated[
    bool, typer.Option("--interpret", help="Run a Triton kernel on the CPU, in Triton's interpreter.")
]
Transport = Annotated[
    str | None, typer.Option(metavar="NAME", help="gloo or nccl. By default a GPU's ranks may use either.")
]
Huge = Annotated[bool, typer.Option("--huge", help="Add cases past 2^31 and 2^32 elements.")]
Strict = Annotated[
    bool, typer.Option("--strict", help="Count imprecise as a failure, and every incomplete as an error.")
]
ExitFirst = Annotated[bool, typer.Option("--exitfirst", "-x", help="Stop each kernel at its first failure.")]
Verbose = Annotated[
    bool, typer.Option("--verbose", "-v", help="Also print what each check covered, patterns and whole stacks.")
]
Json = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as JSON.")]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as JUnit XML, for CI.")]
Html = Annotated[Path | None, typer.Option(metavar="FILE", help="Also write the report as one self-contained page.")]


def prepare(files: ReportFiles, ranks: str | None = None, **flags: Any) -> Settings:
    """Checks the flags and the report paths before any time is spent, and starts the workers' fork server."""
    settings = Settings(ranks=rank_counts(ranks), **flags)
    files.ensure_writable()
    os.environ.update(INTERPRETER if settings.interpret else {})  # Triton reads it as the kernel's file is imported
    shared_server()  # it imports torch while this process does
    return settings


def verify_and_exit(
    targets: Sequence[Target], settings: Settings, files: ReportFiles, verbose: bool, replayed: Sequence["Case"] = ()
) -> NoReturn:
    """Verifies each kernel and exits with the run's status. Reports what it has even if a kernel raises."""
    from ..engine.both_ends import has_room_for_two, verify_from_both_ends
    from ..engine.run import verify
    from ..report.terminal import Live, console, print_closing

    gc.freeze()  # or every full collection would walk through all of torch's objects
    reports: list[KernelReport] = []
    try:
        with contextlib.closing(Live(console(), verbose)) as live:
            if settings.quick and has_room_for_two(targets, settings):  # other people's kernels may not bear company
                run = verify_from_both_ends(targets, settings, live)
            else:
                run = (verify(target, settings, live, replayed) for target in targets)
            with contextlib.closing(run):
                for report in run:
                    reports.append(report)
                    if report.interrupted:
                        break
    finally:
        gc.unfreeze()  # or Triton's bindings list every object as leaked at exit
        if reports:
            print_closing(console(), reports, len(targets), verbose)
            files.write(reports)
    raise typer.Exit(exit_status(reports))

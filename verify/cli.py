"""The command line. Whatever needs torch is imported by the command that uses it, so that `--help` is quick."""

import contextlib
import secrets
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from . import cli_cases
from .errors import UsageError
from .ranks.server import shared_server
from .report import KernelReport, ensure_writable, exit_status, write_json, write_report
from .settings import COMPILE_FACTOR, DEFAULT_CASES, DEFAULT_TIMEOUT, Settings, rank_counts
from .targets import Target, built_in, resolve

if TYPE_CHECKING:
    from ..fixtures import Case

app = typer.Typer(
    help="Tells you whether an attention kernel is right. Exit status: 0 nothing failed, 1 a kernel failed, "
    "2 bad usage or nothing was checked.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(cli_cases.app)

_QUICK_RANKS, _QUICK_CASES = "1,2,4", 100
_TARGET = "file.py, file.py:name, module:name or a built-in kernel's name."
Cases = Annotated[
    int | None, typer.Option(help=f"Cases to draw per kernel, after the fixed ones. check draws {DEFAULT_CASES}.")
]
Seconds = Annotated[float | None, typer.Option(help="Draw for this long per kernel instead.")]
Timeout = Annotated[float, typer.Option(help="Seconds that a check of one case may take before it counts as hung.")]
CompileTimeout = Annotated[
    float | None,
    typer.Option(help=f"The same for the first call at a new size, which may compile. {COMPILE_FACTOR} x timeout."),
]
Ranks = Annotated[str | None, typer.Option(help="Rank counts for context-parallel kernels, such as 2,4.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda or cuda:N. By default a GPU, if there is one.")]
Huge = Annotated[bool, typer.Option("--huge", help="Add cases past 2^31 and 2^32 elements.")]
Strict = Annotated[bool, typer.Option("--strict", help="Count imprecise as a failure.")]
ExitFirst = Annotated[bool, typer.Option("--exitfirst", "-x", help="Leave each kernel at its first failure.")]
Json = Annotated[Path | None, typer.Option(help="Also write the report to this file.")]


@app.command()
def check(
    targets: Annotated[list[str] | None, typer.Argument(metavar="[TARGET]...", help=_TARGET)] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every built-in kernel, not only the quick set.")] = False,
    cases: Cases = None,
    seconds: Seconds = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    compile_timeout: CompileTimeout = None,
    seed: Annotated[int, typer.Option(help="The same seed gives the same cases.")] = 0,
    ranks: Ranks = None,
    device: Device = None,
    huge: Huge = False,
    strict: Strict = False,
    exitfirst: ExitFirst = False,
    json: Json = None,
) -> None:
    """Verify kernels on the named cases, then on drawn ones. With no TARGET, a quick set of built-in kernels."""
    if not targets and not everything:
        ranks, cases = ranks or _QUICK_RANKS, _QUICK_CASES if cases is None and seconds is None else cases
    limits = {"cases": cases, "seconds": seconds, "timeout": timeout, "compile_timeout": compile_timeout}
    settings = _settings(json, ranks, seed=seed, device=device, huge=huge, strict=strict, exitfirst=exitfirst, **limits)
    chosen = [target for text in targets or () for target in resolve(text)]
    if everything or not targets:
        chosen += built_in(quick=not everything)
    _verify(chosen, settings, json)


@app.command()
def fuzz(
    targets: Annotated[list[str], typer.Argument(metavar="TARGET...", help=_TARGET)],
    cases: Cases = None,
    seconds: Seconds = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    compile_timeout: CompileTimeout = None,
    seed: Annotated[int | None, typer.Option(help="By default a fresh one, which is printed.")] = None,
    ranks: Ranks = None,
    device: Device = None,
    huge: Huge = False,
    strict: Strict = False,
    exitfirst: ExitFirst = False,
    json: Json = None,
) -> None:
    """Keep drawing cases, unusual ones too, until Ctrl-C or a limit. Each distinct failure is shrunk and saved."""
    limits = {"cases": cases, "seconds": seconds, "timeout": timeout, "compile_timeout": compile_timeout}
    seed = secrets.randbelow(10**9) if seed is None else seed
    settings = _settings(
        json, ranks, seed=seed, device=device, huge=huge, strict=strict, exitfirst=exitfirst, fuzz=True, **limits
    )
    chosen = [target for text in targets for target in resolve(text)]
    if len(chosen) > 1 and cases is None and seconds is None:
        names = ", ".join(target.name for target in chosen)
        raise UsageError(f"without a limit only the first of {names} would be fuzzed; name one, or give --seconds")
    print(f"Fuzzing with --seed {seed}. Ctrl-C stops and reports.\n", flush=True)
    _verify(chosen, settings, json)


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A saved failure, such as .kernvet/name-3f2a91c0.json.")],
    target: Annotated[str | None, typer.Argument(metavar="[TARGET]", help="By default the kernel that failed.")] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    compile_timeout: CompileTimeout = None,
    device: Device = None,
    strict: Strict = False,
    json: Json = None,
) -> None:
    """Run a saved failure again, on the kernel as it is now."""
    _settings(json, None, timeout=timeout, compile_timeout=compile_timeout, device=device)
    from .saved import load, replay_plan

    saved = load(file)
    chosen, saved_device = replay_plan(file, saved, target)
    limits: dict[str, Any] = {"timeout": timeout, "compile_timeout": compile_timeout, "fuzz": saved.check == "nan"}
    settings = Settings(ranks=(saved.case.ranks,), device=device or saved_device, strict=strict, **limits)
    _verify([chosen], settings, json, [*saved.after, saved.case])


@app.command("list")
def list_command() -> None:
    """Show the ops, the built-in kernels and the checks."""
    from .listing import print_catalogue

    print_catalogue()


@app.command()
def selftest(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these faults or honest kernels.")
    ] = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Only this many faults, chosen by the seed.")] = None,
    seed: Annotated[int, typer.Option(help="For the sample and for the cases.")] = 0,
    json: Json = None,
) -> None:
    """Run planted faults and honest kernels through the ordinary check, and score it beside three common rules."""
    _settings(json, None, seed=seed)
    from .scorecard import run_scorecard

    card = run_scorecard(names or [], sample, seed)
    if json:
        write_json(json, card.to_json())
    raise typer.Exit(0 if card.clean else 1)


def _settings(json: Path | None, ranks: str | None, **flags: Any) -> Settings:
    settings = Settings(ranks=rank_counts(ranks), **flags)
    if json:
        ensure_writable(json)
    shared_server()  # it imports torch while this process does
    return settings


def _verify(targets: Sequence[Target], settings: Settings, json: Path | None, replayed: Sequence["Case"] = ()) -> None:
    from .display import Live, console, print_table
    from .run import verify

    out = console()
    reports: list[KernelReport] = []
    try:
        with contextlib.closing(Live(out)) as live:
            for target in targets:
                reports.append(verify(target, settings, live, replayed))
                if reports[-1].interrupted:
                    break
    finally:
        if reports:
            print_table(out, reports)
        if reports and json:
            write_report(json, reports)
    status = exit_status(reports)
    unfinished = reports[-1].interrupted and not settings.fuzz
    raise typer.Exit(128 + signal.SIGINT if unfinished and status != 1 else status)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a CI job that is cancelled still gets its report
    try:
        app(prog_name="kernvet")
    except UsageError as error:
        print(f"kernvet: {error}", file=sys.stderr)
        sys.exit(2)

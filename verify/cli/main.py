"""The command line. Whatever needs torch is imported by the command that uses it, so that `--help` is quick."""

import secrets
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import UsageError
from ..ranks.server import loading_kernels
from ..ranks.torchrun.world import current_world
from ..report.atomic import write_json
from ..report.files import CASE_FILE_SUFFIXES, ReportFiles
from ..report.versions import environment
from ..settings import DEFAULT_TIMEOUT, Settings, case_names
from ..spec.discovery import Target, built_in, resolve
from . import case_commands
from .shared import (
    TARGET_HELP,
    CaseNames,
    Cases,
    CompileTimeout,
    Device,
    ExitFirst,
    Html,
    Huge,
    Interpret,
    Jobs,
    Json,
    Junit,
    Ranks,
    Seconds,
    Seed,
    Strict,
    Timeout,
    Transport,
    Verbose,
    prepare,
    verify_and_exit,
)

app = typer.Typer(
    help="Tells you whether an attention, sparse-MLA, context-parallel or SwiGLU kernel is right. Start with "
    "`kernvet check my_kernel.py`.\n\nExit status: 0 nothing failed, 1 a kernel failed, 2 bad usage or too little was "
    "checked.",
    context_settings={"help_option_names": ["-h", "--help"]},
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(case_commands.app)

_QUICK_RANKS = "1,2,4"


def _print_version(asked: bool) -> None:
    if asked:
        print(", ".join(f"{name} {version}" for name, version in environment().items()))
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the versions and exit.")
    ] = False,
) -> None: ...


@app.command()
def check(
    targets: Annotated[list[str] | None, typer.Argument(metavar="TARGET", help=TARGET_HELP)] = None,
    everything: Annotated[bool, typer.Option("--all", help="Every built-in kernel, not only the quick set.")] = False,
    cases: Cases = None,
    seconds: Seconds = None,
    case: CaseNames = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    compile_timeout: CompileTimeout = None,
    seed: Seed = 0,
    ranks: Ranks = None,
    device: Device = None,
    jobs: Jobs = None,
    transport: Transport = None,
    interpret: Interpret = False,
    huge: Huge = False,
    strict: Strict = False,
    exitfirst: ExitFirst = False,
    verbose: Verbose = False,
    json: Json = None,
    junit: Junit = None,
    html: Html = None,
) -> None:
    """Verify kernels on fixed cases, then on covering ones. With no TARGET, a quick set of built-in kernels."""
    if case and (cases is not None or seconds is not None):
        raise UsageError("--case runs the cases that it names and draws none, so leave out --cases and --seconds")
    if quick := not targets and not everything:
        ranks = ranks or (None if current_world() else _QUICK_RANKS)
    limits = {"cases": cases, "seconds": seconds, "timeout": timeout, "compile_timeout": compile_timeout, "jobs": jobs}
    files = ReportFiles(json, junit, html)
    settings = prepare(
        files,
        ranks,
        case=case_names(case),
        seed=seed,
        device=device,
        transport=transport,
        interpret=interpret,
        huge=huge,
        strict=strict,
        exitfirst=exitfirst,
        quick=quick,
        **limits,
    )
    with loading_kernels():
        chosen = _kernels(targets or [])
        if everything or not targets:
            chosen += built_in(quick=not everything)
    verify_and_exit(chosen, settings, files, verbose)


@app.command()
def fuzz(
    targets: Annotated[list[str], typer.Argument(metavar="TARGET", help=TARGET_HELP)],
    cases: Cases = None,
    seconds: Seconds = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    compile_timeout: CompileTimeout = None,
    seed: Annotated[int | None, typer.Option(help="By default a fresh one, which is printed.")] = None,
    ranks: Ranks = None,
    device: Device = None,
    jobs: Jobs = None,
    transport: Transport = None,
    interpret: Interpret = False,
    huge: Huge = False,
    strict: Strict = False,
    exitfirst: ExitFirst = False,
    verbose: Verbose = False,
    json: Json = None,
    junit: Junit = None,
    html: Html = None,
) -> None:
    """Keep drawing cases, unusual ones too, until Ctrl-C or a limit. Each distinct failure is shrunk and saved."""
    limits = {"cases": cases, "seconds": seconds, "timeout": timeout, "compile_timeout": compile_timeout, "jobs": jobs}
    seed = secrets.randbelow(10**9) if seed is None else seed
    files = ReportFiles(json, junit, html)
    settings = prepare(
        files,
        ranks,
        seed=seed,
        device=device,
        transport=transport,
        interpret=interpret,
        huge=huge,
        strict=strict,
        exitfirst=exitfirst,
        fuzz=True,
        **limits,
    )
    with loading_kernels():
        chosen = _kernels(targets)
    if len(chosen) > 1 and cases is None and seconds is None:
        names = ", ".join(target.name for target in chosen)
        raise UsageError(f"without a limit only the first of {names} would be fuzzed; name one, or give --seconds")
    print(f"Fuzzing with --seed {seed}. Ctrl-C stops and reports.", flush=True)
    verify_and_exit(chosen, settings, files, verbose)


@app.command()
def replay(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="A saved failure, such as .kernvet/name-3f2a91c0.json.")],
    target: Annotated[str | None, typer.Argument(metavar="TARGET", help="By default the kernel that failed.")] = None,
    timeout: Timeout = DEFAULT_TIMEOUT,
    compile_timeout: CompileTimeout = None,
    device: Device = None,
    transport: Transport = None,
    interpret: Interpret = False,
    strict: Strict = False,
    verbose: Verbose = False,
    json: Json = None,
    junit: Junit = None,
    html: Html = None,
) -> None:
    """Run a saved failure again, on the kernel as it is now."""
    files = ReportFiles(json, junit, html)
    prepare(files, timeout=timeout, compile_timeout=compile_timeout, device=device, interpret=interpret)
    if any(Path(path).resolve() == file.resolve() for path in files.paths.values()):
        raise UsageError(f"refusing to write a report over {file}, the failure to replay")
    from ..failures.store import load, replay_plan

    with loading_kernels():
        saved = load(file, imports=True, asked=target)
        chosen, saved_device = replay_plan(file, saved, target)
    saved = saved.for_kernel(chosen.declaration)
    limits: dict[str, Any] = {"timeout": timeout, "compile_timeout": compile_timeout, "fuzz": saved.check == "nan"}
    settings = Settings(
        ranks=(saved.case.ranks,),
        device=device or saved_device,
        transport=transport,
        interpret=interpret,
        strict=strict,
        **limits,
    )
    verify_and_exit([chosen], settings, files, verbose, [*saved.after, saved.case])


@app.command("list")
def list_command() -> None:
    """Show the ops, the built-in kernels and the checks."""
    from .listing import print_catalogue

    print_catalogue()


@app.command()
def selftest(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="NAME", help="Only these faults or correct kernels.")
    ] = None,
    sample: Annotated[int | None, typer.Option(min=1, help="Only this many faults, chosen by the seed.")] = None,
    seed: Annotated[int, typer.Option(help="For the sample and for the cases.")] = 0,
    json: Json = None,
) -> None:
    """Score kernvet itself. Planted faults and correct kernels go through its check, and three common rules."""
    prepare(ReportFiles(json), seed=seed)
    from ..selftest.scorecard import run_scorecard

    card = run_scorecard(names or [], sample, seed)
    if json:
        write_json(json, card.to_json())
    raise typer.Exit(0 if card.clean else 1)


def _kernels(targets: list[str]) -> list[Target]:
    """Returns the kernels that the TARGETs name, and points a saved failure or a case file to its own command."""
    for text in (text for text in targets if Path(text).is_file()):
        if text.lower().endswith((".json", *CASE_FILE_SUFFIXES)):
            command = "replay" if text.lower().endswith(".json") else "run"
            raise UsageError(f"{text} holds no kernel; did you mean `kernvet {command} {text}`?")
    return [target for text in targets for target in resolve(text)]


def main() -> None:
    """Runs the command line. A `UsageError` is printed without a traceback, and exits with 2."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a CI job that is cancelled still gets its report
    try:
        app(prog_name="kernvet")
    except UsageError as error:
        print(f"kernvet: {error}", file=sys.stderr)
        sys.exit(2)

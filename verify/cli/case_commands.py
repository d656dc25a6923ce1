"""The commands that take their cases from files or time them: `run`, `export` and `bench`."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from ..errors import UsageError
from ..ranks.server import loading_kernels
from ..report.files import ReportFiles
from ..settings import DEFAULT_TIMEOUT, Settings, case_names
from ..spec.discovery import resolve, resolve_one
from .shared import (
    TARGET_HELP,
    CaseNames,
    CompileTimeout,
    Device,
    Html,
    Json,
    Junit,
    Ranks,
    Seed,
    Strict,
    Timeout,
    Verbose,
    prepare,
)

app = typer.Typer()

AnySize = Annotated[bool, typer.Option("--any-size", help="Also start cases that look too large for this machine.")]
_FORMAT_PACKAGES = ("openpyxl", "gguf", "safetensors", "charset_normalizer")


@contextlib.contextmanager
def _format_packages() -> Iterator[None]:
    """Turns the failed import of a file format's package into a `UsageError` that says what to install."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (package := str(error.name).partition(".")[0]) not in _FORMAT_PACKAGES:
            raise
        raise UsageError(f"this kind of file needs a package that is not installed: pip install {package}") from error


@app.command()
def run(
    file: Annotated[Path, typer.Argument(metavar="CASEFILE", help="A sheet (xlsx, CSV), GGUF or safetensors.")],
    target: Annotated[
        str | None, typer.Argument(metavar="[TARGET]", help=f"{TARGET_HELP} By default a built-in kernel.")
    ] = None,
    sheet: Annotated[str | None, typer.Option(metavar="NAME", help="Of a workbook. By default its first.")] = None,
    rows: Annotated[
        str | None, typer.Option(metavar="LIST", help="Row numbers as a spreadsheet shows them, or names: 2,5-8,*_det.")
    ] = None,
    overrides: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="NAME=VALUE", help="Replaces a column in every row, or a file's metadata."),
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="The result sheet. By default a new file beside the input.")
    ] = None,
    any_size: AnySize = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    compile_timeout: CompileTimeout = None,
    seed: Seed = 0,
    ranks: Ranks = None,
    device: Device = None,
    strict: Strict = False,
    verbose: Verbose = False,
    json: Json = None,
    junit: Junit = None,
    html: Html = None,
) -> None:
    """Run the cases of a sheet or a GGUF file, or judge tensors that were captured as safetensors."""
    files = ReportFiles(json, junit, html)
    if any(path and path.exists() and file.exists() and path.samefile(file) for path in (json, junit, html)):
        raise UsageError(f"refusing to write a report over the case file {file}")
    settings = prepare(
        files, ranks, timeout=timeout, compile_timeout=compile_timeout, seed=seed, device=device, strict=strict
    )
    from ...fixtures.casefiles.files import BadFile, kind_of
    from ..casefiles.file_run import FileRun
    from ..casefiles.sheets import SheetFlags, run_sheet
    from ..casefiles.tensor_files import run_tensor_file

    flags = SheetFlags(sheet, rows, output)
    try:
        with _format_packages(), FileRun(settings, any_size, verbose) as file_run:
            with loading_kernels():
                kind, targets = kind_of(file), resolve(target) if target else []
            if kind in ("csv", "xlsx"):
                status, times = run_sheet(file_run, file, kind, targets, overrides or [], flags)
            elif flags != SheetFlags():
                raise UsageError(f"--sheet, --rows and --output are for sheets, and {file} is a {kind} file")
            else:
                status, times = run_tensor_file(file_run, file, kind, targets, overrides or []), []
    except BadFile as error:
        raise UsageError(f"{file}: {error}") from error
    except PermissionError as error:
        raise UsageError(f"cannot read {error.filename or file}: {error.strerror}") from error
    files.write(file_run.reports, times)
    raise typer.Exit(status)


@app.command()
def export(
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="An op's name, a TARGET, or a saved failure.")],
    file: Annotated[Path, typer.Argument(metavar="FILE", help="What to write: NAME.gguf or NAME.safetensors.")],
    cases: Annotated[int, typer.Option(metavar="N", min=1, help="Cases to draw.")] = 10,
    case: CaseNames = None,
    seed: Seed = 0,
    device: Device = None,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace FILE if it exists.")] = False,
) -> None:
    """Write drawn cases or a saved failure, with the reference's answers, for a harness in another language."""
    settings = Settings(cases=cases, case=case_names(case), seed=seed, device=device)
    from ..casefiles.export import export

    with _format_packages():
        print("\n".join(export(source, file, settings, overwrite)))


@app.command()
def bench(
    target: Annotated[str, typer.Argument(metavar="TARGET", help=TARGET_HELP)],
    second: Annotated[
        str | None, typer.Argument(metavar="[TARGET2]", help="Also print its overhead over the first.")
    ] = None,
    case: CaseNames = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="WORDS", help='A case of your own: "bf16 q_len=4K heads=8 causal". May be repeated.'),
    ] = None,
    seconds: Annotated[float, typer.Option(metavar="N", help="About how long to time each kernel on a case.")] = 1.0,
    threads: Annotated[int, typer.Option(metavar="N", min=1, max=1024, help="CPU threads of each rank.")] = 1,
    any_size: AnySize = False,
    timeout: Timeout = DEFAULT_TIMEOUT,
    compile_timeout: CompileTimeout = None,
    seed: Seed = 0,
    ranks: Ranks = None,
    device: Device = None,
    json: Json = None,
    html: Html = None,
) -> None:
    """Time a kernel, forward and backward, with its peak memory. Given two, print the second's overhead."""
    files = ReportFiles(json, None, html)
    limits = {"seconds": seconds, "timeout": timeout, "compile_timeout": compile_timeout}
    settings = prepare(files, ranks, case=case_names(case), seed=seed, device=device, **limits)
    from ..bench.run import BenchFlags, bench

    with loading_kernels():
        targets = [resolve_one(text) for text in (target, second) if text]
    status, measurements = bench(targets, settings, BenchFlags(shape or [], seconds, threads, any_size))
    files.write([], measurements)
    raise typer.Exit(status)

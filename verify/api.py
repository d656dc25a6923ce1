"""`check`, which verifies a kernel from Python."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from ..fixtures import Case
from .engine.run import verify
from .errors import KernelFault, UsageError
from .report.files import File, ReportFiles
from .report.model import KernelReport
from .report.terminal import Live
from .report.wording import error_text, full_text, incomplete_warning
from .settings import DEFAULT_TIMEOUT, Settings, case_names, rank_counts
from .spec.discovery import Target, resolve_one
from .spec.quiet_import import skips_check


class Report(KernelReport):
    """The report that `check` returns. `str` gives its full text, whatever `verbose` was."""

    def __str__(self) -> str:
        return full_text(self)


def check(
    kernel: Callable[..., Any] | str | Target,
    *,
    cases: int | None = None,
    seconds: float | None = None,
    case: Iterable[str | Case] | str | Case | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    compile_timeout: float | None = None,
    seed: int = 0,
    ranks: Iterable[int] | int | str | None = None,
    device: Any = None,
    jobs: int | None = None,
    transport: str | None = None,
    interpret: bool = False,
    huge: bool = False,
    strict: bool = False,
    exitfirst: bool = False,
    verbose: bool = False,
    json: File = None,
    junit: File = None,
    html: File = None,
    raises: bool = True,
    isolate: bool = True,
) -> KernelReport:
    """Verifies a declared kernel, or the one that a TARGET string names. The keywords are `kernvet check`'s flags.

    Raises `KernelFault` if it fails, and `UsageError` if it could run here but too little was checked; with
    `raises=False` the report says so instead. `verbose=True` puts the report's full text in those exceptions.
    `isolate=False` runs the kernel in this process.
    """
    __tracebackhide__ = True
    if skips_check(kernel):
        name = getattr(kernel, "__name__", str(kernel))
        return Report(name, "", skipped="a top-level `check` does nothing while kernvet imports its file")
    target = (
        kernel if isinstance(kernel, Target) else resolve_one(kernel) if isinstance(kernel, str) else Target.of(kernel)
    )
    settings = Settings(
        cases=cases,
        seconds=seconds,
        case=case_names(case),
        timeout=timeout,
        compile_timeout=compile_timeout,
        seed=seed,
        ranks=rank_counts(ranks),
        device=None if device is None else str(device),
        jobs=jobs,
        transport=transport,
        interpret=interpret,
        huge=huge,
        strict=strict,
        exitfirst=exitfirst,
        isolate=isolate,
        inherit=True,
    )
    files = ReportFiles(json, junit, html)
    files.ensure_writable()
    with contextlib.closing(Live(None)) as progress:
        report = Report(**vars(verify(target, settings, progress)))
    files.write([report])
    text = error_text(report, verbose, flag="verbose=True")
    if report.interrupted:
        raise KeyboardInterrupt(text)
    if raises and report.failed:
        raise KernelFault(text, report)
    if raises and report.unchecked:
        raise UsageError(text)
    if raises and report.skipped:
        warnings.warn(f"{report.name} was skipped: {report.skipped}", stacklevel=2)
    if raises and report.verdict == "incomplete":
        warnings.warn(incomplete_warning(report), stacklevel=2)
    return report

"""`check`, for Python."""

import contextlib
import warnings
from collections.abc import Callable, Iterable
from typing import Any

from .engine.run import verify
from .errors import KernelFault, UsageError
from .report.files import File, ReportFiles
from .report.model import KernelReport
from .report.terminal import Live
from .settings import DEFAULT_TIMEOUT, Settings, case_names, rank_counts
from .spec.discovery import Target, resolve_one, stop_if_importing


def check(
    kernel: Callable[..., Any] | str | Target,
    *,
    cases: int | None = None,
    seconds: float | None = None,
    case: Iterable[str] | str | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    compile_timeout: float | None = None,
    seed: int = 0,
    ranks: Iterable[int] | int | str | None = None,
    device: Any = None,
    huge: bool = False,
    strict: bool = False,
    exitfirst: bool = False,
    json: File = None,
    junit: File = None,
    html: File = None,
    raises: bool = True,
    isolate: bool = True,
) -> KernelReport:
    """Verifies a declared kernel, or the one that a TARGET string names. The keywords are `kernvet check`'s flags.

    Raises `KernelFault` if it fails, and `UsageError` if it could run here but nothing was checked; with
    `raises=False` the report says so instead. `isolate=False` runs the kernel in this process.
    """
    __tracebackhide__ = True
    stop_if_importing()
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
        huge=huge,
        strict=strict,
        exitfirst=exitfirst,
        isolate=isolate,
    )
    files = ReportFiles(json, junit, html)
    files.ensure_writable()
    with contextlib.closing(Live(None)) as progress:
        report = verify(target, settings, progress)
    files.write([report])
    if report.interrupted:
        raise KeyboardInterrupt(str(report))
    if raises and report.failed:
        raise KernelFault(str(report), report)
    if raises and report.skipped and report.device:
        raise UsageError(str(report))
    if raises and report.skipped:
        warnings.warn(f"{report.name} was skipped: {report.skipped}", stacklevel=2)
    return report

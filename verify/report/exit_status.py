"""The exit status of a run."""

import signal
from collections.abc import Sequence

from .model import KernelReport

OK, FAILED, NOT_CHECKED, INTERRUPTED = 0, 1, 2, 128 + signal.SIGINT


def exit_status(reports: Sequence[KernelReport]) -> int:
    """Returns the status for a run that gave these reports.

    A kernel for another device may be skipped beside others, but one that could run here must be checked. Ctrl-C is
    the usual way to end fuzzing, so it is no interruption there.
    """
    if any(report.failed for report in reports):
        return FAILED
    if any(report.interrupted and not report.fuzz for report in reports):
        return INTERRUPTED
    none_ran = all(report.verdict == "skipped" for report in reports)
    return NOT_CHECKED if none_ran or any(report.unchecked for report in reports) else OK

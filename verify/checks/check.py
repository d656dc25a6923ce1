"""The record of a check."""

from collections.abc import Callable
from dataclasses import dataclass

from .finding import Finding
from .trial import Trial


class NotRun(Exception):
    """Raised by a check that finds only on the way that it cannot judge a case."""


@dataclass(frozen=True)
class Check:
    name: str
    summary: str
    run: Callable[[Trial], Finding | None]
    why_not: Callable[[Trial], str | None] = lambda trial: None  # the reason, if it does not apply to a case
    takes_turns: bool = False  # costly, so most cases get only one such check
    unusual_input: str = ""  # what it gives the kernel that many do not promise to handle
    is_promise: bool = False  # only for kernels that list it in `promises`
    concerns: Callable[[Trial], bool] | None = None  # if it is only for some kernels; no other's report mentions it

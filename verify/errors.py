"""The exceptions that users raise or catch, and those that pass between the harness's parts."""

import difflib
from collections.abc import Iterable
from typing import Any


class Unsupported(Exception):
    """Raised by a kernel, on every rank, to refuse a case. Refusals are counted and shown."""


class KernelFault(AssertionError):
    """A kernel failed its check. `report` holds the details."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class UsageError(ValueError):
    """A declaration, an argument or a file is wrong, or nothing could be checked."""


class NoDevice(Exception):
    """A worker could not open its GPU."""


class BrokenContract(Exception):
    """The kernel, or its partition, returned something other than the op asks for."""

    def __init__(self, message: str, output: str | None = None) -> None:
        super().__init__(message)
        self.output = output


class CallFailed(Exception):
    """A call gave no results. `kind` is exception, contract, crash or hang."""

    def __init__(self, kind: str, message: str, stack: str = "", output: str | None = None) -> None:
        super().__init__(message)
        self.kind, self.stack, self.output = kind, stack, output


def unknown(what: str, name: object, known: Iterable[str]) -> UsageError:
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"unknown {what} {name!r}.{guess} Known: {', '.join(known)}")

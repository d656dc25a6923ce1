"""The exceptions that users raise or catch, and those that pass between the harness's parts."""

import difflib
import enum
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # the pytest plugin imports this module in every run
    from .stacks import Place

COMPILING = "compiling"  # the `error_type` of a call whose time ran out in a compiler


class Unsupported(Exception):
    """Raised by a kernel, on every rank, to refuse a case. Refusals are counted and shown."""


class KernelFault(AssertionError):
    """A kernel failed its check. `report` holds the details."""

    def __init__(self, message: str, report: Any = None) -> None:
        super().__init__(message)
        self.report = report


class UsageError(ValueError):
    """A declaration, an argument or a file is wrong, or too little could be checked."""


class DeviceFull(UsageError):
    """Other processes have left a worker too little of its device's memory."""


class NoDevice(Exception):
    """A worker could not open its GPU."""


class TorchError(enum.Enum):
    """Errors of torch's that the harness acts on. The worker recognises them."""

    LOST_PEER = enum.auto()  # another rank has gone, so the cause lies there
    FIXED_STORAGE = enum.auto()  # a buffer with a guard band before it cannot be resized
    REENTRANT_CHECKPOINT = enum.auto()  # it refuses `autograd.grad`
    OUT_OF_MEMORY = enum.auto()


@dataclass(eq=False)
class CallFailed(Exception):
    """A call gave no results."""

    kind: str  # exception, contract, crash or hang; or no_device or device_full, which are not the kernel's
    detail: str  # the first line of the kernel's exception, or else what happened
    stack: str = ""
    output: str | None = None
    places: "Sequence[Place]" = ()
    error_type: str = ""  # the class of the kernel's exception, or the rule of the contract that it broke
    ranks: str = ""  # on which it happened, in words, if there are several
    torch_error: TorchError | None = None
    context_lost: bool = False  # the process cannot run another kernel

    def __str__(self) -> str:
        return self.sentence("the kernel raised ")

    def sentence(self, before_exception: str) -> str:
        """Says what happened, with `before_exception` before the name of an exception."""
        raised = before_exception + ": ".join(filter(None, [self.error_type, self.detail]))
        what = raised if self.kind == "exception" else self.detail
        return f"on {self.ranks}, {what}" if self.ranks else what

    def __reduce__(self) -> tuple[Any, ...]:
        return CallFailed, tuple(getattr(self, field.name) for field in fields(self))


class BrokenContract(CallFailed):
    """The kernel, or its partition, returned something other than the op asks for. `rule` names what, such as shape."""

    def __init__(self, rule: str, detail: str, output: str | None = None) -> None:
        super().__init__("contract", detail, output=output, error_type=rule)


def unknown(what: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among the `known` ones, with the nearest of them."""
    known = list(known)
    close = difflib.get_close_matches(str(name), known, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return UsageError(f"unknown {what} {name!r}.{guess} Known: {', '.join(known)}")

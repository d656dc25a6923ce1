"""One request to a rank, and what comes back."""

import contextlib
import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...fixtures import Case
from ..errors import BrokenContract, CallFailed, Unsupported
from ..worker.call import Worker
from .trace.journal import Page

HARNESS = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Request:
    """Each rank calls `procedure(worker, case, **arguments)`."""

    procedure: Callable[..., Any]
    case: Case
    arguments: Mapping[str, Any] = field(default_factory=dict)
    threads: int = 1
    hold_back: bool = True  # the results of asynchronous operations, until wait()
    timing: bool = False  # the watch on collectives neither holds back nor delays anything


@dataclass(frozen=True)
class Reply:
    kind: str  # done, refused, contract or exception; at a worker's start, also no_device
    value: Any = None  # the procedure's result, or a message
    stack: str = ""
    output: str | None = None
    passes: int = 0  # forwards and backwards
    context_lost: bool = False  # the process cannot run another kernel
    page: Page | None = None  # what it asked of the other ranks

    @property
    def failed(self) -> bool:
        return self.kind in ("exception", "contract", "no_device")

    def error(self, who: str = "") -> Exception:
        if self.kind == "refused":
            return Unsupported(self.value)
        message = f"the kernel raised {self.value}" if self.kind == "exception" else self.value
        return CallFailed(self.kind, f"{who}{message}", self.stack, self.output)


def perform(worker: Worker, request: Request) -> Reply:
    worker.passes = 0
    try:
        value = request.procedure(worker, request.case, **request.arguments)
        return Reply("done", value, passes=worker.passes)
    except Unsupported as refusal:
        return Reply("refused", str(refusal) or "no reason given")
    except BrokenContract as error:
        return Reply("contract", str(error), output=error.output)
    except (Exception, SystemExit) as error:
        if "use_reentrant=True" in str(error) and not worker.accumulates:
            worker.accumulates = True
            return perform(worker, request)
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith((HARNESS, contextlib.__file__))
        ]
        stack = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()
        summary = next(iter(str(error).strip().splitlines()), "")[:300]
        return Reply(
            "exception",
            f"{type(error).__name__}: {summary}".rstrip(": "),
            stack,
            context_lost=_context_lost(worker.device),
        )


def _context_lost(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False

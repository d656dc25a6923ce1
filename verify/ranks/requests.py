"""One request to a rank, and what comes back."""

import contextlib
import os
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...fixtures import Case
from ..errors import Breakdown, BrokenContract, Unsupported
from ..worker.call import Stage
from .trace.journal import Page

HARNESS = os.path.dirname(os.path.dirname(__file__)) + os.sep


@dataclass(frozen=True)
class Request:
    """Each rank calls `procedure(stage, case, **arguments)`."""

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
    spoilt: bool = False  # the process cannot run another kernel
    page: Page | None = None  # what it asked of the other ranks

    @property
    def failed(self) -> bool:
        return self.kind in ("exception", "contract", "no_device")

    def error(self, who: str = "") -> Exception:
        if self.kind == "refused":
            return Unsupported(self.value)
        message = f"the kernel raised {self.value}" if self.kind == "exception" else self.value
        return Breakdown(self.kind, f"{who}{message}", self.stack, self.output)


def perform(stage: Stage, request: Request) -> Reply:
    stage.passes = 0
    try:
        value = request.procedure(stage, request.case, **request.arguments)
        return Reply("done", value, passes=stage.passes)
    except Unsupported as refusal:
        return Reply("refused", str(refusal) or "no reason given")
    except BrokenContract as error:
        return Reply("contract", str(error), output=error.output)
    except (Exception, SystemExit) as error:
        if "use_reentrant=True" in str(error) and not stage.accumulates:
            stage.accumulates = True
            return perform(stage, request)
        frames = [
            frame
            for frame in traceback.extract_tb(error.__traceback__)
            if not frame.filename.startswith((HARNESS, contextlib.__file__))
        ]
        stack = "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()
        summary = next(iter(str(error).strip().splitlines()), "")[:300]
        return Reply(
            "exception", f"{type(error).__name__}: {summary}".rstrip(": "), stack, spoilt=_spoilt(stage.device)
        )


def _spoilt(device: torch.device) -> bool:
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False

"""One request to a rank, and what comes back."""

import contextlib
import os
import traceback
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from ...fixtures import Case
from ..accelerator import synchronize
from ..errors import BrokenContract, CallFailed, TorchError, Unsupported
from ..stacks import places_of_exception
from ..worker.device import why_full
from ..worker.notes import collected_notes
from ..worker.state import Given, Worker
from ..worker.torch_errors import recognise
from .trace.journal import Snapshot

HARNESS = os.path.dirname(os.path.dirname(__file__)) + os.sep
_LONGEST_DETAIL = 300  # characters


@dataclass(frozen=True)
class Conditions:
    """How a request is run."""

    hold_back: bool = True  # the results of asynchronous operations, until wait()
    timing: bool = False  # collectives are neither held back nor delayed, and autotuners choose by themselves
    time_limit: float | None = None  # instead of the run's, as while a hang is shrunk
    avoids_slow_configs: bool = False  # a seed chooses no autotune configuration that is slow to compile
    given: Given | None = None
    advice: str = ""  # keywords that are added to the declaration, to try them


USUAL = Conditions()


@dataclass(frozen=True)
class Request:
    """Each rank calls `procedure(worker, case, **arguments)`."""

    procedure: Callable[..., Any]
    case: Case
    arguments: Mapping[str, Any] = field(default_factory=dict)
    threads: int = 1
    conditions: Conditions = USUAL


@dataclass(frozen=True)
class Reply:
    """One rank's answer. It has a value, a refusal or a failure."""

    value: Any = None
    refusal: str | None = None
    failure: CallFailed | None = None
    passes: int = 0  # forwards and backwards
    seconds: float = 0.0  # that the worker spent on it
    snapshot: Snapshot | None = None  # what it asked of the other ranks
    changed_settings: Collection[str] = ()  # of torch's, by the kernel so far
    notes: Collection[str] = ()  # that the kernel logged for its report
    in_flight: bool = False  # it may have left a collective or a message unfinished


def perform(worker: Worker, request: Request) -> Reply:
    """Runs the request's procedure. Whatever that raises is in the reply."""
    conditions = request.conditions
    try:
        worker.follow(conditions.advice)
        worker.begin(conditions.given)
        watching = worker.watch.request(request.case, not conditions.timing, conditions.avoids_slow_configs)
        with watching, collected_notes() as notes:
            worker.set_up(request.case)
            value = request.procedure(worker, request.case, **request.arguments)
        return Reply(value, passes=worker.passes, changed_settings=sorted(worker.changed_settings), notes=notes)
    except Unsupported as refusal:
        return Reply(refusal=str(refusal) or "no reason given")
    except BrokenContract as error:
        return Reply(failure=error.with_traceback(None))
    except (Exception, SystemExit) as error:
        torch_error = recognise(error)
        if torch_error is TorchError.REENTRANT_CHECKPOINT and not worker.accumulates:
            worker.accumulates = True
            return perform(worker, request)
        if torch_error is TorchError.OUT_OF_MEMORY and (reason := why_full(worker.device)):
            return Reply(failure=CallFailed("device_full", reason))
        frames = _kernels_frames(error)
        if frames and torch_error is not TorchError.LOST_PEER and worker.declaration.is_refusal(error):
            return Reply(refusal=_first_line(error) or type(error).__name__)
        # A fault on the device surfaces in whichever call comes next, and each library has its own words for it.
        of_device = _lasting_error(worker.device)
        failure = CallFailed(
            "exception",
            _first_line(of_device or error),
            "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip(),
            places=places_of_exception(frames),
            error_type=type(of_device or error).__name__,
            torch_error=torch_error,
            context_lost=of_device is not None,
        )
        return Reply(failure=failure)


def only_set_up(worker: Worker, case: Case) -> None:
    """The procedure of a request that goes to every rank of the world, as `perform` runs the set-up first."""


def _kernels_frames(error: BaseException) -> list[traceback.FrameSummary]:
    """The traceback without the harness's frames."""
    frames = traceback.extract_tb(error.__traceback__)
    return [frame for frame in frames if not frame.filename.startswith((HARNESS, contextlib.__file__))]


def _first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), "")[:_LONGEST_DETAIL]


def _lasting_error(device: torch.device) -> RuntimeError | None:
    """The error that the device gives for every call, once its context is lost."""
    try:
        synchronize(device)
    except RuntimeError as error:
        return error
    return None

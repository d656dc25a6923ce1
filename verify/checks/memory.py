"""Peak memory, beyond inputs and results, against the declared budget."""

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from ...fixtures import Case
from ..accelerator import kind_of
from ..errors import UsageError
from ..spec.slot import Tensors
from ..worker.call import Call, Setup
from ..worker.paths import quiet_profile
from ..worker.state import Worker
from .check import Check
from .finding import Finding
from .trial import Trial


@dataclass(frozen=True)
class OverBudget:
    phase: str
    used: int
    budget: float

    def __str__(self) -> str:
        return (
            f"the {self.phase} holds {self.used:,} bytes beyond its inputs and results; the declared budget is "
            f"{self.budget:,.0f}"
        )


@dataclass
class _Usage:
    peak: int = 0
    kept: int = 0


@contextlib.contextmanager
def _measured(device: torch.device) -> Iterator[_Usage]:
    """Measures the bytes asked of torch's allocator, counted from the start of the block."""
    usage = _Usage()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_stats(device)["requested_bytes.all.current"]
        yield usage
        stats = torch.cuda.memory_stats(device)
        usage.peak, usage.kept = (stats[f"requested_bytes.all.{name}"] - before for name in ("peak", "current"))
        return
    with quiet_profile(profile_memory=True) as profile:
        yield usage
    events = (event for event in profile.kineto_results.events() if event.name() == "[memory]")
    levels = [0, *itertools.accumulate(event.nbytes() for event in sorted(events, key=lambda event: event.start_ns()))]
    usage.peak, usage.kept = max(levels), levels[-1]


def scratch(worker: Worker, case: Case) -> dict[str, int]:
    """The peak bytes of each pass, beyond the inputs and the results."""
    call = Call(worker, case, Setup())
    with worker.context():
        with _measured(worker.device) as forward:
            call.forward()
        with _measured(worker.device) as backward:
            call.backward()
    outputs, gradients = _bytes(call.outputs), _bytes(call.gradients)
    return {"forward": forward.peak - outputs, "backward": forward.kept + backward.peak - outputs - gradients}


def _bytes(tensors: Tensors) -> int:
    return sum(x.nbytes for x in tensors.values())


def run(trial: Trial) -> Finding | None:
    budget = trial.declaration.memory(trial.case) if trial.declaration.memory else None
    if not isinstance(budget, int | float) or not budget >= 0:
        raise UsageError(f"the declaration's memory returned {budget!r}; it must be a number of bytes")
    used, phase, rank = max(
        (n, phase, rank) for rank, phases in enumerate(trial.ask(scratch)) for phase, n in phases.items()
    )
    if used <= budget:
        return None
    cause = f"the {phase}'s scratch memory is {used / max(budget, 1):.2f}x its budget"
    when = f"on rank {rank}" if trial.case.ranks > 1 else ""
    return Finding("memory", trial.case, OverBudget(phase, used, budget), when=when, cause=cause)


def why_not(trial: Trial) -> str | None:
    if not trial.declaration.memory:
        return "no memory budget is declared"
    kind = kind_of(trial.runner.executor.device)
    return None if kind in ("cpu", "cuda") else f"the bytes asked of {kind}'s allocator cannot be read"


CHECK = Check("memory", "peak memory stays within the declared budget", run, why_not)

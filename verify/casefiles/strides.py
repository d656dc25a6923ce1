"""The `strides` check for the strides that a file states."""

import math
from collections.abc import Mapping, Sequence

import torch

from ...fixtures import Case
from ..checks.finding import Finding
from ..checks.trial import Trial
from ..errors import CallFailed
from ..spec.declaration import Declaration
from ..spec.slot import Tensors
from ..worker import conventions
from ..worker.call import Call, Setup
from ..worker.state import Worker

Strides = Mapping[str, Sequence[int]]
_WIDEST_SPAN = 2**28  # elements, beyond those of the tensor


def usable_strides(declaration: Declaration, inputs: Tensors, strides: Strides) -> tuple[Strides, list[str]]:
    """The strides that differ from contiguous ones and that the kernel takes; and why the others were left out."""
    usable, notes = {}, []
    for name, steps in strides.items():
        x = inputs[name]
        moving = sorted((step, n) for step, n in zip(steps, x.shape) if n > 1 and step)
        if all(n == 1 or a == b for n, a, b in zip(x.shape, steps, torch.empty(x.shape, device="meta").stride())):
            continue
        if declaration.partition is not None:
            why = "each rank gets a contiguous share"
        elif (contiguous := declaration.space().contiguity(name)) is True or (contiguous and steps[-1] != 1):
            why = f"the kernel declares contiguous={contiguous!r}"
        elif min(steps) < 0:
            why = "torch has no negative strides"
        elif any(step <= _reach(moving[:place]) for place, (step, _) in enumerate(moving)):
            why = "they make elements overlap"
        elif _reach(moving) > _WIDEST_SPAN + 4 * math.prod(x.shape):
            why = f"they span {_reach(moving):,} elements"
        else:
            usable[name] = steps
            continue
        notes.append(f"The strides {list(steps)} of {name} were not tried: {why}.")
    return usable, notes


def _reach(axes: Sequence[tuple[int, int]]) -> int:
    return sum(step * (n - 1) for step, n in axes)


def _run_strided(worker: Worker, case: Case, setup: Setup, strides: Strides) -> Tensors:
    call = Call(worker, case, setup)
    for name, steps in strides.items():
        like = torch.empty_strided([1] * len(steps), tuple(steps), device="meta")
        placed = call.memory.place(
            name, call.sources[name], conventions.to_kernel(worker.declaration, name, like).stride()
        )
        call.tensors[name] = placed.requires_grad_(call.tensors[name].requires_grad)
    with worker.context():
        return call.forward().backward().results()


def check_strides(trial: Trial, strides: Strides) -> Finding | None:
    """The `strides` check, with strides that are numbers. Raises `Unsupported` if the kernel refuses them."""
    when = "when " + " and ".join(f"{name} has strides {list(steps)}" for name, steps in strides.items())
    cause = f"it fails only on strided inputs: it mishandles the layout of {', '.join(strides)}"
    try:
        (results,) = trial.ask(_run_strided, setup=trial.memory.plain, strides=strides)
    except CallFailed as error:
        return Finding.of_failed_call(
            "strides", trial.case, error, when=when, cause=cause, declaration="contiguous=True"
        )
    return trial.judge("strides", results, when=when, cause=cause, declaration="contiguous=True")

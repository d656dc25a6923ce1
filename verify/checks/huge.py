"""The `values` check for cases past 2^31 elements.

The inputs repeat a small case. The rank returns each result's lowest and highest value over the repeats, and both are
judged against the small case's reference: that covers every element at the price of a small one.
"""

import contextlib
import dataclasses
import math
import resource
from collections.abc import Iterator

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.space import offsets_of
from ..accelerator import module_of
from ..errors import CallFailed, TorchError, Unsupported
from ..spec.op import Op
from ..spec.slot import GRAD_OUT, Tensors
from ..worker import conventions
from ..worker.call import Call, Setup
from ..worker.device import memory_free
from ..worker.state import Worker
from ..worker.torch_errors import recognise
from .finding import Finding
from .trial import Trial


def _repeating_axis(op: Op, case: Case, name: str, x: Tensor) -> int | None:
    """The axis along which `x`, which is one period in the reference's layout, is repeated; None if it is not."""
    huge, small = op.extents(case), op.extents(case.one_period())
    grown = (axis for axis, size in enumerate(op.slot(name).axes) if huge[size] > small[size] == x.shape[axis])
    return next(grown, None)


def extremes(worker: Worker, case: Case) -> tuple[Tensors, Tensors]:
    """Runs the huge case, and returns the lowest and the highest value of each result over the repeats."""
    declaration, op, small = worker.declaration, worker.declaration.op, case.one_period()
    repeats = max(case.sizes[name] // size for name, size in small.sizes.items())
    period = op.family.inputs(small, declaration.space())
    axes = {name: _repeating_axis(op, case, name, x) for name, x in period.items()}
    # An input that all repeats share would get the sum of their gradients, so only the last repeat sends one.
    shared = any(axes[name] is None for name in op.gradients.values() if name in period)
    copies = {name: 2 if declaration.backward and op.slot(name).differentiable else 1 for name in period}
    needed = sum(x.nbytes * copies[name] * (1 if axes[name] is None else repeats) for name, x in period.items())

    with _within_memory(worker.device, needed):
        inputs = {}
        for name, x in period.items():
            if (size := op.slot(name).offsets_of) is not None:
                x = torch.tensor(offsets_of(case.documents[size]), dtype=x.dtype)
            x = conventions.encoded(declaration, name, x, op.extents(case))
            inputs[name] = _repeated(worker, name, x, axes[name], repeats, last_only=shared and name == GRAD_OUT)
        call = Call(worker, case, Setup(), inputs, copy=False)
        with worker.context():
            results = call.forward().backward().results(copy=False)

        lowest, highest = {}, {}
        for name, x in results.items():
            axis = next((a for a, size in enumerate(op.slot(name).axes) if x.shape[a] > op.extents(small)[size]), None)
            if axis is None:
                lowest[name] = highest[name] = x
                continue
            x = x.unflatten(axis, (repeats, -1))
            if op.slot(name).discrete:  # no order to take extremes in: the first and the last repeat stand for all
                lowest[name], highest[name] = x.select(axis, 0).clone(), x.select(axis, -1).clone()
                continue
            last: Tensor | int = 0
            if shared and name in op.gradients:  # the other repeats must be zero
                x, last = x.narrow(axis, 0, repeats - 1), x.select(axis, -1)
            lowest[name], highest[name] = last + x.amin(axis), last + x.amax(axis)
    return lowest, highest


def _repeated(worker: Worker, name: str, x: Tensor, axis: int | None, repeats: int, last_only: bool) -> Tensor:
    """`x` repeated along `axis`, contiguous in the kernel's layout. With `last_only` the other repeats are zero."""
    declaration, x = worker.declaration, x.to(worker.device)
    if axis is None:
        return conventions.to_kernel(declaration, name, x).contiguous()
    shape = (*x.shape[:axis], x.shape[axis] * repeats, *x.shape[axis + 1 :])
    whole = x.new_zeros(conventions.to_kernel(declaration, name, torch.empty(shape, device="meta")).shape)
    periods = conventions.from_kernel(declaration, name, whole).unflatten(axis, (repeats, -1))
    (periods.narrow(axis, -1, 1) if last_only else periods).copy_(x.unsqueeze(axis))
    return whole


@contextlib.contextmanager
def _within_memory(device: torch.device, needed: int) -> Iterator[None]:
    """Turns running out of memory into a refusal. On the CPU a limit is set, or Linux would kill the process."""
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    if hasattr(module := module_of(device), "mem_get_info"):
        module.empty_cache()
        free = module.mem_get_info(device)[0]
    else:
        free = memory_free("cpu")
        if limits[1] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_DATA, (int(0.9 * free), limits[1]))
    try:
        if 1.3 * needed > free:
            raise Unsupported(
                f"a huge case needs over {math.ceil(1.3 * needed / 2**30)} GiB; {free / 2**30:.0f} are free"
            )
        yield
    except (RuntimeError, MemoryError) as error:
        if recognise(error) is not TorchError.OUT_OF_MEMORY:
            raise
        raise Unsupported("a huge case ran out of memory") from error
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


def run(trial: Trial) -> Finding | None:
    try:
        ((lowest, highest),) = trial.ask(extremes, may_compile=True)
    except CallFailed as error:
        finding: Finding | None = Finding.of_failed_call("values", trial.case, error)
    else:
        when = "counting positions within the small case that it repeats"
        finding = trial.judge("values", lowest, when=when) or trial.judge("values", highest, when=when)
    finally:
        trial.runner.executor.restart()  # gives the memory back
    if finding and finding.kind != "hang" and _right_when_small(trial):
        cause = "the same values are right in a small tensor, so an index or an offset probably overflows 32 bits"
        return dataclasses.replace(finding, cause=cause)
    return finding


def _right_when_small(trial: Trial) -> bool:
    small = trial.on(trial.oracle.case)
    try:
        return not small.judge("values", small.open(small.memory.zeroed).results)
    except CallFailed:
        return False

"""Causes that need no knowledge of the op. Each is tested by calls of the kernel that could refute it."""

import functools
import time
from collections.abc import Callable

import torch
from torch import Tensor

from ..checks.examine import examine
from ..checks.trial import Trial
from ..numerics.compare import compare_values
from ..spec.mismatch import Mismatch
from ..spec.op import Hypothesis
from ..spec.slot import GRAD_OUT

IsWrong = Callable[[int], bool | None]  # at that value of a size; None where that cannot be tried

_TILES = [2**power for power in range(2, 12)]
_BEYOND = "it is right up to {size}={limit}, and wrong beyond that"
_MOST_WORK = 2**27
_SECONDS = 8.0  # of CPU time for trying other sizes, on each case that is probed


def probe(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    """Looks for a tile's tail, a limit on a size, or rows that a summed gradient leaves out."""
    sizes = [size for size in trial.op.family.sizes if trial.case.sizes[size] > 1]
    sizes += [size for size in trial.op.family.sizes if size not in sizes]  # those that shrinking kept come first
    deadline = time.process_time() + _SECONDS
    by_size = {size: functools.cache(functools.partial(_is_wrong, trial, size, deadline)) for size in sizes}
    for size, is_wrong in by_size.items():
        if tile := _tile(trial.case.sizes[size], is_wrong):
            return Hypothesis(f"the last, partial tile is mishandled: it is right if {size} is a multiple of {tile}")
        if limit := _limit(trial.case.sizes[size], is_wrong):
            return _missing_rows(trial, mismatch.output) or Hypothesis(_BEYOND.format(size=size, limit=limit))
    return _missing_rows(trial, mismatch.output)


def _is_wrong(trial: Trial, size: str, deadline: float, n: int) -> bool | None:
    family = trial.op.family
    case = family.settled(trial.space, trial.case.replace(**{size: n}))
    if case.sizes[size] != n or not family.admits(trial.space, case) or family.work(case) > _MOST_WORK:
        return None
    if time.process_time() > deadline:
        return None
    for runner in (trial.runner.loosened(), trial.runner):
        outcome = examine(other := Trial(runner, case, thorough=False), ())
        if outcome.finding or outcome.known:
            return True
    return None if outcome.refusal or not other.pass_rule.is_evidence() else False


def _tile(n: int, is_wrong: IsWrong) -> int | None:
    """The smallest tile at whose next two multiples the kernel is right, while it is wrong between them."""
    tiles = [tile for tile in _TILES if n % tile]
    if next((x for tile in reversed(tiles) if (x := is_wrong(n + -n % tile)) is not None), True):
        return None  # a multiple of a large tile is one of the smaller ones too
    for tile in tiles:
        whole = n + -n % tile
        if is_wrong(whole) is False and is_wrong(whole + tile) is False:
            return tile if is_wrong(n + tile) else None
    return None


def _limit(n: int, is_wrong: IsWrong) -> int | None:
    """The power of two below `n` at which the kernel is still right, if it is wrong just past it and at its double."""
    for limit in (limit for limit in reversed(_TILES) if limit < n):
        if is_wrong(limit) is False:
            return limit if is_wrong(limit + 1) and is_wrong(2 * limit) and is_wrong(limit - 1) is False else None
    return None


def _missing_rows(trial: Trial, name: str) -> Hypothesis | None:
    """Narrows the incoming gradient to one row that makes the gradient `name` wrong, and sees if that adds nothing."""
    op = trial.op
    for place, axis in enumerate(op.slot(GRAD_OUT).axes if name in op.gradients else ()):
        if axis in op.slot(name).axes:
            continue
        rows = range(trial.oracle.inputs[GRAD_OUT].shape[place])
        wrong = functools.cache(functools.partial(_wrong_gradient, trial, name, place))
        if (whole := wrong(rows)) is None or not whole.any():
            continue
        while len(rows) > 1:
            first, second = rows[: len(rows) // 2], rows[len(rows) // 2 :]
            rows = second if wrong(first) is None else first
        if (gradient := wrong(rows)) is not None and not gradient.any():
            one, several = op.axis_words[axis]
            return Hypothesis(f"{name} leaves out some {several}", seen=f"{one} {rows[0]} adds nothing to it")
    return None


def _wrong_gradient(trial: Trial, name: str, axis: int, rows: range) -> Tensor | None:
    """The kernel's gradient if only `rows` of the incoming one are not zero; None if it is right."""
    whole, kept = trial.oracle.inputs[GRAD_OUT], torch.tensor(rows)
    changes = {GRAD_OUT: torch.zeros_like(whole).index_copy_(axis, kept, whole.index_select(axis, kept))}
    gradient = trial.run_on(trial.oracle.inputs | changes)[name]
    expected = trial.oracle.compute(trial.runner.precision.needed, **changes)[name]
    return gradient if compare_values(name, gradient, expected) else None

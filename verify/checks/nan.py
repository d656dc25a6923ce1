"""One NaN in an input must reach what depends on it, and leave other heads and batch entries alone."""

import dataclasses
import math
import random

import torch
from torch import Tensor

from ..numerics.compare import compare_values
from ..numerics.locations import place
from ..numerics.precision import ALL, NONE
from ..numerics.sharding import Sharding
from ..spec.slot import GRAD_OUT
from .check import Check
from .finding import Finding, WrongValues
from .trial import Trial

_DEPENDS = 30  # sigmas by which a result moves when the element does


@dataclasses.dataclass(frozen=True)
class Swallowed:
    """Elements that depend on the NaN, and are finite."""

    sharding: Sharding
    name: str
    finite: Tensor

    def __str__(self) -> str:
        return f"{self.name} is finite on {place(self.sharding, self.name, self.finite)}, which depend on it"


def run(trial: Trial) -> Finding | None:
    op, oracle, rng = trial.op, trial.oracle, random.Random(trial.case.seed)
    names = [name for name, slot in op.inputs.items() if slot.differentiable and not slot.keyword]
    source = rng.choice([*names, GRAD_OUT] if trial.declaration.backward else names)
    index = tuple(rng.randrange(size) for size in oracle.inputs[source].shape)
    moved, with_nan = oracle.inputs[source].clone(), oracle.inputs[source].clone()
    moved[index], with_nan[index] = 2 * moved[index].abs() + 1, math.nan
    expected, after_move = oracle.expected(NONE), oracle.compute(NONE, **{source: moved})
    when = f"with one NaN at {source}{list(index)}"

    for name, got in trial.run_on({**oracle.inputs, source: with_nan}).items():
        shift = (after_move[name].value - expected[name].value).abs()
        swallowed = (shift > _DEPENDS * (expected[name].sigma + after_move[name].sigma)).cpu() & got.isfinite()
        if swallowed.any() and not op.may_hide_nan(trial.case, source, name):
            cause = "the kernel swallows NaN, so a diverged run would go unnoticed"
            return Finding(
                "nan", trial.case, Swallowed(oracle.sharding, name, swallowed), output=name, when=when, cause=cause
            )
        near = _related(trial, source, index, name, got.shape).to(shift.device)
        loose = oracle.expected(ALL)[name]
        elsewhere = dataclasses.replace(loose, sigma=loose.sigma.masked_fill(near, math.inf))
        if trial.comparable and (mismatch := compare_values(name, got, elsewhere)):
            apart = " or a ".join(op.axis_words[axes[0]][0] for axes in reversed(op.independent_axes))
            cause = f"NaN spreads to a {apart} that does not depend on it"
            return Finding("nan", trial.case, WrongValues(oracle.sharding, [mismatch]), "nonfinite", name, when, cause)
    return None


def _related(trial: Trial, source: str, index: tuple[int, ...], name: str, shape: torch.Size) -> Tensor:
    """The elements of a result that share a head and a batch entry with the NaN. Correct kernels spread it there."""
    related, sizes = torch.ones(shape, dtype=torch.bool), trial.op.extents(trial.case)
    for axes in trial.op.independent_axes:
        groups = min(sizes[size] for size in axes)
        own = [i * groups // sizes[size] for i, size in zip(index, trial.op.slot(source).axes) if size in axes]
        for axis, size in enumerate(trial.op.slot(name).axes):
            if own and size in axes and shape[axis] == sizes[size]:
                same = torch.arange(shape[axis]) * groups // shape[axis] == own[0]
                related &= same.view([-1 if other == axis else 1 for other in range(len(shape))])
    return related


def why_not(trial: Trial) -> str | None:
    if option := trial.op.random_option(trial.case):
        return f"under {option}, a term that is left out may or may not pass NaN on"
    if not trial.op.gradients:
        return "the op's outputs have no way to show NaN"
    return None if trial.space.unusual else "NaN inputs are unusual, so only `fuzz` tries them"


CHECK = Check(
    "nan",
    "one NaN reaches what depends on it, and no other head (fuzz only)",
    run,
    why_not,
    takes_turns=True,
    unusual_input="NaN in an input",
)

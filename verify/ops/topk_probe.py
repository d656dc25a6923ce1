"""Causes of a wrong set of keys that no mix-up explains."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ..compare import Mismatch

if TYPE_CHECKING:
    from ..trial import Trial

_CROWD = 32  # candidates in one bucket


def spare_slots(trial: "Trial", mismatch: Mismatch) -> tuple[str, str] | None:
    """Whether the kernel has all of a short row's candidates, and is wrong only in what it pads them with."""
    if mismatch.output != "indices":
        return None
    expected = trial.oracle.expected(frozenset())["indices"].value.cpu()[mismatch.index[:-1]]
    chosen = trial.run_on(trial.oracle.inputs)["indices"].cpu()[mismatch.index[:-1]]
    if (expected < 0).any() and torch.isin(expected[expected >= 0], chosen).all():
        return "a row with fewer candidates than slots has them all, but its spare slots are not marked as empty", ""
    return None


def probe(trial: "Trial", mismatch: Mismatch) -> tuple[str, str] | None:
    """For `topk`: tries the same order of keys, with scores that are distinct and far apart."""
    if story := spare_slots(trial, mismatch):
        return story
    inputs, (row, _) = trial.oracle.inputs, mismatch.index
    spread = _spread(inputs["scores"])
    results = trial.run_on({**inputs, "scores": spread})
    scores = inputs["scores"][row, inputs["starts"][row] : inputs["ends"][row]]
    if not len(scores) or trial.oracle.mismatches(results, trial.oracle.compute(scores=spread)):
        return None
    last = scores.topk(min(trial.case.topk, len(scores))).values[-1]
    tied, near = int((scores == last).sum()), int(((scores - last).abs() <= last.abs() / 4).sum())
    same_order = "it is right when the same order is spread over distinct scores"
    if near > max(_CROWD, 2 * tied):
        crowd = f"{near:,} candidates lie within a quarter of the last score to choose"
        return f"{same_order}, but here {crowd}: a bucket of the selection overflows, or is not refined", ""
    if tied > 1:
        return f"{same_order}, but here {tied:,} candidates tie with the last score to choose: ties are mishandled", ""
    return None


def _spread(scores: Tensor) -> Tensor:
    """Evenly over float16's exponents, of both signs."""
    place = (scores.argsort(stable=True).argsort().double() + 0.75) / scores.shape[1] * 2 - 1
    return (place.sign() * 2 ** (28 * place.abs() - 13)).float()

"""Whether the ranks' partial results are merged by their lse.

Raising the scores of some keys moves weight to them by a known factor. A kernel that gets that factor right for keys
within every rank's share, and wrong for whole shares, is wrong in its merge.
"""

import math

import torch
from torch import Tensor

from ...checks.trial import Trial
from ...numerics.precision import NONE
from ...spec.mismatch import Mismatch
from ...spec.op import Hypothesis
from .visibility import all_visible, zero_scores

_RISE = 2.0  # of a score
_TOLERANCE = 0.05  # of a response, whose weights are rounded to 16 bits


def wrong_merge(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    if trial.case.ranks == 1 or mismatch.output != "out" or not _only_where_ranks_meet(trial, mismatch):
        return None
    trial = trial.on_usual_sizes() or trial  # a shrunk case may leave each rank one key
    case, owners = trial.case, trial.oracle.sharding.owners
    if not case.scale or case.value_dim < 2 or len(owners) != case.kv_len:
        return None
    every_other = torch.zeros(case.kv_len, dtype=torch.bool)
    for rank in range(case.ranks):
        every_other[(owners == rank).nonzero()[::2, 0]] = True
    # The median, as a mask that cuts a share short leaves it unequal numbers of raised and other keys.
    if (within := _responses(trial, every_other)) is None or abs(within.median() - 1) > 2 * _TOLERANCE:
        return None
    for first in range(1, min(case.ranks, 8)):  # under Ulysses several ranks' keys make one block
        if (between := _responses(trial, owners < first)) is None:
            continue
        if (between.abs() < _TOLERANCE).all():
            return Hypothesis(
                "partial results are merged without their lse, as if it were constant",
                seen="the weight of a rank's keys does not follow their scores",
            )
        factor = float(between.median())
        meanings = {
            1 / math.log(2): "lse in base 2 is merged with exp",
            math.log(2): "lse in base e is merged with exp2",
        }
        for value, cause in meanings.items():
            if ((between - value).abs() < _TOLERANCE).all():
                return Hypothesis(cause, seen=f"a difference between ranks' scores counts {factor:.2g} times")
    return None


def _only_where_ranks_meet(trial: Trial, mismatch: Mismatch) -> bool:
    """Whether every wrong query sees keys of several ranks."""
    owners = trial.oracle.sharding.owners
    if mismatch.wrong is None or not mismatch.finite or len(owners) != trial.case.kv_len:
        return False
    wrong = mismatch.wrong.any(-1).any(-1).view(-1, trial.case.q_len).any(0)
    visible = all_visible(trial.oracle)[:, :, wrong].any(0).any(0)
    ranks_seen = torch.stack([visible[:, owners == rank].any(1) for rank in range(trial.case.ranks)]).sum(0)
    return bool((ranks_seen > 1).all())


def _responses(trial: Trial, raised: Tensor) -> Tensor | None:
    """For each query, how far the log odds of the `raised` keys move, as a multiple of how far they should."""
    inputs, moves = zero_scores(trial.oracle.inputs), []
    inputs["q"][..., 0] = 1
    inputs["v"][..., 0], inputs["v"][..., 1] = raised[:, None], ~raised[:, None]
    for rise in (0, _RISE):
        inputs["k"][..., 0] = raised[:, None] * rise / trial.case.scale
        got, right = trial.run_on(inputs, backward=False)["out"], trial.oracle.compute(NONE, **inputs)["out"].value
        weights = torch.stack([x[..., :2].cpu().double() for x in (got, right)])
        moves.append(weights[..., 0].log() - weights[..., 1].log())
    got, right = moves[1] - moves[0]
    telling = right.isfinite() & (right > _RISE / 4)
    return got[telling] / right[telling] if telling.any() and got[telling].isfinite().all() else None

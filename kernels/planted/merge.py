"""Faults of the merge of attention results, and correct kernels in several styles."""

import functools

import torch
from torch import Tensor

from ..declared.merge import declare, fused_merge
from ..merge import FusedMerge, Parts
from .catalogue import CORRECT, plant
from .maths import EMPTY, RANGE

_plant = functools.partial(plant, using=declare)


def _as_an_update(p: Parts) -> Tensor:
    """The form that rings use: the first part is moved towards the second."""
    empty, a, b = p.lse_a.isinf() & p.lse_b.isinf(), p.out_a.float(), p.out_b.float()
    share = (p.lse_b - p.lse_a).masked_fill(empty, 0).sigmoid().T[..., None]
    return (a - share * (a - b)).masked_fill(empty.T[..., None], 0).to(p.out_a.dtype)


CORRECT |= {"fused_merge": fused_merge, "correct_merge_update": declare(_as_an_update)}


@_plant(EMPTY)
class MergeOfTwoEmptyRows(FusedMerge):
    """Where neither part saw a key, -inf is subtracted from -inf."""

    def shift(self, p: Parts) -> Tensor:
        return p.lse_a.maximum(p.lse_b)


@_plant(RANGE)
class MergeWithoutMaximum(FusedMerge):
    """The weights are exp(lse) as it is, which overflows."""

    def shift(self, p: Parts) -> Tensor:
        return torch.zeros_like(p.lse_a)

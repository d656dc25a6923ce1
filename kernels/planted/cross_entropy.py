"""Faults of cross-entropy, and correct kernels in several styles."""

import functools

import torch
from torch import Tensor

from ..cross_entropy import Logits, OnlineCrossEntropy
from ..declared.cross_entropy import declare, declare_by_token, online_cross_entropy, online_token_cross_entropy
from .catalogue import CORRECT, plant
from .maths import OPTION, TAILS

_plant = functools.partial(plant, using=declare)


def _by_torch(p: Logits) -> Tensor:
    x = p.softcap * torch.tanh(p.logits.float() / p.softcap) if p.softcap else p.logits.float()
    return torch.nn.functional.cross_entropy(
        x, p.labels, ignore_index=p.ignore_index, reduction=p.reduction, label_smoothing=p.label_smoothing
    )


CORRECT |= {
    "online_cross_entropy": online_cross_entropy,
    "online_token_cross_entropy": online_token_cross_entropy,
    "correct_cross_entropy_torch": declare(_by_torch),
}


@_plant(OPTION)
class CrossEntropyMeanCountsIgnored(OnlineCrossEntropy):
    """The mean is over all tokens, the ignored ones included."""

    def weights(self, p: Logits) -> Tensor:
        return (p.labels != p.ignore_index).float() / (len(p.labels) if p.reduction == "mean" else 1)


@_plant(OPTION, using=declare_by_token)
class CrossEntropyCapHasNoSlope(OnlineCrossEntropy):
    """The backward leaves out the derivative of the soft cap."""

    def through_cap(self, p: Logits, x: Tensor, grad: Tensor) -> Tensor:
        return grad


@_plant(TAILS)
class CrossEntropySumNotRescaled(OnlineCrossEntropy):
    """When a later block of logits raises the maximum, the sum so far is not scaled down."""

    def rescaled(self, total: Tensor, top: Tensor, new_top: Tensor) -> Tensor:
        return total

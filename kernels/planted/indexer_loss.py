"""Faults in the indexer's loss, and correct losses."""

import math

import torch
from torch import Tensor

from .. import indexer_styles as styles
from ..declared.indexer import declare_loss, torch_indexer_loss
from ..indexer_loss import IndexerLoss, LossProblem
from .catalogue import CORRECT, plant
from .maths import EMPTY, OPTION, PRECISION
from .state import RACES

Gradients = tuple[Tensor, Tensor, Tensor]

CORRECT |= {
    "torch_indexer_loss": torch_indexer_loss,
    "correct_loss_autograd": declare_loss(styles.AutogradLoss()),
    "correct_loss_scaled_later": declare_loss(styles.ScaledLater()),
    "correct_loss_narrow_atomics": declare_loss(styles.NarrowAtomics(), rounds=["running"]),
    "correct_loss_scaled_q": declare_loss(styles.ScaledQLoss(), rounds=["scaled_q"]),
    "correct_loss_tf32": declare_loss(styles.Tf32Loss(), rounds=["tf32"]),
    "correct_loss_eager": declare_loss(styles.EagerLoss(), rounds=["scaled_q", "scores"]),
}


@plant(OPTION, r"NotImplementedError.*unfused", using=declare_loss)
class LossBackendWithoutBackward(IndexerLoss):
    """Validation accepts the back end `unfused`, and its first backward raises."""

    backend = "unfused"

    def backward(self, p: LossProblem, grad: Tensor) -> Gradients:
        if self.backend not in ("cudnn", "tilelang"):
            raise NotImplementedError(f"no backward for the back end {self.backend!r}")
        return super().backward(p, grad)


@plant(OPTION, r"rows that loss_mask leaves out are counted in N", using=declare_loss)
class LossCountsPadding(IndexerLoss):
    """N is the number of rows, padding included."""

    def count(self, p: LossProblem) -> int | Tensor:
        return super().count(p.but(loss_mask=None))


@plant(EMPTY, r"empty rows are left out of N", using=declare_loss)
class LossSkipsEmptyRows(IndexerLoss):
    """N counts only the rows that have a key."""

    def count(self, p: LossProblem) -> Tensor:
        return self.valid(p, slice(None)).any(-1).sum().clamp(min=1)


@plant(EMPTY, r"-1 is read as the first key", using=declare_loss)
class LossReadsEmptySlots(IndexerLoss):
    """Index -1 is clamped to 0 and never masked."""

    def valid(self, p: LossProblem, rows: slice) -> Tensor:
        return super().valid(p.but(indices=p.indices.clamp(min=0)), rows)


@plant(EMPTY, r"rows with no key.* are mishandled", using=declare_loss)
class LossOfEmptyRowIsNan(IndexerLoss):
    """The softmax of a row with no key divides 0 by 0."""

    def probabilities(self, p: LossProblem, scores: Tensor, valid: Tensor) -> Tensor:
        return scores.masked_fill(~valid, -math.inf).softmax(-1)


@plant(OPTION, r"the backward mishandles relu", using=declare_loss)
class LossBackwardForgetsRelu(IndexerLoss):
    """Gradients pass through products that relu cut off."""

    def passes(self, products: Tensor) -> Tensor:
        return torch.ones_like(products)


@plant(OPTION, r"the incoming gradient is ignored", using=declare_loss)
class LossScaleIgnored(IndexerLoss):
    """The gradients are not multiplied by the main loss's scale."""

    def backward(self, p: LossProblem, grad: Tensor) -> Gradients:
        return super().backward(p, torch.ones_like(grad))


@plant(OPTION, r"dk is exactly .* the value of scale", using=declare_loss)
class LossDkScaledTwice(IndexerLoss):
    """The scale is in the products' gradient, and is applied to dk again."""

    def scatter(self, p: LossProblem, dk: Tensor, addresses: Tensor, by_slot: Tensor) -> None:
        super().scatter(p, dk, addresses, by_slot * p.scale)


@plant(PRECISION, r"a scale that is 1.01x", using=declare_loss, dtypes=["bfloat16"])
class LossScaleOnePercentOff(IndexerLoss):
    """The products are 1% too large, which 16-bit scores could pass for."""

    def __call__(self, problem: LossProblem) -> Tensor:
        return super().__call__(problem.but(scale=problem.scale * 1.01))


@plant(RACES, r"queries overwrite each other's dk", using=declare_loss)
class LossDkOverwritten(IndexerLoss):
    """Queries that chose the same key store to its dk instead of adding."""

    def scatter(self, p: LossProblem, dk: Tensor, addresses: Tensor, by_slot: Tensor) -> None:
        dk[addresses] += by_slot


@plant(RACES, r"dk is not deterministic: the terms of a sum", using=declare_loss, deterministic=True)
class LossDkByAtomics(IndexerLoss):
    """dk is summed in whatever order the queries finish."""

    def scatter(self, p: LossProblem, dk: Tensor, addresses: Tensor, by_slot: Tensor) -> None:
        order = torch.randperm(len(addresses))
        super().scatter(p, dk, addresses[order], by_slot[order])

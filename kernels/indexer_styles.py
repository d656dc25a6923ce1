"""Correct indexers and losses that round in other places, as real kernels do."""

import math

import torch
from torch import Tensor

from .indexer import Indexer, IndexerProblem
from .indexer_loss import EPS, IndexerLoss, LossProblem
from .styles import tf32_matmul


class Tf32Indexer(Indexer):
    matmul = staticmethod(tf32_matmul)


class EagerIndexer(Indexer):
    """Computes on whole tensors, in the input's dtype."""

    def scores(self, p: IndexerProblem) -> Tensor:
        products = torch.einsum("bshd,btd->bsht", p.q * p.scale, p.k)
        return (products.relu() * p.w[..., None].to(p.q.dtype)).sum(2).float()


class HeadByHeadIndexer(Indexer):
    """Adds the heads one after another, not by a matrix product."""

    def over_heads(self, p: IndexerProblem, products: Tensor) -> Tensor:
        return (self.activate(products) * p.w[..., None]).cumsum(2)[:, :, -1]


class Tf32Loss(IndexerLoss):
    matmul = staticmethod(tf32_matmul)


class ScaledQLoss(IndexerLoss):
    """Rounds q after scaling it. That changes the sign of a few products, and with it relu's slope."""

    def products(self, p: LossProblem, q: Tensor, keys: Tensor) -> Tensor:
        return p.rounded(q * p.scale) @ keys.mT


class ScaledLater(IndexerLoss):
    """Finishes the gradients first and then multiplies them by the incoming one, as a loss scaler does."""

    def backward(self, p: LossProblem, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dq, dk, dw = super().backward(p, torch.ones_like(grad))
        return (dq * grad).to(dq.dtype), (dk * grad).to(dk.dtype), dw * grad


class NarrowAtomics(IndexerLoss):
    """Each query adds to dk in the input's dtype."""

    def scatter(self, p: LossProblem, dk: Tensor, addresses: Tensor, by_slot: Tensor) -> None:
        slots = p.indices.shape[2]
        for keys, terms in zip(addresses.split(slots), by_slot.split(slots)):
            dk[keys] = p.rounded(dk.index_add_(0, keys, p.rounded(terms))[keys])


class AutogradLoss(IndexerLoss):
    """Scores all keys in float32, and leaves the backward to autograd.

    So its gradient includes the logarithm's epsilon, and relu's slope at 0 is 1.
    """

    def dense_scores(self, p: LossProblem) -> Tensor:
        products = torch.einsum("bshd,btd->bsht", p.q.float(), p.k.float()) * p.scale
        return (products.clamp(min=0) * p.w[..., None]).sum(2)

    def __call__(self, problem: LossProblem) -> Tensor:
        p, valid = problem, self.valid(problem, slice(None))
        scores = self.dense_scores(p).gather(-1, p.indices.clamp(min=0).long())
        scores = scores.masked_fill(~valid, -math.inf).masked_fill(~valid.any(-1, keepdim=True), 0)
        target = p.target * valid
        return (target * ((target + EPS).log() - (scores.softmax(-1) + EPS).log())).sum() * p.coeff / self.count(p)


class EagerLoss(AutogradLoss):
    """`AutogradLoss` with the scores computed in the input's dtype."""

    def dense_scores(self, p: LossProblem) -> Tensor:
        return EagerIndexer().scores(IndexerProblem(p.q, p.k, p.w, p.indices.shape[2], p.scale))

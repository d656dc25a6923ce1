"""Correct attention that rounds in more places than it needs to, as real kernels do."""

import math

import torch
from torch import Tensor

from .tiled import Problem, Tiled


class ScaledQ(Tiled):
    """Rounds q after scaling it."""

    def scaled_products(self, p: Problem, q: Tensor, k: Tensor) -> Tensor:
        return p.rounded(q * p.scale) @ k.mT


class NarrowScores(Tiled):
    """Rounds the scores to the input's dtype."""

    def scaled_products(self, p: Problem, q: Tensor, k: Tensor) -> Tensor:
        return p.rounded(super().scaled_products(p, q, k))


class CoarseExp(Tiled):
    """Rounds each exponential to the input's dtype."""

    def exp(self, p: Problem, x: Tensor) -> Tensor:
        return p.rounded(x.exp())


class PerHeadPartials(Tiled):
    """Rounds each query head's dK and dV before it adds those of a GQA group."""

    def over_heads(self, p: Problem, gradient: Tensor) -> Tensor:
        return super().over_heads(p, p.rounded(gradient))


class NarrowAccumulator(Tiled):
    """Rounds the running sums of out and dQ after every tile."""

    tile = 32

    def carry(self, p: Problem, running_sum: Tensor) -> Tensor:
        return p.rounded(running_sum)


class NarrowLse(Tiled):
    """Saves lse in the input's dtype."""

    def keep_lse(self, p: Problem, lse: Tensor) -> Tensor:
        return p.rounded(lse)


def tf32_matmul(a: Tensor, b: Tensor) -> Tensor:
    """Multiplies as tensor cores do, which ignore the low 13 bits of a float32 operand."""
    a, b = ((x.contiguous().view(torch.int32) & -(2**13)).view(torch.float32) for x in (a, b))
    return a @ b


class Tf32(Tiled):
    product = staticmethod(tf32_matmul)


class Eager(Tiled):
    """Attention as a model would write it: whole tensors in the input's dtype, and autograd."""

    def __call__(self, problem: Problem) -> tuple[Tensor, Tensor]:
        p, group = problem, problem.q.shape[2] // problem.k.shape[2]
        q, k, v = (x.transpose(1, 2) for x in (p.q, p.k.repeat_interleave(group, 2), p.v.repeat_interleave(group, 2)))
        s = (q * p.scale) @ k.mT
        s = p.softcap * (s / p.softcap).tanh() if p.softcap else s
        s = s if p.bias is None else s + p.bias
        s = s.masked_fill(~self.visible(p, slice(0, k.shape[2]), backward=False), -math.inf)
        if p.sinks is not None:
            s = torch.cat([s, p.sinks.to(s.dtype).view(-1, 1, 1).expand(*s.shape[:3], 1)], -1)
        empty = s.isneginf().all(-1, keepdim=True)
        weights = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        return (weights[..., : k.shape[2]] @ v).transpose(1, 2), s.detach().float().logsumexp(-1)

"""Attention with dropout, as a fused kernel does it: the pattern is drawn again in the backward, from a saved seed."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...verify import kernel
from ..declared.sdpa import sdpa_dropout
from .catalogue import CORRECT, plant

DROPOUT = "dropout"


class Dropping:
    """Draws the dropout pattern. Each step is a method, so that a fault can change one."""

    def seed(self) -> int:
        return int(torch.randint(2**62, ()))

    def uniform(self, shape: torch.Size, seed: int, backward: bool) -> Tensor:
        return torch.rand(shape, generator=torch.Generator().manual_seed(seed))

    def factors(self, shape: torch.Size, rate: float, seed: int, backward: bool) -> Tensor:
        """Returns what each weight is multiplied by: 0 if it is dropped, else 1 / (1 - rate)."""
        return (self.uniform(shape, seed, backward) >= rate) / (1 - rate)


class _Drop(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, how: Dropping, rate: float) -> Tensor:
        ctx.factors = functools.partial(how.factors, weights.shape, rate, how.seed())
        return weights * ctx.factors(backward=False).to(weights.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return grad * ctx.factors(backward=True).to(grad.device), None, None


def declare_dropping(how: Dropping) -> Callable[..., Any]:
    """Declares plain attention whose dropout pattern comes from `how`."""

    @kernel("attention", layout="bhsd", causal_align="top_left")
    def dropping(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, dropout: float = 0.0) -> Tensor:
        keys, values = (x.float().repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
        scores = q.float() @ keys.mT * scale
        future = torch.ones_like(scores, dtype=torch.bool).triu(1) & causal
        weights = scores.masked_fill(future, -math.inf).softmax(-1)
        return ((_Drop.apply(weights, how, dropout) if dropout else weights) @ values).to(q.dtype)

    return dropping


CORRECT |= {"sdpa_dropout": sdpa_dropout, "correct_dropout": declare_dropping(Dropping())}
dropping = functools.partial(plant, DROPOUT, using=declare_dropping)


@dropping(r"the backward drops other weights")
class BackwardDrawsAnotherPattern(Dropping):
    """The backward does not restore the generator's offset."""

    def uniform(self, shape: torch.Size, seed: int, backward: bool) -> Tensor:
        return super().uniform(shape, seed + backward, backward)


@dropping(r"weights are dropped, but dropout=")
class KeepRateTakenForDropRate(Dropping):
    """Weights are kept with the probability with which they should be dropped."""

    def factors(self, shape: torch.Size, rate: float, seed: int, backward: bool) -> Tensor:
        return (self.uniform(shape, seed, backward) < rate) / (1 - rate)


@dropping(r"1 - dropout")
class KeptWeightsNotRescaled(Dropping):
    """What is kept is not divided by 1 - dropout."""

    def factors(self, shape: torch.Size, rate: float, seed: int, backward: bool) -> Tensor:
        return super().factors(shape, rate, seed, backward) * (1 - rate)


@dropping(r"repeats in heads")
class HeadsShareOnePattern(Dropping):
    """The random offset leaves out the head."""

    def uniform(self, shape: torch.Size, seed: int, backward: bool) -> Tensor:
        return super().uniform(shape, seed, backward)[:, :1].expand(shape)


@dropping(r"repeats under another seed")
class SeedCompiledIn(Dropping):
    """Every call drops the same weights."""

    def seed(self) -> int:
        return 0

"""Ring attention with a prefix that every rank holds, as the text before an image's patches is, and its faults."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...verify import kernel
from ..cp.collectives import ring_shift, size_and_rank
from .catalogue import CORRECT, plant
from .maths import OFFSETS


def with_prefix(cu_seqlens: Tensor, ranks: int, rank: int) -> Tensor:
    """Gives about a third of the tokens to every rank, and an equal part of the rest to each."""
    total = int(cu_seqlens[-1])
    each = -(-2 * total // (3 * ranks)) if total > 2 * ranks else 1
    prefix = total - each * ranks
    return torch.cat([torch.arange(prefix), prefix + rank * each + torch.arange(each)])


class _Shift(torch.autograd.Function):
    """One step round the ring. Its backward is one step the other way."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any) -> Tensor:
        ctx.group = group
        return ring_shift([x], group, *size_and_rank(group)).wait()[0]

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        ranks, rank = size_and_rank(ctx.group)
        for _ in range(ranks - 1):
            (gradient,) = ring_shift([gradient], ctx.group, ranks, rank).wait()
        return gradient, None


class PrefixRing:
    """Each rank's own keys go round the ring, and those of the prefix stay where they are. Never causal."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, prefix: int, group: Any, scale: float) -> Tensor:
        kv = torch.cat([k, v], -1).float()
        seen = torch.cat([kv[:, :prefix], *self.blocks(kv, prefix, group)], 1)
        keys, values = seen.repeat_interleave(q.shape[2] // k.shape[2], 2).split([k.shape[-1], v.shape[-1]], -1)
        weights = (torch.einsum("bqhd,bkhd->bhqk", q.float(), keys) * scale).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights, values).to(q.dtype)

    def blocks(self, kv: Tensor, prefix: int, group: Any) -> list[Tensor]:
        """The keys and values past the prefix, of each rank."""
        blocks = [kv[:, prefix:]]
        for _ in range(size_and_rank(group)[0] - 1):
            blocks.append(_Shift.apply(blocks[-1], group))
        return blocks


def _declare(implementation: PrefixRing, **keywords: Any) -> Callable[..., Any]:
    @kernel("attention", partition=with_prefix, **keywords)
    def prefix_ring(q: Tensor, k: Tensor, v: Tensor, *, group: Any, shared_tokens: Tensor, scale: float) -> Tensor:
        return implementation(q, k, v, int(shared_tokens.sum()), group, scale)

    return prefix_ring


CORRECT["correct_prefix_ring"] = _declare(PrefixRing())


@plant(OFFSETS, r"does not depend on the other ranks' tokens.*does not see key", using=_declare)
class PrefixPathSkipsTheRing(PrefixRing):
    """With a prefix on every rank, the keys never go round the ring."""

    def blocks(self, kv: Tensor, prefix: int, group: Any) -> list[Tensor]:
        return [kv[:, prefix:]] if prefix else super().blocks(kv, prefix, group)


@plant(OFFSETS, r"counts keys? [\d.]+ twice", using=_declare)
class PrefixGoesRoundTheRing(PrefixRing):
    """The prefix goes round the ring with each rank's own keys, and so counts once for each rank."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, prefix: int, group: Any, scale: float) -> Tensor:
        return super().__call__(q, k, v, 0, group, scale)

"""Faults of context parallelism."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...verify import kernel
from ..allgather import AllGatherAttention, Metadata
from .catalogue import plant
from .maths import OFFSETS, RANGE
from .memory import BREAKDOWNS
from .ring import Layout, Ring, declare_ring
from .state import HISTORY, RACES

GRADIENTS = "distributed gradients"


def _declare_allgather(implementation: AllGatherAttention, **keywords: Any) -> Callable[..., Any]:
    @kernel("varlen_attention", options={"causal": [True]}, **{"partition": "zigzag", **keywords})
    def allgather(
        q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *, group: Any, scale: float
    ) -> Tensor:
        return implementation(q, k, v, cu_seqlens_q, group=group, scale=scale)

    return allgather


@plant(GRADIENTS, r"in the backward \(d[kv]\), query \d+ does not see key", using=_declare_allgather)
class PrefixesCopiedNotAdded(AllGatherAttention):
    """Overlapping KV prefixes are copied into dK and dV, not added."""

    def scatter(self, gathered: Tensor, rows: Tensor, gradients: Tensor) -> None:
        gathered.index_copy_(0, rows, gradients)


@plant(GRADIENTS, r"dk is exactly 2x too small: the number of ranks", using=_declare_allgather)
class GradientsAveragedOverRanks(AllGatherAttention):
    """dK and dV are averaged over the ranks, not summed."""

    def reduce(self, gathered: Tensor, group: Any) -> Tensor:
        return super().reduce(gathered, group) / dist.get_world_size(group)


@plant(HISTORY, r"cached by a tensor's identity", using=_declare_allgather)
class MetadataCachedByIdentity(AllGatherAttention):
    """Partition metadata is cached on the identity of cu_seqlens."""

    def __init__(self) -> None:
        self.cache: dict[int, tuple[Tensor, Metadata]] = {}

    def metadata(self, cu_seqlens: Tensor, group: Any, device: torch.device) -> Metadata:
        return self.cache.setdefault(id(cu_seqlens), (cu_seqlens, super().metadata(cu_seqlens, group, device)))[1]


def _flooring_zigzag(cu_seqlens: Tensor, ranks: int, rank: int) -> list[int]:
    tokens: list[int] = []
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        size = (end - start) // (2 * ranks)
        for chunk in (rank, 2 * ranks - 1 - rank):
            tokens += range(start + chunk * size, start + (chunk + 1) * size)
    return tokens


@plant(
    OFFSETS, r"loses (every )?token", using=_declare_allgather, partition=_flooring_zigzag, pad_multiple=lambda ranks: 1
)
class RemainderTokensLost(AllGatherAttention):
    """Documents are not padded, and the split drops what does not divide by 2 x ranks."""


@plant(OFFSETS, r"query \d+ (also sees|does not see) key|keys that do not exist", using=declare_ring)
class PaddingTakenAsSpreadEvenly(Ring):
    """Every rank is taken to hold an equal part of the padding, which all sits at the end."""

    def real_keys(self, ring: Layout, owner: int) -> int:
        return -(-ring.real // ring.ranks)


@plant(OFFSETS, r"global rank", using=declare_ring)
class ChunksChosenByGlobalRank(Ring):
    """A rank finds its place in the sequence by its global rank, not its rank in the group."""

    def position(self, ring: Layout) -> int:
        return dist.get_rank() % ring.ranks


@plant(RACES, r"before wait\(\)", using=declare_ring)
class ReadBeforeItArrives(Ring):
    """A block is read before the wait for it."""

    def collect(self, arriving: Tensor, sending: Any, receiving: Any) -> Tensor:
        sending.wait()
        early = arriving.clone()
        receiving.wait()
        return early


@plant(RANGE, using=declare_ring)
class MergeOverflows(Ring):
    """The merge exponentiates a difference of lse, which overflows when one rank's keys lead by 90."""

    def merge(self, out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
        ratio = (part_lse - lse).exp()
        merged = (out + ratio * part) / (1 + ratio), lse + ratio.log1p()
        safe = super().merge(out, lse, part, part_lse)
        return tuple(x.where(lse.isfinite(), y) for x, y in zip(merged, safe))  # type: ignore[return-value]


@plant(GRADIENTS, using=declare_ring)
class BackwardKeepsTheLocalBlock(Ring):
    """Every ring step of the backward uses the local K and V."""

    def block_for_backward(self, local: Tensor, visiting: Tensor) -> Tensor:
        return local


class ReducedRing(Ring):
    """Returns dK and dV to their owners with one all-reduce, not round the ring."""

    def backward(
        self, ring: Layout, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad: Tensor
    ) -> tuple[Tensor, ...]:
        dq, dk, dv = super().backward(ring, q, k, v, out, lse, grad)
        slots = dk.new_zeros(ring.ranks, *dk.shape)
        slots[ring.rank] = dk
        if self.joins_the_reduction(ring):
            dist.all_reduce(slots, group=ring.group)
        return dq, slots[ring.rank], dv

    def joins_the_reduction(self, ring: Layout) -> bool:
        return True


@plant(BREAKDOWNS, r"in all_reduce #1 .*(has|have) returned", using=declare_ring)
class IdleRankSkipsACollective(ReducedRing):
    """A rank that holds only padding skips a collective of the backward."""

    def joins_the_reduction(self, ring: Layout) -> bool:
        return self.real_keys(ring, ring.rank) > 0

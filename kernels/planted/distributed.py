"""Faults of context parallelism."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...verify import kernel
from ..cp.algorithm import Block, Job, Queries, Rows
from ..cp.allgather import AllGather
from ..cp.collectives import Transfer
from ..cp.ring import MaskedRing
from ..cp.sparse import SharedLoss
from ..indexer_loss import LossProblem
from .catalogue import plant
from .maths import OFFSETS, RANGE
from .memory import CRASHES
from .ring import declare_ring
from .state import HISTORY, RACES

GRADIENTS = "distributed gradients"


def _declare_allgather(implementation: AllGather, **keywords: Any) -> Callable[..., Any]:
    @kernel("varlen_attention", options={"causal": [True]}, **{"partition": "zigzag", **keywords})
    def allgather(
        q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *, group: Any, scale: float
    ) -> Tensor:
        return implementation.packed(q, k, v, cu_seqlens_q, group, scale)[0]

    return allgather


@plant(GRADIENTS, r"in the backward \(d[kv]\), query \d+ does not see key", using=_declare_allgather)
class PrefixesCopiedNotAdded(AllGather):
    """Overlapping KV prefixes are copied into dK and dV, not added."""

    def scatter(self, gathered: Tensor, rows: Rows, gradients: Tensor) -> None:
        gathered[:, rows] = gradients.float()


@plant(GRADIENTS, r"dk is exactly 2x too small: the number of ranks", using=_declare_allgather)
class GradientsAveragedOverRanks(AllGather):
    """dK and dV are averaged over the ranks, not summed."""

    def reduce(self, gathered: Tensor, group: Any) -> Tensor:
        return super().reduce(gathered, group) / dist.get_world_size(group)


@plant(HISTORY, r"cached by a tensor's identity", using=_declare_allgather)
class MetadataCachedByIdentity(AllGather):
    """Partition metadata is cached on the identity of cu_seqlens."""

    def __init__(self) -> None:
        self.cache: dict[int, tuple[Tensor, Block]] = {}

    def prefixes(self, cu_seqlens: Tensor, *others: Any) -> Block:
        return self.cache.setdefault(id(cu_seqlens), (cu_seqlens, super().prefixes(cu_seqlens, *others)))[1]


def _flooring_zigzag(cu_seqlens: Tensor, ranks: int, rank: int) -> list[int]:
    """Splits zigzag with each chunk's size rounded down, which loses the remainder."""
    tokens: list[int] = []
    for start, end in itertools.pairwise(cu_seqlens.tolist()):
        size = (end - start) // (2 * ranks)
        for chunk in (rank, 2 * ranks - 1 - rank):
            tokens += range(start + chunk * size, start + (chunk + 1) * size)
    return tokens


@plant(
    OFFSETS, r"loses (every )?token", using=_declare_allgather, partition=_flooring_zigzag, pad_multiple=lambda ranks: 1
)
class RemainderTokensLost(AllGather):
    """Documents are not padded, and the split drops what does not divide by 2 x ranks."""


@plant(OFFSETS, r"query \d+ (also sees|does not see) key|keys that do not exist", using=declare_ring)
class PaddingTakenAsSpreadEvenly(MaskedRing):
    """Every rank is taken to hold an equal part of the padding, which all sits at the end."""

    def real_keys(self, job: Job, owner: int) -> int:
        return -(-job.layout.real // job.ranks)


@plant(OFFSETS, r"global rank", using=declare_ring)
class ChunksChosenByGlobalRank(MaskedRing):
    """A rank finds its position in the sequence by its global rank, not its rank in the group."""

    def position(self, job: Job) -> int:
        return dist.get_rank() % job.ranks


@plant(RACES, r"before wait\(\)", using=declare_ring)
class ReadBeforeItArrives(MaskedRing):
    """A block is read before the wait for it."""

    def collect(self, transfer: Transfer) -> list[Tensor]:
        early = [x.clone() for x in transfer.read()]
        transfer.wait()
        return early


@plant(RANGE, using=declare_ring)
class MergeOverflows(MaskedRing):
    """The merge exponentiates a difference of lse, which overflows when one rank's keys lead by 90."""

    def merge(self, out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
        ratio = (part_lse - lse).float().exp()
        merged = (out + ratio * part) / (1 + ratio), lse + ratio.log1p()
        safe = super().merge(out, lse, part, part_lse)
        return tuple(x.where(lse.isfinite(), y) for x, y in zip(merged, safe))  # type: ignore[return-value]


@plant(RANGE, r"merged without their lse", using=declare_ring)
class MergeByZeroLse(MaskedRing):
    """The local attention gives no lse, so each block is merged as if that were zero."""

    def merge(self, out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
        return super().merge(out, lse, part, torch.zeros_like(part_lse).where(part_lse.isfinite(), part_lse))


@plant(GRADIENTS, using=declare_ring)
class BackwardKeepsTheLocalBlock(MaskedRing):
    """Every ring step of the backward uses the local K and V."""

    def keys_for_backward(self, own: Tensor, visiting: Tensor) -> Tensor:
        return own


@plant(CRASHES, r"in all_reduce #1 .*(has|have) returned", using=declare_ring)
class IdleRankSkipsACollective(MaskedRing):
    """A rank that holds only padding skips a collective of the backward."""

    def backward(self, job: Job, queries: Queries, kv: Tensor) -> tuple[Tensor, Tensor]:
        dq, dkv = super().backward(job, queries, kv)
        slots = dkv.new_zeros(job.ranks, *dkv.shape)
        slots[job.rank] = dkv
        if self.real_keys(job, job.rank) > 0:
            dist.all_reduce(slots, group=job.group)
        return dq, slots[job.rank]


def _declare_loss(implementation: SharedLoss) -> Callable[..., Any]:
    @kernel("indexer_loss", partition="contiguous")
    def loss(
        q: Tensor,
        k: Tensor,
        w: Tensor,
        indices: Tensor,
        target: Tensor,
        *,
        group: Any,
        scale: float,
        coeff: float,
        loss_mask: Tensor | None,
    ) -> Tensor:
        return implementation(LossProblem(q, k, w, indices, target, scale, coeff, loss_mask), group, None, False)

    return loss


@plant(GRADIENTS, r"lacks its CP factor", using=_declare_loss)
class IndexerLossLacksCpFactor(SharedLoss):
    """Each rank divides the indexer's loss by its own number of rows, not by that of all ranks."""

    def count(self, kept: Tensor, group: Any) -> Tensor:
        return kept.sum()

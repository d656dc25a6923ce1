"""Faults of kernels that gather their keys, and correct ones in other rounding styles."""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...fixtures import Case
from ..compressed import CompressedProblem, Keys, Lowered
from ..declared.sparse import declare_compressed, declare_sparse, gathered, torch_compressed_mla, torch_sparse_mla
from ..sparse import Gathered, SparseProblem
from .catalogue import CORRECT, plant
from .maths import EMPTY, OFFSETS, OPTION, PRECISION, TAILS
from .memory import MEMORY, raw_memory

sparse = functools.partial(plant, using=declare_sparse)
compressed = functools.partial(plant, using=declare_compressed)


class NarrowScatter(Gathered):
    """dKV is summed in the input's dtype, as 16-bit atomics do."""

    def scatter(self, p: SparseProblem, dkv: Tensor, slots: Tensor, gradients: Tensor) -> None:
        for total, keys, terms in zip(dkv, slots, gradients):
            total.copy_(total.to(p.q.dtype).index_add_(0, keys[keys >= 0], terms[keys >= 0].to(p.q.dtype)))


class EagerGather(Gathered):
    """Computes on whole tensors in the input's dtype, with autograd."""

    def __call__(self, problem: SparseProblem) -> tuple[Tensor, Tensor]:
        p, slots = problem, self.slots(problem, backward=False)
        keys = p.kv[torch.arange(len(slots), device=slots.device).view(-1, 1, 1), slots]
        s = (p.q * p.scale @ keys.mT).masked_fill(slots[:, :, None] < 0, -math.inf)
        if p.sinks is not None:
            s = torch.cat([s, p.sinks.to(s.dtype)[:, None].expand(*s.shape[:3], 1)], -1)
        empty = s.isneginf().all(-1, keepdim=True)
        weights = s.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
        return weights[..., : keys.shape[2]] @ self.values(p, keys), s.detach().float().logsumexp(-1)


class Budgeted(Gathered):
    """Gathers as many rows at a time as fit `BUDGET`."""

    BUDGET = 2**20

    def row_bytes(self, p: SparseProblem) -> int:
        return len(p.q) * p.indices.shape[2] * 4 * (p.q.shape[2] + p.q.shape[3])

    def blocks(self, p: SparseProblem, backward: bool) -> Iterator[tuple[slice, Tensor]]:
        slots, step = self.slots(p, backward), max(1, self.BUDGET // self.row_bytes(p))
        return ((slice(i, i + step), slots[:, i : i + step]) for i in range(0, slots.shape[1], step))


def gather_budget(case: Case) -> int:
    """Bounds `Budgeted`'s scratch memory: a few copies of a block, and the gradients in float32."""
    row = case.batch * case.topk * 4 * (case.heads + case.head_dim)
    whole = case.batch * (case.q_len * (4 * case.heads * case.head_dim + 8 * case.topk) + case.kv_len * case.head_dim)
    return 6 * max(Budgeted.BUDGET, row) + 4 * whole + 2**16


CORRECT |= {
    "torch_sparse_mla": torch_sparse_mla,
    "torch_compressed_mla": torch_compressed_mla,
    "correct_sparse_scatter": declare_sparse(NarrowScatter(), rounds=["partials", "running"]),
    "correct_sparse_eager": declare_sparse(EagerGather(), rounds=["scaled_q", "scores", "partials", "running"]),
    "correct_sparse_scratch": declare_sparse(Budgeted(), memory=gather_budget),
}


@sparse(MEMORY, r"scratch memory is [\d.]+x its budget", memory=gather_budget)
class SlotBufferForgetsTheBatch(Budgeted):
    """The rows that fit the budget are counted for one batch entry."""

    def row_bytes(self, p: SparseProblem) -> int:
        return super().row_bytes(p) // len(p.q)


@sparse(EMPTY, r"reads out of bounds")
class EmptyIndexUsedAsAddress(Gathered):
    """Index -1 is loaded from the row before `kv`, and hidden only by its zero weight."""

    def gather(self, p: SparseProblem, slots: Tensor) -> Tensor:
        keys = super().gather(p, slots)
        if p.kv.is_contiguous():
            keys[0, slots[0] < 0] = raw_memory(p.kv, -p.kv.shape[-1], p.kv.shape[-1]).float()
        return keys


@sparse(EMPTY, r"a row that sees no key must give 0")
class RowOfEmptySlotsDividesByZero(Gathered):
    """A row of -1 gives 0 / 0."""

    def normalise(self, acc: Tensor, total: Tensor) -> Tensor:
        return acc / total


@sparse(EMPTY, r"only up to its first -1")
class StopsAtTheFirstEmptySlot(Gathered):
    """A -1 in the middle of a row ends it."""

    def slots(self, p: SparseProblem, backward: bool) -> Tensor:
        return super().slots(p, backward).masked_fill((p.indices < 0).cumsum(-1) > 0, -1)


@sparse(EMPTY, r"listed twice counts once")
class DuplicatesCountOnce(Gathered):
    """The indices are turned into a mask."""

    def slots(self, p: SparseProblem, backward: bool) -> Tensor:
        slots = super().slots(p, backward).sort().values
        return slots.masked_fill(slots.diff(prepend=slots[..., :1] - 1) == 0, -1)


@sparse(EMPTY, r"in the backward \(dkv\), query \d+ does not see key")
class ScatterLosesCollisions(Gathered):
    """Slots that list the same key overwrite each other's dKV."""

    def scatter(self, p: SparseProblem, dkv: Tensor, slots: Tensor, gradients: Tensor) -> None:
        for total, keys, terms in zip(dkv, slots, gradients):
            total[keys[keys >= 0]] += terms[keys >= 0]


@sparse(TAILS, r"does not see key|last whole tile")
class LastSlotsOfWideRowsDropped(Gathered):
    """The width is taken to be at most 2,048, so 2,051 loses three slots."""

    def slots(self, p: SparseProblem, backward: bool) -> Tensor:
        return super().slots(p, backward)[..., :2048]


@sparse(TAILS, r"writes out of bounds")
class HeadGroupNotPadded(Gathered):
    """The backward takes heads 16 at a time without padding, so with 8 or 24 the last token's dQ spills."""

    def backward(self, p: SparseProblem, out: Tensor, lse: Tensor, grad_out: Tensor) -> dict[str, Tensor]:
        gradients = super().backward(p, out, lse, grad_out)
        if p.q.shape[2] % 16 == 8:
            raw_memory(gradients["q"], p.q.numel(), 8 * min(p.q.shape[3], 64)).fill_(1)
        return gradients


@sparse(OPTION, r"in the backward, the sink is left out")
class SparseBackwardIgnoresSink(Gathered):
    """The backward normalises with an lse that lacks the sink."""

    def backward(self, p: SparseProblem, out: Tensor, lse: Tensor, grad_out: Tensor) -> dict[str, Tensor]:
        sinkless = p.but(sinks=None)
        return super().backward(p, out, lse, grad_out) | super().backward(sinkless, *self.forward(sinkless), grad_out)


@sparse(OPTION, r"topk_length is off by one")
class TopkLengthInclusive(Gathered):
    """The slot at `topk_length` is used too."""

    def slots(self, p: SparseProblem, backward: bool) -> Tensor:
        return super().slots(p if p.topk_length is None else p.but(topk_length=p.topk_length + 1), backward)


@sparse(OPTION, r"dkv are all exactly zero")
class RopeChannelsGetNoGradient(Gathered):
    """dKV is written only as wide as the values, so the 64 rope channels of 576 stay zero."""

    def per_slot(self, p: SparseProblem, as_key: Tensor, as_value: Tensor) -> Tensor:
        as_key[..., p.value_dim :] = 0
        return super().per_slot(p, as_key, as_value)


@sparse(OFFSETS, r"every batch entry reads the first one's keys")
class BatchOffsetForgotten(Gathered):
    """Indices are local to their batch entry, and are used as global."""

    def gather(self, p: SparseProblem, slots: Tensor) -> Tensor:
        return super().gather(p.but(kv=p.kv[:1].expand_as(p.kv)), slots)


@sparse(PRECISION)
class FixedPointDrownsSmallGradients(Gathered):
    """dKV is summed in integers with one scale for all inputs."""

    def per_slot(self, p: SparseProblem, as_key: Tensor, as_value: Tensor) -> Tensor:
        return (super().per_slot(p, as_key, as_value) * 2**20).round() / 2**20


class Compressed(Lowered):
    def __init__(self) -> None:
        super().__init__(gathered)


@compressed(OFFSETS)
class CompressedKeySeenTooEarly(Compressed):
    """A compressed key counts from the first of its raw keys, not the last."""

    def last_compressed(self, p: CompressedProblem, positions: Tensor, kv_len: int) -> Tensor:
        last = super().last_compressed(p, positions, kv_len)
        return (positions // p.cmp_ratio).clamp(max=kv_len // p.cmp_ratio - 1) if p.cmp_causal else last


@compressed(OFFSETS)
class PagesTakenAsConsecutive(Compressed):
    """Only a document's first entry of the block table is read."""

    def row_of(self, p: CompressedProblem, keys: Keys, document: int, tokens: Tensor) -> Tensor:
        rows = super().row_of(p, keys, document, torch.zeros_like(tokens)) + tokens
        return rows % len(keys.rows)


@compressed(OPTION, r"seqused_kv is ignored")
class UsedLengthIgnored(Compressed):
    """Keys are counted by their storage, not by `seqused_kv`."""

    def document(self, p: CompressedProblem, document: int, queries: slice, kv_len: int) -> Tensor:
        return super().document(p, document, queries, int(p.raw.cu_seqlens.diff()[document]))


@compressed(OPTION, r"not intersected|causal is ignored|window is ignored")
class IndicesOverrideTheWindow(Compressed):
    """A listed key counts even outside the causal range or the window."""

    def raw_range(self, p: CompressedProblem, positions: Tensor, kv_len: int) -> tuple[Tensor, Tensor]:
        if p.raw.indices is None:
            return super().raw_range(p, positions, kv_len)
        return torch.zeros_like(positions), torch.full_like(positions, kv_len - 1)

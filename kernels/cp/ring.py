"""Ring attention: K and V pass from each rank to the next while the local kernel works on the block before."""

import abc
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .algorithm import Algorithm, Block, Job, L, Queries, Rows, add, take
from .arguments import check_inputs, check_share, document_lengths, offsets_of, whole_mask
from .collectives import Transfer, ring_shift, size_and_rank
from .local import Documents, LocalKernel


class Ring(Algorithm[L]):
    """The ring's loop. A subclass says which block to compute at each step."""

    @abc.abstractmethod
    def block(self, job: Job[L], step: int) -> Block | None:
        """Returns what to compute with the keys from `step` ranks back, or None if none of them is visible."""

    def shift(self, job: Job[L], tensors: Sequence[Tensor]) -> Transfer:
        return ring_shift(tensors, job.group, job.ranks, job.rank)

    def collect(self, transfer: Transfer) -> list[Tensor]:
        return transfer.wait()

    def keys_for_backward(self, own: Tensor, visiting: Tensor) -> Tensor:
        return visiting

    def forward(self, job: Job[L], q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = job.empty_result(q)
        for step in range(job.ranks):
            transfer = self.shift(job, [kv]) if step < job.ranks - 1 else None
            if block := self.block(job, step):
                merged = self.merge(take(out, block.rows), take(lse, block.rows), *job.forward(block, q, kv))
                if block.rows is None:
                    out, lse = merged
                else:
                    out[:, block.rows], lse[:, block.rows] = merged
            if transfer:
                (kv,) = self.collect(transfer)
        return out, lse

    def backward(self, job: Job[L], queries: Queries, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Sends K and V round the ring again, and returns dq and dkv.

        A block's gradient follows one step behind it, in the next block's message, so that neither is waited for.
        """
        own, dq, dkv = kv, *(x.new_zeros(x.shape, dtype=torch.float32) for x in (queries.q, kv))
        for step in range(job.ranks):
            outgoing = [kv] if step < job.ranks - 1 else []
            if step > 0:
                outgoing.append(dkv)
            transfer = self.shift(job, outgoing) if outgoing else None
            if block := self.block(job, step):
                part_dq, part_dkv = job.backward(block, queries, self.keys_for_backward(own, kv))
                add(dq, block.rows, part_dq)
            if transfer:
                arrived = self.collect(transfer)
                kv, dkv = arrived[0], arrived[-1] if step else dkv
            if block:
                add(dkv, block.keys, part_dkv)
        return dq, self.collect(self.shift(job, [dkv]))[0] if job.ranks > 1 else dkv


@dataclass(frozen=True)
class Steps:
    """The block for this rank's own keys, for those of an earlier rank, and for those of a later one."""

    own: Block
    earlier: Block
    later: Block


@functools.lru_cache(maxsize=64)
def steps(shares: tuple[int, ...], causal: bool, device: torch.device) -> Steps:
    """Returns the three blocks of a zigzag ring. `shares` is how many tokens of each document a rank holds.

    Under zigzag, all queries see an earlier rank's first chunk, and the second chunk sees all of a later rank's.
    """

    def documents(q_lens: tuple[int, ...], kv_lens: tuple[int, ...]) -> Documents | None:
        return Documents(q_lens, kv_lens, device) if len(shares) > 1 else None

    own = Block(causal=causal, documents=documents(shares, shares))
    if not causal:
        return Steps(own, own, own)
    chunks = tuple(share // 2 for share in shares)
    first: Rows = slice(chunks[0])
    second: Rows = slice(chunks[0], None)
    if len(shares) > 1:
        is_second = torch.repeat_interleave(torch.tensor(chunks).repeat_interleave(2)) % 2
        first, second = ((is_second == half).nonzero().flatten().to(device) for half in (0, 1))
    earlier = Block(keys=first, documents=documents(shares, chunks))
    return Steps(own, earlier, Block(rows=second, documents=documents(chunks, shares)))


class ZigzagRing(Ring[Steps]):
    def block(self, job: Job[Steps], step: int) -> Block:
        return job.layout.own if step == 0 else job.layout.earlier if step <= job.rank else job.layout.later

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor | None,
        group: Any,
        scale: float | None,
        causal: bool,
        local: LocalKernel | None,
    ) -> tuple[Tensor, Tensor]:
        """Does the work of `ring_attention`."""
        check_inputs(q, k, v, "BSHD" if cu_seqlens is None else "THD")
        ranks, share = size_and_rank(group)[0], q.shape[-3]
        offsets = (0, share * ranks) if cu_seqlens is None else offsets_of(cu_seqlens)
        chunks, name = (2 * ranks, "2 * ranks") if causal else (ranks, "ranks")
        lengths = document_lengths(offsets, chunks, name)
        check_share(offsets[-1], share, ranks)
        layout = steps(tuple(length // ranks for length in lengths), causal, q.device)
        if cu_seqlens is None:
            return self(q, k, v, layout, group, scale, local)
        out, lse = self(q[None], k[None], v[None], layout, group, scale, local)
        return out.squeeze(0), lse.squeeze(0)


@dataclass(frozen=True)
class Visibility:
    """What decides which keys a query of the masked ring sees."""

    share: int  # tokens on each rank
    real: int  # tokens that are not padding
    causal: bool
    mask: Tensor | None
    device: torch.device


class MaskedRing(Ring[Visibility]):
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None,
        group: Any,
        scale: float | None,
        causal: bool,
        length: int | None,
        local: LocalKernel | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Does the work of `masked_ring_attention`."""
        check_inputs(q, k, v, "BSHD")
        total = q.shape[1] * size_and_rank(group)[0]
        if length is not None and not 0 <= length <= total:
            raise ValueError(f"length={length} must lie in 0..{total}, the tokens that the ranks hold")
        mask = None if mask is None else whole_mask(mask, len(q), q.shape[2], total)
        layout = Visibility(q.shape[1], total if length is None else length, causal, mask, q.device)
        return self(q, k, v, layout, group, scale, local)

    def position(self, job: Job[Visibility]) -> int:
        return job.rank

    def real_keys(self, job: Job[Visibility], owner: int) -> int:
        """Returns the number of real tokens from the start of `owner`'s share to the sequence's end."""
        return job.layout.real - owner * job.layout.share

    def block(self, job: Job[Visibility], step: int) -> Block | None:
        layout, position = job.layout, self.position(job)
        owner = (position - step) % job.ranks
        keys = min(self.real_keys(job, owner), layout.share)
        if keys <= 0 or (layout.causal and owner > position):
            return None
        diagonal = layout.causal and owner == position
        if layout.mask is None and (keys == layout.share or not diagonal):
            return Block(keys=slice(keys), causal=diagonal)
        if layout.mask is None:
            mask = torch.ones(1, 1, layout.share, keys, dtype=torch.bool, device=layout.device)
        else:
            mask = layout.mask.narrow(2, position * layout.share, layout.share).narrow(3, owner * layout.share, keys)
        mask = mask.tril() if diagonal else mask
        return Block(keys=slice(keys), mask=None if mask.all() else mask) if mask.any() else None


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    group: Any = None,
    scale: float | None = None,
    causal: bool = False,
    local: LocalKernel | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs ring attention on `[B,S/ranks,H,D]`, or `[T/ranks,H,D]` with `cu_seqlens`. Each document is split zigzag.

    Without `causal`, any split that gives every rank an equal part of each document will do.
    """
    return ZigzagRing().attend(q, k, v, cu_seqlens, group, scale, causal, local)


def masked_ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mask: Tensor | None = None,
    group: Any = None,
    scale: float | None = None,
    causal: bool = False,
    length: int | None = None,
    local: LocalKernel | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs ring attention on `[B,S/ranks,H,D]`, split contiguously, under the whole sequence's `mask`.

    Keys from `length` on are padding, and are hidden.
    """
    return MaskedRing().attend(q, k, v, mask, group, scale, causal, length, local)

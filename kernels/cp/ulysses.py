"""Ulysses: an all-to-all trades each rank's tokens of all heads for all tokens of some heads, and another trades back.

The hybrid does that within each row of a mesh, and runs a ring across the rows.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .algorithm import Algorithm, Block, Job, Queries
from .arguments import check_inputs, check_share, document_lengths, offsets_of, whole_mask
from .collectives import all_to_all, size_and_rank
from .local import Documents, LocalKernel
from .ring import masked_ring_attention, ring_attention

Attention = Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]
_TOKENS, _HEADS = 1, 2


class _AllToAll(torch.autograd.Function):
    """A differentiable all-to-all, in which each head goes to `copies` ranks."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: Any, split: int, join: int, copies: int) -> Tensor:
        ctx.back, ctx.copies = (group, join, split), copies
        return all_to_all(x.repeat_interleave(copies, _HEADS) if copies > 1 else x, group, split, join).clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        returned = all_to_all(gradient, *ctx.back)
        if ctx.copies > 1:
            returned = returned.unflatten(_HEADS, (-1, ctx.copies)).sum(_HEADS + 1, dtype=torch.float32)
        return returned.to(gradient.dtype), None, None, None, None


def on_own_heads(attend: Attention, q: Tensor, k: Tensor, v: Tensor, group: Any) -> tuple[Tensor, Tensor]:
    """Runs `attend` on this rank's heads of all the group's tokens. KV heads that do not divide are repeated."""
    ranks = size_and_rank(group)[0]
    if q.shape[_HEADS] % ranks:
        raise ValueError(f"Ulysses gives each rank whole heads, and {q.shape[_HEADS]} do not divide by {ranks} ranks")
    copies = ranks // math.gcd(ranks, k.shape[_HEADS])
    kv = _AllToAll.apply(torch.cat([k, v], -1), group, _HEADS, _TOKENS, copies)
    out, lse = attend(_AllToAll.apply(q, group, _HEADS, _TOKENS, 1), *kv.split([k.shape[-1], v.shape[-1]], -1))
    return _AllToAll.apply(out, group, _TOKENS, _HEADS, 1), all_to_all(lse.mT, group, _TOKENS, _HEADS).mT


def own_heads(mask: Tensor, group: Any) -> Tensor:
    """Returns the part of a mask for the heads that this rank gets."""
    ranks, rank = size_and_rank(group)
    return mask if mask.shape[1] == 1 else mask.tensor_split(ranks, 1)[rank]


def axes_of(mesh: Any) -> tuple[Any, Any]:
    """Returns the groups across and within the rows of a mesh."""
    if mesh.ndim != 2:
        raise ValueError(f"mesh must have two axes, the ring's and then Ulysses'; its shape is {list(mesh.shape)}")
    return mesh.get_group(0), mesh.get_group(1)


class _OneBlock(Algorithm[Block]):
    """Calls the local kernel once, with no communication."""

    def forward(self, job: Job[Block], q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        return job.forward(job.layout, q, kv)

    def backward(self, job: Job[Block], queries: Queries, kv: Tensor) -> tuple[Tensor, Tensor]:
        return job.backward(job.layout, queries, kv)


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    group: Any = None,
    scale: float | None = None,
    causal: bool = False,
    local: LocalKernel | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs Ulysses on `[B,S/ranks,H,D]` with the whole `mask`, or on `[T/ranks,H,D]` with `cu_seqlens`.

    Tokens are split contiguously.
    """
    check_inputs(q, k, v, "BSHD" if cu_seqlens is None else "THD")
    ranks, block = size_and_rank(group)[0], Block(causal=causal)
    if cu_seqlens is not None:
        if mask is not None:
            raise ValueError("mask and cu_seqlens cannot be combined: put the documents in the mask")
        lengths = tuple(document_lengths(offsets_of(cu_seqlens)))
        check_share(sum(lengths), len(q), ranks)
        block = Block(causal=causal, documents=Documents(lengths, lengths, q.device))
    elif mask is not None:
        mask = own_heads(whole_mask(mask, len(q), q.shape[2], q.shape[1] * ranks), group)
        block = Block(mask=mask.tril() if causal else mask)
    attend = functools.partial(_OneBlock(), layout=block, group=group, scale=scale, local=local)
    if cu_seqlens is None:
        return on_own_heads(attend, q, k, v, group)
    out, lse = on_own_heads(attend, q[None], k[None], v[None], group)
    return out.squeeze(0), lse.squeeze(0)


def hybrid_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mesh: Any,
    scale: float | None = None,
    causal: bool = False,
    local: LocalKernel | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs a ring across a mesh's rows and Ulysses within each, on `[B,S/ranks,H,D]`.

    The sequence is split zigzag over the rows, and each row's share contiguously.
    """
    check_inputs(q, k, v, "BSHD")
    ring, row = axes_of(mesh)
    attend = functools.partial(ring_attention, group=ring, scale=scale, causal=causal, local=local)
    return on_own_heads(attend, q, k, v, row)


def masked_hybrid_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    mesh: Any,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    length: int | None = None,
    local: LocalKernel | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs `masked_ring_attention` across a mesh's rows and Ulysses within each, on `[B,S/ranks,H,D]`.

    The sequence is split contiguously over the whole mesh.
    """
    check_inputs(q, k, v, "BSHD")
    ring, row = axes_of(mesh)
    if mask is not None:
        mask = own_heads(whole_mask(mask, len(q), q.shape[2], q.shape[1] * mesh.size()), row)
    attend = functools.partial(
        masked_ring_attention, mask=mask, group=ring, scale=scale, causal=causal, length=length, local=local
    )
    return on_own_heads(attend, q, k, v, row)

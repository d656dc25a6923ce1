"""The context-parallel algorithms of `kernels.cp`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...verify import kernel
from .. import cp

Results = tuple[Tensor, Tensor]
Mask = Tensor | None

# On a GPU each block's results leave the fused kernel in 16 bits, and its dQ is summed with atomics.
FUSED: dict[str, Any] = {"rounds": ["partials"], "deterministic": ["out", "lse", "dk", "dv"]}
_CAUSAL = {"causal": [True]}


def _mesh(ranks: int) -> dict[str, int]:
    """Returns the mesh's shape: rows of two ranks if that divides, else of three, else of one."""
    row = next(n for n in (2, 3, 1) if ranks % n == 0)
    return {"ring": ranks // row, "ulysses": row}


_HYBRID: dict[str, Any] = {"mesh": _mesh, "where": lambda c: c.heads % _mesh(c.ranks)["ulysses"] == 0, **FUSED}
_ULYSSES: dict[str, Any] = {"partition": "contiguous", "where": lambda c: c.heads % c.ranks == 0, **FUSED}


@kernel("attention", partition="zigzag", layout="sbhd", options=_CAUSAL, **FUSED)
def allgather_dense_cp(q: Tensor, k: Tensor, v: Tensor, *, group: Any, scale: float) -> Results:
    """KV all-gather on a causal batch, sequence first"""
    return cp.allgather_dense_attention(q, k, v, group=group, scale=scale)


@kernel("varlen_attention", partition="zigzag", options=_CAUSAL, **FUSED)
def allgather_balanced_cp(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *, group: Any, scale: float
) -> Results:
    """KV all-gather with each document split zigzag, on any local kernel"""
    return cp.allgather_packed_attention(q, k, v, cu_seqlens_q, group=group, scale=scale)


@kernel("varlen_attention", partition="contiguous", options=_CAUSAL, **FUSED)
def allgather_contiguous_cp(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *, group: Any, scale: float
) -> Results:
    """KV all-gather on a pack that is split contiguously"""
    return cp.allgather_packed_attention(q, k, v, cu_seqlens_q, group=group, scale=scale, balanced=False)


@kernel("attention", partition="zigzag", **FUSED)
def ring_cp(q: Tensor, k: Tensor, v: Tensor, *, group: Any, scale: float, causal: bool) -> Results:
    """Ring attention, split zigzag"""
    return cp.ring_attention(q, k, v, group=group, scale=scale, causal=causal)


@kernel("varlen_attention", partition="zigzag", **FUSED)
def ring_packed_cp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    group: Any,
    scale: float,
    causal: bool,
) -> Results:
    """Ring attention, with each document split zigzag"""
    return cp.ring_attention(q, k, v, cu_seqlens_q, group=group, scale=scale, causal=causal)


@kernel("attention", partition="contiguous", **FUSED)
def ring_mask_cp(
    q: Tensor, k: Tensor, v: Tensor, *, group: Any, seqlens: Tensor, scale: float, causal: bool, mask: Mask
) -> Results:
    """Ring attention under any mask, hiding the padding itself"""
    length = int(seqlens[0])
    return cp.masked_ring_attention(q, k, v, mask=mask, group=group, scale=scale, causal=causal, length=length)


@kernel("attention", **_ULYSSES)
def ulysses_cp(q: Tensor, k: Tensor, v: Tensor, *, group: Any, scale: float, causal: bool, mask: Mask) -> Results:
    """Ulysses: an all-to-all from tokens to heads"""
    return cp.ulysses_attention(q, k, v, mask=mask, group=group, scale=scale, causal=causal)


@kernel("varlen_attention", **_ULYSSES)
def ulysses_packed_cp(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    group: Any,
    scale: float,
    causal: bool,
) -> Results:
    """Ulysses on packed documents"""
    return cp.ulysses_attention(q, k, v, cu_seqlens_q, group=group, scale=scale, causal=causal)


def _zigzag_over_rows(cu_seqlens: Tensor, ranks: int, rank: int) -> Tensor:
    rows, width = _mesh(ranks).values()
    chunks = torch.arange(int(cu_seqlens[-1])).view(2 * rows, -1)
    return chunks[[rank // width, -1 - rank // width]].view(width, -1)[rank % width]


@kernel("attention", partition=_zigzag_over_rows, **_HYBRID)
def hybrid_cp(q: Tensor, k: Tensor, v: Tensor, *, mesh: Any, scale: float, causal: bool) -> Results:
    """Ulysses within the rows of a mesh, and a zigzag ring across them"""
    return cp.hybrid_attention(q, k, v, mesh=mesh, scale=scale, causal=causal)


@kernel("attention", partition="contiguous", **_HYBRID)
def hybrid_mask_cp(
    q: Tensor, k: Tensor, v: Tensor, *, mesh: Any, seqlens: Tensor, scale: float, causal: bool, mask: Mask
) -> Results:
    """Ulysses within a ring, under any mask, hiding the padding itself"""
    length = int(seqlens[0])
    return cp.masked_hybrid_attention(q, k, v, mesh=mesh, mask=mask, scale=scale, causal=causal, length=length)


@kernel("attention", partition="zigzag", **FUSED)
def hamilton_cp(q: Tensor, k: Tensor, v: Tensor, *, group: Any, scale: float) -> Results:
    """Full attention over several rings at once"""
    return cp.hamilton_attention(q, k, v, group=group, scale=scale)


@kernel("varlen_attention", partition="zigzag", **FUSED)
def hamilton_packed_cp(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *, group: Any, scale: float
) -> Results:
    """Full attention within packed documents, over several rings at once"""
    return cp.hamilton_attention(q, k, v, cu_seqlens_q, group=group, scale=scale)


def _square(mask: Mask, length: int, device: torch.device | str) -> Tensor:
    mask = torch.ones(1, 1, 1, 1, dtype=torch.bool, device=device) if mask is None else mask
    return mask.expand(-1, -1, length, length)


def _clustered(parts: Callable[[int], int]) -> dict[str, Any]:
    """Returns the keywords of `kernel` that split the tokens by `adaptive_order`, into `parts(ranks)` clusters."""

    def partition(cu_seqlens: Tensor, ranks: int, rank: int, mask: Mask) -> Tensor:
        length = int(cu_seqlens[-1])
        order = torch.arange(length) if mask is None else cp.adaptive_order(_square(mask, length, "cpu"), parts(ranks))
        return order.view(ranks, -1)[rank]

    return {"partition": partition, "pad_multiple": lambda ranks: ranks}


def _plan(q: Tensor, mask: Mask, causal: bool, ranks: int, parts: int) -> Any:
    """Makes the adaptive plan. A partition is not told of `causal`, so only the schedule takes that into account."""
    visible = _square(mask, q.shape[1] * ranks, q.device)
    order = torch.arange(visible.shape[-1]) if mask is None else cp.adaptive_order(visible, parts)
    return cp.adaptive_plan(visible.tril() if causal else visible, parts, order)


@kernel("attention", **_clustered(lambda ranks: ranks), **FUSED)
def adaptive_cp(q: Tensor, k: Tensor, v: Tensor, *, group: Any, scale: float, causal: bool, mask: Mask) -> Results:
    """A permutation of the tokens and a schedule of blocks, both computed from the mask"""
    return cp.adaptive_attention(q, k, v, _plan(q, mask, causal, group.size(), group.size()), group=group, scale=scale)


@kernel("attention", **_clustered(lambda ranks: _mesh(ranks)["ring"]), **_HYBRID)
def hybrid_adaptive_cp(
    q: Tensor, k: Tensor, v: Tensor, *, mesh: Any, scale: float, causal: bool, mask: Mask
) -> Results:
    """Ulysses within the rows of a mesh, and the adaptive schedule across them"""
    plan = _plan(q, mask, causal, mesh.size(), mesh.size(0))
    return cp.hybrid_adaptive_attention(q, k, v, plan, mesh=mesh, scale=scale)

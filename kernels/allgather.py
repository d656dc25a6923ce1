"""Causal context-parallel attention over packed documents, by KV all-gather. `cp` has the other algorithms."""

from typing import Any

from torch import Tensor

from .cp import allgather_packed_attention


def allgather_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, *, group: Any = None, scale: float | None = None
) -> Tensor:
    """This rank's output `[T/ranks,Hq,Dv]`, from its zigzag share of q, k and v and the global `cu_seqlens`."""
    return allgather_packed_attention(q, k, v, cu_seqlens, group=group, scale=scale)[0]

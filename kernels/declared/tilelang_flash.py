"""FlashAttention-2 in TileLang."""

from typing import Any

import torch
from torch import Tensor

from ...fixtures import Case
from ...verify import kernel
from ..tilelang.attention import attention, varlen_attention
from ..tilelang.attention_tiles import WIDEST, choose_tiles


def _budget(case: Case) -> int:
    """Bounds the scratch memory: padded copies and a few numbers for each query, but nothing of size Sq x Sk."""
    dtype = getattr(torch, str(case.dtype))
    width = max(choose_tiles(case.head_dim, case.value_dim, dtype, device).key_width for device in ("cpu", "cuda"))
    per_entry = (case.q_len * case.heads * 3 + case.kv_len * case.kv_heads * 4) * (width * dtype.itemsize + 8)
    return per_entry * (case.batch if case.op == "attention" else 1) + 2**16


_KEYWORDS: dict[str, Any] = {
    "sizes": dict.fromkeys(("head_dim", "value_dim"), range(1, WIDEST + 1)),
    "requires": ["tilelang"],
    "deterministic": True,
    "memory": _budget,
}


@kernel("attention", **_KEYWORDS)
def tilelang_attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool = False, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """FlashAttention-2 in TileLang; repeats bit for bit"""
    return attention(q, k, v, scale=scale, causal=causal, mask=mask)


@kernel("varlen_attention", **_KEYWORDS)
def tilelang_varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    scale: float,
    causal: bool = False,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> tuple[Tensor, Tensor]:
    """FlashAttention-2 in TileLang, for packed documents"""
    longest = {"max_seqlen_q": max_seqlen_q, "max_seqlen_k": max_seqlen_k}
    return varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, scale=scale, causal=causal, **longest)

"""Attention, over a batch and over packed documents."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .softmax import positions, softmax, visible


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout: float | None = None,
    kept: Tensor | None = None,
    causal_align: str = "bottom_right",
    lse_includes_sink: bool = True,
    alibi_slopes: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `out [B,Sq,Hq,Dv]` and `lse [B,Hq,Sq]` for `q [B,Sq,Hq,D]`, `k [B,Sk,Hkv,D]` and `v [B,Sk,Hkv,Dv]`.

    `mask` (True = visible), `bias` and dropout's `kept` broadcast to `[B,Hq,Sq,Sk]`. `sinks` and the slopes are `[Hq]`.
    """
    (_, q_len, heads, head_dim), (_, kv_len, kv_heads, _) = q.shape, k.shape
    k, v = (x.repeat_interleave(heads // kv_heads, 2) for x in (k, v))
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * (head_dim**-0.5 if scale is None else scale)
    if softcap:
        scores = softcap * torch.tanh(scores / softcap)
    if bias is not None:
        scores = scores + bias
    position = positions(q_len, kv_len, causal_align, q.device)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.to(scores)[:, None, None] * (position - torch.arange(kv_len).to(position)).abs()
    seen = visible(position, kv_len, causal, window)
    scores = scores.where(seen if mask is None else seen & mask, -math.inf)
    p, lse = softmax(scores.transpose(1, 2), sinks, lse_includes_sink)  # [B,Sq,Hq,Sk]
    if dropout:
        if kept is None:
            raise ValueError(f"dropout={dropout} needs kept, which says which weights survive")
        p = p * kept.transpose(1, 2) / (1 - dropout)
    return torch.einsum("bqhk,bkhd->bqhd", p, v), lse.transpose(1, 2)


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | Sequence[int],
    cu_seqlens_k: Tensor | Sequence[int],
    *,
    kept: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Returns `out [Tq,Hq,Dv]` and `lse [Hq,Tq]` of `attention` within each document of `q [Tq,Hq,D]`, `k` and `v`.

    `options` are those of `attention`, less `mask` and `bias`. `kept` is `[Hq,Tq,Tk]`.
    """
    tokens, heads, _ = q.shape
    out, lse = q.new_zeros(tokens, heads, v.shape[-1]), q.new_full((heads, tokens), -math.inf)
    for b in range(len(cu_seqlens_q) - 1):
        rows, keys = slice(*cu_seqlens_q[b : b + 2]), slice(*cu_seqlens_k[b : b + 2])
        kept_here = None if kept is None else kept[None, :, rows, keys]
        document = attention(q[None, rows], k[None, keys], v[None, keys], kept=kept_here, **options)
        out[rows], lse[:, rows] = (x[0] for x in document)
    return out, lse

"""Attention over a paged cache, and over listed blocks of keys."""

import math
from typing import Any

import torch
from torch import Tensor

from .dense import attention


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Returns `out [T,Hq,Dv]` and `lse [Hq,T]` of `attention` for each request's rows of `q [T,Hq,D]`.

    Its keys are the first `kv_lens[b]` tokens of the pages `block_table[b]` of `k_cache [N,P,Hkv,D]`, times `k_scale`.
    `k_new [T,Hkv,D]` replaces the last of them, one for each query. `options` are those of `attention`.
    """
    out, lse = q.new_zeros(*q.shape[:2], v_cache.shape[-1]), q.new_full((q.shape[1], len(q)), -math.inf)
    for b, length in enumerate(kv_lens.tolist()):
        rows, used = slice(*cu_seqlens_q[b : b + 2]), block_table[b, : math.ceil(length / k_cache.shape[1])]
        k, v = (cache.to(q.dtype)[used].flatten(0, 1)[:length] for cache in (k_cache, v_cache))
        k, v = (x if scale is None else x * scale.to(q.dtype)[:, None] for x, scale in ((k, k_scale), (v, v_scale)))
        if k_new is not None and v_new is not None:
            k, v = (torch.cat([x[: length - len(new)], new]) for x, new in ((k, k_new[rows]), (v, v_new[rows])))
        out[rows], lse[:, rows] = (x[0] for x in attention(q[None, rows], k[None], v[None], **options))
    return out, lse


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_counts: Tensor,
    *,
    block_size: int = 128,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Returns `out` and `lse` of `attention` in which a block of queries sees only its listed blocks of keys.

    The list of block m is the first `block_counts[b, h, m]` entries of `block_indices[b, h, m]`.
    """
    query_block, key_block = (torch.arange(x.shape[1], device=q.device) // block_size for x in (q, k))
    counted = torch.arange(block_indices.shape[-1], device=q.device) < block_counts[..., None]
    listed = ((block_indices[..., None] == key_block) & counted[..., None]).any(-2)  # [B,Hq,M,Sk]
    return attention(q, k, v, mask=listed[:, :, query_block], **options)

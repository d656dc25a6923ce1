"""Sparse and compressed MLA. All heads share one key per token, and the key is also the value."""

import math

import torch
from torch import Tensor

from .softmax import positions, softmax, visible


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    scale: float | None = None,
    value_dim: int | None = None,
    sinks: Tensor | None = None,
    topk_length: Tensor | None = None,
    causal: bool = False,
    causal_align: str = "bottom_right",
    lse_includes_sink: bool = True,
    slots_read: str = "all",
    empty_lse: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `out [B,S,H,value_dim]` and `lse [B,S,H]` of `q [B,S,H,D]` over the listed rows of `kv [B,Sk,D]`.

    In `indices [B,S,K]`, -1 is an empty slot, and so is every slot past `topk_length [B,S]`.
    """
    batch, q_len, _, head_dim = q.shape
    allowed = visible(positions(q_len, kv.shape[1], causal_align, q.device), kv.shape[1], causal, None)
    end = allowed.sum(-1, keepdim=True)
    in_use = _read(indices, topk_length, slots_read, end) & (indices < end)
    keys = torch.stack([kv[b, indices[b]] for b in range(batch)]).where(in_use[..., None], 0)  # [B,S,K,D]
    scores = torch.einsum("bshd,bskd->bshk", q, keys) * (head_dim**-0.5 if scale is None else scale)
    p, lse = softmax(scores.where(in_use[:, :, None], -math.inf), sinks, lse_includes_sink)
    return p @ keys[..., :value_dim], lse if empty_lse is None else lse.where(in_use.any(-1, keepdim=True), empty_lse)


def compressed_mla(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    *,
    scale: float | None = None,
    sinks: Tensor | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    indices: Tensor | None = None,
    topk_length: Tensor | None = None,
    seqused_q: Tensor | None = None,
    seqused_kv: Tensor | None = None,
    page_size: int | None = None,
    block_table: Tensor | None = None,
    cmp_ratio: int | None = None,
    cmp_kv: Tensor | None = None,
    cu_seqlens_cmp: Tensor | None = None,
    cmp_causal: bool = False,
    cmp_indices: Tensor | None = None,
    cmp_topk_length: Tensor | None = None,
    cmp_block_table: Tensor | None = None,
    lse_includes_sink: bool = True,
    slots_read: str = "all",
    empty_lse: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Returns `out [T,H,D]` and `lse [T,H]` of `q [T,H,D]`: one softmax over a document's raw and compressed keys.

    Those are rows of `kv [Tk,D]` and `cmp_kv [Tc,D]`. docs/ops.md defines the options.
    """
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    q_lens = cu_seqlens_q.diff() if seqused_q is None else seqused_q
    kv_lens = cu_seqlens_kv.diff() if seqused_kv is None else seqused_kv
    out, lse = torch.zeros_like(q), q.new_full(q.shape[:2], -math.inf)
    for b, (q_len, kv_len) in enumerate(zip(q_lens.tolist(), kv_lens.tolist())):
        rows = cu_seqlens_q[b] + torch.arange(q_len, device=q.device)
        position, j = positions(q_len, kv_len, "bottom_right", q.device), torch.arange(kv_len, device=q.device)
        keys = kv[_stored_at(j, b, cu_seqlens_kv, page_size, block_table)]
        end = visible(position, kv_len, causal, window and (-1, window[1])).sum(-1, keepdim=True)
        listed = _times_listed(j, rows, indices, topk_length, slots_read, end)
        counts = visible(position, kv_len, causal, window) * listed
        if cmp_ratio and cmp_kv is not None and cu_seqlens_cmp is not None:
            j = torch.arange(kv_len // cmp_ratio, device=q.device)
            allowed = (j < (position + 1) // cmp_ratio) | (not cmp_causal)
            keys = torch.cat([keys, cmp_kv[_stored_at(j, b, cu_seqlens_cmp, page_size, cmp_block_table)]])
            listed = _times_listed(j, rows, cmp_indices, cmp_topk_length, slots_read, allowed.sum(-1, keepdim=True))
            counts = torch.cat([counts, allowed * listed], -1)
        scores = scale * q[rows] @ keys.T + counts.to(q.dtype).log()[:, None]  # n times exp(s) is exp(s + ln n)
        p, lse[rows] = softmax(scores, sinks, lse_includes_sink)
        out[rows] = p @ keys
        if empty_lse is not None:
            lse[rows[~counts.any(-1)]] = empty_lse
    return out, lse


def _stored_at(j: Tensor, b: int, cu_seqlens: Tensor, page_size: int | None, block_table: Tensor | None) -> Tensor:
    """Returns the rows that hold the keys `j` of document `b`."""
    if page_size is None or block_table is None:
        return cu_seqlens[b] + j
    return block_table[b, j // page_size] * page_size + j % page_size


def _times_listed(
    j: Tensor, rows: Tensor, indices: Tensor | None, lengths: Tensor | None, slots_read: str, end: Tensor
) -> Tensor:
    """Returns how often each query in `rows` lists each key in `j`. Without `indices`, it lists every key once."""
    if indices is None:
        return torch.ones_like(j)
    read = _read(indices[rows], None if lengths is None else lengths[rows], slots_read, end)
    return (indices[rows].where(read, -1)[:, :, None] == j).sum(1)


def _read(indices: Tensor, lengths: Tensor | None, slots_read: str, end: Tensor) -> Tensor:
    """Returns which slots hold a key and are read. The keys that a query may see lie below its `end`."""
    slot, read = torch.arange(indices.shape[-1], device=indices.device), indices >= 0
    if lengths is not None:
        read &= slot < lengths[..., None]
    if slots_read != "all":
        read = read.cummin(-1).values
    return read & (slot < end) if slots_read == "cann" else read

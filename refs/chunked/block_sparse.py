"""Attention over listed blocks of keys."""

from typing import Any

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from .dense import attention


def block_sparse_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_indices: Tensor,
    block_counts: Tensor,
    *,
    block_size: int = 128,
    **options: Any,
) -> dict[str, Estimate]:
    """`attention` in which each block of queries sees only the blocks of keys that are listed for it.

    `block_indices [B,Hq,M,K]` has the lists, of which the first `block_counts [B,Hq,M]` entries count. The table may
    have more rows than there are blocks of queries. `options` are those of `attention`, less `mask`.
    """
    if q.dim() != 4 or k.dim() != 4:
        raise ValueError(f"q and k must be [batch, tokens, heads, channels]; got {list(q.shape)} and {list(k.shape)}")
    wanted = (q.shape[0], q.shape[2], -(-q.shape[1] // block_size))
    fits = block_indices.dim() == 4 and block_counts.shape == block_indices.shape[:3]
    if not fits or block_counts.shape[:2] != wanted[:2] or block_counts.shape[2] < wanted[2]:
        got = f"{list(block_counts.shape)} and {list(block_indices.shape)}"
        raise ValueError(f"block_counts must be {list(wanted)} or longer, and block_indices a list for each; got {got}")
    return attention(
        q, k, v, mask=block_mask(block_indices, block_counts, q.shape[1], k.shape[1], block_size), **options
    )


def block_mask(block_indices: Tensor, block_counts: Tensor, q_len: int, kv_len: int, block_size: int) -> Tensor:
    """Returns the boolean `[B,Hq,Sq,Sk]` that the lists stand for."""
    rows, blocks = -(-q_len // block_size), -(-kv_len // block_size)
    indices, counts, device = block_indices[:, :, :rows].long(), block_counts[:, :, :rows, None], block_indices.device
    if len(bad := counts[(counts < 0) | (counts > indices.shape[-1])]):
        raise ValueError(f"block_counts holds {int(bad[0])}, but a list has 0 to {indices.shape[-1]} entries")
    counted = torch.arange(indices.shape[-1], device=device) < counts
    if len(bad := indices[counted & ((indices < 0) | (indices >= blocks))]):
        raise ValueError(f"block_indices lists block {int(bad[0])}, but {kv_len} keys make {blocks} of {block_size}")
    listed = counted.new_zeros(*indices.shape[:3], blocks + 1).scatter_(-1, indices.where(counted, blocks), True)
    query_block, key_block = (torch.arange(n, device=device) // block_size for n in (q_len, kv_len))
    return listed[:, :, query_block][..., key_block]

"""Causal context-parallel attention over packed documents: all-gather K and V, attend locally, reduce-scatter back.

Each document is cut into 2 x ranks chunks, and rank r holds chunks r and 2 x ranks - 1 - r of each, so every rank has
the same causal work. A chunk attends to its document's keys up to its own end: its prefix.
"""

import functools
import itertools
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from .cp.collectives import all_gather, reduce_scatter
from .torch_varlen import varlen_attn


@dataclass(frozen=True)
class Metadata:
    """One rank's local chunks, in order, and the rows of the gathered keys that make up their prefixes."""

    q_lens: list[int]
    kv_lens: list[int]
    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    rows: Tensor


@functools.lru_cache(maxsize=64)
def metadata(offsets: tuple[int, ...], ranks: int, rank: int, device: torch.device) -> Metadata:
    """Works out one rank's chunks and their prefixes.

    It is cached by the offsets' values, not by their tensor, which may be changed in place.
    """
    if offsets[:1] != (0,) or offsets[-1] == 0:
        raise ValueError(f"cu_seqlens={list(offsets)} must start at 0 and hold at least one token")
    chunks, q_lens, kv_lens, rows = 2 * ranks, [], [], []
    for start, end in itertools.pairwise(offsets):
        if (end - start) % chunks or end < start:
            raise ValueError(
                f"a document of {end - start} tokens does not split into 2 * ranks = {chunks} chunks; pad it"
            )
        if size := (end - start) // chunks:
            chunk = torch.arange(chunks)
            owner, is_second = torch.minimum(chunk, chunks - 1 - chunk), chunk >= ranks
            first_rows = owner * (offsets[-1] // ranks) + start // ranks + is_second * size
            document = (first_rows[:, None] + torch.arange(size)).flatten()
            for own in (rank, chunks - 1 - rank):
                q_lens.append(size)
                kv_lens.append((own + 1) * size)
                rows.append(document[: kv_lens[-1]])
    cumulative = (
        torch.tensor([0, *itertools.accumulate(lens)], dtype=torch.int32, device=device) for lens in (q_lens, kv_lens)
    )
    return Metadata(q_lens, kv_lens, *cumulative, rows=torch.cat(rows).to(device))  # type: ignore[misc]


def allgather_attention(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens: Tensor, *, group: Any = None, scale: float | None = None
) -> Tensor:
    """Returns this rank's `out [T/ranks,Hq,Dv]`, for its zigzag share of q, k and v. `cu_seqlens` is global."""
    layout = metadata(tuple(cu_seqlens.tolist()), dist.get_world_size(group), dist.get_rank(group), q.device)
    if not len(q) == len(k) == len(v) == sum(layout.q_lens):
        raise ValueError(
            f"cu_seqlens gives each rank {sum(layout.q_lens)} tokens; q, k, v have {len(q)}, {len(k)}, {len(v)}"
        )
    # The CPU's 16-bit fused kernel keeps its sums in 16 bits, and is no faster for it.
    dtype = q.dtype if q.is_cuda else torch.float32
    prefixes = _Prefixes.apply(torch.cat([k, v], -1), layout.rows, group, dtype)
    keys, values = prefixes.split([k.shape[-1], v.shape[-1]], -1)
    return _attend(q.to(dtype), keys, values, layout, q.shape[-1] ** -0.5 if scale is None else scale).to(q.dtype)


class _Prefixes(torch.autograd.Function):
    """Gathers all ranks' keys and values, and takes the prefixes of this rank's chunks from them."""

    @staticmethod
    def forward(ctx: Any, kv: Tensor, rows: Tensor, group: Any, dtype: torch.dtype) -> Tensor:
        gathered = all_gather(kv, group)
        ctx.rows, ctx.group, ctx.shape, ctx.dtype = rows, group, gathered.shape, kv.dtype
        return gathered[rows].to(dtype)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        gathered = gradients.new_zeros(ctx.shape, dtype=torch.float32)
        gathered.index_add_(0, ctx.rows, gradients.float())  # it must add: a document's two prefixes overlap
        return reduce_scatter(gathered, ctx.group).to(ctx.dtype), None, None, None


def _attend(q: Tensor, k: Tensor, v: Tensor, layout: Metadata, scale: float) -> Tensor:
    """Runs bottom-right causal attention of each chunk over its prefix, in the device's fused kernel."""
    value_dim, width = v.shape[-1], -(-max(q.shape[-1], v.shape[-1]) // 8) * 8
    if scale <= 0:  # fused kernels scale their minus infinity too, and give NaN
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    q, k, v = (F.pad(x, (0, width - x.shape[-1])).clone(memory_format=torch.contiguous_format) for x in (q, k, v))
    if q.is_cuda and q.dtype != torch.float32 and width <= 256:
        longest = max(layout.q_lens), max(layout.kv_lens)
        out, _ = varlen_attn(q, k, v, layout.cu_seqlens_q, layout.cu_seqlens_k, longest, scale, window=(-1, 0))
        return _DenseGradient.apply(out)[..., :value_dim]
    if q.is_cuda:  # the kernel that takes float32 and wide heads does not take GQA
        k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    outs = []
    for chunk in zip(q.split(layout.q_lens), k.split(layout.kv_lens), v.split(layout.kv_lens)):
        rows, keys = len(chunk[0]), len(chunk[1])
        visible = torch.ones(rows, keys, dtype=torch.bool, device=q.device).tril(keys - rows)
        heads_first = (x.transpose(0, 1)[None] for x in chunk)
        out = F.scaled_dot_product_attention(*heads_first, attn_mask=visible, scale=scale, enable_gqa=not q.is_cuda)  # type: ignore[misc]
        outs.append(out[0].transpose(0, 1))
    return _DenseGradient.apply(torch.cat(outs))[..., :value_dim]


class _DenseGradient(torch.autograd.Function):
    """Copies the incoming gradient: fused backward kernels assume an alignment that a contiguous view may lack."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient.clone(memory_format=torch.contiguous_format)

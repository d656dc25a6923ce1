"""Sparse MLA for training: each query attends to the rows of `kv` that its indices name."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .slot_gradients import Layout, in_channel_order
from .slot_lists import Chunks, Scratch, add_atomically, least_bytes
from .softmax import LOG2_E, cropped, require, require_alike, row_dots, widened
from .sparse_programs import WIDEST, Tiles, backward_program, choose_tiles, forward_program
from .target import dense, is_hopper

SCRATCH_BYTES = 896 * 2**20
_SORTED_IN_PLACE = 4096  # on longer rows torch's sort holds several copies, so it gets a few rows at a time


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
    deterministic: bool = True,
    scratch_bytes: int = SCRATCH_BYTES,
) -> tuple[Tensor, Tensor]:
    """Returns `out [B,S,H,value_dim]`, differentiable, and the natural-log `lse [B,S,H]`, which includes the sink.

    Takes `q [B,S,H,D]`, `kv [B,Skv,D]` and int32 `indices [B,S,K]`; the values are `kv[..., :value_dim]`. A slot is
    empty if its index is not a row of `kv`, if it is past `topk_length [B,S]`, or, with `causal`, if its index is above
    `s + Skv - S`. A row of empty slots gives 0. `sinks [H]` is float32.

    A `deterministic` backward repeats bit for bit, and holds at most `scratch_bytes`, and 4 bytes for each key and
    query, more than the atomic one does.
    """
    value_dim = _validate(q, kv, indices, value_dim, sinks, topk_length)
    tiles = choose_tiles(q.shape[-1], value_dim, q.dtype, q.device.type)
    keys = _keys(indices, kv.shape[1], topk_length, causal, tiles.slots)
    least = least_bytes(tiles.groups(q.shape[2]), keys.shape[1], _layout(tiles, q))
    if deterministic and scratch_bytes < least:
        raise ValueError(f"scratch_bytes={scratch_bytes} cannot hold the slots of one query; use at least {least}")
    scale = q.shape[-1] ** -0.5 if scale is None else float(scale)
    return _SparseMla.apply(q, kv, sinks, keys, tiles, scale, value_dim, int(scratch_bytes) if deterministic else None)


class _SparseMla(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        kv: Tensor,
        sinks: Tensor | None,
        keys: Tensor,
        tiles: Tiles,
        scale: float,
        value_dim: int,
        budget: int | None,
    ) -> tuple[Tensor, Tensor]:
        out = q.new_empty(*q.shape[:3], tiles.value_width)
        lse = q.new_empty(q.shape[:3], dtype=torch.float32)
        starts, ctx.chunks = _starts(keys, tiles.slots), None
        if budget is not None and lse.numel() and any(ctx.needs_input_grad):
            groups, layout = tiles.groups(q.shape[2]), _layout(tiles, q)
            ctx.chunks = Chunks(starts, keys.shape[1], tiles.slots, groups, layout, budget, _wave(q))
        if lse.numel():
            logits = lse.new_full(q.shape[2:3], -math.inf) if sinks is None else dense(sinks)
            inputs = *_flattened(q, kv, tiles), keys, starts, logits
            forward_program(tiles, q.dtype)(*inputs, out.flatten(0, 1), lse.flatten(0, 1), scale * LOG2_E)
        out = cropped(out, value_dim)
        ctx.save_for_backward(q, kv, sinks, keys, starts, out, lse)
        ctx.tiles, ctx.scale = tiles, scale
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, kv, sinks, keys, starts, out, lse = ctx.saved_tensors
        tiles, unused = ctx.tiles, (None,) * 5
        if not lse.numel():
            return *(None if x is None else torch.zeros_like(x) for x in (q, kv, sinks)), *unused
        grad, lse = widened(grad_out, tiles.value_width).flatten(0, 1), lse.flatten(0, 1)
        delta = row_dots(grad, widened(out, tiles.value_width))
        per_row, layout = (keys, starts, grad, lse, delta), _layout(tiles, q)
        dq, dkv = _gradients(*_flattened(q, kv, tiles), per_row, tiles, layout, ctx.scale, ctx.chunks)
        dkv = in_channel_order(dkv, layout, kv.dtype)
        dkv = cropped(dkv[: kv.shape[0] * kv.shape[1]], kv.shape[2])
        d_sinks = None
        if ctx.needs_input_grad[2]:
            d_sinks = -((sinks - lse.masked_fill(lse == -math.inf, 0)).exp_() * delta).sum(0)
        return cropped(dq, q.shape[-1]).view(q.shape), dkv.view(kv.shape), d_sinks, *unused


def _gradients(
    q: Tensor,
    kv: Tensor,
    per_row: tuple[Tensor, ...],
    tiles: Tiles,
    layout: Layout,
    scale: float,
    chunks: Chunks | None,
) -> tuple[Tensor, Tensor]:
    """Returns dq and the sums for dkv: made in a fixed order, or with atomics if there are no `chunks`."""
    dq, backward = torch.empty_like(q), backward_program(tiles, q.dtype, layout, chunks is not None)
    wave = _wave(q)

    def fill(totals: Tensor, scratch: Scratch) -> None:
        backward(q, kv, *per_row, dq, totals, *scratch, wave, scale)

    return dq, add_atomically(fill, kv, len(q), layout) if chunks is None else chunks.add_in_order(fill, kv)


def _wave(q: Tensor) -> int:
    """Returns the blocks that run at once. Each fills a multiprocessor."""
    return torch.cuda.get_device_properties(q.device).multi_processor_count if q.is_cuda else 1


def _layout(tiles: Tiles, q: Tensor) -> Layout:
    by_lanes = not q.is_cuda or (tiles.heads == 64 and is_hopper(q.device))  # the CPU imitates Hopper's lanes
    return Layout.of(tiles.key_width, q.dtype, by_lanes)


def _flattened(q: Tensor, kv: Tensor, tiles: Tiles) -> tuple[Tensor, Tensor]:
    rows = widened(kv, tiles.key_width).flatten(0, 1) if kv.numel() else kv.new_zeros(1, tiles.key_width)
    return widened(q, tiles.key_width).flatten(0, 1), rows


def _keys(indices: Tensor, kv_len: int, topk_length: Tensor | None, causal: bool, tile: int) -> Tensor:
    """Returns `[B * S, whole tiles]`: each query's rows of the flattened `kv`, falling, and then -1.

    So no tile is spent on empty slots, and blocks that run together meet the same keys while those are in L2.
    """
    batch, q_len, topk = indices.shape

    def count(*bounds: int) -> Tensor:
        return torch.arange(*bounds, dtype=torch.int32, device=indices.device)

    empty = (indices < 0) | (indices > (count(kv_len - q_len, kv_len)[:, None] if causal else kv_len - 1))
    if topk_length is not None:
        empty |= count(topk) >= topk_length[..., None]
    keys = (indices + count(batch).view(-1, 1, 1) * kv_len).masked_fill_(empty, -1).flatten(0, 1)
    del empty
    for part in keys.chunk(1 if topk <= _SORTED_IN_PLACE else 8):
        part.copy_(part.sort(descending=True).values)
    padding = -topk % tile if topk else tile
    return dense(F.pad(keys, (0, padding), value=-1) if padding else keys)


def _starts(keys: Tensor, tile: int) -> Tensor:
    """Returns the number of tiles of slots in use before each query, and then in all."""
    return F.pad((keys[:, ::tile] >= 0).sum(1).cumsum(0, dtype=torch.int32), (1, 0))


def _validate(
    q: Tensor, kv: Tensor, indices: Tensor, value_dim: int | None, sinks: Tensor | None, topk_length: Tensor | None
) -> int:
    """Checks the shapes, dtypes and devices, and returns `value_dim`."""
    if (q.dim(), kv.dim(), indices.dim()) != (4, 3, 3):
        got = ", ".join(str(list(x.shape)) for x in (q, kv, indices))
        raise ValueError(f"expected q [B,S,H,D], kv [B,Skv,D] and indices [B,S,K]; got {got}")
    batch, q_len, heads, head_dim = q.shape
    require_alike(q=q, kv=kv)
    require("kv", kv, (batch, kv.shape[1], head_dim), q.dtype, q.device)
    require("indices", indices, (batch, q_len, indices.shape[2]), torch.int32, q.device)
    if sinks is not None:
        require("sinks", sinks, (heads,), torch.float32, q.device)
    if topk_length is not None:
        require("topk_length", topk_length, (batch, q_len), torch.int32, q.device)
    if not 1 <= head_dim <= WIDEST:
        raise ValueError(f"q has {head_dim} channels; the kernel takes 1 to {WIDEST}")
    if value_dim is not None and not 1 <= value_dim <= head_dim:
        raise ValueError(f"value_dim={value_dim} must be from 1 to the {head_dim} channels of kv")
    if batch * max(q_len, kv.shape[1]) >= 2**31:
        raise ValueError(f"{batch} x {max(q_len, kv.shape[1])} tokens cannot be numbered in int32; split the batch")
    return value_dim or head_dim

# mypy: disable-error-code="valid-type, name-defined"
"""Sparse MLA's kernels. A block takes one query and one tile of its heads, and walks over the query's slots.

Batches are flattened: `keys [rows, slots]` holds rows of `kv` and then -1, and `starts [rows + 1]` counts the tiles of
slots in use before each row. Reading row -1, or a head past the last, gives zeros.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from .slot_gradients import Layout, Sender
from .slot_lists import LINK_WORDS, linker
from .softmax import FAST_MATH, LOG2_E, online_softmax
from .target import BY_HAND, program

# Channels of a key and of a value. Other sizes are padded to the first that holds them.
GPU_WIDTHS = ((128, 128), (256, 256), (512, 512), (576, 512), (576, 576))
CPU_WIDTHS = ((128, 128), (576, 512), (576, 576))
WIDEST = 576
_LONG_ROW = 1024  # slots from which the blocks of the atomic backward keep in step
_MOST_POLLS = 100  # so that no block depends on another's running


class Tiles(NamedTuple):
    key_width: int
    value_width: int
    heads: int
    slots: int
    channels: int
    threads: int

    def groups(self, heads: int) -> int:
        """Returns the blocks that a query takes."""
        return -(-heads // self.heads)

    def pieces(self, channels: int) -> list[tuple[int, int, int]]:
        """Splits the channels into runs with buffers of their own, values first: each one's number, start and size."""
        starts = [*range(0, self.value_width, channels), *range(self.value_width, self.key_width, channels)]
        return [(n, start, stop - start) for n, (start, stop) in enumerate(pairwise([*starts, self.key_width]))]


def choose_tiles(head_dim: int, value_dim: int, dtype: torch.dtype, device_type: str) -> Tiles:
    """Returns the narrowest tiles that hold these head sizes."""
    widths = GPU_WIDTHS if device_type == "cuda" else CPU_WIDTHS
    key, value = next(pair for pair in widths if head_dim <= pair[0] and value_dim <= pair[1])
    if device_type != "cuda":
        return Tiles(key, value, 8, 16, 256, 1)
    if dtype == torch.float32:
        return Tiles(key, value, 16, 16, 128, 256)
    # At 576/512, tiles of 64 fill Hopper's shared memory.
    return Tiles(key, value, 64, 64, 256, 256) if value <= 512 else Tiles(key, value, 32, 32, 128, 256)


@program(FAST_MATH)
def forward_program(T: Any, tiles: Tiles, dtype: str) -> Any:
    """Builds the forward: an online softmax over tiles of gathered keys, with the next tile loading meanwhile."""
    rows, heads, kv_rows, topk = (T.dynamic(name) for name in ("rows", "heads", "kv_rows", "topk"))
    bounds = T.dynamic("bounds")
    H, L = tiles.heads, tiles.slots
    pieces = tiles.pieces(512)
    value_pieces = [(n, start, size) for n, start, size in pieces if start < tiles.value_width]
    by_rows = T.GemmWarpPolicy.FullRow  # both products must give a head to the same warps
    softmax_step = online_softmax(T, H, L)

    @T.macro
    def gather(kv_tiles: Any, kv: Any, keys: Any, row: Any, step: Any) -> None:
        for n, start, size in pieces:
            for s, c in T.Prefetch(L, size):
                kv_tiles[n][step % 2, s, c] = kv[keys[row, step * L + s], start + c]

    @T.prim_func
    def main(
        q: T.Tensor((rows, heads, tiles.key_width), dtype),
        kv: T.Tensor((kv_rows, tiles.key_width), dtype),
        keys: T.Tensor((rows, topk), "int32"),
        starts: T.Tensor((bounds,), "int32"),
        sinks: T.Tensor((heads,), "float32"),
        out: T.Tensor((rows, heads, tiles.value_width), dtype),
        lse: T.Tensor((rows, heads), "float32"),
        scale_log2: T.float32,
    ) -> None:
        with T.Kernel(rows, T.ceildiv(heads, H), threads=tiles.threads) as (row, group):
            head = group * H
            q_tiles = [T.alloc_shared((H, size), dtype) for _, _, size in pieces]
            kv_tiles = [T.alloc_shared((2, L, size), dtype) for _, _, size in pieces]
            sums = [T.alloc_fragment((H, size), "float32") for _, _, size in value_pieces]
            scores = T.alloc_fragment((H, L), "float32")
            weights = T.alloc_shared((H, L), dtype)
            peak, total, shrink = (T.alloc_fragment((H,), "float32") for _ in range(3))

            for n, start, size in pieces:
                for h, c in T.Prefetch(H, size):
                    q_tiles[n][h, c] = q[row, head + h, start + c]
            for tile in sums:
                T.clear(tile)
            for h in T.Parallel(H):  # the sink is the first score
                peak[h] = sinks[head + h] * LOG2_E
                total[h] = T.if_then_else(peak[h] == -T.infinity("float32"), 0.0, 1.0)

            steps = T.alloc_var("int32", init=starts[row + 1] - starts[row])
            gather(kv_tiles, kv, keys, row, 0)
            for step in T.serial(steps):
                T.wait_for_prefetches()
                if step + 1 < steps:
                    gather(kv_tiles, kv, keys, row, step + 1)
                current = [tile[step % 2, :, :] for tile in kv_tiles]
                for n, _, _ in pieces:
                    T.gemm(q_tiles[n], current[n], scores, transpose_B=True, policy=by_rows, clear_accum=n == 0)
                for h, s in T.Parallel(H, L):
                    used = keys[row, step * L + s] >= 0
                    scores[h, s] = T.if_then_else(used, scores[h, s] * scale_log2, -T.infinity("float32"))
                softmax_step(scores, peak, total, shrink)
                T.copy(scores, weights)
                for n, _, size in value_pieces:
                    for h, c in T.Parallel(H, size):
                        sums[n][h, c] *= shrink[h]
                    T.gemm(weights, current[n], sums[n], policy=by_rows)
            T.wait_for_prefetches()  # of a row without steps

            for h in T.Parallel(H):
                shrink[h] = T.if_then_else(total[h] == 0, 0.0, 1 / total[h])
            for h in T.Parallel(H):
                lse[row, head + h] = (peak[h] + T.log2(total[h])) * math.log(2)
            for n, start, size in value_pieces:
                for h, c in T.Parallel(H, size):
                    out[row, head + h, start + c] = sums[n][h, c] * shrink[h]

    return main


@program(FAST_MATH | BY_HAND)
def backward_program(T: Any, tiles: Tiles, dtype: str, layout: Layout, ordered: bool) -> Any:
    """Builds the backward of `count` rows from `first`, on `wave` multiprocessors.

    The slots' gradients are spilled and linked if `ordered`, or else added to `dkv`.
    """
    from .dialect import Products

    rows, heads, kv_rows, topk = (T.dynamic(name) for name in ("rows", "heads", "kv_rows", "topk"))
    bounds, capacity, cells = (T.dynamic(name) for name in ("bounds", "capacity", "cells"))
    total_rows = T.dynamic("total_rows")
    H, L = tiles.heads, tiles.slots
    pieces = tiles.pieces(tiles.channels)
    value_pieces = [(n, start, size) for n, start, size in pieces if start < tiles.value_width]
    by_columns = T.GemmWarpPolicy.FullCol
    products, sender, link = Products(T, layout.by_lanes), Sender(T, layout, ordered), linker(T, tiles.threads)
    scales_late = dtype == "float16"  # in which a scaled score's gradient would underflow

    @T.macro
    def gather(kv_tiles: Any, kv: Any, named: Any, step: Any) -> None:
        for n, start, size in pieces:
            for s, c in T.Prefetch(L, size):
                kv_tiles[n][s, c] = kv[named[step % 4, s], start + c]

    @T.macro
    def name_keys(named: Any, keys: Any, row: Any, step: Any) -> None:
        for s in T.Prefetch(L):
            named[step % 4, s] = keys[row, step * L + s]

    @T.macro
    def meet(arrivals: Any, wave: Any, blocks: Any, is_long_and_full: Any) -> None:
        """Waits a little for the rest of a wave of blocks. Adrift, they would add to keys that have left L2."""
        if T.get_thread_binding() == 0 and is_long_and_full:
            arrived = T.alloc_var("int32", init=T.count(arrivals[0]) + 1)
            wanted = T.alloc_var("int32", init=T.min(T.ceildiv(arrived, wave) * wave, blocks))
            polls = T.alloc_var("int32", init=0)
            while arrived < wanted and polls < _MOST_POLLS:
                arrived = T.count(arrivals[0], 0)
                polls += 1

    @T.macro
    def start_part(n: int, part: Any, ds_tile: Any, p_tile: Any, q_tiles: Any, grad_tiles: Any, scale: Any) -> None:
        """Starts on the slots' gradients in one piece of the channels."""
        products.start(ds_tile, q_tiles[n], part, transpose_A=True, policy=by_columns, clear_accum=True)
        if scales_late:
            products.finish(part)
            for s, c in T.Parallel(*part.shape):
                part[s, c] *= scale
        if n < len(value_pieces):
            products.start(p_tile, grad_tiles[n], part, transpose_A=True, policy=by_columns)

    @T.prim_func
    def main(
        q: T.Tensor((rows, heads, tiles.key_width), dtype),
        kv: T.Tensor((kv_rows, tiles.key_width), dtype),
        keys: T.Tensor((rows, topk), "int32"),
        starts: T.Tensor((bounds,), "int32"),
        grad: T.Tensor((rows, heads, tiles.value_width), dtype),
        lse: T.Tensor((rows, heads), "float32"),
        delta: T.Tensor((rows, heads), "float32"),
        dq: T.Tensor((rows, heads, tiles.key_width), dtype),
        dkv: T.Tensor((total_rows, tiles.key_width), "float32"),
        spill: T.Tensor((capacity, layout.words), "int32"),
        links: T.Tensor((capacity, LINK_WORDS), "int32"),
        lists: T.Tensor((cells,), "int32"),
        first: T.int32,
        count: T.int32,
        wave: T.int32,
        scale: T.float32,
    ) -> None:
        with T.Kernel(count, T.ceildiv(heads, H), threads=tiles.threads, prelude=sender.prelude) as (block, group):
            q_tiles = [T.alloc_shared((H, size), dtype) for _, _, size in pieces]
            kv_tiles = [T.alloc_shared((L, size), dtype) for _, _, size in pieces]
            grad_tiles = [T.alloc_shared((H, size), dtype) for _, _, size in value_pieces]
            dq_sums = [T.alloc_fragment((H, size), "float32") for _, _, size in pieces]
            parts = {size: T.alloc_fragment((L, size), "float32") for size in sorted({x for _, _, x in pieces})}
            p, ds = (T.alloc_fragment((H, L), "float32") for _ in range(2))
            p_tile, ds_tile = (T.alloc_shared((H, L), dtype) for _ in range(2))
            offset, mean = (T.alloc_fragment((H,), "float32") for _ in range(2))
            named = T.alloc_shared((4, L), "int32")  # the keys of the steps around this one
            operands = ds_tile, p_tile, q_tiles, grad_tiles, scale

            head, row = group * H, first + block
            steps = T.alloc_var("int32", init=starts[row + 1] - starts[row])
            place = T.alloc_var("int32", init=((starts[row] - starts[first]) * T.ceildiv(heads, H) + group * steps) * L)
            name_keys(named, keys, row, 0)
            name_keys(named, keys, row, 1)
            T.wait_for_prefetches()
            for n, start, size in pieces:
                for h, c in T.Prefetch(H, size):
                    q_tiles[n][h, c] = q[row, head + h, start + c]
                T.clear(dq_sums[n])
            for n, start, size in value_pieces:
                for h, c in T.Prefetch(H, size):
                    grad_tiles[n][h, c] = grad[row, head + h, start + c]
            gather(kv_tiles, kv, named, 0)
            for h in T.Parallel(H):
                offset[h] = lse[row, head + h] * LOG2_E
                mean[h] = delta[row, head + h]
            if ordered:
                link(keys, row, steps * L, place, links, lists, first)
            elif T.on_gpu:
                meet(lists, wave, count * T.ceildiv(heads, H), steps * L == topk and steps * L >= _LONG_ROW)

            for step in T.serial(steps):
                T.wait_for_prefetches()
                for n, _, _ in pieces:
                    products.start(q_tiles[n], kv_tiles[n], p, transpose_B=True, policy=by_columns, clear_accum=n == 0)
                for n, _, _ in value_pieces:
                    products.start(
                        grad_tiles[n], kv_tiles[n], ds, transpose_B=True, policy=by_columns, clear_accum=n == 0
                    )
                products.finish(p, pending=len(value_pieces))
                for h, s in T.Parallel(H, L):
                    weight = T.exp2(p[h, s] * (scale * LOG2_E) - offset[h])
                    p[h, s] = T.if_then_else(named[step % 4, s] >= 0, weight, 0.0)
                T.copy(p, p_tile)
                products.finish(ds)
                for h, s in T.Parallel(H, L):
                    ds[h, s] = p[h, s] * (ds[h, s] - mean[h]) * (1.0 if scales_late else scale)
                T.copy(ds, ds_tile)
                T.publish()
                for n, _, _ in pieces:
                    products.start(ds_tile, kv_tiles[n], dq_sums[n], policy=by_columns)
                start_part(0, parts[pieces[0][2]], *operands)
                products.finish(*dq_sums, pending=1 if scales_late else 2)

                # There is room for one tile of keys. The next loads while this one's gradients are made and sent.
                T.sync_threads()
                if step + 1 < steps:
                    gather(kv_tiles, kv, named, step + 1)
                    name_keys(named, keys, row, step + 2)
                for n, start, size in pieces:
                    if n > 0:
                        start_part(n, parts[size], *operands)
                    products.finish(parts[size])
                    sender.send(parts[size], start, named, step % 4, place + step * L, dkv, spill)
            T.wait_for_prefetches()  # of a row without steps

            for n, _, size in pieces:  # by way of shared memory, for whole lines
                for h, c in T.Parallel(H, size):
                    q_tiles[n][h, c] = dq_sums[n][h, c] * (scale if scales_late else 1.0)
            T.sync_threads()
            for n, start, size in pieces:
                for h, c in T.Parallel(H, size):
                    dq[row, head + h, start + c] = q_tiles[n][h, c]

    return main

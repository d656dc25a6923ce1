# mypy: disable-error-code="valid-type, name-defined"
"""Sparse MLA's kernels. A block takes one query and one tile of its heads, and walks over the query's slots.

Batches are flattened: `keys [rows, slots]` holds rows of `kv`, or -1, and `steps [rows]` counts the tiles of slots up
to the last one in use. Reading row -1, or a head past the last, gives zeros.
"""

import math
from itertools import pairwise
from typing import Any, NamedTuple

import torch

from .softmax import FAST_MATH, LOG2_E, online_softmax
from .target import program

# Channels of a key and of a value. Other sizes are padded to the first that holds them.
GPU_WIDTHS = ((128, 128), (256, 256), (512, 512), (576, 512), (576, 576))
CPU_WIDTHS = ((128, 128), (576, 512), (576, 576))
WIDEST = 576


class Tiles(NamedTuple):
    key_width: int
    value_width: int
    heads: int
    slots: int
    channels: int
    threads: int

    def pieces(self, channels: int) -> list[tuple[int, int, int]]:
        """Splits the channels into runs with buffers of their own, values first: each one's number, start and size."""
        starts = [*range(0, self.value_width, channels), *range(self.value_width, self.key_width, channels)]
        return [(n, start, stop - start) for n, (start, stop) in enumerate(pairwise([*starts, self.key_width]))]


def choose_tiles(head_dim: int, value_dim: int, dtype: torch.dtype, device_type: str) -> Tiles:
    """Returns the narrowest tiles that hold these head sizes."""
    widths = GPU_WIDTHS if device_type == "cuda" else CPU_WIDTHS
    key, value = next(pair for pair in widths if head_dim <= pair[0] and value_dim <= pair[1])
    if device_type != "cuda":
        return Tiles(key, value, 8, 16, 512, 1)
    if dtype == torch.float32:
        return Tiles(key, value, 16, 16, 128, 256)
    # At 576/512, tiles of 64 fill Hopper's shared memory.
    return Tiles(key, value, 64, 64, 128, 256) if value <= 512 else Tiles(key, value, 32, 32, 128, 256)


@program(FAST_MATH)
def forward_program(T: Any, tiles: Tiles, dtype: str) -> Any:
    """Builds the forward: an online softmax over tiles of gathered keys, with the next tile loading meanwhile."""
    rows, heads, kv_rows, topk = (T.dynamic(name) for name in ("rows", "heads", "kv_rows", "topk"))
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
        steps: T.Tensor((rows,), "int32"),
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

            gather(kv_tiles, kv, keys, row, 0)
            for step in T.serial(steps[row]):
                T.wait_for_prefetches()
                if step + 1 < steps[row]:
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


@program(FAST_MATH)
def backward_program(T: Any, tiles: Tiles, dtype: str) -> Any:
    """Builds the backward.

    A slot's gradient is stored in row `places[row, group, slot]` of `spill`, or, if that is 0, added to `dkv`.
    """
    rows, heads, kv_rows, topk = (T.dynamic(name) for name in ("rows", "heads", "kv_rows", "topk"))
    planned = tuple(T.dynamic(f"planned_{name}") for name in ("rows", "groups", "slots"))
    spill_rows = T.dynamic("spill_rows")
    H, L = tiles.heads, tiles.slots
    pieces = tiles.pieces(tiles.channels)
    value_pieces = [(n, start, size) for n, start, size in pieces if start < tiles.value_width]
    by_columns = T.GemmWarpPolicy.FullCol

    @T.macro
    def gather(kv_tiles: Any, kv: Any, keys: Any, row: Any, step: Any) -> None:
        for n, start, size in pieces:
            for s, c in T.Prefetch(L, size):
                kv_tiles[n][s, c] = kv[keys[row, step * L + s], start + c]

    @T.prim_func
    def main(
        q: T.Tensor((rows, heads, tiles.key_width), dtype),
        kv: T.Tensor((kv_rows, tiles.key_width), dtype),
        keys: T.Tensor((rows, topk), "int32"),
        steps: T.Tensor((rows,), "int32"),
        grad: T.Tensor((rows, heads, tiles.value_width), dtype),
        lse: T.Tensor((rows, heads), "float32"),
        delta: T.Tensor((rows, heads), "float32"),
        dq: T.Tensor((rows, heads, tiles.key_width), dtype),
        dkv: T.Tensor((kv_rows, tiles.key_width), "float32"),
        places: T.Tensor(planned, "int32"),
        spill: T.Tensor((spill_rows, tiles.key_width), "float32"),
        scale: T.float32,
        scale_log2: T.float32,
    ) -> None:
        with T.Kernel(rows, T.ceildiv(heads, H), threads=tiles.threads) as (row, group):
            head = group * H
            q_tiles = [T.alloc_shared((H, size), dtype) for _, _, size in pieces]
            kv_tiles = [T.alloc_shared((L, size), dtype) for _, _, size in pieces]
            grad_tiles = [T.alloc_shared((H, size), dtype) for _, _, size in value_pieces]
            dq_sums = [T.alloc_fragment((H, size), "float32") for _, _, size in pieces]
            parts = {size: T.alloc_fragment((L, size), "float32") for size in sorted({x for _, _, x in pieces})}
            p, ds = (T.alloc_fragment((H, L), "float32") for _ in range(2))
            p_tile, ds_tile = (T.alloc_shared((H, L), dtype) for _ in range(2))
            offset, mean = (T.alloc_fragment((H,), "float32") for _ in range(2))
            key, place = (T.alloc_fragment((L,), "int32") for _ in range(2))

            for n, start, size in pieces:
                for h, c in T.Prefetch(H, size):
                    q_tiles[n][h, c] = q[row, head + h, start + c]
                T.clear(dq_sums[n])
            for n, start, size in value_pieces:
                for h, c in T.Prefetch(H, size):
                    grad_tiles[n][h, c] = grad[row, head + h, start + c]
            for h in T.Parallel(H):
                offset[h] = lse[row, head + h] * LOG2_E
                mean[h] = delta[row, head + h]

            gather(kv_tiles, kv, keys, row, 0)
            for step in T.serial(steps[row]):
                T.wait_for_prefetches()
                for n, _, _ in pieces:
                    T.gemm(q_tiles[n], kv_tiles[n], p, transpose_B=True, policy=by_columns, clear_accum=n == 0)
                for n, _, _ in value_pieces:
                    T.gemm(grad_tiles[n], kv_tiles[n], ds, transpose_B=True, policy=by_columns, clear_accum=n == 0)
                for h, s in T.Parallel(H, L):
                    used = keys[row, step * L + s] >= 0
                    p[h, s] = T.if_then_else(used, T.exp2(p[h, s] * scale_log2 - offset[h]), 0.0)
                    ds[h, s] = p[h, s] * (ds[h, s] - mean[h])
                T.copy(p, p_tile)
                T.copy(ds, ds_tile)
                for n, _, _ in pieces:
                    T.gemm(ds_tile, kv_tiles[n], dq_sums[n], policy=by_columns)

                # There is room for one tile of keys. The next loads while this one's gradients are made and sent.
                T.sync_threads()
                if step + 1 < steps[row]:
                    gather(kv_tiles, kv, keys, row, step + 1)
                for s in T.Parallel(L):
                    key[s] = keys[row, step * L + s]
                    place[s] = places[row, group, step * L + s]
                for n, start, size in pieces:
                    T.gemm(ds_tile, q_tiles[n], parts[size], transpose_A=True, policy=by_columns, clear_accum=True)
                    for s, c in T.Parallel(L, size):
                        parts[size][s, c] *= scale
                    if n < len(value_pieces):
                        T.gemm(p_tile, grad_tiles[n], parts[size], transpose_A=True, policy=by_columns)
                    for s, c in T.Parallel(L, size):
                        if key[s] >= 0 and place[s] == 0:
                            T.atomic_add(dkv[key[s], start + c], parts[size][s, c])
                    for s, c in T.Parallel(L, size):
                        if key[s] >= 0 and place[s] > 0:
                            spill[place[s], start + c] = parts[size][s, c]
            T.wait_for_prefetches()  # of a row without steps

            for n, start, size in pieces:
                for h, c in T.Parallel(H, size):
                    dq[row, head + h, start + c] = dq_sums[n][h, c] * scale

    return main

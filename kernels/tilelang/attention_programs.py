# mypy: disable-error-code="valid-type, name-defined"
"""FlashAttention-2's kernels, on packed documents; a batch is documents of one length.

dq and dk, dv have a kernel each, so no sum is shared between blocks: there are no atomics and no scratch. `tiles` is
the number of blocks for each document and head. `flags` is the mask's memory, read only if `masked`.
"""

import math
from typing import Any

from .attention_tiles import Steps, Tile, Tiles
from .softmax import FAST_MATH, online_softmax
from .target import program


def _shapes(T: Any, widths: Tiles) -> tuple[tuple[Any, ...], ...]:
    """Returns the symbolic shapes of q, k, v, out, lse, the offsets and the mask."""
    q_len, k_len, heads, kv_heads, offsets = map(T.dynamic, ("q_len", "k_len", "heads", "kv_heads", "offsets"))
    q, out = (q_len, heads, widths.key_width), (q_len, heads, widths.value_width)
    k, v = (k_len, kv_heads, widths.key_width), (k_len, kv_heads, widths.value_width)
    return q, k, v, out, (heads, q_len), (offsets,), (T.dynamic("flag_count", "int64"),)


def _operand(T: Any, tile: Tile, dtype: str) -> Any:
    return (T.alloc_fragment if tile.in_registers else T.alloc_shared)((tile.own, tile.walked), dtype)


@program(FAST_MATH)
def forward_program(T: Any, widths: Tiles, dtype: str) -> Any:
    """Builds the forward. A block keeps a tile of one head's queries, and loops over the keys."""
    Q, K, V, OUT, LSE, OFFSETS, FLAGS = _shapes(T, widths)
    (M, N, _), D, Dv = widths.forward, widths.key_width, widths.value_width
    steps, softmax_step, by_rows = Steps(T), online_softmax(T, M, N), T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        q: T.Tensor(Q, dtype),
        k: T.Tensor(K, dtype),
        v: T.Tensor(V, dtype),
        out: T.Tensor(OUT, dtype),
        lse: T.Tensor(LSE, "float32"),
        cu_q: T.Tensor(OFFSETS, "int32"),
        cu_k: T.Tensor(OFFSETS, "int32"),
        flags: T.Tensor(FLAGS, "uint8"),
        strides: T.Tensor((4,), "int64"),
        masked: T.int32,
        causal: T.int32,
        scale_log2: T.float32,
        tiles: T.int32,
    ) -> None:
        with T.Kernel((OFFSETS[0] - 1) * tiles * Q[1], threads=256) as block:
            q_tile = T.alloc_shared((M, D), dtype)
            k_tiles, v_tiles = T.alloc_shared((2, N, D), dtype), T.alloc_shared((2, N, Dv), dtype)
            scores, sums = T.alloc_fragment((M, N), "float32"), T.alloc_fragment((M, Dv), "float32")
            weights = _operand(T, widths.forward, dtype)
            peak, total, shrink = (T.alloc_fragment((M,), "float32") for _ in range(3))

            doc, tile, head = steps.locate(block, Q[1], tiles, cu_q, cu_k, causal)
            kv_head = T.alloc_var("int32", init=T.truncdiv(head, T.truncdiv(Q[1], K[1])))
            q0 = T.alloc_var("int32", init=(tiles - 1 - tile) * M)
            k_end = T.alloc_var("int32", init=T.if_then_else(q0 < doc.q_len, T.min(q0 + M + doc.reach, doc.k_len), 0))
            steps.load(q_tile, None, q, doc.q_start, doc.q_len, q0, head)
            steps.load(k_tiles, 0, k, doc.k_start, k_end, 0, kv_head)
            steps.load(v_tiles, 0, v, doc.k_start, k_end, 0, kv_head)
            T.clear(sums)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))

            for step in T.serial(T.ceildiv(k_end, N)):
                T.wait_for_prefetches()
                steps.load(k_tiles, (step + 1) % 2, k, doc.k_start, k_end, (step + 1) * N, kv_head)
                steps.load(v_tiles, (step + 1) % 2, v, doc.k_start, k_end, (step + 1) * N, kv_head)
                T.gemm(q_tile, k_tiles[step % 2, :, :], scores, transpose_B=True, policy=by_rows, clear_accum=True)
                for i, j in T.Parallel(M, N):
                    scores[i, j] *= scale_log2
                steps.hide(scores, -T.infinity("float32"), False, doc, head, q0, step * N, flags, strides, masked)
                softmax_step(scores, peak, total, shrink)
                T.copy(scores, weights)
                for i, c in T.Parallel(M, Dv):
                    sums[i, c] *= shrink[i]
                T.gemm(weights, v_tiles[step % 2, :, :], sums, policy=by_rows)
            T.wait_for_prefetches()

            for i, c in T.Parallel(M, Dv):
                sums[i, c] *= T.if_then_else(total[i] == 0, 0.0, 1 / total[i])
            steps.store(out, doc.q_start, doc.q_len, q0, head, sums, 1.0)
            for i in T.Parallel(M):
                if q0 + i < doc.q_len:
                    lse[head, doc.q_start + q0 + i] = (peak[i] + T.log2(total[i])) * math.log(2)

    return main


@program(FAST_MATH)
def dq_program(T: Any, widths: Tiles, dtype: str) -> Any:
    """Builds the kernel for dq. A block keeps a tile of one head's queries, and loops over the keys."""
    Q, K, V, OUT, LSE, OFFSETS, FLAGS = _shapes(T, widths)
    (M, N, _), D, Dv = widths.dq, widths.key_width, widths.value_width
    steps, by_rows = Steps(T), T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        q: T.Tensor(Q, dtype),
        k: T.Tensor(K, dtype),
        v: T.Tensor(V, dtype),
        grad: T.Tensor(OUT, dtype),
        lse_log2: T.Tensor(LSE, "float32"),
        delta: T.Tensor(LSE, "float32"),
        dq: T.Tensor(Q, dtype),
        cu_q: T.Tensor(OFFSETS, "int32"),
        cu_k: T.Tensor(OFFSETS, "int32"),
        flags: T.Tensor(FLAGS, "uint8"),
        strides: T.Tensor((4,), "int64"),
        masked: T.int32,
        causal: T.int32,
        scale_log2: T.float32,
        scale: T.float32,
        tiles: T.int32,
    ) -> None:
        with T.Kernel((OFFSETS[0] - 1) * tiles * Q[1], threads=256) as block:
            q_tile, grad_tile = T.alloc_shared((M, D), dtype), T.alloc_shared((M, Dv), dtype)
            k_tiles, v_tiles = T.alloc_shared((2, N, D), dtype), T.alloc_shared((2, N, Dv), dtype)
            p, ds = (T.alloc_fragment((M, N), "float32") for _ in range(2))
            narrow_ds, sums = _operand(T, widths.dq, dtype), T.alloc_fragment((M, D), "float32")
            offset, mean = (T.alloc_fragment((M,), "float32") for _ in range(2))

            doc, tile, head = steps.locate(block, Q[1], tiles, cu_q, cu_k, causal)
            kv_head = T.alloc_var("int32", init=T.truncdiv(head, T.truncdiv(Q[1], K[1])))
            q0 = T.alloc_var("int32", init=(tiles - 1 - tile) * M)
            k_end = T.alloc_var("int32", init=T.if_then_else(q0 < doc.q_len, T.min(q0 + M + doc.reach, doc.k_len), 0))
            steps.load(q_tile, None, q, doc.q_start, doc.q_len, q0, head)
            steps.load(grad_tile, None, grad, doc.q_start, doc.q_len, q0, head)
            steps.load(k_tiles, 0, k, doc.k_start, k_end, 0, kv_head)
            steps.load(v_tiles, 0, v, doc.k_start, k_end, 0, kv_head)
            T.clear(sums)
            for i in T.Parallel(M):
                offset[i] = lse_log2[head, doc.q_start + q0 + i]
                mean[i] = delta[head, doc.q_start + q0 + i]

            for step in T.serial(T.ceildiv(k_end, N)):
                T.wait_for_prefetches()
                steps.load(k_tiles, (step + 1) % 2, k, doc.k_start, k_end, (step + 1) * N, kv_head)
                steps.load(v_tiles, (step + 1) % 2, v, doc.k_start, k_end, (step + 1) * N, kv_head)
                T.gemm(q_tile, k_tiles[step % 2, :, :], p, transpose_B=True, policy=by_rows, clear_accum=True)
                T.gemm(grad_tile, v_tiles[step % 2, :, :], ds, transpose_B=True, policy=by_rows, clear_accum=True)
                for i, j in T.Parallel(M, N):
                    ds[i, j] = T.exp2(p[i, j] * scale_log2 - offset[i]) * (ds[i, j] - mean[i])
                steps.hide(ds, 0.0, False, doc, head, q0, step * N, flags, strides, masked)
                T.copy(ds, narrow_ds)
                T.gemm(narrow_ds, k_tiles[step % 2, :, :], sums, policy=by_rows)
            T.wait_for_prefetches()
            steps.store(dq, doc.q_start, doc.q_len, q0, head, sums, scale)

    return main


@program(FAST_MATH)
def dkv_program(T: Any, widths: Tiles, dtype: str) -> Any:
    """Builds the kernel for dk and dv. A block keeps a tile of keys, and loops over every query that uses them."""
    Q, K, V, OUT, LSE, OFFSETS, FLAGS = _shapes(T, widths)
    (N, M, _), D, Dv = widths.dkv, widths.key_width, widths.value_width
    steps, by_rows = Steps(T), T.GemmWarpPolicy.FullRow

    @T.macro
    def load_queries(tiles: Any, sources: Any, stage: Any, start: Any, length: Any, q0: Any, head: Any) -> None:
        for n in (0, 1):
            steps.load(tiles[n], stage, sources[n], start, length, q0, head)
        for n in (2, 3):
            for i in T.Prefetch(M):
                tiles[n][stage, i] = T.if_then_else(q0 + i < length, sources[n][head, start + q0 + i], 0.0)

    @T.prim_func
    def main(
        q: T.Tensor(Q, dtype),
        k: T.Tensor(K, dtype),
        v: T.Tensor(V, dtype),
        grad: T.Tensor(OUT, dtype),
        lse_log2: T.Tensor(LSE, "float32"),
        delta: T.Tensor(LSE, "float32"),
        dk: T.Tensor(K, dtype),
        dv: T.Tensor(V, dtype),
        cu_q: T.Tensor(OFFSETS, "int32"),
        cu_k: T.Tensor(OFFSETS, "int32"),
        flags: T.Tensor(FLAGS, "uint8"),
        strides: T.Tensor((4,), "int64"),
        masked: T.int32,
        causal: T.int32,
        scale_log2: T.float32,
        scale: T.float32,
        tiles: T.int32,
    ) -> None:
        with T.Kernel((OFFSETS[0] - 1) * tiles * K[1], threads=256) as block:
            k_tile, v_tile = T.alloc_shared((N, D), dtype), T.alloc_shared((N, Dv), dtype)
            q_tiles, grad_tiles = T.alloc_shared((2, M, D), dtype), T.alloc_shared((2, M, Dv), dtype)
            offsets, means = T.alloc_shared((2, M), "float32"), T.alloc_shared((2, M), "float32")
            p, ds = (T.alloc_fragment((N, M), "float32") for _ in range(2))
            narrow_p, narrow_ds = (_operand(T, widths.dkv, dtype) for _ in range(2))
            dk_sums, dv_sums = T.alloc_fragment((N, D), "float32"), T.alloc_fragment((N, Dv), "float32")
            walked = (q_tiles, grad_tiles, offsets, means), (q, grad, lse_log2, delta)

            doc, tile, kv_head = steps.locate(block, K[1], tiles, cu_q, cu_k, causal)
            group = T.alloc_var("int32", init=T.truncdiv(Q[1], K[1]))
            k0 = T.alloc_var("int32", init=tile * N)
            q_first = T.alloc_var("int32", init=T.if_then_else(k0 < doc.k_len, T.max(k0 - doc.reach, 0), doc.q_len))
            steps.load(k_tile, None, k, doc.k_start, doc.k_len, k0, kv_head)
            steps.load(v_tile, None, v, doc.k_start, doc.k_len, k0, kv_head)
            load_queries(*walked, 0, doc.q_start, doc.q_len, q_first, kv_head * group)
            T.clear(dk_sums)
            T.clear(dv_sums)

            for step in T.serial(T.ceildiv(doc.q_len - q_first, M) * group):
                q0 = T.alloc_var("int32", init=q_first + T.truncdiv(step, group) * M)
                head = T.alloc_var("int32", init=kv_head * group + T.truncmod(step, group))
                next_q0 = T.alloc_var("int32", init=q_first + T.truncdiv(step + 1, group) * M)
                next_head = T.alloc_var("int32", init=kv_head * group + T.truncmod(step + 1, group))
                T.wait_for_prefetches()
                load_queries(*walked, (step + 1) % 2, doc.q_start, doc.q_len, next_q0, next_head)
                T.gemm(k_tile, q_tiles[step % 2, :, :], p, transpose_B=True, policy=by_rows, clear_accum=True)
                T.gemm(v_tile, grad_tiles[step % 2, :, :], ds, transpose_B=True, policy=by_rows, clear_accum=True)
                for j, i in T.Parallel(N, M):
                    p[j, i] = T.exp2(p[j, i] * scale_log2 - offsets[step % 2, i])
                steps.hide(p, 0.0, True, doc, head, q0, k0, flags, strides, masked)
                for j, i in T.Parallel(N, M):
                    ds[j, i] = p[j, i] * (ds[j, i] - means[step % 2, i])
                T.copy(p, narrow_p)
                T.copy(ds, narrow_ds)
                T.gemm(narrow_p, grad_tiles[step % 2, :, :], dv_sums, policy=by_rows)
                T.gemm(narrow_ds, q_tiles[step % 2, :, :], dk_sums, policy=by_rows)
            T.wait_for_prefetches()
            steps.store(dk, doc.k_start, doc.k_len, k0, kv_head, dk_sums, scale)
            steps.store(dv, doc.k_start, doc.k_len, k0, kv_head, dv_sums, 1.0)

    return main

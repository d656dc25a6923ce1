# mypy: disable-error-code="valid-type, name-defined"
"""FlashAttention-2's kernels, on a batch or, if `packed`, on the documents of a batch of one.

dq and dk, dv have a kernel each, so no sum is shared between blocks: there are no atomics and no scratch. `tiles` is
the number of blocks for each document and head. `flags` is the mask's memory, read by its strides and only if `masked`.
"""

import math
from dataclasses import replace
from typing import Any

from .attention_tiles import Steps, Tile, Tiles
from .softmax import FAST_MATH, LOG2_E, online_softmax
from .target import BY_HAND, UNGUARDED, program

# TileLang's guards would cost 15 instructions for each copy. `Steps` guards what needs it.
_PASSES = FAST_MATH | BY_HAND | UNGUARDED


def _shapes(T: Any, widths: Tiles) -> tuple[tuple[Any, ...], ...]:
    """Returns the symbolic shapes of q, k, v, out, lse, the offsets and the mask."""
    batch, q_len, k_len, heads, kv_heads = map(T.dynamic, ("batch", "q_len", "k_len", "heads", "kv_heads"))
    q, out = (batch, q_len, heads, widths.key_width), (batch, q_len, heads, widths.value_width)
    k, v = (batch, k_len, kv_heads, widths.key_width), (batch, k_len, kv_heads, widths.value_width)
    return q, k, v, out, (batch, heads, q_len), (T.dynamic("offsets"),), (T.dynamic("flag_count", "int64"),)


def _operand(T: Any, tile: Tile, dtype: str) -> Any:
    return (T.alloc_fragment if tile.in_registers else T.alloc_shared)((tile.own, tile.walked), dtype)


def _key_loader(T: Any, steps: Steps) -> Any:
    @T.macro
    def load_keys(step: Any, threads: int, k_tiles: Any, v_tiles: Any, k: Any, v: Any, keys: Any, head: Any) -> None:
        steps.load(k_tiles, step, k, keys, step * k_tiles.shape[1], head, threads)
        steps.load(v_tiles, step, v, keys, step * v_tiles.shape[1], head, threads)

    return load_keys


@program(_PASSES)
def forward_program(T: Any, widths: Tiles, dtype: str) -> Any:
    """Builds the forward. A block keeps a tile of one head's queries, and loops over the keys."""
    Q, K, V, OUT, LSE, OFFSETS, FLAGS = _shapes(T, widths)
    M, N, stages = widths.forward.own, widths.forward.walked, widths.forward.stages
    D, Dv, steps = widths.key_width, widths.value_width, Steps(T, widths.forward)
    softmax_step, load_keys = online_softmax(T, M, N), _key_loader(T, steps)
    multiply, by_rows = steps.products.start, T.GemmWarpPolicy.FullRow

    @T.prim_func
    def main(
        q: T.Tensor(Q, dtype),
        k: T.Tensor(K, dtype),
        v: T.Tensor(V, dtype),
        out: T.Tensor(OUT, dtype),
        lse: T.Tensor(LSE, "float32"),
        cu_q: T.Tensor(OFFSETS, "int32"),
        cu_k: T.Tensor(OFFSETS, "int32"),
        packed: T.int32,
        documents: T.int32,
        causal: T.int32,
        scale: T.float32,
        masked: T.int32,
        flags: T.Tensor(FLAGS, "uint8"),
        by_entry: T.int64,
        by_head: T.int64,
        by_query: T.int64,
        by_key: T.int64,
        tiles: T.int32,
    ) -> None:
        with T.Kernel(documents * tiles * Q[2], threads=256, prelude=steps.prelude) as block:
            q_tile = T.alloc_shared((M, D), dtype)
            k_tiles, v_tiles = T.alloc_shared((2, N, D), dtype), T.alloc_shared((stages, N, Dv), dtype)
            scores, sums = T.alloc_fragment((M, N), "float32"), T.alloc_fragment((M, Dv), "float32")
            weights = _operand(T, widths.forward, dtype)
            peak, total, shrink = (T.alloc_fragment((M,), "float32") for _ in range(3))
            mask = masked, flags, by_entry, by_head, by_query, by_key

            doc, tile, head = steps.locate(block, q, tiles, q, k, cu_q, cu_k, packed, causal)
            kv_head = T.alloc_var("int32", init=T.truncdiv(head, T.truncdiv(Q[2], K[2])))
            q0 = T.alloc_var("int32", init=(tiles - 1 - tile) * M)
            k_end = T.alloc_var(
                "int32", init=T.if_then_else(q0 < doc.q.length, T.min(q0 + M + doc.reach, doc.k.length), 0)
            )
            walked = k_tiles, v_tiles, k, v, replace(doc.k, length=k_end), kv_head
            steps.load(q_tile, None, q, doc.q, q0, head)
            load_keys(0, 256, *walked)
            T.clear(sums)
            T.clear(total)
            T.fill(peak, -T.infinity("float32"))
            steps.products.finish(sums)
            T.wait_for_prefetches()

            for step in T.serial(T.ceildiv(k_end, N)):
                multiply(q_tile, k_tiles[step % 2, :, :], scores, transpose_B=True, policy=by_rows, clear_accum=True)
                steps.scored(step, (scores, sums), load_keys, *walked)
                if scale <= 0:  # the softmax takes only a positive factor
                    for i, j in T.Parallel(M, N):
                        scores[i, j] *= scale
                steps.hide(scores, -T.infinity("float32"), False, doc, head, q0, step * N, *mask)
                softmax_step(scores, peak, total, shrink, T.if_then_else(scale <= 0, 1.0, scale) * LOG2_E)
                steps.narrow((scores, weights))
                for i, c in T.Parallel(M, Dv):
                    sums[i, c] *= shrink[i]
                multiply(weights, v_tiles[step % stages, :, :], sums, policy=by_rows)
                steps.end(sums)
            steps.products.finish(sums)

            for i, c in T.Parallel(M, Dv):
                sums[i, c] *= T.if_then_else(total[i] == 0, 0.0, 1 / total[i])
            steps.store(out, doc.q, q0, head, sums, 1.0, q_tile)
            for i in T.Parallel(M):
                if q0 + i < doc.q.length:
                    lse[doc.q.entry, head, doc.q.start + q0 + i] = (peak[i] + T.log2(total[i])) * math.log(2)

    return main


@program(_PASSES)
def dq_program(T: Any, widths: Tiles, dtype: str) -> Any:
    """Builds the kernel for dq. A block keeps a tile of one head's queries, and loops over the keys.

    It also leaves two `terms` for each query, which dk and dv need too: its lse in base 2, and `out` times `grad`.
    """
    Q, K, V, OUT, LSE, OFFSETS, FLAGS = _shapes(T, widths)
    M, N, stages = widths.dq.own, widths.dq.walked, widths.dq.stages
    D, Dv, steps = widths.key_width, widths.value_width, Steps(T, widths.dq)
    multiply, by_rows, load_keys = steps.products.start, T.GemmWarpPolicy.FullRow, _key_loader(T, steps)

    @T.macro
    def find_terms(own: Any, terms: Any, out: Any, grad: Any, lse: Any, queries: Any, q0: Any, head: Any) -> None:
        products, dots = T.alloc_fragment((M, 64), "float32"), T.alloc_fragment((M,), "float32")
        T.clear(products)
        for first in list(range(0, Dv, 64)):
            for i, c in T.Parallel(M, 64):
                at = queries.entry, T.min(queries.start + q0 + i, out.shape[1] - 1), head, first + c
                products[i, c] += T.cast(out[at], "float32") * T.cast(grad[at], "float32")
        T.reduce_sum(products, dots, dim=1)
        for i in T.Parallel(M):
            own[i, 1] = dots[i]
        for i in T.Parallel(M):
            given = lse[queries.entry, head, T.min(queries.start + q0 + i, out.shape[1] - 1)]
            own[i, 0] = T.if_then_else(given == -T.infinity("float32"), 0.0, given * LOG2_E)
        T.wait_for_prefetches()
        for i, n in T.Parallel(M, 2):
            if q0 + i < queries.length:
                terms[queries.entry, head, queries.start + q0 + i, n] = own[i, n]

    @T.prim_func
    def main(
        q: T.Tensor(Q, dtype),
        k: T.Tensor(K, dtype),
        v: T.Tensor(V, dtype),
        grad: T.Tensor(OUT, dtype),
        terms: T.Tensor((*LSE, 2), "float32"),
        out: T.Tensor(OUT, dtype),
        lse: T.Tensor(LSE, "float32"),
        dq: T.Tensor(Q, dtype),
        cu_q: T.Tensor(OFFSETS, "int32"),
        cu_k: T.Tensor(OFFSETS, "int32"),
        packed: T.int32,
        documents: T.int32,
        causal: T.int32,
        scale: T.float32,
        masked: T.int32,
        flags: T.Tensor(FLAGS, "uint8"),
        by_entry: T.int64,
        by_head: T.int64,
        by_query: T.int64,
        by_key: T.int64,
        tiles: T.int32,
    ) -> None:
        with T.Kernel(documents * tiles * Q[2], threads=256, prelude=steps.prelude) as block:
            q_tile, grad_tile = T.alloc_shared((M, D), dtype), T.alloc_shared((M, Dv), dtype)
            k_tiles, v_tiles = T.alloc_shared((stages, N, D), dtype), T.alloc_shared((2, N, Dv), dtype)
            own_terms = T.alloc_shared((M, 2), "float32")
            p, ds = (T.alloc_fragment((M, N), "float32") for _ in range(2))
            narrow_ds, sums = _operand(T, widths.dq, dtype), T.alloc_fragment((M, D), "float32")
            offset, mean = (T.alloc_fragment((M,), "float32") for _ in range(2))
            mask = masked, flags, by_entry, by_head, by_query, by_key

            doc, tile, head = steps.locate(block, q, tiles, q, k, cu_q, cu_k, packed, causal)
            kv_head = T.alloc_var("int32", init=T.truncdiv(head, T.truncdiv(Q[2], K[2])))
            q0 = T.alloc_var("int32", init=(tiles - 1 - tile) * M)
            k_end = T.alloc_var(
                "int32", init=T.if_then_else(q0 < doc.q.length, T.min(q0 + M + doc.reach, doc.k.length), 0)
            )
            walked = k_tiles, v_tiles, k, v, replace(doc.k, length=k_end), kv_head
            steps.load(q_tile, None, q, doc.q, q0, head)
            steps.load(grad_tile, None, grad, doc.q, q0, head)
            load_keys(0, 256, *walked)
            find_terms(own_terms, terms, out, grad, lse, doc.q, q0, head)
            T.clear(sums)
            steps.products.finish(sums)
            for i in T.Parallel(M):
                offset[i] = own_terms[i, 0]
                mean[i] = own_terms[i, 1]

            for step in T.serial(T.ceildiv(k_end, N)):
                multiply(q_tile, k_tiles[step % stages, :, :], p, transpose_B=True, policy=by_rows, clear_accum=True)
                multiply(grad_tile, v_tiles[step % 2, :, :], ds, transpose_B=True, policy=by_rows, clear_accum=True)
                steps.scored(step, (p, ds, sums), load_keys, *walked)
                for i, j in T.Parallel(M, N):
                    ds[i, j] = T.exp2(p[i, j] * (scale * LOG2_E) - offset[i]) * (ds[i, j] - mean[i])
                steps.hide(ds, 0.0, False, doc, head, q0, step * N, *mask)
                steps.narrow((ds, narrow_ds))
                multiply(narrow_ds, k_tiles[step % stages, :, :], sums, policy=by_rows)
                steps.end(sums)
            steps.products.finish(sums)
            steps.store(dq, doc.q, q0, head, sums, scale, q_tile)

    return main


@program(_PASSES)
def dkv_program(T: Any, widths: Tiles, dtype: str) -> Any:
    """Builds the kernel for dk and dv. A block keeps a tile of keys, and loops over every query that uses them."""
    Q, K, V, OUT, LSE, OFFSETS, FLAGS = _shapes(T, widths)
    N, M, stages = widths.dkv.own, widths.dkv.walked, widths.dkv.stages
    D, Dv, steps = widths.key_width, widths.value_width, Steps(T, widths.dkv)
    multiply, by_rows = steps.products.start, T.GemmWarpPolicy.FullRow

    @T.macro
    def load_queries(step: Any, threads: int, tiles: Any, sources: Any, queries: Any, q0: Any, head: Any) -> None:
        for n in (0, 1):
            steps.load(tiles[n], step, sources[n], queries, q0, head, threads)
        for i, n in T.Prefetch(M, 2):
            tiles[2][step % stages, i, n] = T.if_then_else(
                q0 + i < queries.length, sources[2][queries.entry, head, queries.start + q0 + i, n], 0.0
            )

    @T.prim_func
    def main(
        q: T.Tensor(Q, dtype),
        k: T.Tensor(K, dtype),
        v: T.Tensor(V, dtype),
        grad: T.Tensor(OUT, dtype),
        terms: T.Tensor((*LSE, 2), "float32"),
        dk: T.Tensor(K, dtype),
        dv: T.Tensor(V, dtype),
        cu_q: T.Tensor(OFFSETS, "int32"),
        cu_k: T.Tensor(OFFSETS, "int32"),
        packed: T.int32,
        documents: T.int32,
        causal: T.int32,
        scale: T.float32,
        masked: T.int32,
        flags: T.Tensor(FLAGS, "uint8"),
        by_entry: T.int64,
        by_head: T.int64,
        by_query: T.int64,
        by_key: T.int64,
        tiles: T.int32,
    ) -> None:
        with T.Kernel(documents * tiles * K[2], threads=256, prelude=steps.prelude) as block:
            k_tile, v_tile = T.alloc_shared((N, D), dtype), T.alloc_shared((N, Dv), dtype)
            q_tiles, grad_tiles = T.alloc_shared((stages, M, D), dtype), T.alloc_shared((stages, M, Dv), dtype)
            term_tiles = T.alloc_shared((stages, M, 2), "float32")
            p, ds = (T.alloc_fragment((N, M), "float32") for _ in range(2))
            narrow_p, narrow_ds = (_operand(T, widths.dkv, dtype) for _ in range(2))
            dk_sums, dv_sums = T.alloc_fragment((N, D), "float32"), T.alloc_fragment((N, Dv), "float32")
            mask = masked, flags, by_entry, by_head, by_query, by_key

            doc, tile, kv_head = steps.locate(block, k, tiles, q, k, cu_q, cu_k, packed, causal)
            group = T.alloc_var("int32", init=T.truncdiv(Q[2], K[2]))
            k0 = T.alloc_var("int32", init=tile * N)
            next_q0 = T.alloc_var(
                "int32", init=T.if_then_else(k0 < doc.k.length, T.max(k0 - doc.reach, 0), doc.q.length)
            )
            next_head = T.alloc_var("int32", init=kv_head * group)
            count = T.alloc_var("int32", init=T.ceildiv(doc.q.length - next_q0, M) * group)
            walked = (q_tiles, grad_tiles, term_tiles), (q, grad, terms), doc.q
            steps.load(k_tile, None, k, doc.k, k0, kv_head)
            steps.load(v_tile, None, v, doc.k, k0, kv_head)
            load_queries(0, 256, *walked, next_q0, next_head)
            T.clear(dk_sums)
            T.clear(dv_sums)
            steps.products.finish(dk_sums, dv_sums)
            T.wait_for_prefetches()

            for step in T.serial(count):
                q0, head = T.alloc_var("int32", init=next_q0), T.alloc_var("int32", init=next_head)
                next_head += 1
                if next_head == (kv_head + 1) * group:
                    next_head -= group
                    next_q0 += M
                multiply(k_tile, q_tiles[step % stages, :, :], p, transpose_B=True, policy=by_rows, clear_accum=True)
                multiply(
                    v_tile, grad_tiles[step % stages, :, :], ds, transpose_B=True, policy=by_rows, clear_accum=True
                )
                steps.scored(step, (p, ds, dk_sums, dv_sums), load_queries, *walked, next_q0, next_head)
                for j, i in T.Parallel(N, M):
                    p[j, i] = T.exp2(p[j, i] * (scale * LOG2_E) - term_tiles[step % stages, i, 0])
                    ds[j, i] -= term_tiles[step % stages, i, 1]
                steps.hide(p, 0.0, True, doc, head, q0, k0, *mask)
                for j, i in T.Parallel(N, M):
                    ds[j, i] *= p[j, i]
                steps.narrow((p, narrow_p), (ds, narrow_ds))
                multiply(narrow_p, grad_tiles[step % stages, :, :], dv_sums, policy=by_rows)
                multiply(narrow_ds, q_tiles[step % stages, :, :], dk_sums, policy=by_rows)
                steps.end(dk_sums, dv_sums)
            steps.products.finish(dk_sums, dv_sums)
            steps.store(dk, doc.k, k0, kv_head, dk_sums, scale, k_tile)
            steps.store(dv, doc.k, k0, kv_head, dv_sums, 1.0, v_tile)

    return main

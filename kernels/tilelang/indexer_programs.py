# mypy: disable-error-code="valid-type, name-defined"
"""The indexer's kernels. Only the dtype and the padded head size are static. None uses an atomic."""

from typing import Any

from .target import program

QUERIES, KEYS = 64, 128  # the tile of `all_scores`
HEADS, SLOTS = 32, 64  # the tile of the kernels that gather keys
_KEYS_PER_BLOCK = 4


@program()
def all_scores(T: Any, width: int, dtype: Any) -> Any:
    """Heads take turns on one tile of scores, so nothing is reduced across threads.

    `spans [B, query tiles, 2]` bounds the ranges of each tile of queries. Scores out of range are minus infinity.
    """
    batch, q_len, kv_len, heads, tiles = (T.dynamic(x) for x in ("batch", "q_len", "kv_len", "heads", "tiles"))

    @T.prim_func
    def main(  # type: ignore[no-untyped-def]
        q: T.Tensor((batch, q_len, heads, width), dtype),
        k: T.Tensor((batch, kv_len, width), dtype),
        w: T.Tensor((batch, q_len, heads), "float32"),
        ranges: T.Tensor((batch, q_len, 2), "int32"),
        spans: T.Tensor((batch, tiles, 2), "int32"),
        scores: T.Tensor((batch, q_len, kv_len), "float32"),
        scale: T.float32,
    ):
        with T.Kernel(T.ceildiv(kv_len, KEYS), tiles, batch, threads=256) as (across, down, b):
            queries, keys = T.alloc_shared((QUERIES, width), dtype), T.alloc_shared((KEYS, width), dtype)
            products = T.alloc_fragment((QUERIES, KEYS), "float32")
            total = T.alloc_fragment((QUERIES, KEYS), "float32")
            row, key = down * QUERIES, across * KEYS
            T.clear(total)
            if key < spans[b, down, 1] and key + KEYS > spans[b, down, 0]:
                for j, d in T.Parallel(KEYS, width):
                    keys[j, d] = k[b, key + j, d]
                for h in T.Pipelined(heads, num_stages=2):
                    for i, d in T.Parallel(QUERIES, width):
                        queries[i, d] = q[b, row + i, h, d]
                    T.gemm(queries, keys, products, transpose_B=True, clear_accum=True)
                    for i, j in T.Parallel(QUERIES, KEYS):
                        a = products[i, j] * scale
                        total[i, j] += w[b, row + i, h] * T.if_then_else(a < 0, 0.0, a)  # a maximum would hide NaN
            for i, j in T.Parallel(QUERIES, KEYS):
                seen = key + j >= ranges[b, row + i, 0] and key + j < ranges[b, row + i, 1]
                scores[b, row + i, key + j] = T.if_then_else(seen, total[i, j], -T.infinity("float32"))

    return main


@program()
def chosen_scores(T: Any, width: int, dtype: Any) -> Any:
    """Each group of heads' part of the scores at `addresses`: rows of `k`, or past its end for none."""
    rows, kv_len, heads, groups, slots = (T.dynamic(x) for x in ("rows", "kv_len", "heads", "groups", "slots"))

    @T.prim_func
    def main(  # type: ignore[no-untyped-def]
        q: T.Tensor((rows, heads, width), dtype),
        k: T.Tensor((kv_len, width), dtype),
        w: T.Tensor((rows, heads), "float32"),
        addresses: T.Tensor((rows, slots), "int32"),
        scores: T.Tensor((groups, rows, slots), "float32"),
        scale: T.float32,
    ):
        with T.Kernel(rows, groups, threads=128) as (row, group):
            queries, keys = T.alloc_shared((HEADS, width), dtype), T.alloc_shared((SLOTS, width), dtype)
            products, total = T.alloc_fragment((SLOTS, HEADS), "float32"), T.alloc_fragment((SLOTS,), "float32")
            for h, d in T.Parallel(HEADS, width):
                queries[h, d] = q[row, group * HEADS + h, d]
            for tile in T.serial(T.ceildiv(slots, SLOTS)):
                for j, d in T.Parallel(SLOTS, width):
                    keys[j, d] = k[addresses[row, tile * SLOTS + j], d]
                T.gemm(keys, queries, products, transpose_B=True, clear_accum=True)
                for j, h in T.Parallel(SLOTS, HEADS):
                    a = products[j, h] * scale
                    products[j, h] = w[row, group * HEADS + h] * T.if_then_else(a < 0, 0.0, a)
                T.reduce_sum(products, total, dim=1)
                for j in T.Parallel(SLOTS):
                    scores[group, row, tile * SLOTS + j] = total[j]

    return main


@program()
def chosen_gradients(T: Any, width: int, dtype: Any) -> Any:
    """dq, dw, and each slot's own term of dk, for a gradient of the scores of `gain[row] * grad[row]`."""
    rows, kv_len, heads, groups, slots = (T.dynamic(x) for x in ("rows", "kv_len", "heads", "groups", "slots"))

    @T.prim_func
    def main(  # type: ignore[no-untyped-def]
        q: T.Tensor((rows, heads, width), dtype),
        k: T.Tensor((kv_len, width), dtype),
        w: T.Tensor((rows, heads), "float32"),
        addresses: T.Tensor((rows, slots), "int32"),
        grad: T.Tensor((rows, slots), "float32"),
        gain: T.Tensor((rows,), "float32"),
        dq: T.Tensor((rows, heads, width), dtype),
        dw: T.Tensor((rows, heads), "float32"),
        by_slot: T.Tensor((groups, rows, slots, width), "float32"),
        scale: T.float32,
    ):
        with T.Kernel(rows, groups, threads=128) as (row, group):
            queries, keys = T.alloc_shared((HEADS, width), dtype), T.alloc_shared((SLOTS, width), dtype)
            by_product = T.alloc_shared((SLOTS, HEADS), dtype)
            products = T.alloc_fragment((SLOTS, HEADS), "float32")
            dw_by_slot, dw_sum = T.alloc_fragment((SLOTS, HEADS), "float32"), T.alloc_fragment((HEADS,), "float32")
            dq_sum, dk_term = T.alloc_fragment((HEADS, width), "float32"), T.alloc_fragment((SLOTS, width), "float32")
            first = group * HEADS
            for h, d in T.Parallel(HEADS, width):
                queries[h, d] = q[row, first + h, d]
            T.clear(dq_sum)
            T.clear(dw_by_slot)
            for tile in T.serial(T.ceildiv(slots, SLOTS)):
                for j, d in T.Parallel(SLOTS, width):
                    keys[j, d] = k[addresses[row, tile * SLOTS + j], d]
                T.gemm(keys, queries, products, transpose_B=True, clear_accum=True)
                for j, h in T.Parallel(SLOTS, HEADS):
                    a, g = products[j, h] * scale, grad[row, tile * SLOTS + j]
                    dw_by_slot[j, h] += g * T.if_then_else(a < 0, 0.0, a)
                    by_product[j, h] = T.if_then_else(a <= 0, 0.0, g * w[row, first + h] * scale)
                T.gemm(by_product, keys, dq_sum, transpose_A=True)
                T.gemm(by_product, queries, dk_term, clear_accum=True)
                for j, d in T.Parallel(SLOTS, width):
                    by_slot[group, row, tile * SLOTS + j, d] = dk_term[j, d] * gain[row]
            for h, d in T.Parallel(HEADS, width):
                dq[row, first + h, d] = dq_sum[h, d] * gain[row]
            T.reduce_sum(dw_by_slot, dw_sum, dim=0)
            for h in T.Parallel(HEADS):
                dw[row, first + h] = dw_sum[h] * gain[row]

    return main


@program()
def add_by_key(T: Any, width: int) -> Any:
    """Adds to each key's dk its terms `order[offsets[key] : offsets[key + 1]]`, one after another."""
    kv_len, bounds, groups, terms = (T.dynamic(x) for x in ("kv_len", "bounds", "groups", "terms"))

    @T.prim_func
    def main(  # type: ignore[no-untyped-def]
        by_slot: T.Tensor((groups, terms, width), "float32"),
        order: T.Tensor((terms,), "int32"),
        offsets: T.Tensor((bounds,), "int32"),
        dk: T.Tensor((kv_len, width), "float32"),
    ):
        with T.Kernel(T.ceildiv(kv_len, _KEYS_PER_BLOCK), threads=128) as block:
            total = T.alloc_fragment((width,), "float32")
            for step in T.serial(_KEYS_PER_BLOCK):
                key = block * _KEYS_PER_BLOCK + step
                if key < kv_len and offsets[key + 1] > offsets[key]:
                    T.clear(total)
                    for term in T.serial(offsets[key], offsets[key + 1]):
                        for group in T.serial(groups):
                            for d in T.Parallel(width):
                                total[d] += by_slot[group, order[term], d]
                    for d in T.Parallel(width):
                        dk[key, d] += total[d]

    return main

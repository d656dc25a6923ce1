# mypy: disable-error-code="valid-type, name-defined"
"""The indexer's kernels. Only the dtype and the padded head size are static. None uses an atomic."""

from typing import Any

from .target import program

QUERIES, KEYS = 64, 128  # the tile of `all_scores`
HEADS, SLOTS = 32, 64  # the tile of the kernels that gather keys


@program()
def all_scores(T: Any, width: int, dtype: Any) -> Any:
    """Builds the kernel that scores every key. A block adds up one head after another, so threads share no sum.

    `spans [B, query tiles, 2]` bounds the ranges of each tile of queries. Scores out of range are minus infinity.
    """
    batch, q_len, kv_len, heads, tiles = (T.dynamic(x) for x in ("batch", "q_len", "kv_len", "heads", "tiles"))

    @T.prim_func
    def main(
        q: T.Tensor((batch, q_len, heads, width), dtype),
        k: T.Tensor((batch, kv_len, width), dtype),
        w: T.Tensor((batch, q_len, heads), "float32"),
        ranges: T.Tensor((batch, q_len, 2), "int32"),
        spans: T.Tensor((batch, tiles, 2), "int32"),
        scores: T.Tensor((batch, q_len, kv_len), "float32"),
        scale: T.float32,
    ) -> None:
        with T.Kernel(T.ceildiv(kv_len, KEYS), tiles, batch, threads=256) as (across, down, b):
            queries, keys = T.alloc_shared((QUERIES, width), dtype), T.alloc_shared((KEYS, width), dtype)
            products = T.alloc_fragment((QUERIES, KEYS), "float32")
            total = T.alloc_fragment((QUERIES, KEYS), "float32")
            row, key = down * QUERIES, across * KEYS
            T.clear(total)
            if key < spans[b, down, 1] and key + KEYS > spans[b, down, 0]:
                for j, d in T.Parallel(KEYS, width):
                    keys[j, d] = k[b, key + j, d]
                for h in T.Pipelined(heads, num_stages=1 if dtype == "float32" else 2):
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
    """Builds the kernel that scores the keys at `addresses`, giving each group of heads' part.

    `addresses` holds whole tiles of rows of `k`, and -1 reads as zeros.
    """
    rows, kv_len, heads, groups, slots = (T.dynamic(x) for x in ("rows", "kv_len", "heads", "groups", "slots"))

    @T.prim_func
    def main(
        q: T.Tensor((rows, heads, width), dtype),
        k: T.Tensor((kv_len, width), dtype),
        w: T.Tensor((rows, heads), "float32"),
        addresses: T.Tensor((rows, slots), "int32"),
        scores: T.Tensor((groups, rows, slots), "float32"),
        scale: T.float32,
    ) -> None:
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
    """Builds the backward of `chosen_scores`, whose gradient arrives as `gain[row] * grad[row]`.

    `places` and `spill` are those of `ordered_sum`.
    """
    rows, kv_len, heads, groups, slots = (T.dynamic(x) for x in ("rows", "kv_len", "heads", "groups", "slots"))
    planned_rows, spill_rows = T.dynamic("planned_rows"), T.dynamic("spill_rows")

    @T.prim_func
    def main(
        q: T.Tensor((rows, heads, width), dtype),
        k: T.Tensor((kv_len, width), dtype),
        w: T.Tensor((rows, heads), "float32"),
        addresses: T.Tensor((rows, slots), "int32"),
        grad: T.Tensor((rows, slots), "float32"),
        gain: T.Tensor((rows,), "float32"),
        dq: T.Tensor((rows, heads, width), dtype),
        dw: T.Tensor((rows, heads), "float32"),
        dk: T.Tensor((kv_len, width), "float32"),
        places: T.Tensor((planned_rows, groups, slots), "int32"),
        spill: T.Tensor((spill_rows, width), "float32"),
        scale: T.float32,
    ) -> None:
        with T.Kernel(rows, groups, threads=128) as (row, group):
            queries, keys = T.alloc_shared((HEADS, width), dtype), T.alloc_shared((SLOTS, width), dtype)
            by_product = T.alloc_shared((SLOTS, HEADS), dtype)
            products = T.alloc_fragment((SLOTS, HEADS), "float32")
            dw_by_slot, dw_sum = T.alloc_fragment((SLOTS, HEADS), "float32"), T.alloc_fragment((HEADS,), "float32")
            dq_sum, dk_term = T.alloc_fragment((HEADS, width), "float32"), T.alloc_fragment((SLOTS, width), "float32")
            key, place = T.alloc_fragment((SLOTS,), "int32"), T.alloc_fragment((SLOTS,), "int32")
            first, factor = group * HEADS, gain[row]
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
                for j in T.Parallel(SLOTS):
                    key[j] = addresses[row, tile * SLOTS + j]
                    place[j] = places[row, group, tile * SLOTS + j]
                for j, d in T.Parallel(SLOTS, width):
                    if key[j] >= 0 and place[j] == 0:
                        dk[key[j], d] += dk_term[j, d] * factor
                for j, d in T.Parallel(SLOTS, width):
                    if key[j] >= 0 and place[j] > 0:
                        spill[place[j], d] = dk_term[j, d] * factor
            for h, d in T.Parallel(HEADS, width):
                dq[row, first + h, d] = dq_sum[h, d] * factor
            T.reduce_sum(dw_by_slot, dw_sum, dim=0)
            for h in T.Parallel(HEADS):
                dw[row, first + h] = dw_sum[h] * factor

    return main

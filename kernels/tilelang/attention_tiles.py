"""Tile sizes of the attention kernels, and the steps that all three share."""

from typing import Any, NamedTuple

import torch

WIDEST = 576


class Tile(NamedTuple):
    """A block keeps `own` queries (or keys), and loops over the keys (or queries), `walked` at a time."""

    own: int
    walked: int
    in_registers: bool = False  # the weights; only if no two warps share a row


class Tiles(NamedTuple):
    key_width: int
    value_width: int
    forward: Tile
    dq: Tile
    dkv: Tile


def _alike(key_width: int, value_width: int, size: int) -> Tiles:
    return Tiles(key_width, value_width, *[Tile(size, size)] * 3)


# Head sizes are padded to the first row that holds them. Every block has 256 threads.
GPU_16_BIT = (
    Tiles(64, 64, Tile(128, 128, True), Tile(128, 128, True), Tile(128, 64, True)),
    Tiles(128, 128, Tile(128, 128, True), Tile(128, 64, True), Tile(128, 64, True)),
    Tiles(192, 128, Tile(128, 128, True), Tile(128, 64, True), Tile(128, 32, True)),
    Tiles(256, 256, Tile(128, 64, True), Tile(128, 32, True), Tile(64, 64)),
    _alike(WIDEST, WIDEST, 32),
)
GPU_FLOAT32 = (_alike(64, 64, 32), _alike(128, 128, 32), _alike(256, 256, 32), _alike(WIDEST, WIDEST, 16))
CPU = tuple(Tiles(width, width, *[Tile(32, 16)] * 3) for width in (128, WIDEST))


def choose_tiles(head_dim: int, value_dim: int, dtype: torch.dtype, device_type: str) -> Tiles:
    """Returns the narrowest tiles that hold these head sizes."""
    table = CPU if device_type != "cuda" else GPU_FLOAT32 if dtype == torch.float32 else GPU_16_BIT
    return next(tiles for tiles in table if head_dim <= tiles.key_width and value_dim <= tiles.value_width)


class Document(NamedTuple):
    """The document that a block works on. Its query i sees keys up to `i + reach`."""

    number: Any
    q_start: Any
    q_len: Any
    k_start: Any
    k_len: Any
    reach: Any


class Steps:
    """Macros over TileLang's language `T`. Variables keep the compiler from copying a division into every index."""

    def __init__(self, T: Any) -> None:
        @T.macro
        def locate(block: Any, lanes: Any, tiles: Any, cu_q: Any, cu_k: Any, causal: Any) -> Any:
            """Returns the block's document, tile and head. Heads vary fastest, so tiles start in order of cost.

            `lanes` counts heads. TileLang renames a size after the parameter, and on the CPU finds sizes by name.
            """
            number = T.alloc_var("int32", init=T.truncdiv(block, lanes * tiles))
            tile = T.alloc_var("int32", init=T.truncmod(T.truncdiv(block, lanes), tiles))
            head = T.alloc_var("int32", init=T.truncmod(block, lanes))
            q_start = T.alloc_var("int32", init=cu_q[number])
            q_len = T.alloc_var("int32", init=cu_q[number + 1] - q_start)
            k_start = T.alloc_var("int32", init=cu_k[number])
            k_len = T.alloc_var("int32", init=cu_k[number + 1] - k_start)
            reach = T.alloc_var("int32", init=k_len - causal * q_len)
            return Document(number, q_start, q_len, k_start, k_len, reach), tile, head

        @T.macro
        def load(tiles: Any, stage: Any, source: Any, start: Any, length: Any, first: Any, head: Any) -> None:
            """Loads a tile, with zeros past the document's end, since 0 times a neighbour's NaN would not be 0."""
            for i, c in T.Prefetch(*tiles.shape[-2:]):
                tiles[(i, c) if stage is None else (stage, i, c)] = T.if_then_else(
                    first + i < length, source[start + first + i, head, c], T.cast(0, tiles.dtype)
                )

        @T.macro
        def store(target: Any, start: Any, length: Any, first: Any, head: Any, sums: Any, factor: Any) -> None:
            for i, c in T.Parallel(*sums.shape):
                if first + i < length:
                    target[start + first + i, head, c] = sums[i, c] * factor

        @T.macro
        def hide(x: Any, fill: Any, keys_first: bool, doc: Document, head: Any, q0: Any, k0: Any, *mask: Any) -> None:
            """Fills the pairs that are not visible, in a tile that starts at query `q0` and key `k0`."""
            flags, strides, masked = mask
            last_key = k0 + x.shape[0 if keys_first else 1] - 1
            if last_key > T.min(q0 + doc.reach, doc.k_len - 1):
                for a, b in T.Parallel(*x.shape):
                    i, j = (q0 + b, k0 + a) if keys_first else (q0 + a, k0 + b)
                    x[a, b] = T.if_then_else(j <= T.min(i + doc.reach, doc.k_len - 1), x[a, b], fill)
            if masked != 0:
                for a, b in T.Parallel(*x.shape):
                    i, j = (q0 + b, k0 + a) if keys_first else (q0 + a, k0 + b)
                    at = doc.number * strides[0] + head * strides[1] + i * strides[2] + j * strides[3]
                    x[a, b] = T.if_then_else(flags[at] != 0, x[a, b], fill)

        self.locate, self.load, self.store, self.hide = locate, load, store, hide

"""Tile sizes of the attention kernels, and the steps that all three share."""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

WIDEST = 576

# Copies rows of 16-bit channels into a tile with the tensor cores' 128-byte swizzle, and zeros in place of those from
# `valid` on. TileLang's own copy keeps an address for each row in registers, which the products need.
_COPY_ROWS = """
template <int ROWS, int WIDTH, int THREADS>
TL_DEVICE void copy_rows(void* tiles, int stage, const void* source, int64_t first, int64_t stride, int valid) {
  int row = threadIdx.x / 8, chunk = threadIdx.x % 8;
  char* to = (char*)tiles + stage * ROWS * WIDTH * 2 + row * 128 + (chunk ^ row % 8) * 16;
  const char* from = (const char*)source + (first + row * stride) * 2 + chunk * 16;
  valid -= row;
  _Pragma("unroll") for (int i = 0; i < ROWS; i += THREADS / 8) {
    asm volatile("" : "+l"(from), "+r"(valid));
    _Pragma("unroll") for (int part = 0; part < WIDTH / 64; ++part)
      tl::cp_async_gs_conditional<16>(to + (part * ROWS + i) * 128, from + part * 128, i < valid);
    from += stride * (THREADS / 4);
  }
}
"""


class Tile(NamedTuple):
    """A block keeps `own` queries (or keys), and loops over the keys (or queries), `walked` at a time."""

    own: int
    walked: int
    in_registers: bool = False  # the weights; only if no two warps share a row
    staggered: bool = False  # see `Steps`; it needs room for a third tile
    chained: bool = False  # the next step's products start before this one's have ended; it takes more registers

    @property
    def stages(self) -> int:
        return 3 if self.staggered else 2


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
    Tiles(64, 64, Tile(128, 128, True, True, True), Tile(128, 128, True, True, True), Tile(128, 64, True, True, True)),
    Tiles(128, 128, Tile(128, 128, True, True, True), Tile(128, 128, True, True), Tile(128, 64, True, True)),
    Tiles(192, 128, Tile(128, 128, True), Tile(128, 64, True), Tile(128, 32, True)),
    Tiles(256, 256, Tile(128, 64, True), Tile(128, 32, True), Tile(64, 64)),
    _alike(WIDEST, WIDEST, 32),
)
GPU_FLOAT32 = (_alike(64, 64, 32), _alike(128, 128, 32), _alike(256, 256, 32), _alike(WIDEST, WIDEST, 16))
CPU = tuple(Tiles(width, width, *[Tile(32, 16)] * 3) for width in (128, WIDEST))


@functools.cache
def choose_tiles(head_dim: int, value_dim: int, dtype: torch.dtype, device_type: str) -> Tiles:
    """Returns the narrowest tiles that hold these head sizes."""
    table = CPU if device_type != "cuda" else GPU_FLOAT32 if dtype == torch.float32 else GPU_16_BIT
    return next(tiles for tiles in table if head_dim <= tiles.key_width and value_dim <= tiles.value_width)


@dataclass(frozen=True)
class Tokens:
    """A document's queries or keys: `length` rows from `start`, in one entry of the batch."""

    entry: Any
    start: Any
    length: Any


class Document(NamedTuple):
    """The document that a block works on. Its query i sees keys up to `i + reach`."""

    q: Tokens
    k: Tokens
    reach: Any


class Steps:
    """Macros over TileLang's language `T`. Variables keep the compiler from copying a division into every index.

    A step of a kernel's loop is the products that give scores, `scored`, work on single elements, `narrow`, the
    products that add to the sums, and `end`. If the tile is staggered, half of the threads meet the step's barrier in
    `scored`, and the others, which do all the loading, in `end`. So one half has the tensor cores while the other works
    on elements.
    """

    def __init__(self, T: Any, tile: Tile) -> None:
        from .dialect import Products

        products, staggered = Products(T, tile.in_registers), tile.staggered and T.on_hopper
        by_hand = tile.in_registers and T.on_hopper
        self.prelude = _COPY_ROWS if by_hand else ""

        @T.macro
        def find(number: Any, x: Any, offsets: Any, packed: Any) -> Any:
            entry = T.alloc_var("int32", init=number)
            start = T.alloc_var("int32", init=0)
            length = T.alloc_var("int32", init=x.shape[1])
            if packed != 0:  # offsets on a GPU are not checked, so keep them within the tensor
                entry = 0
                start = T.max(T.min(offsets[number], x.shape[1]), 0)
                length = T.max(T.min(offsets[number + 1], x.shape[1]) - start, 0)
            return Tokens(entry, start, length)

        @T.macro
        def locate(
            block: Any, own: Any, tiles: Any, q: Any, k: Any, cu_q: Any, cu_k: Any, packed: Any, causal: Any
        ) -> Any:
            """Returns the block's document, tile and head. Heads vary fastest, so tiles start in order of cost.

            `own` is q or k. No size is given a name here: TileLang would rename it, and on the CPU finds sizes by name.
            """
            number = T.alloc_var("int32", init=T.truncdiv(block, own.shape[2] * tiles))
            place = T.alloc_var("int32", init=T.truncmod(T.truncdiv(block, own.shape[2]), tiles))
            head = T.alloc_var("int32", init=T.truncmod(block, own.shape[2]))
            queries = find(number, q, cu_q, packed)
            keys = find(number, k, cu_k, packed)
            reach = T.alloc_var("int32", init=keys.length - causal * queries.length)
            return Document(queries, keys, reach), place, head

        @T.macro
        def load(tiles: Any, step: Any, source: Any, tokens: Tokens, first: Any, head: Any, threads: int = 256) -> None:
            """Loads a tile, with zeros past the document's end, since 0 times a neighbour's NaN would not be 0."""
            rows, width = tiles.shape[-2:]
            stage = 0 if step is None else step % tiles.shape[0]
            if by_hand:
                token = T.cast(tokens.entry, "int64") * source.shape[1] + (tokens.start + first)
                offsets = (token * source.shape[2] + head) * width, T.cast(source.shape[2], "int64") * width
                name = f"copy_rows<{rows}, {width}, {threads}>"
                T.call_extern(
                    "handle",
                    name,
                    tiles.access_ptr("w"),
                    stage,
                    source.access_ptr("r"),
                    *offsets,
                    tokens.length - first,
                )
            else:
                for i, c in T.Prefetch(rows, width):
                    tiles[(i, c) if step is None else (stage, i, c)] = T.if_then_else(
                        first + i < tokens.length,
                        source[tokens.entry, tokens.start + first + i, head, c],
                        T.cast(0, tiles.dtype),
                    )

        @T.macro
        def store(target: Any, tokens: Tokens, first: Any, head: Any, sums: Any, factor: Any, spare: Any) -> None:
            """Stores a tile by way of `spare` shared memory, so that whole lines are written."""
            for i, c in T.Parallel(*sums.shape):
                spare[i, c] = sums[i, c] * factor
            T.sync_threads()
            for i, c in T.Parallel(*sums.shape):
                if first + i < tokens.length:
                    target[tokens.entry, tokens.start + first + i, head, c] = spare[i, c]

        @T.macro
        def hide(x: Any, fill: Any, keys_first: bool, doc: Document, head: Any, q0: Any, k0: Any, *mask: Any) -> None:
            """Fills the pairs that are not visible, in a tile that starts at query `q0` and key `k0`."""
            masked, flags, by_entry, by_head, by_query, by_key = mask
            last_key = k0 + x.shape[0 if keys_first else 1] - 1
            if last_key > T.min(q0 + doc.reach, doc.k.length - 1):
                for a, b in T.Parallel(*x.shape):
                    i, j = (q0 + b, k0 + a) if keys_first else (q0 + a, k0 + b)
                    x[a, b] = T.if_then_else(j <= T.min(i + doc.reach, doc.k.length - 1), x[a, b], fill)
            if masked != 0:
                for a, b in T.Parallel(*x.shape):
                    i, j = (q0 + b, k0 + a) if keys_first else (q0 + a, k0 + b)
                    at = doc.q.entry * by_entry + head * by_head + i * by_query + j * by_key
                    x[a, b] = T.if_then_else(flags[T.min(at, flags.shape[0] - 1)] != 0, x[a, b], fill)

        @T.macro
        def scored(step: Any, scores: Any, load_step: Any, *arguments: Any) -> None:
            """Loads the next step's tiles while the products run, and waits for those."""
            if not staggered:
                load_step(step + 1, 256, *arguments)
            elif T.get_thread_binding() < 128:
                load_step(step + 1, 128, *arguments)
            products.finish(*scores)
            if staggered:
                if T.get_thread_binding() >= 128:
                    T.wait_for_prefetches()
                products.finish(*scores)  # again, or the compiler moves the next work above the barrier

        @T.macro
        def narrow(*pairs: Any) -> None:
            """Rounds float32 fragments into the operands of the next products."""
            for wide, operand in pairs:
                T.copy(wide, operand)
            if not tile.in_registers:
                T.publish()

        @T.macro
        def end(*sums: Any) -> None:
            if not staggered:
                products.finish(*sums)
                T.wait_for_prefetches()
            else:
                if not tile.chained:
                    products.finish(*sums)
                if T.get_thread_binding() < 128:
                    T.wait_for_prefetches()

        self.locate, self.load, self.store, self.hide = locate, load, store, hide
        self.scored, self.narrow, self.end, self.products = scored, narrow, end, products

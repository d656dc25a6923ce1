# mypy: disable-error-code="valid-type, name-defined"
"""How a slot's gradient leaves the sparse backward: added to its key's with atomics, or spilled for `slot_lists`.

A tensor core deals a row out to four lanes, two channels at a time. Sent in that order, it would reach memory 32 bytes
at a time, and the number of requests would bound the kernel. So each lane sends four of its own words at once, and the
channels are put back in order at the very end. A group is the 8 values that a lane has of 32 channels.

The deterministic backward is bound by the bytes that it spills. So of each float32 it keeps the sign, the exponent and
at least 4 bits more than the dtype has, which adds under 1% to the variance of the rounding that is there anyway. Fewer
bits with one scale for a row, or for a key as fixed-point atomics need, would lose the small channels beside the large.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .target import program

_KEPT_BITS = {torch.bfloat16: 20, torch.float16: 24}

# Four words at once. `get` marks what it reads as used up, so that the links stay in L2.
_PUT = """
TL_DEVICE void put(float* to, int64_t at, const float* x, int row) {
  asm volatile("{.reg .pred p; setp.ge.s32 p, %5, 0; @p red.global.add.v4.f32 [%0], {%1, %2, %3, %4};}"
               :: "l"(to + at), "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "r"(row));
}
TL_DEVICE void put(int* to, int64_t at, const int* x, int row) {
  asm volatile("{.reg .pred p; setp.ge.s32 p, %5, 0; @p st.global.v4.b32 [%0], {%1, %2, %3, %4};}"
               :: "l"(to + at), "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(row));
}
"""
_GET = """
template <typename Words> TL_DEVICE void get(int* x, const int* from) { *(Words*)x = __ldcs((const Words*)from); }
"""


class Layout(NamedTuple):
    """A row of gradients. Spilled in fewer than 32 `bits`, it has the upper 16 of each value, and then the rest."""

    width: int
    by_lanes: bool = False
    bits: int = 32

    @staticmethod
    def of(width: int, dtype: torch.dtype, by_lanes: bool) -> "Layout":
        return Layout(width, True, _KEPT_BITS[dtype]) if by_lanes and dtype in _KEPT_BITS else Layout(width)

    @property
    def low_words(self) -> int:
        """Returns the words that hold a group's bits below the upper 16."""
        return (self.bits - 16) // 4

    @property
    def words(self) -> int:
        return self.width // 2 + -(-self.width * self.low_words // 128) * 16 if self.by_lanes else self.width

    def at(self, lane: Any, word: Any) -> Any:
        """Returns where in a row a lane's `word`-th word lies."""
        return word // 4 * 16 + lane * 4 + word % 4

    def low_bits(self, pair: int) -> tuple[int, int]:
        """Returns which of a group's low words has the bits of a pair of its values, and how far they are shifted."""
        return divmod(pair * (self.bits - 16), 16)

    @property
    def low_mask(self) -> int:
        return 0xFFFF & 0xFFFF << 32 - self.bits


class Sender:
    """`send`, a macro over TileLang's language `T`, takes channels of the slots whose keys are `named[stage]`.

    If `ordered`, it stores them in the rows of `spill` from `place`. Otherwise it adds them to `dkv`.
    """

    def __init__(self, T: Any, layout: Layout, ordered: bool) -> None:
        @T.macro
        def send_in_order(part: Any, start: int, named: Any, stage: Any, place: Any, dkv: Any, spill: Any) -> None:
            for s, c in T.Parallel(*part.shape):
                if named[stage, s] >= 0:
                    if ordered:
                        spill[place + s, start + c] = T.reinterpret(part[s, c], "int32")
                    else:
                        T.atomic_add(dkv[named[stage, s], start + c], part[s, c])

        @T.macro
        def put(target: Any, row: Any, column: Any, words: Any, first: int, count: int = 4) -> None:
            """Stores or adds `count` words, unless `row` is -1."""
            if T.on_gpu and count == 4:
                at = T.cast(row, "int64") * target.shape[1] + column
                T.call_extern("handle", "put", target.access_ptr("rw"), at, T.access_ptr(words[first], "r"), row)
            elif row >= 0:
                for i in T.serial(count):
                    target[row, column + i] = (
                        words[first + i] if ordered else target[row, column + i] + words[first + i]
                    )

        @T.macro
        def put_all(target: Any, row: Any, start: int, lane: Any, word: Any, words: Any) -> None:
            """Sends `words` as those of a lane from its `word`-th, in the part of a row from `start`."""
            count = int(words.shape[0])
            for n in list(range(0, count, 4)):
                put(target, row, start + layout.at(lane, word + n), words, n, min(count, 4))

        @T.macro
        def add_lines(dkv: Any, named: Any, stage: Any, slot: Any, lane: Any, group: Any, values: Any) -> None:
            """Neighbouring slots trade half of each group, so that one atomic request has a whole line of 128 bytes."""
            odd, lines = slot % 2, T.alloc_local((8,), "float32")
            keys = T.alloc_local((2,), "int32")
            for n in (0, 1):
                keys[n] = named[stage, slot - odd + n]
            for first in list(range(0, int(values.shape[0]), 8)):
                for i in T.unroll(4):
                    given = T.Select(odd == 1, values[first + i], values[first + 4 + i])
                    got = T.alloc_var("float32", init=T.shfl_xor(given, 4))
                    lines[i] = T.Select(odd == 1, got, values[first + i])
                    lines[4 + i] = T.Select(odd == 1, values[first + 4 + i], got)
                for n in (0, 1):
                    put(dkv, keys[n], layout.at(lane, group * 8 + first) + odd * 16, lines, 4 * n)

        # Raised by this factor and then cut, a value is rounded without bias, and NaN stays NaN.
        raised = 1 + 0.72 * 2.0 ** (8 - layout.bits)

        @T.macro
        def pack(values: Any, high: Any, low: Any) -> None:
            for pair in list(range(int(high.shape[0]))):
                a, b = (T.reinterpret(values[pair * 2 + i] * raised, "uint32") for i in (0, 1))
                word, shift = layout.low_bits(pair)
                high[pair] = T.cast(a >> 16 | b & T.uint32(0xFFFF0000), "int32")
                rest = (a & 0xFFFF | b << 16) & T.uint32(layout.low_mask * 0x10001)
                low[word] = T.cast(rest >> shift, "int32") | (low[word] if shift else 0)

        @T.macro
        def send_by_lanes(part: Any, start: int, named: Any, stage: Any, place: Any, dkv: Any, spill: Any) -> None:
            """Each half of the threads has half of the channels, and a thread two slots that are 8 apart."""
            slots, groups = int(part.shape[0]), int(part.shape[1]) // 64
            values, registers = (T.alloc_local((groups * n,), "float32") for n in (8, 16))
            high, low = (T.alloc_local((groups * n,), "int32") for n in (4, layout.low_words))
            if T.on_gpu:
                T.call_extern("handle", "memcpy", registers.access_ptr("w"), part.data, groups * 64)
            for turn in T.turns(4 * slots):
                thread = T.thread(turn)
                lane, group = thread % 4, start // 32 + thread // (2 * slots) * groups
                for half in (0, 1):
                    slot = thread % (2 * slots) // 32 * 16 + half * 8 + thread % 32 // 4
                    for i in T.unroll(groups * 8):
                        if T.on_gpu:
                            values[i] = registers[i // 2 * 4 + half * 2 + i % 2]
                        else:
                            values[i] = part[slot, group * 32 - start + i // 2 * 8 + lane * 2 + i % 2]
                    if ordered:
                        row = T.alloc_var("int32", init=T.Select(named[stage, slot] >= 0, place + slot, -1))
                        pack(values, high, low)
                        put_all(spill, row, 0, lane, group * 4, high)
                        put_all(spill, row, layout.width // 2, lane, group * layout.low_words, low)
                    elif T.on_gpu:
                        add_lines(dkv, named, stage, slot, lane, group, values)
                    else:
                        put_all(dkv, named[stage, slot], 0, lane, group * 8, values)

        self.send = send_by_lanes if layout.by_lanes else send_in_order
        self.prelude = _PUT if T.on_gpu and layout.by_lanes else ""


def spill_reader(T: Any, layout: Layout) -> tuple[Any, Any, str]:
    """Returns macros that load a lane's group from a spilled row and that add it to `sums`, and their prelude."""

    @T.macro
    def get(words: Any, n: Any, first: int, count: int, spill: Any, row: Any, column: Any) -> None:
        if T.on_gpu:
            pointers = T.access_ptr(words[n, first], "w"), T.access_ptr(spill[row, column], "r")
            T.call_extern("handle", f"get<int{count if count > 1 else ''}>", *pointers)
        else:
            for i in T.vectorized(count):
                words[n, first + i] = spill[row, column + i]

    @T.macro
    def load(words: Any, n: Any, spill: Any, row: Any, lane: Any, group: Any) -> None:
        if layout.by_lanes:
            get(words, n, 0, 4, spill, row, layout.at(lane, group * 4))
            get(
                words, n, 4, layout.low_words, spill, row, layout.width // 2 + layout.at(lane, group * layout.low_words)
            )
        else:
            for half in (0, 4):
                get(words, n, half, 4, spill, row, layout.at(lane, group * 8 + half))

    def value(words: Any, n: Any, i: int) -> Any:
        if not layout.by_lanes:
            return T.reinterpret(words[n, i], "float32")
        word, shift = layout.low_bits(i // 2)
        high, low = T.cast(words[n, i // 2], "uint32"), T.cast(words[n, 4 + word], "uint32") << shift
        high, low = (high & T.uint32(0xFFFF0000), low >> 16) if i % 2 else (high << 16, low)
        return T.reinterpret(high | low & layout.low_mask, "float32")

    @T.macro
    def add(sums: Any, turn: Any, words: Any, n: Any) -> None:
        for i in list(range(8)):
            sums[turn, i] += value(words, n, i)

    return load, add, _GET if T.on_gpu else ""


@program()
def in_channel_order_program(T: Any, dtype: str) -> Any:
    runs = T.dynamic("runs")

    @T.prim_func
    def main(sums: T.Tensor((runs, 64), "float32"), ordered: T.Tensor((runs, 64), dtype)) -> None:
        with T.Kernel(T.ceildiv(runs, 64), threads=256) as block:
            given, moved = T.alloc_local((16,), "float32"), T.alloc_local((16,), dtype)
            for turn in T.turns(256):
                run, first = block * 64 + T.thread(turn) // 4, T.thread(turn) % 4 * 16
                for n in T.unroll(4):
                    for i in T.vectorized(4):
                        given[n * 4 + i] = sums[run, first + n * 4 + i]
                for c in T.unroll(16):
                    moved[c] = given[c % 8 // 2 * 4 + c // 8 * 2 + c % 2]
                for n in T.unroll(2):
                    for i in T.vectorized(8):
                        ordered[run, first + n * 8 + i] = moved[n * 8 + i]

    return main


def in_channel_order(sums: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
    """Returns `sums [keys, width]` as an ordinary tensor of `dtype`. If they are float32, they lie in `layout`."""
    if not layout.by_lanes or sums.dtype == dtype:
        return sums.to(dtype)
    ordered = torch.empty_like(sums, dtype=dtype)
    in_channel_order_program(dtype)(sums.view(-1, 64), ordered.view(-1, 64))
    return ordered

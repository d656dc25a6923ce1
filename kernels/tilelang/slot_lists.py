# mypy: disable-error-code="valid-type, name-defined"
"""Adds the sparse backward's spilled gradients to their keys in the order of the slots, within a budget of memory.

Queries go in chunks. The backward spills each slot's gradient to a row of its own, and pushes the row on a linked list
of its key. A second kernel sorts each list, and adds its rows to the key's total one by one. So nothing is planned
beforehand, and the bits do not depend on the chunks.

`links[row]` holds the row's key, and the next row on its list. `lists[key]` is the first. Both count rows from 1, so
that 0 ends a list. The last column of `links` names the keys that have a list, and `lists[-1 - first]` counts them.
"""

import bisect
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .slot_gradients import Layout, spill_reader
from .target import BY_HAND, UNGUARDED, program

LINK_WORDS = 3
_LONGEST_LIST = 1024  # that is sorted in shared memory
_LINKED = 8  # slots that a thread links at once, so that it waits for their atomics together
_LOADS = 4  # rows that a thread has in flight
_MOST_BLOCKS = 2**14


class Scratch(NamedTuple):
    """The backward's arguments for `queries` from `first`. The atomic one uses only `lists`, to count its blocks."""

    spill: Tensor
    links: Tensor
    lists: Tensor
    first: int
    queries: int


Fill = Callable[[Tensor, Scratch], None]  # launches the backward, given the float32 totals


def least_bytes(groups: int, slots: int, layout: Layout) -> int:
    """Returns the scratch memory of one query. Each of its `groups` of heads has a gradient for every slot."""
    return groups * slots * 4 * (layout.words + LINK_WORDS)


def add_atomically(fill: Fill, kv: Tensor, queries: int, layout: Layout) -> Tensor:
    """Returns the float32 totals of `kv [keys, width]`, which `fill` adds up in one go."""
    totals, arrivals = torch.zeros_like(kv, dtype=torch.float32), kv.new_zeros(1, dtype=torch.int32)
    fill(totals, Scratch(arrivals.new_empty(1, layout.words), arrivals.new_empty(1, LINK_WORDS), arrivals, 0, queries))
    return totals


class Chunks:
    """Splits the queries by the tiles of slots that they use, which `starts` counts. `budget` holds at least one.

    The device runs a `wave` of blocks at a time.
    """

    def __init__(
        self, starts: Tensor, slots: int, tile: int, groups: int, layout: Layout, budget: int, wave: int = 1
    ) -> None:
        self._wave = max(1, wave // groups)  # queries
        self._starts, self._groups, self._layout, self._per_tile = starts, groups, layout, groups * tile
        self._room = min(budget // least_bytes(groups, tile, layout), (2**31 - 1) // self._per_tile)
        self._if_full = range(0, len(starts) * (slots // tile), slots // tile)
        # The copy is started before the forward kernel, so it has long arrived when the backward asks for it.
        self._on_host, self._arrived = None, None
        if self._if_full[-1] > self._room and not self._capturing():
            self._on_host = starts.to("cpu", non_blocking=True)
            self._arrived = torch.cuda.current_stream(starts.device).record_event() if starts.is_cuda else None

    def add_in_order(self, fill: Fill, kv: Tensor) -> Tensor:
        """Returns the float32 totals of `kv [keys, width]`, or if one chunk is enough the gradient itself."""
        chunks, layout = list(self._split()), self._layout
        capacity = max(1, *(tiles for _, _, tiles in chunks)) * self._per_tile
        spill, links = (self._starts.new_empty(capacity, words) for words in (layout.words, LINK_WORDS))
        lists = self._starts.new_zeros(len(kv) + len(self._starts))
        final = len(chunks) == 1 and layout.by_lanes  # then no float32 total is kept
        totals = (kv.new_empty if final else kv.new_zeros)((1 if final else len(kv), layout.width), dtype=torch.float32)
        result = torch.zeros_like(kv) if final else kv.new_empty(1, layout.width)
        add, blocks = add_lists_program(layout, kv.dtype), min(_MOST_BLOCKS, capacity, len(kv))
        for first, queries, _ in chunks:
            fill(totals, Scratch(spill, links, lists, first, queries))
            add(totals, result, self._starts, spill, links, lists, first, queries, self._per_tile, int(final), blocks)
        return result if final else totals

    def _split(self) -> Iterator[tuple[int, int, int]]:
        """Yields each chunk's first query, its number of queries and a bound on its tiles."""
        starts, first = self._known_starts(), 0
        while first < len(starts) - 1:
            queries = bisect.bisect_right(starts, starts[first] + self._room) - 1 - first
            # A wave that is less than half full costs more than the further chunks do.
            if first + queries < len(starts) - 1 and queries > self._wave > 2 * (left := queries % self._wave):
                queries -= left
            yield first, queries, starts[first + queries] - starts[first]
            first += queries

    def _known_starts(self) -> range | list[int]:
        if self._on_host is None or self._capturing():
            return self._if_full
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._on_host.tolist()

    def _capturing(self) -> bool:
        return self._starts.is_cuda and torch.cuda.is_current_stream_capturing()


def linker(T: Any, threads: int) -> Any:
    """Returns the backward's macro that puts a query's first `slots`, spilled from `place`, on their keys' lists."""

    @T.macro
    def link(keys: Any, row: Any, slots: Any, place: Any, links: Any, lists: Any, first: Any) -> None:
        key, before = (T.alloc_local((_LINKED,), "int32") for _ in range(2))
        for turn in T.turns(threads):
            for batch in T.serial(T.ceildiv(slots, threads * _LINKED)):
                slot, opened = batch * threads * _LINKED + T.thread(turn), T.alloc_var("int32", init=0)
                for n in T.unroll(_LINKED):
                    key[n] = T.if_then_else(slot + n * threads < slots, keys[row, slot + n * threads], -1)
                for n in T.unroll(_LINKED):
                    before[n] = -1
                    if key[n] >= 0:
                        before[n] = T.exchange(lists[key[n]], place + slot + n * threads + 1)
                for n in T.unroll(_LINKED):
                    opened += T.cast(before[n] == 0, "int32")
                    if slot + n * threads < slots:
                        links[place + slot + n * threads, 0] = key[n]
                        links[place + slot + n * threads, 1] = before[n]
                if opened > 0:
                    number = T.alloc_var("int32", init=T.count(lists[lists.shape[0] - 1 - first], opened))
                    for n in T.unroll(_LINKED):
                        if before[n] == 0:
                            links[number, 2] = key[n]
                            number += 1

    return link


@program(BY_HAND | UNGUARDED)
def add_lists_program(T: Any, layout: Layout, dtype: str) -> Any:
    """Builds the kernel that adds each key's spilled rows to its total or, if `final`, stores their sum in `result`."""
    total_rows, result_rows, bounds, capacity, cells = map(
        T.dynamic, ("total_rows", "result_rows", "bounds", "capacity", "cells")
    )
    adders = layout.width // 8
    threads = -(-adders // 32) * 32
    load, add, prelude = spill_reader(T, layout)

    @T.macro
    def search(found: Any, length: Any, links: Any, key: Any, begin: Any, end: Any) -> None:
        """Finds the rows of a key from `begin` up to `end`."""
        for turn in T.turns(threads):
            for n in T.serial(T.ceildiv(end - begin - T.thread(turn), threads)):
                if links[begin + n * threads + T.thread(turn), 0] == key:
                    number = T.alloc_var("int32", init=T.count(length[0]))
                    found[number] = begin + n * threads + T.thread(turn)

    @T.macro
    def sort(found: Any, in_order: Any, count: Any) -> None:
        for turn in T.turns(threads):
            for n in T.serial(T.ceildiv(count - T.thread(turn), threads)):
                row = T.alloc_var("int32", init=found[n * threads + T.thread(turn)])
                rank = T.alloc_var("int32", init=0)
                for other in T.serial(count):
                    rank += T.cast(found[other] < row, "int32")
                in_order[rank] = row

    @T.macro
    def add_rows(sums: Any, spill: Any, in_order: Any, count: Any) -> None:
        words = T.alloc_local((_LOADS, 8), "int32")
        for turn in T.turns(adders):
            if T.thread(turn) < adders:
                for batch in T.serial(T.ceildiv(count, _LOADS)):
                    for n in T.unroll(_LOADS):
                        if batch * _LOADS + n < count:
                            row = T.alloc_var("int32", init=in_order[batch * _LOADS + n])
                            load(words, n, spill, row, T.thread(turn) % 4, T.thread(turn) // 4)
                    for n in T.unroll(_LOADS):
                        if batch * _LOADS + n < count:
                            add(sums, turn, words, n)

    @T.macro
    def resume(sums: Any, totals: Any, key: Any, final: Any) -> None:
        for turn in T.turns(adders):
            for i in T.unroll(8):
                sums[turn, i] = 0.0
            if T.thread(turn) < adders and final == 0:
                for half in (0, 4):
                    for i in T.vectorized(4):
                        sums[turn, half + i] = totals[
                            key, layout.at(T.thread(turn) % 4, T.thread(turn) // 4 * 8 + half) + i
                        ]

    @T.macro
    def store(sums: Any, totals: Any, result: Any, key: Any, final: Any) -> None:
        for turn in T.turns(adders):
            lane, group = T.thread(turn) % 4, T.thread(turn) // 4
            if T.thread(turn) < adders:
                if final == 0:
                    for half in (0, 4):
                        for i in T.vectorized(4):
                            totals[key, layout.at(lane, group * 8 + half) + i] = sums[turn, half + i]
                else:
                    for pair in T.unroll(4):
                        for i in T.vectorized(2):
                            result[key, group * 32 + pair * 8 + lane * 2 + i] = sums[turn, pair * 2 + i]

    @T.prim_func
    def main(
        totals: T.Tensor((total_rows, layout.width), "float32"),
        result: T.Tensor((result_rows, layout.width), dtype),
        starts: T.Tensor((bounds,), "int32"),
        spill: T.Tensor((capacity, layout.words), "int32"),
        links: T.Tensor((capacity, LINK_WORDS), "int32"),
        lists: T.Tensor((cells,), "int32"),
        first: T.int32,
        queries: T.int32,
        per_tile: T.int32,
        final: T.int32,
        blocks: T.int32,
    ) -> None:
        with T.Kernel(blocks, threads=threads, prelude=prelude) as block:
            found, in_order = (T.alloc_shared((_LONGEST_LIST,), "int32") for _ in range(2))
            length, sums = T.alloc_shared((1,), "int32"), T.alloc_local((1 if T.on_gpu else adders, 8), "float32")
            T.annotate_min_blocks_per_sm((1152 if layout.bits <= 20 else 896) // threads)  # as many as fit unspilled
            listed = T.alloc_var("int32", init=lists[cells - 1 - first])
            for item in T.serial(T.ceildiv(listed - block, blocks)):
                key = T.alloc_var("int32", init=links[item * blocks + block, 2])
                row, count = T.alloc_var("int32", init=lists[key]), T.alloc_var("int32", init=0)
                while row > 0 and count < _LONGEST_LIST:  # every thread walks the list, and stores the same
                    found[count] = row - 1
                    row = links[row - 1, 1]
                    count += 1
                T.sync_threads()
                lists[key] = 0
                resume(sums, totals, key, final)
                # If there are too many rows to sort, all are searched for the key, a stretch at a time.
                used = T.alloc_var("int32", init=1)
                if row > 0:
                    used = (starts[first + queries] - starts[first]) * per_tile
                for stretch in T.serial(T.ceildiv(used, _LONGEST_LIST)):
                    if row > 0:
                        length[0] = 0
                        T.sync_threads()
                        search(
                            found,
                            length,
                            links,
                            key,
                            stretch * _LONGEST_LIST,
                            T.min(used, (stretch + 1) * _LONGEST_LIST),
                        )
                        T.sync_threads()
                        count = length[0]
                    sort(found, in_order, count)
                    T.sync_threads()
                    add_rows(sums, spill, in_order, count)
                store(sums, totals, result, key, final)

    return main

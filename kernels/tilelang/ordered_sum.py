# mypy: disable-error-code="valid-type, name-defined"
"""Adds the gradients of the indexer's slots to their keys in a fixed order, within a budget of scratch memory.

Queries go in chunks. Of the slots of a chunk that name one key, the first adds its gradient straight to the key's: it
is the only writer. The others store theirs, in the order of a stable sort, and a second kernel adds those up. The more
keys there are, the fewer slots are stored. Fixed-point atomics would need no buffer, but no one scale for a key
keeps both its large and its small channels.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .target import program

_PLAN_BYTES = 64  # for each slot, with the sort's own scratch
_SLOTS_PER_BLOCK = 16


class Chunk(NamedTuple):
    rows: slice
    places: Tensor  # [rows, groups, slots]: the row of `spill` for each slot, or 0 for the first of its key
    spill: Tensor


def least_bytes(groups: int, slots: int, width: int) -> int:
    """Returns the scratch memory that one query needs."""
    return groups * slots * (4 * width + _PLAN_BYTES)


def in_order(keys: Tensor, groups: int, totals: Tensor, budget: int) -> Iterator[Chunk]:
    """Yields each chunk of `keys [rows, slots]` to be filled, then adds what was spilled to `totals [keys, width]`.

    Each of the `groups` of heads has a gradient of its own for every slot. `budget` is at least `least_bytes`.
    """
    (rows, slots), width = keys.shape, totals.shape[1]
    per_chunk = min(rows, budget // least_bytes(groups, slots, width))
    if keys.is_cuda and per_chunk < rows:  # a block fills a multiprocessor, so launch whole waves
        wave = max(1, torch.cuda.get_device_properties(keys.device).multi_processor_count // groups)
        per_chunk = per_chunk // wave * wave or per_chunk
    spill = totals.new_empty(per_chunk * groups * slots, width)
    per_plan = per_chunk * ((budget - spill.nbytes) // (len(spill) * _PLAN_BYTES))  # one sort serves many chunks
    for first in range(0, rows, per_plan):
        ordered, repeats, places = _plan(keys[first : first + per_plan], groups, per_chunk)
        for n in range(len(places)):
            start = first + n * per_chunk
            yield Chunk(slice(start, start + per_chunk), places[n].view(per_chunk, groups, slots), spill)
            add_spilled_program(width)(spill, ordered[n], repeats[n], totals)
        del ordered, repeats, places


def _plan(keys: Tensor, groups: int, per_chunk: int) -> tuple[Tensor, Tensor, Tensor]:
    """Returns for each chunk its sorted keys, how many repeats follow the first of each, and `Chunk.places`."""
    keys = F.pad(keys, (0, 0, 0, -len(keys) % per_chunk), value=-1).repeat_interleave(groups, 0)
    ordered, order = keys.view(-1, per_chunk * groups * keys.shape[1]).sort(stable=True)
    position = torch.arange(ordered.shape[1], dtype=torch.int32, device=keys.device)
    again = F.pad(ordered[:, 1:] == ordered[:, :-1], (1, 0))
    repeats = torch.searchsorted(ordered, ordered, right=True, out_int32=True).sub_(position + 1)
    repeats.masked_fill_(again | (ordered < 0), 0)
    return ordered, repeats, torch.empty_like(ordered).scatter_(1, order, position * again)


@program()
def add_spilled_program(T: Any, width: int) -> Any:
    """Builds the kernel that adds each key's stored gradients to its total, in order."""
    slots, kv_rows = T.dynamic("slots"), T.dynamic("kv_rows")

    @T.prim_func
    def main(
        spill: T.Tensor((slots, width), "float32"),
        ordered: T.Tensor((slots,), "int32"),
        repeats: T.Tensor((slots,), "int32"),
        totals: T.Tensor((kv_rows, width), "float32"),
    ) -> None:
        with T.Kernel(T.ceildiv(slots, _SLOTS_PER_BLOCK), threads=32) as block:
            total = T.alloc_fragment((width,), "float32")
            for i in T.serial(_SLOTS_PER_BLOCK):
                slot = block * _SLOTS_PER_BLOCK + i
                if repeats[slot] > 0:
                    T.clear(total)
                    for n in T.serial(repeats[slot]):
                        for c in T.Parallel(width):
                            total[c] += spill[slot + 1 + n, c]
                    for c in T.Parallel(width):
                        totals[ordered[slot], c] += total[c]

    return main

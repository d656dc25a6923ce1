"""How a list of keys is written and read, and what a row without keys returns."""

from torch import Tensor

from ....refs.chunked.sparse import SLOTS_READ as _RULES
from ...spec.convention import Convention, Encoding, Extents
from ...spec.slot import Slot


def _encode(marker: int | str, slot: Slot, x: Tensor, extents: Extents) -> Tensor:
    return x.masked_fill(x < 0, extents[slot.positions_in]) if slot.positions_in and marker != -1 else x


def _decode(marker: int | str, slot: Slot, x: Tensor, extents: Extents) -> Tensor:
    return x.masked_fill(x == extents[slot.positions_in], -1) if slot.positions_in and marker != -1 else x


EMPTY_INDEX = Convention("empty_index", (-1, "kv_len"), encoding=Encoding(_encode, _decode))
SLOTS_READ = Convention("slots_read", _RULES, in_reference=True, in_space=True)
EMPTY_LSE = Convention("empty_lse", (None, 0), in_reference=True)

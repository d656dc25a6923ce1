"""What marks an empty slot in a list of keys."""

from torch import Tensor

from ...spec.convention import Convention, Encoding, Extents
from ...spec.slot import Slot


def _encode(marker: int | str, slot: Slot, x: Tensor, extents: Extents) -> Tensor:
    return x.masked_fill(x < 0, extents[slot.positions_in]) if slot.positions_in and marker != -1 else x


def _decode(marker: int | str, slot: Slot, x: Tensor, extents: Extents) -> Tensor:
    return x.masked_fill(x == extents[slot.positions_in], -1) if slot.positions_in and marker != -1 else x


EMPTY_INDEX = Convention("empty_index", (-1, "kv_len"), encoding=Encoding(_encode, _decode))

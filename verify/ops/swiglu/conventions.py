"""The conventions of SwiGLU."""

from torch import Tensor

from ...spec.convention import Convention, Encoding, Extents
from ...spec.slot import Slot

BOTH_HALVES = "2 * hidden"
GPT_OSS = {"alpha": 1.702, "up_offset": 1.0}


def _interleaved(declared: bool, slot: Slot, x: Tensor, extents: Extents) -> Tensor:
    return x.unflatten(-1, (2, -1)).mT.flatten(-2) if declared and BOTH_HALVES in slot.axes else x


def _as_halves(declared: bool, slot: Slot, x: Tensor) -> Tensor:
    return x.unflatten(-1, (-1, 2)).mT.flatten(-2) if declared and BOTH_HALVES in slot.axes else x


OF_THE_ACTIVATION = (
    Convention("clamp_after_silu", (False, True), in_reference=True),
    Convention("alpha", (1.0,), in_reference=True, least=0),
    Convention("up_offset", (0.0,), in_reference=True, least=0),
    Convention("interleaved", (False, True), encoding=Encoding(encode_input=_interleaved, decode_result=_as_halves)),
)
AMAX_FLOOR = Convention("amax_floor", (None,), in_reference=True, least=0)

"""The conventions of attention. The sparse ops and the indexer share some."""

import math
from collections.abc import Mapping

from torch import Tensor

from ....refs import Estimate
from ....refs.band import ALIGNMENTS
from ...spec.convention import Convention, Encoding, InputClass
from ...spec.slot import Slot


def _in_base_e(base: str, slot: Slot, x: Tensor) -> Tensor:
    return x.double() * math.log(2) if slot.logarithm and base == "2" else x


def _has_empty_rows(expected: Mapping[str, Estimate]) -> bool:
    """Whether a row sees no key: the lse of such a row may be infinite."""
    return any(x.or_infinite is not None and x.or_infinite.any() for x in expected.values())


CAUSAL_ALIGN = Convention("causal_align", ALIGNMENTS, in_reference=True, in_space=True)
LSE_BASE = Convention("lse_base", ("e", "2"), encoding=Encoding(decode_result=_in_base_e))
LSE_INCLUDES_SINK = Convention("lse_includes_sink", (True, False), in_reference=True)
EMPTY_ROWS = Convention(
    "empty_rows", (True, False), in_space=True, permits=InputClass("rows that see no key", _has_empty_rows)
)

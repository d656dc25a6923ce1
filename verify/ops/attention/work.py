"""How many keys each query sees."""

import torch
from torch import Tensor

from ....fixtures import Case, Space, attention_inputs
from ....refs.band import Band
from ...spec.op import TokenWork

PAIRS = "the visible query-key pairs, by who holds the query"
_ROWS_AT_ONCE = 256


def _of_every_query(case: Case, space: Space) -> Tensor:
    mask = attention_inputs(case, space)["mask"] if case.options.get("mask") else None
    lengths = case.documents.get("q_len", (case.q_len,))
    return torch.cat([_of_one_document(case, length, mask) for length in lengths if length])


def _of_one_document(case: Case, length: int, mask: Tensor | None) -> Tensor:
    band = Band.of(length, length, case.causal, case.window, "bottom_right")
    rows = torch.arange(length)
    if mask is None:
        return (rows + band.high).clamp(max=length - 1) - (rows + band.low).clamp(min=0) + 1
    mask = mask.expand(-1, -1, length, length)
    blocks = (slice(start, min(start + _ROWS_AT_ONCE, length)) for start in range(0, length, _ROWS_AT_ONCE))
    return torch.cat([(mask[:, :, rows] & band.visible(rows, slice(0, length))).sum((0, 1, 3)) for rows in blocks])


VISIBLE_KEYS = TokenWork(_of_every_query, PAIRS, uneven_with="causal")

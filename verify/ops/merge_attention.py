"""The merge of two partial attention results, as in a ring or after a split over the keys."""

import functools
import math

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.defined.inputs import Input
from ..defined.formula import define_op

_WITHOUT_KEYS = 0.15  # of each part's rows


def _lse(part: int, case: Case, generator: torch.Generator) -> Tensor:
    """It is -inf where a part saw no key. That both saw none happens only with the values `zero_rows`."""
    shared = torch.Generator().manual_seed(case.seed + 1)
    draw, level = torch.rand(2, case.heads, case.tokens, generator=shared)
    lse = 2 * torch.randn(draw.shape, generator=generator)
    if "large" in case.values:  # past the range of float32's exp, either way
        lse += 400 * level - 200
    if "uneven" in case.values:
        lse *= 30
    empty = (draw // _WITHOUT_KEYS == part) | ((draw > 1 - _WITHOUT_KEYS) & ("zero_rows" in case.values))
    return lse.masked_fill(empty, -math.inf)


@define_op(
    inputs={
        "out_a": "tokens heads value_dim",
        "lse_a": Input("heads tokens", dtype=torch.float32, values=functools.partial(_lse, 0)),
        "out_b": "tokens heads value_dim",
        "lse_b": Input("heads tokens", dtype=torch.float32, values=functools.partial(_lse, 1)),
    },
    outputs={"out": "tokens heads value_dim", "lse": "heads tokens"},
)
def merge_attention(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over the keys of both parts, from each part's own. A row without keys gives 0, and an lse of -inf."""
    empty = lse_a.isinf() & lse_b.isinf()
    lse_a, lse_b = lse_a.masked_fill(empty, 0), lse_b.masked_fill(empty, 0)
    gap = (lse_a - lse_b).T[..., None]
    out = gap.sigmoid() * out_a + (-gap).sigmoid() * out_b
    return out.masked_fill(empty.T[..., None], 0), torch.logaddexp(lse_a, lse_b).masked_fill(empty, -math.inf)

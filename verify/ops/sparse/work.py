"""How many keys each query lists."""

import torch
from torch import Tensor

from .... import fixtures
from ....fixtures import Case, Space
from ...spec.op import TokenWork
from ..attention.work import PAIRS


def _of_every_query(case: Case, space: Space) -> Tensor:
    inputs = fixtures.inputs(case, space)
    indices = inputs["indices"]
    counts = indices >= 0
    if "topk_length" in inputs:
        counts &= torch.arange(indices.shape[2]) < inputs["topk_length"][..., None]
    if case.options.get("causal"):
        counts &= indices <= torch.arange(indices.shape[1])[:, None]
    return counts.sum((0, 2))


LISTED_KEYS = TokenWork(_of_every_query, PAIRS, uneven_with="causal")

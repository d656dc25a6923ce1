"""Predicates on a case that single out the known bugs of other people's kernels, as narrowly as a case allows."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ...fixtures import Case, Space, attention_inputs


def strided(kind: str, *tensors: str) -> Callable[[Case], bool]:
    """Returns a predicate: whether any of these tensors has strides of this kind."""
    return lambda case: any(case.strides.get(name) == kind for name in tensors)


def expanded_along_tokens(case: Case) -> bool:
    """Whether an expanded input has equal tokens, so that a rank's shard of it may have a stride of 0 along them."""
    names = [name for name in "qkv" if case.strides.get(name) == "expanded"]
    inputs = attention_inputs(case.one_period()) if names else {}
    return any(inputs[name].float().unique(dim=1).shape != inputs[name].shape for name in names)


def scale_not_positive(case: Case) -> bool:
    return bool(case.scale <= 0)


def broadcasts_along_keys(case: Case) -> bool:
    return case.kv_len > 1 and any(recipe and recipe[1].endswith("1") for recipe in (case.mask, case.bias))


def mask_empties_a_row(case: Case) -> bool:
    return bool(case.mask) and not _sdpa_inputs(case)[1].any(-1).all()


def has_a_very_low_row(case: Case) -> bool:
    """Whether some row's logits are all so negative that the inverse of their exponentials overflows."""
    inputs, visible = _sdpa_inputs(case)
    q, k = (inputs[name].float().transpose(1, 2) for name in "qk")
    scores = q @ k.repeat_interleave(case.heads // case.kv_heads, 1).mT * case.scale
    return bool(
        scores.masked_fill(~visible, -math.inf).logsumexp(-1).min() < -math.log(torch.finfo(case.torch_dtype).max) + 3
    )


def _sdpa_inputs(case: Case) -> tuple[dict[str, Tensor], Tensor]:
    """Returns the case's inputs and which keys are visible, with causal aligned top left as SDPA has it."""
    case = case.one_period()
    inputs = attention_inputs(case, Space(causal_align="top_left"))
    visible = torch.ones(case.q_len, case.kv_len, dtype=torch.bool)
    return inputs, (visible.tril() if case.causal else visible) & inputs.get("mask", torch.tensor(True))


def past_2_31_elements(case: Case) -> bool:
    return case.q_len * (1 if case.documents else case.batch) * case.heads * case.head_dim >= 2**31


OVERFLOWS = (past_2_31_elements, "values", "offsets overflow in the backward once q has 2^31 elements")
NOT_POSITIVE = (scale_not_positive, "values", "a scale of zero or below gives NaN or zeros")
NAN_MISSES_DV = (lambda case: True, "nan", "a NaN in q or k does not reach all of dV")
MISALIGNED = strided("offset", "q", "k", "v", "grad_out", "mask", "bias")
FLASH_BUGS = [
    (MISALIGNED, "strides", "a view that is not 16-byte aligned ends the CUDA context"),
    (lambda case: case.kv_len > 64, "guards", "with the keys split among blocks, lse is written past its end"),
    NOT_POSITIVE,
    NAN_MISSES_DV,
    OVERFLOWS,
]

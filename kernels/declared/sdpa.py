"""torch's scaled_dot_product_attention, one back end at a time. docs/findings.md has the known bugs."""

import math
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...verify import Unsupported, kernel
from .known import (
    FLASH_BUGS,
    MISALIGNED,
    NOT_POSITIVE,
    broadcasts_along_keys,
    has_a_very_low_row,
    mask_empties_a_row,
)

_SDPA: dict[str, Any] = {"layout": "bhsd", "causal_align": "top_left"}
_HALF = ["bfloat16", "float16"]


def _run(
    backend: SDPBackend,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float,
    causal: bool,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    dropout: float = 0.0,
) -> Tensor:
    # SDPA takes one of causal, mask and bias, so fold them together.
    if causal and (mask is not None or bias is not None):
        triangle = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
        mask, causal = triangle if mask is None else mask & triangle, False
    if bias is not None:
        mask = bias if mask is None else bias.where(mask, -math.inf)
    try:
        with sdpa_kernel(backend), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # one for each back end that is not used
            return F.scaled_dot_product_attention(
                q, k, v, mask, dropout, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
            )
    except RuntimeError as error:
        if str(error).startswith(("No available kernel", "No viable backend")):
            raise Unsupported("torch does not send such a case to this back end") from error
        raise


@kernel("attention", deterministic=True, **_SDPA)
def sdpa_math(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """torch's SDPA, math back end"""
    return _run(SDPBackend.MATH, q, k, v, scale, causal, mask, bias)


@kernel(
    "attention",
    devices=["cpu"],
    where=lambda c: c.head_dim == c.value_dim,
    rounds=["coarse_exp", "running"],
    deterministic=True,
    known=[
        (lambda c: c.scale <= 0 and c.causal, *NOT_POSITIVE[1:]),
        (lambda c: True, "nan", "a row whose scores are NaN is taken for an empty one, and gives zeros"),
    ],
    **_SDPA,
)
def sdpa_flash_cpu(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None) -> Tensor:
    """torch's SDPA, flash back end on the CPU"""
    return _run(SDPBackend.FLASH_ATTENTION, q, k, v, scale, causal, mask)


@kernel(
    "attention",
    devices=["cuda"],
    dtypes=_HALF,
    where=lambda c: c.head_dim == c.value_dim <= 256 and (c.q_len == c.kv_len or not c.causal),
    rounds=["partials"],  # under GQA each query head's dK and dV are stored before they are added
    deterministic=["out", "dk", "dv"],
    known=FLASH_BUGS,
    **_SDPA,
)
def sdpa_flash_cuda(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool) -> Tensor:
    """torch's SDPA, FlashAttention-2 back end"""
    return _run(SDPBackend.FLASH_ATTENTION, q, k, v, scale, causal)


@kernel(
    "attention",
    devices=["cuda"],
    where=lambda c: c.heads == c.kv_heads and c.head_dim % 4 == c.value_dim % 4 == 0,
    deterministic=["out"],
    known=[
        (MISALIGNED, "strides", "a view that is not 16-byte aligned is accepted, then raises"),
        (broadcasts_along_keys, "values", "a mask that broadcasts along the keys is accepted, then raises"),
        (
            lambda c: c.q_len * c.heads * c.head_dim >= 2**31,
            "values",
            "offsets overflow once one batch entry of q has 2^31 elements",
        ),
        (
            lambda c: (c.mask or c.bias) and c.q_len * c.kv_len > 2**32,
            "values",
            "the row offset of a mask wraps at 2^32",
        ),
        (
            lambda c: c.bias and c.bias[0] == "rows_lowest_finite",
            "values",
            "a row that the lowest finite bias hides whole is taken for an empty one",
        ),
        (lambda c: c.bias, "requires_grad", "the backward raises if only the bias requires a gradient"),
    ],
    **_SDPA,
)
def sdpa_efficient(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None, bias: Tensor | None
) -> Tensor:
    """torch's SDPA, memory-efficient back end"""
    return _run(SDPBackend.EFFICIENT_ATTENTION, q, k, v, scale, causal, mask, bias)


@kernel(
    "attention",
    devices=["cuda"],
    dtypes=_HALF,
    where=lambda c: c.head_dim % 8 == c.value_dim % 8 == 0 and max(c.head_dim, c.value_dim) <= 256,
    deterministic=["out"],
    known=[
        (mask_empties_a_row, "values", "a row that a boolean mask hides entirely attends to hidden keys"),
        (lambda c: c.kv_len % 128 == 64 and has_a_very_low_row(c), "values", "very negative logits give NaN gradients"),
        NOT_POSITIVE,
        (broadcasts_along_keys, "values", "a mask that broadcasts along the keys ends the CUDA context"),
        (
            lambda c: c.head_dim != c.value_dim and c.strides.get("q") == "expanded",
            "strides",
            "an expanded q raises when the values have another size",
        ),
        (MISALIGNED, "strides", "a view that is not 16-byte aligned is misread, or ends the CUDA context"),
        (lambda c: "grad_out" in c.strides, "strides", "the backward keeps the first incoming gradient's strides"),
    ],
    **_SDPA,
)
def sdpa_cudnn(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None) -> Tensor:
    """torch's SDPA, cuDNN back end"""
    return _run(SDPBackend.CUDNN_ATTENTION, q, k, v, scale, causal, mask)


@kernel("attention", deterministic=True, **_SDPA)
def sdpa_dropout(q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, dropout: float = 0.0) -> Tensor:
    """torch's SDPA with dropout, math back end"""
    return _run(SDPBackend.MATH, q, k, v, scale, causal, dropout=dropout)


QUICK = ["sdpa_cudnn", "sdpa_efficient", "sdpa_flash_cpu", "sdpa_flash_cuda", "sdpa_math"]

"""torch's varlen_attn. docs/findings.md has the known bugs."""

from torch import Tensor

from ...fixtures import Case
from ...verify import kernel
from .. import torch_varlen
from .known import NAN_MISSES_DV, NOT_POSITIVE, OVERFLOWS


def _window_exceeds_the_keys(case: Case) -> bool:
    keys = max(case.kv_lens)
    return bool(case.window and not case.causal and not 0 <= case.window[1] < keys and max(case.q_lens) > keys + 1)


def _is_taken_for_a_decode_step(case: Case) -> bool:
    is_unmasked = not case.causal and max(case.window or (-1,)) < 0
    return is_unmasked and max(case.q_lens) == 1 and case.q_len != case.batch and case.heads > case.kv_heads


@kernel(
    "varlen_attention",
    devices=["cuda"],
    dtypes=["bfloat16", "float16"],
    where=lambda c: c.head_dim == c.value_dim <= 256 and c.head_dim % 8 == 0,
    contiguous="last",
    rounds=["partials"],  # under GQA each query head's dK and dV are stored before they are added
    deterministic=["out", "lse", "dk", "dv"],
    known=[
        (_window_exceeds_the_keys, "values", "a window's right side is cut to the longest document's keys"),
        (lambda c: c.q_len > sum(c.q_lens), "poison", "rows after the last document get uninitialised gradients"),
        (
            _is_taken_for_a_decode_step,
            "values",
            "under GQA without a mask, if no document has two queries, it raises unless q has one row for each",
        ),
        NOT_POSITIVE,
        OVERFLOWS,
        NAN_MISSES_DV,
    ],
)
def varlen_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    causal: bool,
    window: tuple[int, int] = (-1, -1),
) -> tuple[Tensor, Tensor]:
    """torch's varlen_attn"""
    window = window[0], 0 if causal else window[1]
    return torch_varlen.varlen_attn(q, k, v, cu_seqlens_q, cu_seqlens_k, (max_seqlen_q, max_seqlen_k), scale, window)


QUICK = ["varlen_attn"]

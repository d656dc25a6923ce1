"""torch's varlen_attn. docs/findings.md has the known bugs."""

from torch import Tensor

from ...verify import kernel
from .. import torch_varlen


@kernel(
    "varlen_attention",
    devices=["cuda"],
    dtypes=["bfloat16", "float16"],
    where=lambda c: c.head_dim == c.value_dim <= 256 and c.head_dim % 8 == 0,
    contiguous="last",
    deterministic=["out", "lse", "dk", "dv"],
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

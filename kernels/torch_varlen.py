"""One way to call torch's `varlen_attn`, whose arguments differ between releases."""

import inspect
from typing import Any

from torch import Tensor


def varlen_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    longest: tuple[int, int],
    scale: float,
    window: tuple[int, int],
) -> tuple[Tensor, Tensor]:
    """Returns `out` and `lse`. A window of (-1, 0) is causal, aligned bottom right."""
    from torch.nn.attention import varlen  # takes a second to import, and is of no use without a GPU

    options: dict[str, Any] = {"scale": scale, "window_size": window, "return_aux": varlen.AuxRequest(lse=True)}
    if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters:
        options["enable_gqa"] = True
    out, lse = varlen.varlen_attn(q, k, v, cu_seqlens_q, cu_seqlens_k, *longest, **options)
    return out, lse

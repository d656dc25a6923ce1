"""FlashAttention's algorithm in plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..tiled import Packed, Problem, Tiled

Window = tuple[int, int] | None


def declare(implementation: Tiled, summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a tiled kernel, or a variant of one, with every option of its op."""

    def dense(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float,
        causal: bool = False,
        window: Window = None,
        mask: Tensor | None = None,
        bias: Tensor | None = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        return implementation(Problem(q, k, v, scale, causal, window, mask, bias, sinks, softcap))

    def packed(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        *,
        scale: float,
        causal: bool = False,
        window: Window = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
    ) -> tuple[Tensor, Tensor]:
        return implementation(
            Problem(q, k, v, scale, causal, window, None, None, sinks, softcap, cu_seqlens_q, cu_seqlens_k)
        )

    op, function = ("varlen_attention", packed) if isinstance(implementation, Packed) else ("attention", dense)
    function.__doc__ = summary
    return kernel(op, **keywords)(function)


tiled_attention = declare(Tiled(), "FlashAttention's algorithm in plain PyTorch, with every option", deterministic=True)
tiled_varlen_attention = declare(Packed(), "tiled_attention for packed documents", deterministic=True)

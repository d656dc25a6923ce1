"""SwiGLU in plain PyTorch, with and without quantisation."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..swiglu import Fused, Rows
from ..swiglu_int8 import CONVENTIONS, RowInt8
from ..swiglu_quant import Quantising, Scheme


def declare(implementation: Callable[[Rows], Tensor], summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a SwiGLU kernel with every option."""

    def function(
        x: Tensor, *, weight: Tensor | None = None, clamp: float | None = None, group_counts: Tensor | None = None
    ) -> Tensor:
        return implementation(Rows(x, weight, clamp, group_counts))

    function.__doc__ = summary
    return kernel("swiglu", **keywords)(function)


def declare_quant(implementation: Quantising, summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a quantising SwiGLU kernel with every option."""

    def function(
        x: Tensor,
        *,
        weight: Tensor | None = None,
        clamp: float | None = None,
        group_counts: Tensor | None = None,
        format: str = "fp8_e4m3",
        round_scale: bool = False,
        static_scale: Tensor | None = None,
        target_amax: float = 15.0,
        weighted_origin: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor]:
        scheme = Scheme(format, round_scale, static_scale, target_amax, weighted_origin)
        return implementation(Rows(x, weight, clamp, group_counts), scheme)

    function.__doc__ = summary
    return kernel("swiglu_quant", **keywords)(function)


def declare_int8(implementation: RowInt8, summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares an int8 kernel, with the conventions of serving engines."""

    def function(x: Tensor, *, empty: Callable[..., Tensor], clamp: float | None = None) -> tuple[Tensor, Tensor]:
        return implementation(x, clamp, empty)

    function.__doc__ = summary
    return kernel("swiglu_quant", options={"format": ["int8"]}, **CONVENTIONS | keywords)(function)


fused_swiglu = declare(Fused(), "SwiGLU and its backward in plain PyTorch, with every option", deterministic=True)
fused_swiglu_quant = declare_quant(Quantising(), "SwiGLU's forward, quantised to every format", deterministic=True)

QUICK = ["fused_swiglu", "fused_swiglu_quant"]

"""SwiGLU in TileLang."""

from torch import Tensor

from ...verify import kernel
from ..tilelang import swiglu


@kernel("swiglu", deterministic=True, requires=["tilelang"])
def tilelang_swiglu(
    x: Tensor, *, weight: Tensor | None = None, clamp: float | None = None, group_counts: Tensor | None = None
) -> Tensor:
    """SwiGLU and its backward in TileLang"""
    return swiglu.swiglu(x, weight=weight, clamp=clamp, group_counts=group_counts)


@kernel("swiglu_quant", options={"format": list(swiglu.FORMATS)}, deterministic=True, requires=["tilelang"])
def tilelang_swiglu_quant(
    x: Tensor,
    *,
    weight: Tensor | None = None,
    clamp: float | None = None,
    group_counts: Tensor | None = None,
    format: str,
    round_scale: bool,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """SwiGLU's forward in TileLang, quantised to block FP8"""
    return swiglu.swiglu_quant(
        x,
        weight=weight,
        clamp=clamp,
        group_counts=group_counts,
        format=format,
        round_scale=round_scale,
        output_origin=True,
    )

"""Rotary position embedding in plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..rope import FusedRope, Rotation


def declare(implementation: Callable[[Rotation], Tensor], summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a RoPE kernel with every option."""

    def function(
        x: Tensor,
        positions: Tensor,
        cu_seqlens: Tensor,
        *,
        theta: float,
        interleaved: bool,
        fraction: float,
        offset: int,
    ) -> Tensor:
        return implementation(Rotation(x, cu_seqlens, theta, interleaved, fraction, offset))

    function.__doc__ = summary
    return kernel("rope", **keywords)(function)


fused_rope = declare(FusedRope(), "RoPE and its backward in plain PyTorch, with every option", deterministic=True)

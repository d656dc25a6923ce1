from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..swiglu import Fused, Rows


def declare(implementation: Callable[[Rows], Tensor], summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a SwiGLU kernel with every option."""

    def function(
        x: Tensor, *, weight: Tensor | None = None, clamp: float | None = None, group_counts: Tensor | None = None
    ) -> Tensor:
        return implementation(Rows(x, weight, clamp, group_counts))

    function.__doc__ = summary
    return kernel("swiglu", **keywords)(function)


fused_swiglu = declare(
    Fused(), "SwiGLU and its backward in plain PyTorch, with every option", deterministic=["dx", "dweight"]
)

QUICK = ["fused_swiglu"]

"""RMSNorm in plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..rms_norm import FusedNorm, Norm


def declare(implementation: Callable[[Norm], Any], summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares an RMSNorm kernel with every option."""

    def function(x: Tensor, weight: Tensor, *, residual: Tensor | None = None, eps: float, zero_centered: bool) -> Any:
        return implementation(Norm(x, weight, residual, eps, zero_centered))

    function.__doc__ = summary
    return kernel("rms_norm", **keywords)(function)


fused_rms_norm = declare(FusedNorm(), "RMSNorm and its backward in plain PyTorch, with a residual", deterministic=True)

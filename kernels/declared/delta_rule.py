"""The gated delta rule in plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..delta_rule import ChunkedDeltaRule


def declare(implementation: Callable[..., Any], summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a kernel for the gated delta rule, with every option."""

    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        *,
        initial_state: Tensor | None = None,
        scale: float | None = None,
    ) -> Any:
        return implementation(q, k, v, g, beta, initial_state, scale)

    function.__doc__ = summary
    return kernel("gated_delta_rule", **keywords)(function)


chunked_delta_rule = declare(ChunkedDeltaRule(), "the gated delta rule in plain PyTorch, in chunks", deterministic=True)

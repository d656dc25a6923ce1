"""Cross-entropy in plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..cross_entropy import Logits, OnlineCrossEntropy


def declare(implementation: Callable[[Logits], Tensor], summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a kernel for the reduced cross-entropy, with every option."""

    def function(
        logits: Tensor,
        labels: Tensor,
        *,
        ignore_index: int,
        label_smoothing: float,
        softcap: float | None = None,
        reduction: str,
    ) -> Tensor:
        return implementation(Logits(logits, labels, ignore_index, label_smoothing, softcap, reduction))

    function.__doc__ = summary
    return kernel("cross_entropy", **keywords)(function)


def declare_by_token(
    implementation: Callable[[Logits], Tensor], summary: str = "", **keywords: Any
) -> Callable[..., Any]:
    """Declares a kernel for each token's cross-entropy, with every option."""

    def function(
        logits: Tensor, labels: Tensor, *, ignore_index: int, label_smoothing: float, softcap: float | None = None
    ) -> Tensor:
        return implementation(Logits(logits, labels, ignore_index, label_smoothing, softcap, "none"))

    function.__doc__ = summary
    return kernel("token_cross_entropy", **keywords)(function)


online_cross_entropy = declare(
    OnlineCrossEntropy(), "cross-entropy in plain PyTorch, a block of logits at a time", deterministic=True
)
online_token_cross_entropy = declare_by_token(OnlineCrossEntropy(), "the same for each token", deterministic=True)

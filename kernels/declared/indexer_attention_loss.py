"""The indexer's loss against the main attention, in plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..indexer_attention_loss import BlockedLoss, Distillation


def declare(implementation: Callable[[Distillation], Tensor], summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a kernel for this loss, with every option."""

    def function(
        q: Tensor,
        k: Tensor,
        w: Tensor,
        indices: Tensor,
        attn_q: Tensor,
        attn_k: Tensor,
        *,
        loss_mask: Tensor | None = None,
        sparse: bool,
        scale: float | None = None,
        coeff: float,
        eps: float | None = None,
    ) -> Tensor:
        return implementation(Distillation(q, k, w, indices, attn_q, attn_k, loss_mask, sparse, scale, coeff, eps))

    function.__doc__ = summary
    return kernel("indexer_attention_loss", **keywords)(function)


blocked_indexer_loss = declare(
    BlockedLoss(), "the indexer's loss against attention in plain PyTorch", deterministic=True
)

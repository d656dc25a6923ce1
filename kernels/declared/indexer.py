from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..indexer_loss import IndexerLoss, LossProblem


def declare_loss(implementation: IndexerLoss, summary: str = "", **keywords: Any) -> Callable[..., Any]:
    def loss(
        q: Tensor,
        k: Tensor,
        w: Tensor,
        indices: Tensor,
        target: Tensor,
        *,
        scale: float,
        coeff: float = 1.0,
        loss_mask: Tensor | None = None,
    ) -> Tensor:
        return implementation(LossProblem(q, k, w, indices, target, scale, coeff, loss_mask))

    loss.__doc__ = summary
    return kernel("indexer_loss", **keywords)(loss)


torch_indexer_loss = declare_loss(IndexerLoss(), "The indexer's loss in plain PyTorch, on the chosen keys alone")

QUICK = ["torch_indexer_loss"]

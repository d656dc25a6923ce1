"""Top-k, the indexer and its loss in plain PyTorch. Each `declare_*` also serves their variants."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..indexer import Indexer, IndexerProblem
from ..indexer_loss import EPS, IndexerLoss, LossProblem
from ..topk import TopK


def declare_topk(implementation: TopK, summary: str = "", **keywords: Any) -> Callable[..., Any]:
    def topk(scores: Tensor, starts: Tensor, ends: Tensor, *, k: int) -> Tensor:
        return implementation(scores, starts, ends, k)

    topk.__doc__ = summary
    return kernel("topk", **keywords)(topk)


def declare_indexer(
    implementation: Indexer, summary: str = "", returns_scores: bool = True, **keywords: Any
) -> Callable[..., Any]:
    def indexer(
        q: Tensor,
        k: Tensor,
        w: Tensor,
        *,
        topk: int,
        scale: float,
        causal: bool = False,
        window: int = 0,
        ratio: int = 1,
        starts: Tensor | None = None,
        ends: Tensor | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        indices, scores = implementation(IndexerProblem(q, k, w, topk, scale, causal, window, ratio, starts, ends))
        return indices, scores if returns_scores else None

    indexer.__doc__ = summary
    return kernel("indexer", **keywords)(indexer)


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
        eps: float = EPS,
        loss_mask: Tensor | None = None,
    ) -> Tensor:
        return implementation(LossProblem(q, k, w, indices, target, scale, coeff, loss_mask, eps=eps))

    loss.__doc__ = summary
    keywords.setdefault("options", {"eps": [None]})  # not every variant takes another
    return kernel("indexer_loss", **keywords)(loss)


torch_topk = declare_topk(TopK(), "torch.topk within each row's range", deterministic=True)
torch_indexer = declare_indexer(
    Indexer(), "The lightning indexer in plain PyTorch, with every option", deterministic=True
)
torch_indexer_loss = declare_loss(
    IndexerLoss(), "The indexer's loss in plain PyTorch, on the chosen keys alone", deterministic=True, options=None
)

QUICK = ["torch_topk", "torch_indexer", "torch_indexer_loss"]

"""The indexer and its loss of `kernels.tilelang`, with each back end."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..tilelang import indexer as library

# Small, so that ordinary cases are taken in several chunks.
_SCRATCH_BYTES = 2**19


def declare_backend(backend: str, **keywords: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Declares the indexer and its loss with this back end."""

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
    ) -> tuple[Tensor, Tensor]:
        options: dict[str, Any] = {"scale": scale, "causal": causal, "window": window, "ratio": ratio}
        options |= {"starts": starts, "ends": ends, "backend": backend}
        indices = library.indexer(q, k, w, topk=topk, scratch_bytes=_scratch(q), **options)
        return indices, library.indexer_scores(q, k, w, **options)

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
        options: dict[str, Any] = {"scale": scale, "coeff": coeff, "loss_mask": loss_mask, "backend": backend}
        return library.indexer_loss(q, k, w, indices, target, scratch_bytes=_scratch(q), **options)

    indexer.__doc__ = f"The lightning indexer's scores and choice, back end {backend}"
    loss.__doc__ = f"The indexer's loss with a deterministic backward, back end {backend}"
    keywords["deterministic"] = True
    return kernel("indexer", **keywords)(indexer), kernel("indexer_loss", **keywords)(loss)


def _scratch(q: Tensor) -> int:
    return library.SCRATCH_BYTES if q.is_cuda else _SCRATCH_BYTES


# Head sizes from 129 to 256 work too, and compile everything a second time.
tilelang_indexer, tilelang_indexer_loss = declare_backend(
    "tilelang", requires=["tilelang"], sizes={"head_dim": range(1, 129)}
)
unfused_indexer, unfused_indexer_loss = declare_backend("unfused")

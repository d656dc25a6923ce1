"""Sparse MLA and the indexer's loss under context parallelism."""

from typing import Any

from torch import Tensor

from ...verify import kernel
from .. import cp


@kernel("sparse_mla", partition="zigzag", deterministic=True)
def sparse_mla_cp(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    group: Any,
    scale: float,
    value_dim: int,
    sinks: Tensor | None,
    topk_length: Tensor | None,
    causal: bool,
) -> tuple[Tensor, Tensor]:
    """Sparse MLA over gathered keys, split zigzag"""
    options: dict[str, Any] = {"scale": scale, "value_dim": value_dim, "topk_length": topk_length, "causal": causal}
    return cp.sparse_mla_attention(q, kv, indices, group=group, sinks=sinks, zigzag=True, **options)


@kernel("indexer_loss", partition="contiguous", deterministic=True)
def indexer_loss_cp(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    indices: Tensor,
    target: Tensor,
    *,
    group: Any,
    seqlens: Tensor,
    scale: float,
    coeff: float,
    loss_mask: Tensor | None,
) -> Tensor:
    """The indexer's loss over gathered keys, as a mean over the rows of all ranks"""
    options: dict[str, Any] = {"scale": scale, "coeff": coeff, "loss_mask": loss_mask, "length": int(seqlens[0])}
    return cp.indexer_loss(q, k, w, indices, target, group=group, **options)

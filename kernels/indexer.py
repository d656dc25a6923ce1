"""The lightning indexer in plain PyTorch, a tile of keys at a time, in float32."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .topk import TopK


@dataclass(frozen=True)
class IndexerProblem:
    q: Tensor
    k: Tensor
    w: Tensor
    topk: int
    scale: float
    causal: bool = False
    window: int = 0
    ratio: int = 1
    starts: Tensor | None = None
    ends: Tensor | None = None

    def but(self, **changes: Any) -> "IndexerProblem":
        return dataclasses.replace(self, **changes)

    def rounded(self, x: Tensor) -> Tensor:
        return x.to(self.q.dtype).float()


class Indexer:
    """The indexer. Each step is a method, so that a variant can change one."""

    block_elements = 2**24
    select = TopK()

    def __call__(self, p: IndexerProblem) -> tuple[Tensor, Tensor]:
        """Returns `indices [B,Sq,topk]`, and `scores [B,Sq,Sk]` for all keys, candidates or not."""
        scores = self.scores(p)
        return self.select(scores, *self.ranges(p), p.topk), scores

    def ranges(self, p: IndexerProblem) -> tuple[Tensor, Tensor]:
        """Returns each query's first candidate, and the key after its last."""
        ends = torch.full(p.q.shape[:2], p.k.shape[1], device=p.q.device)
        if p.causal or p.window or p.ratio > 1:
            ends = ends.minimum(self.keys_seen(p, torch.arange(p.q.shape[1], device=p.q.device)) - p.window)
        starts = torch.zeros_like(ends) if p.starts is None else p.starts
        return starts, ends if p.ends is None else ends.minimum(p.ends)

    def keys_seen(self, p: IndexerProblem, query: Tensor) -> Tensor:
        """Returns how many keys are causally visible to each query, where a key stands for `ratio` tokens."""
        return (query + 1) // p.ratio + p.k.shape[1] - p.q.shape[1] // p.ratio

    def scores(self, p: IndexerProblem) -> Tensor:
        """Returns `[B,Sq,Sk]`: the sum over heads of `w * relu(scale * q . k)`."""
        q, tile = p.q.float().flatten(1, 2), max(1, self.block_elements // max(p.w.numel(), 1))
        products = (self.products(p, q, keys.float()).unflatten(1, p.q.shape[1:3]) for keys in p.k.split(tile, 1))
        return torch.cat([self.over_heads(p, x) for x in products], -1)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def products(self, p: IndexerProblem, q: Tensor, keys: Tensor) -> Tensor:
        return self.matmul(q, keys.mT) * p.scale

    def activate(self, products: Tensor) -> Tensor:
        return products.relu()

    def over_heads(self, p: IndexerProblem, products: Tensor) -> Tensor:
        return self.matmul(p.w[:, :, None].float(), self.activate(products))[:, :, 0]

"""Block-sparse attention in plain PyTorch: `Tiled` under the mask that the lists of blocks stand for."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .tiled import Problem, Tiled


@dataclass(frozen=True)
class Lists:
    indices: Tensor
    counts: Tensor
    block_size: int

    def blocks(self, length: int) -> int:
        return -(-length // self.block_size)


class BlockSparse:
    def __call__(self, p: Problem, lists: Lists) -> tuple[Tensor, Tensor]:
        """Returns `out` and `lse`, with `out` differentiable."""
        indices, counts = self.rows(p, lists)
        counted = torch.arange(indices.shape[-1], device=p.q.device) < counts[..., None]
        query_block, key_block = (torch.arange(x.shape[1], device=p.q.device) // lists.block_size for x in (p.q, p.k))
        listed = ((indices[..., None] == key_block) & counted[..., None]).any(-2)
        return self.attend(p.but(mask=listed[:, :, query_block]))

    def rows(self, p: Problem, lists: Lists) -> tuple[Tensor, Tensor]:
        """Returns the list and the count of each block of queries."""
        rows = lists.blocks(p.q.shape[1])
        return lists.indices[:, :, :rows], lists.counts[:, :, :rows]

    def attend(self, p: Problem) -> tuple[Tensor, Tensor]:
        return Tiled()(p)

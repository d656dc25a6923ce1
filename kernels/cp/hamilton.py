"""Hamilton attention: the local keys are cut into pieces, and each goes round a ring of its own, over other links.

A piece keeps its rows wherever it is, so what a rank holds always has the layout of its own keys, documents included.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .algorithm import Job
from .collectives import Transfer, exchange, pack, size_and_rank, unpack
from .cycles import Cycles, checked_cycles, hamiltonian_cycles
from .local import LocalKernel
from .ring import Steps, ZigzagRing


class Hamilton(ZigzagRing):
    """A ring whose every step sends one piece of the keys along each cycle."""

    def __init__(self, cycles: Cycles, rank: int) -> None:
        self.targets, self.sources = (
            [cycle[(cycle.index(rank) + way) % len(cycle)] for cycle in cycles] for way in (1, -1)
        )

    def shift(self, job: Job[Steps], tensors: Sequence[Tensor]) -> Transfer:
        message = pack(tensors)
        pieces = [[piece] for piece in message.tensor_split(len(self.targets), 1) if piece.numel()]
        moving = exchange(dict(zip(self.targets, pieces)), dict(zip(self.sources, pieces)), job.group, message.device)
        return Transfer(moving.works, lambda: unpack(torch.cat(moving.read(), 1), tensors), moving.sent)


def hamilton_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor | None = None,
    *,
    group: Any = None,
    scale: float | None = None,
    cycles: Sequence[Sequence[int]] | None = None,
    local: LocalKernel | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs full attention on `[B,S/ranks,H,D]`, or on `[T/ranks,H,D]` with `cu_seqlens`, over several rings at once.

    Any equal split of each document will do. `cycles` lists each ring's ranks in order, and defaults to
    `hamiltonian_cycles(ranks)`.
    """
    ranks, rank = size_and_rank(group)
    rings = hamiltonian_cycles(ranks) if cycles is None else checked_cycles(cycles, ranks)
    return Hamilton(rings, rank).attend(q, k, v, cu_seqlens, group, scale, False, local)

"""Faults that outlive a call or vary between calls: caches, shared buffers and races."""

import random

import torch
from torch import Tensor

from ..tiled import Gradients, Packed, Problem, Tiled
from .catalogue import plant
from .memory import taken_as_contiguous

HISTORY, RACES = "call history", "races"


def _shapes(p: Problem) -> tuple[object, ...]:
    return p.q.shape, p.k.shape, p.v.shape, p.q.dtype


@plant(HISTORY, r"only the second call is wrong, and only on strided inputs")
class ContiguousOnlyOnCacheMiss(Tiled):
    """Q is made contiguous only when the compile cache misses."""

    def __init__(self) -> None:
        self.compiled: set[object] = set()

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        hit = _shapes(p) in self.compiled
        self.compiled.add(_shapes(p))
        return super().forward(p.but(q=taken_as_contiguous(p.q)) if hit else p)


@plant(HISTORY, r"carries over from one call to the next, though scale has changed")
class ScaleCompiledIn(Tiled):
    """The scale is a compile-time constant, and no part of the cache's key."""

    def __init__(self) -> None:
        self.scales: dict[object, float] = {}

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        return super().forward(p.but(scale=self.scales.setdefault(_shapes(p), p.scale)))


@plant(HISTORY, r"carries over from one call to the next$")
class OffsetsCachedByShape(Packed):
    """Document offsets are cached by the tensors' shapes."""

    def __init__(self) -> None:
        self.cache: dict[object, tuple[list[int], list[int]]] = {}

    def offsets(self, p: Problem) -> tuple[list[int], list[int]]:
        offsets = super().offsets(p)
        return self.cache.setdefault((_shapes(p), len(offsets[0])), offsets)


@plant(HISTORY, r"state outside its own forward")
class LseKeptInAWorkspace(Tiled):
    """The forward leaves lse in a workspace that all calls share."""

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        out, self.workspace = super().forward(p)
        return out, self.workspace.clone()

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        return super().backward(p, out, self.workspace, grad_out)


@plant(HISTORY, r"a reused buffer")
class OutputBufferReused(Tiled):
    """Calls with the same shapes return the same output buffer."""

    def __init__(self) -> None:
        self.buffers: dict[object, Tensor] = {}

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        out, lse = super().forward(p)
        return self.buffers.setdefault(_shapes(p), torch.zeros_like(out)).data.copy_(out), lse


@plant(RACES, r"dq is not deterministic: the terms of a sum", deterministic=True)
class DeterministicFlagIgnored(Tiled):
    """dQ is summed over key tiles in whatever order they finish."""

    def tiles(self, p: Problem, backward: bool) -> list[slice]:
        tiles = super().tiles(p, backward)
        return random.sample(tiles, len(tiles)) if backward else tiles

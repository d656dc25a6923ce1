"""Rotary position embedding in plain PyTorch, from the documents' offsets, with a hand-written backward."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .autograd import differentiable


@dataclass(frozen=True)
class Rotation:
    """The inputs of one call: `x [T,H,D]`, and the offsets of its documents."""

    x: Tensor
    cu_seqlens: Tensor
    theta: float
    interleaved: bool
    fraction: float
    offset: int


class FusedRope:
    """The kernel. Each step is a method, so that a variant can change one."""

    def __call__(self, p: Rotation) -> Tensor:
        return differentiable(self, p, ("x",))[0]

    def positions(self, p: Rotation) -> Tensor:
        tokens = torch.arange(len(p.x), device=p.x.device)
        document = torch.searchsorted(p.cu_seqlens.long(), tokens, right=True) - 1
        return (tokens - p.cu_seqlens[document] + p.offset).float()

    def frequencies(self, p: Rotation, width: int) -> Tensor:
        return 1 / p.theta ** (2 * torch.arange(width // 2, device=p.x.device).float() / width)

    def pairs(self, p: Rotation, width: int) -> tuple[slice, slice]:
        if p.interleaved:
            return slice(0, width, 2), slice(1, width, 2)
        return slice(0, width // 2), slice(width // 2, width)

    def turned(self, p: Rotation, x: Tensor, direction: int) -> Tensor:
        width = int(x.shape[2] * p.fraction)
        angles = torch.outer(self.positions(p), self.frequencies(p, width))[:, None]
        cos, sin, (first, second) = angles.cos(), direction * angles.sin(), self.pairs(p, width)
        a, b, y = x[..., first].float(), x[..., second].float(), x.new_empty(x.shape)
        y[..., first] = a * cos - b * sin
        y[..., second] = b * cos + a * sin
        y[..., width:] = x[..., width:]
        return y

    def forward(self, p: Rotation) -> tuple[Tensor]:
        return (self.turned(p, p.x, 1),)

    def backward(self, p: Rotation, dy: Tensor) -> dict[str, Tensor]:
        return {"x": self.turned(p, dy, -1)}

"""RMSNorm in plain PyTorch, as a fused kernel does it: float32 inside, blocks of rows, and a hand-written backward."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .autograd import differentiable

_ROWS = 32  # that one program adds up for the weight's gradient


@dataclass(frozen=True)
class Norm:
    """The inputs of one call: `x [T,H]`, `weight [H]` and `residual [T,H]`."""

    x: Tensor
    weight: Tensor
    residual: Tensor | None
    eps: float
    zero_centered: bool


class FusedNorm:
    """The kernel. Each step is a method, so that a variant can change one."""

    def __call__(self, p: Norm) -> tuple[Tensor, ...]:
        return differentiable(self, p, ("x", "weight", "residual"))

    def gain(self, p: Norm) -> Tensor:
        return p.weight.float() + 1 if p.zero_centered else p.weight.float()

    def inverse_rms(self, p: Norm, total: Tensor) -> Tensor:
        return torch.rsqrt((total * total).sum(-1, keepdim=True) / total.shape[-1] + p.eps)

    def total(self, p: Norm) -> Tensor:
        return p.x.float().clone() if p.residual is None else p.x.float() + p.residual.float()

    def forward(self, p: Norm) -> tuple[Tensor, Tensor]:
        total = self.total(p)
        return (total * self.inverse_rms(p, total) * self.gain(p)).to(p.x.dtype), total.to(p.x.dtype)

    def blocks(self, rows: int) -> range:
        return range(0, rows, _ROWS)

    def backward(self, p: Norm, dy: Tensor, dtotal: Tensor) -> dict[str, Tensor]:
        total, dy = self.total(p), dy.float()
        inverse = self.inverse_rms(p, total)
        normed, scaled = total * inverse, dy * self.gain(p)
        dx = inverse * (scaled - normed * (scaled * normed).mean(-1, keepdim=True)) + dtotal.float()
        dweight = torch.zeros_like(total[0])
        for start in self.blocks(len(total)):
            dweight += (dy[start : start + _ROWS] * normed[start : start + _ROWS]).sum(0)
        return {"x": dx, "weight": dweight, "residual": dx}

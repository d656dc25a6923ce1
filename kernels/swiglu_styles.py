"""Correct SwiGLU kernels that round in different places, which the pass rule must accept."""

import math

import torch
from torch import Tensor

from .swiglu import Fused, Rows
from .swiglu_quant import Quantising


def _live(p: Rows) -> tuple[Tensor, Tensor, Tensor | None]:
    live = Fused().live(p)
    gate, up = p.x[:live].chunk(2, -1)
    return gate, up, None if p.weight is None else p.weight[:live, None]


def _padded(y: Tensor, p: Rows) -> Tensor:
    return torch.nn.functional.pad(y.to(p.x.dtype), (0, 0, 0, len(p.x) - len(y)))


def by_autograd(p: Rows) -> Tensor:
    """Computes in float32, with autograd. At the limit, torch's minimum and maximum pass on half of the gradient."""
    gate, up, weight = _live(p)
    gate, up = gate.float(), up.float()
    if p.clamp:
        limit = gate.new_tensor(p.clamp)
        gate, up = gate.minimum(limit), up.minimum(limit).maximum(-limit)
    y = torch.nn.functional.silu(gate) * up
    return _padded(y if weight is None else y * weight, p)


def eager(p: Rows) -> Tensor:
    """Computes every step in the input's dtype. At the limit, torch's clamp passes on all of the gradient."""
    gate, up, weight = _live(p)
    if p.clamp:
        gate, up = gate.clamp(max=p.clamp), up.clamp(-p.clamp, p.clamp)
    y = gate * gate.sigmoid() * up
    return _padded(y if weight is None else y * weight.to(y.dtype), p)


class FastExp(Fused):
    """Takes the sigmoid from exp2, as a GPU does, and sums the weight's gradient one channel after another."""

    def sigmoid(self, a: Tensor) -> Tensor:
        return (1 + (a * -math.log2(math.e)).exp2()).reciprocal()

    def slope(self, a: Tensor, s: Tensor) -> Tensor:
        return s + a * s - a * s * s

    def row_sums(self, p: Rows, x: Tensor) -> Tensor:
        return torch.from_numpy(x.cpu().numpy().cumsum(-1)[:, -1]).to(x.device)  # torch's would add in float64


class ByTanh(Fused):
    """Takes the sigmoid from tanh."""

    def sigmoid(self, a: Tensor) -> Tensor:
        return 0.5 + 0.5 * (0.5 * a).tanh()


class CoarseTanh(Fused):
    """Uses a tanh of 11 bits, like a GPU's own, and a running sum in the input's dtype."""

    def sigmoid(self, a: Tensor) -> Tensor:
        return 0.5 + 0.5 * (0.5 * a).tanh().half().float()

    def row_sums(self, p: Rows, x: Tensor) -> Tensor:
        total = p.x.new_zeros(len(x))
        for tile in x.split(32, -1):
            total = (total + tile.sum(-1)).to(total.dtype)
        return total.float()


class Dividing(Quantising):
    """Divides by the scale, and takes FP4's exponent from the float32 amax."""

    def scaled(self, blocks: Tensor, scale: Tensor) -> Tensor:
        return blocks / scale[..., None]

    def fp4_exponent(self, amax: Tensor) -> Tensor:
        return amax.view(torch.int32) >> 23


class Unfused(Quantising):
    """Runs an eager SwiGLU, and then quantises its result."""

    def activations(self, p: Rows) -> tuple[Tensor, Tensor]:
        live = self.swiglu.live(p)
        return eager(Rows(p.x, None, p.clamp))[:live].float(), eager(p)[:live].float()

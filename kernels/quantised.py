"""Attention that narrows its operands to 8 bits inside, in plain PyTorch."""

from collections.abc import Mapping

import torch
from torch import Tensor

from .tiled import Problem, Tiled


def narrowed(x: Tensor, dtype: str, peak: Tensor | float) -> Tensor:
    """Returns `x` as float32 after a round trip through `dtype`, scaled so that `peak` is the largest number there."""
    if dtype in ("float16", "bfloat16"):
        return x.to(getattr(torch, dtype)).float()
    largest = 127 if dtype == "int8" else torch.finfo(getattr(torch, dtype)).max
    scale = (torch.as_tensor(peak) / largest).clamp(min=1e-30)
    stored = (x / scale).clamp(-largest, largest)
    return (stored.round() if dtype == "int8" else stored.to(getattr(torch, dtype)).float()) * scale


class Quantised(Tiled):
    """Narrows the operands that `quantises` names, with a scale for each head. The backward uses the same ones."""

    def __init__(self, quantises: Mapping[str, str]) -> None:
        self.quantises = quantises

    def operands(self, p: Problem) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (self.narrow(name, x) for name, x in zip("qkv", super().operands(p)))
        return q, k, v

    def narrow(self, name: str, x: Tensor) -> Tensor:
        return narrowed(x, self.quantises[name], x.abs().amax((2, 3), keepdim=True)) if name in self.quantises else x

    def as_operand(self, p: Problem, weights: Tensor) -> Tensor:
        return narrowed(weights, self.quantises["p"], 1.0) if "p" in self.quantises else p.rounded(weights)

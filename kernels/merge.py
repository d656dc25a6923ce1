"""The merge of two partial attention results in plain PyTorch, with a hand-written backward."""

import math
from dataclasses import dataclass

from torch import Tensor

from .autograd import differentiable


@dataclass(frozen=True)
class Parts:
    """The inputs of one call: each part's `out [T,H,Dv]` and `lse [H,T]`."""

    out_a: Tensor
    lse_a: Tensor
    out_b: Tensor
    lse_b: Tensor


class FusedMerge:
    """The kernel. Each step is a method, so that a variant can change one."""

    def __call__(self, p: Parts) -> tuple[Tensor, ...]:
        return differentiable(self, p, ("out_a", "lse_a", "out_b", "lse_b"))

    def shift(self, p: Parts) -> Tensor:
        """Returns what is subtracted before `exp`."""
        top = p.lse_a.maximum(p.lse_b)
        return top.masked_fill(top == -math.inf, 0)

    def weights(self, p: Parts) -> tuple[Tensor, Tensor, Tensor]:
        """Returns each part's weight as `[T,H,1]`, and the merged lse."""
        shift = self.shift(p)
        a, b = (p.lse_a - shift).exp(), (p.lse_b - shift).exp()
        total = (a + b).masked_fill(a + b == 0, 1)
        return (a / total).T[..., None], (b / total).T[..., None], shift + (a + b).log()

    def forward(self, p: Parts) -> tuple[Tensor, Tensor]:
        a, b, lse = self.weights(p)
        return (a * p.out_a.float() + b * p.out_b.float()).to(p.out_a.dtype), lse

    def backward(self, p: Parts, dout: Tensor, dlse: Tensor) -> dict[str, Tensor]:
        (a, b, _), dout = self.weights(p), dout.float()
        dgap = (a * b * dout * (p.out_a.float() - p.out_b.float())).sum(-1).T
        dlse_a, dlse_b = a[..., 0].T * dlse + dgap, b[..., 0].T * dlse - dgap
        return {"out_a": a * dout, "lse_a": dlse_a, "out_b": b * dout, "lse_b": dlse_b}

"""Faults of RMSNorm, and correct kernels in several styles."""

import functools

import torch
from torch import Tensor

from ..declared.rms_norm import declare, fused_rms_norm
from ..rms_norm import FusedNorm, Norm
from .catalogue import CORRECT, plant
from .maths import OPTION, RANGE, TAILS

_plant = functools.partial(plant, using=declare)


def _by_torch(p: Norm) -> Tensor:
    total = p.x.float() if p.residual is None else p.x.float() + p.residual.float()
    return torch.rms_norm(total, p.weight.shape, p.weight.float() + p.zero_centered, p.eps).to(p.x.dtype)


def _as_in_llama(p: Norm) -> tuple[Tensor, Tensor]:
    total = p.x.clone() if p.residual is None else p.x + p.residual
    wide = total.float()
    normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + p.eps)).to(p.x.dtype)
    return normed * (p.weight + p.zero_centered), total


CORRECT |= {
    "fused_rms_norm": fused_rms_norm,
    "correct_rms_norm_torch": declare(_by_torch),
    "correct_rms_norm_eager": declare(_as_in_llama, rounds=["intermediates"]),
}


@_plant(RANGE)
class RmsNormEpsOutsideTheRoot(FusedNorm):
    """eps is added to the root mean square, and not to the mean square."""

    def inverse_rms(self, p: Norm, total: Tensor) -> Tensor:
        return 1 / (total.square().mean(-1, keepdim=True).sqrt() + p.eps)


@_plant(TAILS, r"multiple of 32|leaves out some tokens")
class RmsNormLastRowsLeftOut(FusedNorm):
    """The weight's gradient leaves out the rows after the last whole block."""

    def blocks(self, rows: int) -> range:
        return super().blocks(rows)[: rows // 32]


@_plant(OPTION, r"drops the gradient of total")
class RmsNormResidualStreamCut(FusedNorm):
    """The gradient that arrives through the returned sum is not added to dx."""

    def backward(self, p: Norm, dy: Tensor, dtotal: Tensor) -> dict[str, Tensor]:
        return super().backward(p, dy, torch.zeros_like(dtotal))

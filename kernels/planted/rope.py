"""Faults of rotary position embedding, and correct kernels in several styles."""

import functools
from dataclasses import replace

import torch
from torch import Tensor

from ..declared.rope import declare, fused_rope
from ..rope import FusedRope, Rotation
from .catalogue import CORRECT, plant
from .maths import OFFSETS, OPTION, PRECISION

_plant = functools.partial(plant, using=declare)


def _eager(p: Rotation) -> Tensor:
    width, steps = int(p.x.shape[2] * p.fraction), FusedRope()
    angles = torch.outer(steps.positions(p), steps.frequencies(p, width))[:, None]
    cos, sin, (first, second) = angles.cos().to(p.x.dtype), angles.sin().to(p.x.dtype), steps.pairs(p, width)
    y = p.x.clone()
    y[..., first] = p.x[..., first] * cos - p.x[..., second] * sin
    y[..., second] = p.x[..., second] * cos + p.x[..., first] * sin
    return y


CORRECT |= {"fused_rope": fused_rope, "correct_rope_eager": declare(_eager, rounds=["intermediates"])}


@_plant(OFFSETS)
class RopePositionsRunOn(FusedRope):
    """Positions count through the whole pack, and do not restart in each document."""

    def positions(self, p: Rotation) -> Tensor:
        return torch.arange(len(p.x), device=p.x.device).float() + p.offset


@_plant(PRECISION)
class RopeNarrowPositions(FusedRope):
    """Positions are held in the dtype of x, so in bfloat16 those past 256 are rounded."""

    def positions(self, p: Rotation) -> Tensor:
        return super().positions(p).clamp(max=torch.finfo(p.x.dtype).max).to(p.x.dtype).float()


@_plant(OPTION, r"interleaved")
class RopeBackwardIgnoresPairing(FusedRope):
    """The backward always pairs the two halves."""

    def backward(self, p: Rotation, dy: Tensor) -> dict[str, Tensor]:
        return super().backward(replace(p, interleaved=False), dy)

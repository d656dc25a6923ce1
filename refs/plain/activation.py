"""SwiGLU, and SwiGLU with a quantised result."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

# By element type: its mantissa bits, the exponent of its smallest normal number, and its largest number.
_ELEMENTS = {
    "e4m3": (3, -6, 448.0),
    "e5m2": (2, -14, 57344.0),
    "e2m1": (1, 0, 6.0),
    "e1m2": (2, 0, 1.75),
    "int8": (6, 6, 127.0),
}


def swiglu(
    x: Tensor,
    *,
    weight: Tensor | None = None,
    clamp: float | None = None,
    group_counts: Tensor | None = None,
    clamp_after_silu: bool = False,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Tensor:
    """Returns `y [T,H] = silu(gate) * up * weight` for `x [T,2H] = [gate, up]` and `weight [T]`.

    Rows past the sum of `group_counts` are 0. gpt-oss has `alpha=1.702` and `up_offset=1`.
    """
    live = len(x) if group_counts is None else min(len(x), int(group_counts.sum()))
    gate, up = x[:live].chunk(2, -1)
    if clamp is not None:  # unlike torch.clamp, this has no gradient exactly at the limit
        gate = gate if clamp_after_silu else gate.where(gate < clamp, clamp)
        up = up.where(up.abs() < clamp, clamp * up.sign())
    silu = gate * torch.sigmoid(alpha * gate)
    if clamp is not None and clamp_after_silu:
        silu = silu.where(silu < clamp, clamp)
    y = silu * (up + up_offset)
    if weight is not None:
        y = y * weight[:live, None]
    return F.pad(y, (0, 0, 0, len(x) - live))


@torch.no_grad()
def swiglu_quant(
    x: Tensor,
    *,
    weight: Tensor | None = None,
    clamp: float | None = None,
    group_counts: Tensor | None = None,
    format: str = "fp8_e4m3",
    round_scale: bool = False,
    static_scale: Tensor | None = None,
    target_amax: float | None = None,
    weighted_origin: bool = False,
    scale_per: int | str | None = None,
    amax_floor: float | None = None,
    **conventions: Any,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns `y [T,H]`, `y_scale [T,blocks]` and `y_origin [T,H]`. `y` times its block's scale is about `swiglu`.

    `y` and `y_scale` hold numbers that the format can store, not the bytes that stand for them. `conventions` are the
    last three arguments of `swiglu`.
    """
    y = swiglu(x, weight=weight, clamp=clamp, group_counts=group_counts, **conventions)
    origin = y if weighted_origin else swiglu(x, clamp=clamp, group_counts=group_counts, **conventions)
    if format == "hifloat8":  # a scale for each group of rows
        scale, start = y.new_ones(len(y), 1), 0
        for group, count in enumerate([len(y)] if group_counts is None else group_counts.tolist()):
            rows, start = slice(start, start + count), start + count
            amax = F.pad(y[rows].abs().flatten(), (0, 1), value=1e-8 if amax_floor is None else amax_floor).max()
            scale[rows] = amax / (target_amax or 15) if static_scale is None else 1 / static_scale[group]
        return round_to_hifloat8(y / scale), scale, origin
    family, _, element = format.rpartition("_")  # a scale for each block of channels
    per = 32 if family.startswith("mx") else scale_per or (128 if family == "fp8" else "row")
    blocks = y.split(per if isinstance(per, int) else y.shape[1], -1)
    amaxes = [x.abs().max().expand(len(x), 1) if per == "tensor" else x.abs().amax(-1, keepdim=True) for x in blocks]
    floor = (0.0 if family == "mxfp4" else 1e-4) if amax_floor is None else amax_floor
    scales = [_block_scale(amax.clamp(min=floor), family, element, round_scale) for amax in amaxes]
    scaled = torch.cat([block / scale.where(scale > 0, 1) for block, scale in zip(blocks, scales)], -1)
    return round_to(scaled, element), torch.cat(scales, -1), origin


def _block_scale(amax: Tensor, family: str, element: str, round_scale: bool) -> Tensor:
    """Returns the scale of a block whose largest magnitude is `amax`."""
    largest = _ELEMENTS[element][2]
    if family == "mxfp4":  # the exponent of amax as a bfloat16 becomes that of the largest element
        amax = amax.maximum(amax.bfloat16())
        return (amax.log2().floor() - math.floor(math.log2(largest))).clamp(min=-127).exp2()
    scale = amax / largest
    return scale.log2().ceil().exp2() if round_scale or family == "mxfp8" else scale


def round_to(x: Tensor, element: str) -> Tensor:
    """Rounds to the nearest number of a type such as "e4m3". Ties go to even, and large values saturate."""
    mantissa_bits, least_exponent, largest = _ELEMENTS[element]
    step = (x.abs().log2().floor().clamp(min=least_exponent) - mantissa_bits).exp2()
    return ((x / step).round() * step).clamp(-largest, largest)


def round_to_hifloat8(x: Tensor) -> Tensor:
    """Rounds to the nearest HiFloat8, which has fewer mantissa bits the further it is from 1. Ties go away from 0."""
    exponent = x.abs().log2().floor().clamp(min=-22)
    mantissa_bits = sum(exponent.abs() <= reach for reach in (3, 7, 15))
    step = (exponent - mantissa_bits).exp2()
    return ((x.abs() / step + 0.5).floor() * step).clamp(max=2**15) * x.sign()

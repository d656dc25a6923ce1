"""The pass rule for quantised values: one may differ from the reference's only where rounding could tip it."""

import math

import torch
from torch import Tensor

from ....fixtures import Case
from ....fixtures.swiglu.quant import scheme_of
from ....refs import Estimate
from ....refs.chunked.swiglu_quant import REACH
from ....refs.quantisation import Format
from ...spec.mismatch import Mismatch
from ...spec.slot import Tensors

_BLOCK_ELEMENTS = 2**20


def judge(case: Case, results: Tensors, expected: dict[str, Estimate]) -> list[Mismatch]:
    """Judges the scales, then the values under the kernel's own scales: one that rounds otherwise moves its block."""
    scheme, exact = scheme_of(case), expected["unquantised"]
    scale = scheme.decode_scale(results["y_scale"].to(exact.value.device))
    found = _wrong_scales(scheme, scale, expected) or _wrong_values(scheme, results["y"], scale, exact)
    return [found] if found else []


def _wrong_scales(scheme: Format, scale: Tensor, expected: dict[str, Estimate]) -> Mismatch | None:
    least, greatest = expected["least_scale"].value, expected["greatest_scale"].value
    inside = (least <= scale) & (scale <= greatest)
    right = inside & (scale.frexp().mantissa == 0.5) if scheme.power_of_two else inside
    wrong = ~right & expected["y_scale"].sigma.isfinite()
    if not wrong.any():
        return None
    index = _worst(wrong, (scale / greatest).log().abs())
    got, low, high = (x[index].item() for x in (scale, least, greatest))

    def shown(x: float) -> str:
        return f"2^{math.log2(x):.0f}" if scheme.power_of_two and math.frexp(x)[0] == 0.5 else f"{x:.7g}"

    wanted = shown(low) if low == high else f"{shown(low)} to {shown(high)}"
    detail = f"y_scale{list(index)} is {shown(got)}, expected {wanted}"
    return _mismatch("y_scale", index, got, (low + high) / 2, wrong, detail)


def _wrong_values(scheme: Format, data: Tensor, scale: Tensor, exact: Estimate) -> Mismatch | None:
    element, hidden = scheme.element, exact.value.shape[1]
    data, step = data.view(torch.uint8).to(scale.device), max(1, _BLOCK_ELEMENTS // hidden)

    def impossible(rows: slice) -> Tensor:
        divisor = scheme.per_channel(scale[rows], hidden)
        scaled, reach = exact.value[rows] / divisor, REACH * exact.sigma[rows] / divisor
        scaled, reach = scaled.where(divisor != 0, 0), reach.where(divisor != 0, math.inf)  # any number times 0 is 0
        return ~element.may_come_from(data[rows], scaled - reach, scaled + reach) & (exact.sigma[rows] < math.inf)

    wrong = torch.cat([impossible(slice(start, start + step)) for start in range(0, len(data), step)])
    if not wrong.any():
        return None
    row = int(wrong.sum(-1).argmax())
    got, scaled = element.decode(data[row]), exact.value[row] / scheme.per_channel(scale[row], hidden)
    (channel,) = _worst(wrong[row], (got - scaled).abs())
    stored, source, nearest = (x[channel].item() for x in (got, scaled, element.nearest(scaled)))
    detail = (
        f"channel {channel} of token {row} is stored as {stored:g}, but over its scale it is {source:.7g}, which "
        f"rounds to {nearest:g} ({int(wrong.sum()):,} of {wrong.numel():,} values are wrong)"
    )
    in_bytes = wrong.view(*data.shape, -1).any(-1)
    return _mismatch("y", (row, channel // (1 + element.packed)), stored, nearest, in_bytes, detail)


def _worst(wrong: Tensor, error: Tensor) -> tuple[int, ...]:
    flat = error.nan_to_num(math.inf, math.inf).where(wrong, -1).argmax()
    return tuple(int(i) for i in torch.unravel_index(flat, wrong.shape))


def _mismatch(name: str, index: tuple[int, ...], got: float, expected: float, wrong: Tensor, detail: str) -> Mismatch:
    return Mismatch(name, math.inf, math.inf, index, got, expected, 0.0, wrong.cpu(), detail)

"""SwiGLU whose result is quantised, with a scale for each block of channels, row, group of rows or tensor."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from ..noise.rounding import FLOOR, Rounding
from ..noise.swiglu import REACH, product_variance
from ..quantisation import Format, format_of
from .swiglu import Activation, Formula, Limits, live_blocks, live_rows, validate


@torch.no_grad()
def swiglu_quant(
    x: Tensor,
    *,
    weight: Tensor | None = None,
    clamp: float | Limits | None = None,
    group_counts: Tensor | None = None,
    format: str = "fp8_e4m3",
    round_scale: bool = False,
    static_scale: Tensor | None = None,
    target_amax: float | None = None,
    weighted_origin: bool = False,
    rounds: Iterable[str] = (),
    ranks: int = 1,
    clamp_after_silu: bool = False,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    scale_per: int | str | None = None,
    amax_floor: float | None = None,
) -> dict[str, Estimate]:
    """`swiglu`, quantised to `format`.

    Returns what exact arithmetic stores: the bytes `y` and `y_scale [T,blocks]`, whose sigma is 0 or, past the sum of
    `group_counts`, infinite; and `y_origin [T,H]`, the activation in `x`'s dtype. Rounding may tip the first two, so
    there are also the `unquantised` result, and the `least_scale` and `greatest_scale` that a correct kernel finds.
    """
    validate(x, None, weight, clamp, group_counts)
    scheme = format_of(format, round_scale, target_amax, scale_per, amax_floor)
    formula, rounding = Formula(Limits.of(clamp, clamp_after_silu), alpha, up_offset), Rounding(x.dtype, rounds, ranks)
    tokens, hidden, live = len(x), x.shape[1] // 2, live_rows(len(x), group_counts)
    _validate(scheme, format, hidden, static_scale, group_counts)
    exact, origin = x.new_zeros(2, 2, tokens, hidden, dtype=torch.float64)  # each a value and a sigma
    exact[1], origin[1] = math.inf, math.inf
    amax = exact.new_zeros(3, tokens, scheme.blocks(hidden))  # at least, exactly and at most

    for rows in live_blocks(x, group_counts):
        activation = Activation(x[rows], None if weight is None else weight[rows], formula, rounding)
        y, variance = activation.weighted()
        sigma = variance.sqrt() + FLOOR * (y != 0)
        exact[0, rows], exact[1, rows] = y, sigma
        kept, variance = activation.stored(*((y, variance) if weighted_origin else activation.unweighted()))
        origin[0, rows], origin[1, rows] = kept, variance.sqrt() + FLOOR
        for index, side in enumerate((-1, 0, 1)):
            size = (y.abs() + side * REACH * sigma).nan_to_num(0.0, 0.0).clamp(min=0)
            amax[index, rows] = scheme.largest_of_blocks(size)

    error = REACH * math.sqrt(product_variance(rounding))
    groups = _group_of_each_row(x, group_counts) * (scheme.rows == "group")
    if scheme.rows != "row" and live:
        owners = groups.expand(3, -1)
        largest = amax.new_zeros(3, int(groups[-1]) + 1).scatter_reduce(1, owners, amax[:, :live, 0], "amax")
        amax[:, :live, 0] = largest.gather(1, owners)
    least, scale, greatest = (scheme.scale(size, side * error) for size, side in zip(amax, (-1, 0, 1)))
    if not scheme.floor and not scheme.e8m0:  # without a floor, any scale serves a block of zeros
        greatest = greatest.where(amax[0] > 0, torch.finfo(torch.float32).max)
    if static_scale is not None:
        scale[:live, 0] = 1 / static_scale.double()[groups]
        least, greatest = scale * (1 - error), scale * (1 + error)

    data = exact.new_zeros(tokens, hidden // 2 if scheme.element.packed else hidden)
    for rows in live_blocks(x, group_counts):
        divisor = scheme.per_channel(scale[rows], hidden)
        data[rows] = scheme.element.encode(exact[0, rows] / divisor.where(divisor != 0, 1))
    free = exact.new_zeros(tokens, 1)
    free[live:] = math.inf
    stored = {"y": data, "y_scale": scale.log2().round() + 127 if scheme.e8m0 else scale}
    stored |= {"least_scale": least, "greatest_scale": greatest}
    results = {name: Estimate(value, free.expand_as(value)) for name, value in stored.items()}
    return results | {"y_origin": Estimate(origin[0], origin[1]), "unquantised": Estimate(exact[0], exact[1])}


def _group_of_each_row(x: Tensor, group_counts: Tensor | None) -> Tensor:
    """Returns the group of each row that belongs to one."""
    rows = torch.arange(live_rows(len(x), group_counts), device=x.device)
    return rows * 0 if group_counts is None else torch.bucketize(rows, group_counts.cumsum(0), right=True)


def _validate(scheme: Format, name: str, hidden: int, static_scale: Tensor | None, counts: Tensor | None) -> None:
    if scheme.element.packed and hidden % 2:
        raise ValueError(f"{name} packs two values into a byte, so H must be even; got {hidden}")
    if static_scale is None:
        return
    if scheme.rows != "group":
        raise ValueError(f"static_scale is only for hifloat8; {name} finds its own scales")
    if list(static_scale.shape) != (shape := [1 if counts is None else len(counts)]):
        raise ValueError(f"static_scale has shape {list(static_scale.shape)}; one entry for each group is {shape}")
    if not (static_scale > 0).all():
        raise ValueError(f"static_scale holds {float(static_scale.min())}; every entry must be positive")

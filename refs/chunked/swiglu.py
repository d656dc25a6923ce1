"""SwiGLU with a clamp, routing weights and group counts, a block of rows at a time."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from ..noise.rounding import EXP, FLOOR, SHARED, TILE, Rounding, drift
from .blocks import ELEMENTWISE_BLOCK_ELEMENTS, block_elements

_STEPS = 6  # roundings in a product of four factors, their own included


class Limits(NamedTuple):
    """The ranges that the two halves of x are clamped to."""

    gate: tuple[float, float] = (-math.inf, math.inf)
    up: tuple[float, float] = (-math.inf, math.inf)

    @classmethod
    def of(cls, clamp: "float | Limits | None") -> "Limits":
        if isinstance(clamp, Limits):
            return clamp
        return cls() if clamp is None else cls((-math.inf, clamp), (-clamp, clamp))


@torch.no_grad()
def swiglu(
    x: Tensor,
    *,
    grad_out: Tensor | None = None,
    weight: Tensor | None = None,
    clamp: float | Limits | None = None,
    group_counts: Tensor | None = None,
    rounds: Iterable[str] = (),
    ranks: int = 1,
) -> dict[str, Estimate]:
    """`y [T,H] = silu(min(gate, clamp)) * clip(up, -clamp, clamp) * weight` for `x [T,2H]` = `[gate, up]`.

    Given `grad_out`, also returns `dx`, and `dweight` if there is a `weight [T]`. Exactly at the limit `dx` is 0,
    or up to what it is just inside. Rows past the sum of `group_counts` may have any `y`, and have zero gradients.
    The noise is that of a kernel that computes in float32, and rounds to `x`'s dtype only its results and the
    unweighted activation from which it takes `dweight`.
    """
    validate(x, grad_out, weight, clamp, group_counts)
    rounding, (tokens, width) = Rounding(x.dtype, rounds, ranks), x.shape
    shapes: dict[str, tuple[int, ...]] = {"y": (tokens, width // 2)}
    if grad_out is not None:
        shapes |= {"dx": (tokens, width)} | ({} if weight is None else {"dweight": (tokens,)})
    values = {name: x.new_zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    sigmas = {name: torch.full_like(value, math.inf if name == "y" else FLOOR) for name, value in values.items()}
    passed_on = None if grad_out is None or clamp is None else torch.zeros_like(values["dx"])
    overflows = x.new_zeros(tokens, dtype=torch.bool) if rounding.terms & {"intermediates", "running"} else None

    for rows in live_blocks(x, group_counts):
        activation = Activation(x[rows], None if weight is None else weight[rows], Limits.of(clamp), rounding)
        results = {"y": activation.stored(*activation.weighted())}
        if grad_out is not None:
            grad = grad_out[rows].double()
            dx, variance = activation.stored(*activation.dx(grad))
            inside, at_limit = activation.unclamped()
            results["dx"] = dx.where(inside, 0), variance.where(inside | at_limit, 0)
            if passed_on is not None:
                passed_on[rows] = dx.where(inside | at_limit, 0)
            if weight is not None:
                results["dweight"] = activation.dweight(grad)
            if overflows is not None:  # a sum that is held in float16
                overflows[rows] = (grad * activation.u).cumsum(-1).abs().amax(-1) > 0.9 * torch.finfo(x.dtype).max
        for name, (value, variance) in results.items():
            values[name][rows], sigmas[name][rows] = value, variance.sqrt() + FLOOR
    tolerance: dict[str, dict[str, Tensor | None]] = {
        "dx": {"or_up_to": passed_on},
        "dweight": {"or_infinite": overflows},
    }
    return {name: Estimate(values[name], sigmas[name], **tolerance.get(name, {})) for name in shapes}


def live_rows(tokens: int, group_counts: Tensor | None) -> int:
    return tokens if group_counts is None else min(tokens, int(group_counts.sum()))


def live_blocks(x: Tensor, group_counts: Tensor | None) -> Iterator[slice]:
    live = live_rows(len(x), group_counts)
    step = max(1, 2 * block_elements(x.device, ELEMENTWISE_BLOCK_ELEMENTS) // x.shape[1])
    return (slice(start, min(start + step, live)) for start in range(0, live, step))


def product_variance(rounding: Rounding) -> float:
    """The relative variance of a short product."""
    return _STEPS * (rounding.accumulator + ("intermediates" in rounding) * rounding.storage)


class Activation:
    """Some rows of SwiGLU. Each result comes with its variance, by default before it is rounded to be stored."""

    def __init__(self, x: Tensor, weight: Tensor | None, limits: Limits, rounding: Rounding) -> None:
        self.x, self.limits, self.rounding = x, limits, rounding
        gate, up = x.double().chunk(2, -1)
        self.a, self.b = gate.clamp(*limits.gate), up.clamp(*limits.up)
        self.weight = self.a.new_ones(1, 1) if weight is None else weight.double()[:, None]
        self.s = self.a.sigmoid()
        self.silu = self.a * self.s
        narrow = "intermediates" in rounding
        self.relative = product_variance(rounding)
        self.underflow = rounding.underflow if narrow else 0.0  # of an intermediate, which later factors magnify
        self.s_variance = self._sigmoid_variance(narrow)
        self.silu_variance = self.a**2 * self.s_variance + self.relative * self.silu**2 + self.underflow
        self.u, self.u_variance = self.silu * self.b, self.silu_variance * self.b**2 + self.underflow

    def _sigmoid_variance(self, narrow: bool) -> Tensor:
        r, s, square = self.rounding, self.s, self.s**2
        slope = s - square
        # exp itself; its argument, times log2(e); and the absolute error of the form (1 + tanh(a / 2)) / 2.
        variance = r.accumulator * (EXP * square + 2 * (self.a * slope) ** 2 + 1)
        if "coarse_exp" in r:
            variance += r.storage * slope**2 + r.tanh / 4
        if narrow:
            variance += (2 * r.storage * square).minimum((1 - s) ** 2) + r.underflow
            variance += square * (s * torch.finfo(self.x.dtype).max < 1)  # exp(-a) overflows
        return variance

    def unweighted(self) -> tuple[Tensor, Tensor]:
        return self.u, self.u_variance

    def weighted(self) -> tuple[Tensor, Tensor]:
        variance = self.u_variance * self.weight**2
        if self.underflow:  # the weight may be applied first
            variance += self.underflow * (self.b**2 + self.silu**2 + self.u**2 + 1)
        return self.u * self.weight, variance

    def dx(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """As if the clamp passed every gradient on."""
        a, b, s, g = self.a, self.b, self.s, grad * self.weight
        second = self.silu * (1 - s)
        # The two terms cancel near a = -1.28, and each keeps its own error there.
        slope_variance = self.s_variance * ((1 + a - 2 * self.silu) ** 2 + s**2) + self.relative * (s**2 + second**2)
        slope_variance += self.rounding.accumulator * self.silu**2
        gate = g * b * (s + second), (g * b) ** 2 * (slope_variance + self.underflow) + self.underflow * (3 + b**2)
        up = g * self.silu, g**2 * self.silu_variance + self.underflow * (1 + self.silu**2)
        return torch.cat([gate[0], up[0]], -1), torch.cat([gate[1], up[1]], -1)

    def unclamped(self) -> tuple[Tensor, Tensor]:
        """Where x is strictly within its limits, and where it is at one as far as its dtype can tell."""
        halves = self.x.unflatten(-1, (2, -1))
        low, high = torch.tensor(self.limits, dtype=torch.float64, device=self.x.device).T[..., None].to(self.x.dtype)
        at_limit = (halves == low) | (halves == high)
        return ~((halves < low) | (halves > high) | at_limit).flatten(-2), at_limit.flatten(-2)

    def dweight(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        r, hidden = self.rounding, grad.shape[-1]
        products = grad * self.u
        value, squares = products.sum(-1), products.square().sum(-1)
        variance = (grad**2 * self.stored(*self.unweighted())[1]).sum(-1)
        # Equal activations have equal errors, which add up instead of averaging out.
        variance += (grad * self._cast_error(self.u)).sum(-1) ** 2
        variance += SHARED * (grad * self.u_variance.sqrt().copysign(self.u)).sum(-1) ** 2
        variance += r.accumulator * (hidden * squares + drift(hidden) * value**2)
        variance += self.relative * value**2 + self.underflow * drift(hidden)
        if "running" in r:
            steps = -(-hidden // TILE)
            variance += r.storage * (steps * squares + drift(steps) * value**2) + r.underflow * drift(steps)
        return value, variance

    def stored(self, value: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """After one cast to x's dtype. Its error is known, and counts in full: clamped elements all share theirs."""
        info = torch.finfo(self.x.dtype)
        step = info.eps * value.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
        return value, variance + (step**2 / 12).maximum(self._cast_error(value) ** 2)

    def _cast_error(self, value: Tensor) -> Tensor:
        return (value.to(self.x.dtype) - value).nan_to_num(0.0, 0.0, 0.0)


def validate(
    x: Tensor, grad_out: Tensor | None, weight: Tensor | None, clamp: object, group_counts: Tensor | None
) -> None:
    if x.dim() != 2 or x.shape[1] % 2 or not x.shape[1] or not x.is_floating_point():
        raise ValueError(f"x must be a floating-point [T,2H] tensor with H >= 1; got {x.dtype} {list(x.shape)}")
    tokens, hidden = len(x), x.shape[1] // 2
    for name, given, shape in (("grad_out", grad_out, [tokens, hidden]), ("weight", weight, [tokens])):
        if given is not None and list(given.shape) != shape:
            raise ValueError(f"{name} has shape {list(given.shape)}; x of shape {list(x.shape)} needs {shape}")
    if not (clamp is None or isinstance(clamp, Limits) or (isinstance(clamp, int | float) and clamp > 0)):
        raise ValueError(f"clamp={clamp!r} must be a positive number, or None for no clamp")
    if group_counts is None:
        return
    if group_counts.dim() != 1 or group_counts.dtype not in (torch.int64, torch.int32):
        raise ValueError(
            f"group_counts must be a vector of integers; got {group_counts.dtype} {list(group_counts.shape)}"
        )
    if (group_counts < 0).any():
        raise ValueError(f"group_counts holds {int(group_counts.min())}; a count cannot be negative")

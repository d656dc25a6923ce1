"""SwiGLU with a clamp, routing weights and group counts, a block of rows at a time."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from ..noise.rounding import FLOOR, Rounding
from ..noise.swiglu import REACH, ActivationNoise, may_overflow
from .blocks import ELEMENTWISE_BLOCK_ELEMENTS, block_elements


class Limits(NamedTuple):
    """The ranges that the two halves of x are clamped to, and the most that the gate may be after the SiLU."""

    gate: tuple[float, float] = (-math.inf, math.inf)
    up: tuple[float, float] = (-math.inf, math.inf)
    silu: float = math.inf

    @classmethod
    def of(cls, clamp: "float | Limits | None", after_silu: bool = False) -> "Limits":
        if isinstance(clamp, Limits):
            return clamp
        if clamp is None:
            return cls()
        return cls(up=(-clamp, clamp), silu=clamp) if after_silu else cls((-math.inf, clamp), (-clamp, clamp))


class Formula(NamedTuple):
    """`gate * sigmoid(alpha * gate) * (up + up_offset)`, within the limits."""

    limits: Limits
    alpha: float
    up_offset: float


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
    clamp_after_silu: bool = False,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> dict[str, Estimate]:
    """`y [T,H] = silu(min(gate, clamp)) * clip(up, -clamp, clamp) * weight` for `x [T,2H]` = `[gate, up]`.

    Given `grad_out`, also returns `dx`, and `dweight` if there is a `weight [T]`. Exactly at the limit `dx` is 0,
    or up to what it is just inside. Rows past the sum of `group_counts` may have any `y`, and have zero gradients.
    The noise is that of a kernel that computes in float32, and rounds to `x`'s dtype only its results and the
    unweighted activation from which it takes `dweight`. The last three arguments are those of `plain.swiglu`.
    """
    validate(x, grad_out, weight, clamp, group_counts)
    rounding, (tokens, width) = Rounding(x.dtype, rounds, ranks), x.shape
    formula = Formula(Limits.of(clamp, clamp_after_silu), alpha, up_offset)
    shapes: dict[str, tuple[int, ...]] = {"y": (tokens, width // 2)}
    if grad_out is not None:
        shapes |= {"dx": (tokens, width)} | ({} if weight is None else {"dweight": (tokens,)})
    values = {name: x.new_zeros(shape, dtype=torch.float64) for name, shape in shapes.items()}
    sigmas = {name: torch.full_like(value, math.inf if name == "y" else FLOOR) for name, value in values.items()}
    passed_on = None if grad_out is None or clamp is None else torch.zeros_like(values["dx"])
    overflows = x.new_zeros(tokens, dtype=torch.bool) if rounding.terms & {"intermediates", "running"} else None

    for rows in live_blocks(x, group_counts):
        activation = Activation(x[rows], None if weight is None else weight[rows], formula, rounding)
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
            if overflows is not None:
                overflows[rows] = may_overflow(grad * activation.u, x.dtype)
        for name, (value, variance) in results.items():
            values[name][rows], sigmas[name][rows] = value, variance.sqrt() + FLOOR
    alternatives: dict[str, dict[str, Tensor | None]] = {
        "dx": {"or_up_to": passed_on},
        "dweight": {"or_infinite": overflows},
    }
    return {name: Estimate(values[name], sigmas[name], **alternatives.get(name, {})) for name in shapes}


def live_rows(tokens: int, group_counts: Tensor | None) -> int:
    """Returns how many leading rows belong to a group."""
    return tokens if group_counts is None else min(tokens, int(group_counts.sum()))


def live_blocks(x: Tensor, group_counts: Tensor | None) -> Iterator[slice]:
    """Yields those rows a block at a time."""
    live = live_rows(len(x), group_counts)
    step = max(1, 2 * block_elements(x.device, ELEMENTWISE_BLOCK_ELEMENTS) // x.shape[1])
    return (slice(start, min(start + step, live)) for start in range(0, live, step))


class Activation:
    """Some rows of SwiGLU. Each result comes with its variance, which leaves out the last cast unless `stored`."""

    def __init__(self, x: Tensor, weight: Tensor | None, formula: Formula, rounding: Rounding) -> None:
        self.x, self.limits, self.alpha = x, formula.limits, formula.alpha
        gate, up = x.double().chunk(2, -1)
        a, self.b = gate.clamp(*self.limits.gate), up.clamp(*self.limits.up) + formula.up_offset
        self.weight = a.new_ones(1, 1) if weight is None else weight.double()[:, None]
        self.s = (self.alpha * a).sigmoid()
        self.free_silu = a * self.s
        self.silu = self.free_silu.clamp(max=self.limits.silu)
        self.u = self.silu * self.b
        self.noise = ActivationNoise(a, self.b, self.s, self.silu, self.u, x.dtype, rounding, self.alpha)

    def unweighted(self) -> tuple[Tensor, Tensor]:
        return self.u, self.noise.var_u

    def weighted(self) -> tuple[Tensor, Tensor]:
        return self.u * self.weight, self.noise.of_y(self.weight)

    def dx(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradient of x as if the clamp passed every gradient on."""
        g, second = grad * self.weight, self.alpha * self.free_silu * (1 - self.s)  # the slope of silu is s + second
        return torch.cat([g * self.b * (self.s + second), g * self.silu], -1), self.noise.of_dx(g, second)

    def dweight(self, grad: Tensor) -> tuple[Tensor, Tensor]:
        products = grad * self.u
        dweight = products.sum(-1)
        return dweight, self.noise.of_dweight(dweight, products, grad)

    def unclamped(self) -> tuple[Tensor, Tensor]:
        """Returns where x is strictly within its limits, and where it is at one as far as its dtype can tell."""
        halves = self.x.unflatten(-1, (2, -1))
        ranges = torch.tensor(self.limits[:2], dtype=torch.float64, device=self.x.device)
        low, high = ranges.T[..., None].to(self.x.dtype)
        at_limit, outside = (halves == low) | (halves == high), (halves < low) | (halves > high)
        if (limit := self.limits.silu) < math.inf:  # a computed number is at it as far as rounding can tell
            reach = REACH * self.noise.var_silu.sqrt() + abs(float(self.x.new_tensor(limit)) - limit)
            at_limit[..., 0, :], outside[..., 0, :] = (self.free_silu - limit).abs() <= reach, self.free_silu > limit
        return ~(outside | at_limit).flatten(-2), at_limit.flatten(-2)

    def stored(self, value: Tensor, variance: Tensor) -> tuple[Tensor, Tensor]:
        """Returns a result with its variance after one cast to x's dtype."""
        return value, self.noise.stored(value, variance)


def validate(
    x: Tensor, grad_out: Tensor | None, weight: Tensor | None, clamp: object, group_counts: Tensor | None
) -> None:
    """Raises ValueError for arguments that SwiGLU does not take."""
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

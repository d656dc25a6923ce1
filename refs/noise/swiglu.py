"""The rounding noise of SwiGLU and of its gradients."""

import torch
from torch import Tensor

from .rounding import EXP, SHARED, TILE, Rounding, cast_error, cast_variance, drift

# The sigmas by which a value may move before it is quantised. Derived: one rounding errs by at most 3 ** 0.5 of its own
# sigma, so n of them err by at most (3 * n) ** 0.5 of their joint sigma, and 6 covers 12 roundings.
REACH = 6
# The roundings in a product of four factors. Chosen: three multiplications, and three for factors that are computed.
_STEPS = 6
# The share of float16's largest number from which a running sum may overflow. Chosen: a tenth is left for its errors.
_NEAR_OVERFLOW = 0.9


def product_variance(rounding: Rounding) -> float:
    """Returns the relative variance of a short product."""
    return _STEPS * (rounding.accumulator + rounding.count("intermediates") * rounding.storage)


def may_overflow(terms: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns whether the running sum of each row of `terms` may overflow, if it is held in `dtype`."""
    return terms.cumsum(-1).abs().amax(-1) > _NEAR_OVERFLOW * torch.finfo(dtype).max


class ActivationNoise:
    """The variances of `s = sigmoid(alpha * a)`, `silu = a * s`, `u = silu * b` and what follows, in `dtype`.

    They leave out the cast that stores a result, which `stored` adds.
    """

    def __init__(
        self,
        a: Tensor,
        b: Tensor,
        s: Tensor,
        silu: Tensor,
        u: Tensor,
        dtype: torch.dtype,
        rounding: Rounding,
        alpha: float = 1.0,
    ) -> None:
        self.exponent, self.alpha = alpha * a, alpha
        self.b, self.s, self.silu, self.u, self.dtype, self.rounding = b, s, silu, u, dtype, rounding
        self.relative = product_variance(rounding)
        self.underflow = rounding.underflow if "intermediates" in rounding else 0.0  # later factors magnify it
        self.var_s = self._sigmoid_variance()
        self.var_silu = a**2 * self.var_s + self.relative * silu**2 + self.underflow
        self.var_u = self.var_silu * b**2 + self.underflow

    def _sigmoid_variance(self) -> Tensor:
        r, s, square = self.rounding, self.s, self.s**2
        slope = s - square
        # exp itself; its argument, times log2(e); and the absolute error of the form (1 + tanh(a / 2)) / 2.
        variance = r.accumulator * (EXP * square + 2 * (self.exponent * slope) ** 2 + 1)
        if self.alpha != 1:  # it is rounded, and so is its product
            variance += 2 * (r.accumulator + r.count("intermediates") * r.storage) * (self.exponent * slope) ** 2
        if "coarse_exp" in r:
            variance += r.storage * slope**2 + r.tanh / 4  # that form halves the error of tanh
        if "intermediates" in r:
            variance += (2 * r.storage * square).minimum((1 - s) ** 2) + r.underflow
            variance += square * (s * torch.finfo(self.dtype).max < 1)  # exp(-a) overflows
        return variance

    def of_y(self, weight: Tensor) -> Tensor:
        """Returns the variance of `u * weight`."""
        variance = self.var_u * weight**2
        if self.underflow:  # the weight may be applied first
            variance += self.underflow * (self.b**2 + self.silu**2 + self.u**2 + 1)
        return variance

    def of_dx(self, g: Tensor, second: Tensor) -> Tensor:
        """Returns the variance of `[g * b * (s + second), g * silu]`, for `second = alpha * a * s * (1 - s)`."""
        a, b, s = self.exponent, self.b, self.s
        # The two terms cancel near a = -1.28, and each keeps its own error there.
        var_slope = self.var_s * ((1 + a - 2 * a * s) ** 2 + s**2) + self.relative * (s**2 + second**2)
        var_slope += self.rounding.accumulator * (a * s) ** 2
        var_gate = (g * b) ** 2 * (var_slope + self.underflow) + self.underflow * (3 + b**2)
        return torch.cat([var_gate, g**2 * self.var_silu + self.underflow * (1 + self.silu**2)], -1)

    def of_dweight(self, dweight: Tensor, products: Tensor, grad: Tensor) -> Tensor:
        """Returns the variance of `dweight`, the row sums of `products = grad * u`, where u may have been stored."""
        r, hidden, squares = self.rounding, grad.shape[-1], products.square().sum(-1)
        variance = (grad**2 * self.stored(self.u, self.var_u)).sum(-1)
        # Equal activations have equal errors, which add up instead of averaging out.
        variance += (grad * cast_error(self.u, self.dtype)).sum(-1) ** 2
        variance += SHARED * (grad * self.var_u.sqrt().copysign(self.u)).sum(-1) ** 2
        variance += r.accumulator * (hidden * squares + drift(hidden) * dweight**2)
        variance += self.relative * dweight**2 + self.underflow * drift(hidden)
        if "running" in r:
            steps = -(-hidden // TILE)
            variance += r.storage * (steps * squares + drift(steps) * dweight**2) + r.underflow * drift(steps)
        return variance

    def stored(self, value: Tensor, variance: Tensor) -> Tensor:
        """Returns the variance after a cast to the dtype."""
        return variance + cast_variance(value, self.dtype)

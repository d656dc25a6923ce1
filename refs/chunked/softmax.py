"""Softmax and its gradient on one block of whole rows, with the variance of every intermediate.

Blocks are `[..., rows, keys]`. A name that starts with `var_` is the variance of a correct kernel's error.
"""

import math

import torch
from torch import Tensor

from ..noise.rounding import EXP, SHARED, RoundedSum, Rounding, drift


def _rows(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def _dot(a: Tensor, b: Tensor, rounding: Rounding) -> tuple[Tensor, Tensor, Tensor]:
    """`a @ b.mT`, its variance, and the sum of its squared products."""
    value, squares, width = a @ b.mT, (a * a) @ (b * b).mT, a.shape[-1]
    variance = (rounding.accumulator * width + 2 * rounding.truncation) * squares
    variance.addcmul_(value, value, value=rounding.accumulator * float(drift(width)) + 4 * rounding.truncation)
    return value, variance, squares


class Scores:
    """Scaled, then soft-capped, then biased. `slope` is the derivative of the cap, or None without one."""

    def __init__(
        self, q: Tensor, k: Tensor, scale: float, softcap: float | None, bias: Tensor | None, rounding: Rounding
    ) -> None:
        narrow = rounding.storage if "scores" in rounding else 0.0
        s, variance, squares = _dot(q * scale, k, rounding)
        if "scaled_q" in rounding:
            variance += rounding.storage * squares + rounding.underflow * _rows(k * k).mT
        if narrow:
            variance += narrow * s * s
        self.slope: Tensor | None = None
        if softcap:
            tanh = (s / softcap).tanh()
            s, self.slope = softcap * tanh, 1 - tanh * tanh
            var_tanh = self.slope**2 * variance / softcap**2 + rounding.accumulator * EXP
            var_tanh += (rounding.tanh + 3 * narrow) * tanh * tanh
            variance, self.var_slope = softcap**2 * var_tanh, 4 * tanh * tanh * var_tanh
        if bias is not None:
            bias = bias.clamp(min=-1e30)  # as good as minus infinity, and its square is finite
            s = s + bias
            variance += (2 * rounding.accumulator + narrow) * (s * s + bias * bias)
        self.value, self.variance = s, variance


class Softmax:
    """Probabilities `p` of the visible keys. `sink` is one more score per row, whose value vector is zero."""

    def __init__(self, scores: Scores, visible: Tensor, sink: Tensor | None, steps: Tensor, rounding: Rounding):
        r = self.rounding = rounding
        self.visible = visible.double()
        self.terms = _rows(self.visible)
        hidden = scores.value.masked_fill(~visible, -math.inf)
        self.lse_of_keys = hidden.logsumexp(-1, keepdim=True)
        self.lse = self.lse_of_keys if sink is None else self.lse_of_keys.logaddexp(sink)
        lse = self.lse.nan_to_num(nan=math.nan, neginf=0)
        self.p = p = (hidden - lse).exp_()

        var_s = scores.variance + self._exp_variance(scores.value, lse, hidden.amax(-1, keepdim=True))
        var_lse = _rows(p * var_s) + r.accumulator * (drift(self.terms) + drift(steps) * lse * lse)
        if "running" in r:
            var_lse += r.storage * drift(steps)
        if "lse" in r:
            var_lse += r.storage * r.ranks * lse * lse
        self.var_lse = self.var_lse_of_keys = var_lse
        if sink is not None:
            self.p_sink = (sink - lse).exp()
            var_sink = self._exp_variance(sink, lse, lse) + (r.storage * sink * sink if "scores" in r else 0)
            self.var_lse = var_lse + self.p_sink * var_sink
            self.relative_sink = self._relative(var_sink + self.var_lse)
            of_keys = self.lse_of_keys.nan_to_num(neginf=0)
            per_square = r.accumulator * (4 + drift(steps)) + (r.storage if "lse" in r else 0)
            self.var_lse_of_keys = var_lse + _rows((hidden - of_keys).exp() * var_s) + per_square * of_keys**2

        relative = self._relative(var_s + self.var_lse)
        self.common = _rows(p * relative).clamp(max=1)
        self.var_p = (p * p * relative).clamp_(max=1).add_(self.visible, alpha=r.underflow)
        self.tilt = self._tilt(scores.value)

    def _exp_variance(self, s: Tensor, lse: Tensor, largest: Tensor) -> Tensor:
        """What subtracting the row's offset and exponentiating adds to a score's variance."""
        r = self.rounding
        variance = r.accumulator * (4 * lse * lse + EXP) + (r.storage if "coarse_exp" in r else 0)
        if "scores" in r:
            variance = variance + r.storage * (s - largest.nan_to_num(neginf=0)) ** 2
        if "lse" in r:
            variance = variance + r.storage * (s - lse) ** 2
        return variance

    def _relative(self, var_exponent: Tensor) -> Tensor:
        """Relative variance of a rounded exponential. Large errors of the exponent grow faster than linearly."""
        if var_exponent.max() > 1e-4:
            var_exponent = ((3 * var_exponent.sqrt()).clamp_(max=100).expm1_() / 3) ** 2
        return var_exponent + self.rounding.operand

    def _tilt(self, s: Tensor) -> Tensor | None:
        """Scores less than one rounding apart are rounded to one probability: the error then follows the score."""
        mass = _rows(self.p).clamp(min=1e-300)
        centred = s - _rows(self.p * s) / mass
        spread = _rows(self.p * centred * centred) / mass
        slope = (3 * self.common / spread.clamp(min=1e-300)).clamp(max=1)
        if not (slope * slope * spread * self.terms > 4 * self.common).any():
            return None
        return (centred * slope).clamp_(-1, 1)

    def over_keys(
        self, a: Tensor, variance: Tensor, b: Tensor, copies: Tensor, length: int, common: Tensor | float = 0.0
    ) -> tuple[Tensor, Tensor]:
        """`a @ b` and its variance, for a kernel that walks `length` keys."""
        steps = self.rounding.narrow_steps(self.terms, length)
        total = RoundedSum((*a.shape[:-1], b.shape[-1]), self.terms, steps, self.rounding, over_heads=False)
        total.add(slice(None), a, variance, b, copies, self.tilt)
        return total.total(common)

    def sink_gradient(self, delta: Tensor, var_delta: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's share, and its variance."""
        variance = self.p_sink**2 * (var_delta * (1 + self.relative_sink) + delta**2 * self.relative_sink)
        return -self.p_sink * delta, variance + self.rounding.underflow * (1 + delta**2 + var_delta)

    def scaled(self, ds: Tensor, var_ds: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """From the gradient of the scores to that of `q . k`."""
        return ds * scale, (var_ds * scale**2).add_(self.visible, alpha=self.rounding.underflow * max(1, scale**2))

    def for_keys(self, ds: Tensor, var_ds: Tensor, q: Tensor, scale: float) -> Tensor:
        """The variance of `ds` where it multiplies q, which the kernel may have rounded after scaling."""
        r = self.rounding
        if "scaled_q" not in r or not scale:
            return var_ds
        return var_ds + ds * ds * (r.storage + r.underflow / (scale * q).square().mean(-1, True).add(1e-60))

    def dropped(self, factor: Tensor | None) -> tuple[Tensor, Tensor]:
        """The weights after dropout and their variance. The factor may itself be rounded, and so may the product."""
        if factor is None:
            return self.p, self.var_p
        return self.p * factor, (self.var_p + 2 * self.rounding.storage * self.p**2) * factor**2

    def backward(
        self, v: Tensor, grad: Tensor, out: Tensor, var_out: Tensor, factor: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """The gradient of the scores and its variance, then `delta = grad . out` and its variance."""
        r, p = self.rounding, self.p
        dp, var_dp, _ = _dot(grad, v, r)
        if "scores" in r:
            var_dp += r.storage * dp * dp + r.underflow
        if factor is not None:
            dp, var_dp = dp * factor, (var_dp + r.storage * dp * dp) * factor**2
        delta = _rows(grad * out)
        # A kernel takes delta either from its rounded output or from its rounded probabilities.
        by_channel = _rows(grad * grad * var_out) + SHARED * _rows(grad * var_out.sqrt()) ** 2
        by_key = _rows(self.var_p * dp * dp) + SHARED * _rows(self.var_p.sqrt() * dp) ** 2
        if self.tilt is not None:
            by_key += _rows(p * self.tilt * dp) ** 2
        var_delta = torch.maximum(by_channel, by_key) + _rows(p * var_dp)
        dp -= delta
        var_ds = self.var_p * dp * dp + (p * p + self.var_p) * (var_dp + var_delta)
        return p * dp, var_ds.add_(self.visible, alpha=r.underflow), delta, var_delta

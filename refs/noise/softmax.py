"""The rounding noise of attention's scores, of their softmax, and of its gradient. Blocks are `[..., rows, keys]`."""

import math

import torch
from torch import Tensor

from . import quantised
from .lookalikes import lookalikes, sketch
from .rounding import EXP, SHARED, Rounding, drift
from .sums import ProductNoise, dot_variance

# The variance of `s - lse`, in float32 roundings of numbers as large as lse. Chosen: one each for the score, the
# offset, and their two products with log2(e).
OFFSET_ROUNDINGS = 4
# exp is not linear over a large error, so its slope is taken over this many sigmas. Chosen: most errors lie within 3.
_SECANT = 3
# Below this variance the secant is skipped. Derived: it would change a sigma of 0.01 by 1.5%.
_LINEAR = 1e-4
# A bias below this absorbs scores. Derived: from 2 ** 24 on, float32 cannot hold a difference of 1.
ABSORBING = -(2.0**24)


def row_sums(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


def exp_relative_variance(var_exponent: Tensor) -> Tensor:
    """Returns the relative variance of `exp(x)`, which grows faster than that of x."""
    return ((_SECANT * var_exponent.sqrt()).clamp_(max=100).expm1_() / _SECANT) ** 2  # 100 only prevents overflow


def score_variance(s: Tensor, scaled_q: Tensor, k: Tensor, r: Rounding) -> Tensor:
    """Returns the variance of `s = scaled_q @ k.mT`."""
    variance, squares = dot_variance(s, scaled_q, k, r)
    if "scaled_q" in r:
        variance += r.storage * squares + r.underflow * row_sums(k * k).mT
    if "scores" in r:
        variance += r.storage * s * s
    return variance


def narrowed_score_variance(s: Tensor, scaled_q: Tensor, k: Tensor, scale: float, r: Rounding) -> Tensor:
    """Returns what a kernel that narrows q or k adds to that."""
    variance = quantised.score_variance(scaled_q, k, scale, r.narrowed)
    if r.in_fp8 >= {"q", "k"}:
        variance += quantised.short_sum_variance(s, (scaled_q * scaled_q) @ (k * k).mT, k.shape[-1])
    return variance


def cap_variances(
    s: Tensor, tanh: Tensor, slope: Tensor, var_s: Tensor, softcap: float, r: Rounding
) -> tuple[Tensor, Tensor]:
    """Returns the variances of `softcap * tanh` and of its `slope = 1 - tanh ** 2`, for `tanh` of `s / softcap`."""
    if r.narrowed:  # an error as large as the cap can take a score from where tanh is flat to where it is steep
        reach = (_SECANT * var_s.sqrt() / softcap).clamp_(min=_LINEAR**0.5)
        slope = slope.maximum((tanh.abs() - (s.abs() / softcap - reach).tanh()) / reach)
    var_tanh = slope**2 * var_s / softcap**2 + r.accumulator * EXP
    var_tanh += (r.tanh + 3 * r.storage * r.count("scores")) * tanh * tanh  # the quotient, the tanh and the product
    return softcap**2 * var_tanh, 4 * tanh * tanh * var_tanh


def bias_variance(biased: Tensor, bias: Tensor, r: Rounding) -> Tensor:
    """Returns the variance that adding `bias` adds to a score."""
    return (2 * r.accumulator + r.storage * r.count("scores")) * (biased * biased + bias * bias)


def alibi_variance(slopes: Tensor, length: int, r: Rounding) -> Tensor:
    """Returns what ALiBi adds beyond a bias: a causal kernel may add `slope * key`, which grows with the row."""
    return OFFSET_ROUNDINGS * r.accumulator * (slopes * length) ** 2


def absorbed_variance(s: Tensor, offset: Tensor) -> Tensor:
    """Returns the variance of scores that are added to a far larger `offset`: each may be lost, and no more."""
    return s * s * (offset != 0)


def _is_flat(b: Tensor, narrowing: quantised.Narrowing) -> Tensor:
    """Marks the channels of `b [..., keys, channels]` that vary by less than a step, which is 12 ** 0.5 sigmas."""
    mean = b.mean(-2, keepdim=True)
    return (b - mean).square().mean(-2, keepdim=True) < 12 * narrowing.variance(mean)


class SoftmaxNoise:
    """The variances of `p = exp(s - lse)`, of `lse`, and of the steps that use them.

    `masked` is `s` with minus infinity for keys that are not `visible`. `lse` includes the sink, and is 0 in a row with
    no score at all. The kernel walks over `length` keys.
    """

    def __init__(
        self,
        s: Tensor,
        var_s: Tensor,
        masked: Tensor,
        visible: Tensor,
        sink: Tensor | None,
        lse: Tensor,
        lse_of_keys: Tensor,
        p: Tensor,
        length: int,
        rounding: Rounding,
    ) -> None:
        r = self.rounding = rounding
        self.p, self.length, self.visible = p, length, visible.double()
        self.terms = row_sums(self.visible)
        steps = r.steps(self.terms, length)

        var_s = var_s + self._exp_variance(s, lse, masked.amax(-1, keepdim=True))
        var_lse = row_sums(p * var_s) + r.accumulator * (drift(self.terms) + drift(steps) * lse * lse)
        if "running" in r:
            var_lse += r.storage * drift(steps)
        if "lse" in r:
            var_lse += r.storage * r.ranks * lse * lse
        self.var_lse = self.var_lse_of_keys = var_lse
        if sink is not None:
            var_sink = self._exp_variance(sink, lse, lse) + (r.storage * sink * sink if "scores" in r else 0)
            self.var_lse = var_lse + (sink - lse).exp() * var_sink
            if r.narrowed:  # scores are then so far off that a key of no weight may come to rival the sink
                raised = (masked + _SECANT * var_s.sqrt()).logsumexp(-1, keepdim=True).logaddexp(sink)
                self.var_lse = self.var_lse.fmax(((raised - lse) / _SECANT) ** 2)
            self.relative_sink = self._relative(var_sink + self.var_lse)
            of_keys = lse_of_keys.nan_to_num(neginf=0)
            per_square = r.accumulator * (OFFSET_ROUNDINGS + drift(steps)) + r.storage * r.count("lse")
            self.var_lse_of_keys = var_lse + row_sums((masked - of_keys).exp() * var_s) + per_square * of_keys**2

        relative = self._relative(var_s + self.var_lse)
        self.common = row_sums(p * relative).clamp(max=1)  # the relative variance that a whole row may share
        self.var_p = (p * p * relative).clamp_(max=1).add_(self.visible, alpha=r.underflow)
        if weights := r.narrowed.get("p"):
            # The forward narrows them as shares of the row's largest, which may be the sink's.
            largest = p.amax(-1, keepdim=True)
            self.var_p += weights.of_weights(p, largest if sink is None else largest.maximum((sink - lse).exp()))
            self.common = (self.common + weights.relative).clamp(max=1)
        self.tilt = self._tilt(s)

    def _exp_variance(self, s: Tensor, lse: Tensor, largest: Tensor) -> Tensor:
        """Returns what subtracting the row's offset and exponentiating add to a score's variance."""
        r = self.rounding
        variance = r.accumulator * (OFFSET_ROUNDINGS * lse * lse + EXP) + r.storage * r.count("coarse_exp")
        if "scores" in r:
            variance = variance + r.storage * (s - largest.nan_to_num(neginf=0)) ** 2
        if "lse" in r:
            variance = variance + r.storage * (s - lse) ** 2
        return variance

    def _relative(self, var_exponent: Tensor) -> Tensor:
        """Returns the relative variance of an exponential that is then rounded."""
        if var_exponent.max() > _LINEAR:
            var_exponent = exp_relative_variance(var_exponent)
        return var_exponent + self.rounding.operand

    def _tilt(self, s: Tensor) -> Tensor | None:
        """Returns the relative error of `p` that follows the score, or None where it is negligible.

        Scores less than one rounding apart are rounded to one probability, so the error is the difference in score.
        """
        mass = row_sums(self.p).clamp(min=1e-300)
        centred = s - row_sums(self.p * s) / mass
        spread = row_sums(self.p * centred * centred) / mass
        # Derived: the largest error of a rounding, squared, is 3 times its variance.
        slope = (3 * self.common / spread.clamp(min=1e-300)).clamp(max=1)
        # Chosen: it is kept once it reaches 4 times the variance of the independent errors of a row's sum.
        if not (slope * slope * spread * self.terms > 4 * self.common).any():
            return None
        return (centred * slope).clamp_(-1, 1)

    def allow_for_absorbed(self, log_p: Tensor, var_s: Tensor, offset: Tensor) -> None:
        """Lets a key have any weight if its score is lost beside `offset`, however small that score made its `p`."""
        self.var_p.masked_fill_((offset != 0) & (log_p + _SECANT * var_s.sqrt() > math.log(_SECANT)), 1)

    def of_offset(self, offset: Tensor) -> Tensor:
        """Returns what an offset of the whole row adds to the variance of lse. The weights must not depend on it."""
        r = self.rounding
        return (r.accumulator * OFFSET_ROUNDINGS + r.storage * r.ranks * r.count("scores", "lse")) * offset * offset

    def after_dropout(self, factor: Tensor | None) -> Tensor:
        """Returns the variance of `p * factor`. The factor may itself be rounded, and so may the product."""
        if factor is None:
            return self.var_p
        return (self.var_p + 2 * self.rounding.storage * self.p**2) * factor**2

    def of_product(
        self,
        value: Tensor,
        a: Tensor,
        var_a: Tensor,
        b: Tensor,
        copies: Tensor,
        common: Tensor | float = 0.0,
        operand: str = "",
    ) -> Tensor:
        """Returns the variance of `value = a @ b`, a sum over the keys. The arguments are those of `ProductNoise`."""
        steps = self.rounding.narrow_steps(self.terms, self.length)
        noise = ProductNoise(value.shape, self.terms, steps, self.rounding, over_heads=False)
        noise.add(slice(None), a, var_a, b, copies, self.tilt)
        if operand in self.rounding.narrowed:
            noise.add_narrowed(slice(None), a, b, operand, lookalikes(sketch(b)))
        return noise.variance(value, common)

    def of_narrowed_output(self, out: Tensor, p: Tensor, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """Returns what narrowed operands add to the variance of `out = p @ v` beyond errors that are each key's own."""
        r, variance = self.rounding, torch.zeros_like(out)
        if "q" in r.narrowed:
            variance += quantised.shared_by_keys(p, r.narrowed["q"].variance(q * scale, scale), k, v, out)
        if "v" in r.narrowed:  # a channel that hardly varies rounds the same way for every key
            variance += r.narrowed["v"].variance(out) * _is_flat(v, r.narrowed["v"])
        if r.in_fp8 >= {"p", "v"}:
            variance += quantised.short_sum_variance(out, (p * p) @ (v * v), self.terms)
        return variance

    def in_backward(self, p: Tensor, var_p: Tensor) -> Tensor:
        """Returns the variance of weights in `p.mT @ grad`. The backward has them normalised when it narrows them."""
        weights = self.rounding.narrowed.get("p")
        return var_p if weights is None else var_p + weights.of_weights(p, 1.0)

    def of_dp(self, dp: Tensor, grad: Tensor, v: Tensor, factor: Tensor | None) -> Tensor:
        """Returns the variance of `dp = grad @ v.mT`, after it is multiplied by dropout's `factor`."""
        r = self.rounding
        var_dp, _ = dot_variance(dp, grad, v, r)
        if "scores" in r:
            var_dp += r.storage * dp * dp + r.underflow
        if "v" in r.narrowed:
            var_dp += (grad * grad) @ r.narrowed["v"].variance(v).mT
        return var_dp if factor is None else (var_dp + r.storage * dp * dp) * factor**2

    def of_delta(self, grad: Tensor, var_out: Tensor, dp: Tensor, var_dp: Tensor) -> Tensor:
        """Returns the variance of `delta`, which a kernel takes as `grad . out` or as `p . dp`: the larger one."""
        by_channel = row_sums(grad * grad * var_out) + SHARED * row_sums(grad * var_out.sqrt()) ** 2
        by_key = row_sums(self.var_p * dp * dp) + SHARED * row_sums(self.var_p.sqrt() * dp) ** 2
        if self.tilt is not None:
            by_key += row_sums(self.p * self.tilt * dp) ** 2
        return torch.maximum(by_channel, by_key) + row_sums(self.p * var_dp)

    def of_ds(self, difference: Tensor, var_dp: Tensor, var_delta: Tensor) -> Tensor:
        """Returns the variance of `p * difference`, for `difference = dp - delta`."""
        var_ds = self.var_p * difference * difference + (self.p * self.p + self.var_p) * (var_dp + var_delta)
        return var_ds.add_(self.visible, alpha=self.rounding.underflow)

    def of_dsinks(self, p_sink: Tensor, delta: Tensor, var_delta: Tensor) -> Tensor:
        """Returns the variance of `-p_sink * delta`."""
        variance = p_sink**2 * (var_delta * (1 + self.relative_sink) + delta**2 * self.relative_sink)
        return variance + self.rounding.underflow * (1 + delta**2 + var_delta)

    def after_scale(self, var_ds: Tensor, scale: float) -> Tensor:
        """Returns the variance of `ds * scale`, which may be rounded before the product or after it."""
        return (var_ds * scale**2).add_(self.visible, alpha=self.rounding.underflow * max(1, scale**2))

    def with_rounded_q(self, ds: Tensor, var_ds: Tensor, q: Tensor, scale: float) -> Tensor:
        """Returns the variance to give `ds` in `ds.mT @ q`, so that it covers a q that was rounded after scaling."""
        r = self.rounding
        if "scaled_q" not in r or not scale:
            return var_ds
        mean_square = (scale * q).square().mean(-1, True).add(1e-60)  # never 0
        return var_ds + ds * ds * (r.storage + r.underflow / mean_square)

"""Attention's softmax and its gradient, on one block of whole rows `[..., rows, keys]`.

Beside each value, a name that starts with `var_` holds the variance of a correct kernel's error in it.
"""

import math

from torch import Tensor

from ..noise.rounding import Rounding
from ..noise.softmax import (
    ABSORBING,
    SoftmaxNoise,
    absorbed_variance,
    alibi_variance,
    bias_variance,
    cap_variances,
    narrowed_score_variance,
    row_sums,
    score_variance,
)


def absorbing_offset(bias: Tensor, visible: Tensor) -> Tensor | None:
    """Returns the largest visible bias of each row in which even that absorbs scores, and 0 for the other rows.

    A softmax does not depend on it, and float64 too would lose the row's sum beside it. None if there is no such row.
    """
    if not (bias < ABSORBING).any():
        return None
    largest = bias.where(visible, -math.inf).amax(-1, keepdim=True)
    absorbs = (largest < ABSORBING) & largest.isfinite()
    return largest.where(absorbs, 0) if absorbs.any() else None


class Scores:
    """`q . k`, scaled, then soft-capped, then biased. `offset` is taken off the bias of each row."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        scale: float,
        softcap: float | None,
        bias: Tensor | None,
        rounding: Rounding,
        offset: Tensor | None = None,
    ) -> None:
        scaled_q = q * scale
        s = scaled_q @ k.mT
        var_s = score_variance(s, scaled_q, k, rounding)
        if rounding.narrowed.keys() & {"q", "k"}:
            var_s += narrowed_score_variance(s, scaled_q, k, scale, rounding)
        self._slope: Tensor | None = None  # of the cap
        if softcap:
            tanh = (s / softcap).tanh()
            self._slope = 1 - tanh * tanh
            var_s, self._var_slope = cap_variances(s, tanh, self._slope, var_s, softcap, rounding)
            s = softcap * tanh
        if bias is not None:
            if offset is not None:
                bias, var_s = bias - offset, var_s + absorbed_variance(s, offset)
            bias = bias.clamp(min=-1e39)  # below any float32, and its square is finite
            s = s + bias
            var_s += bias_variance(s, bias, rounding)
        self.value, self.variance, self.offset = s, var_s, offset

    def add_alibi(self, slopes: Tensor, distance: Tensor, length: int, rounding: Rounding) -> None:
        """Takes `slopes * distance` off the scores, in rows of `length`."""
        penalty = slopes * distance
        self.value = self.value - penalty
        self.variance += bias_variance(self.value, penalty, rounding) + alibi_variance(slopes, length, rounding)
        if self.offset is not None:
            self.variance += absorbed_variance(penalty, self.offset)

    def through_cap(self, ds: Tensor, var_ds: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the gradient of the scores before the cap, and its variance."""
        if self._slope is None:
            return ds, var_ds
        return ds * self._slope, var_ds * (self._slope**2 + self._var_slope) + ds * ds * self._var_slope


class Softmax:
    """The probabilities `p` of the visible keys, for a kernel that walks over `length` keys.

    `sink` is one more score in each row, whose value vector is zero.
    """

    def __init__(self, scores: Scores, visible: Tensor, sink: Tensor | None, length: int, rounding: Rounding) -> None:
        self._offset = scores.offset
        masked = scores.value.masked_fill(~visible, -math.inf)
        self._lse_of_keys = masked.logsumexp(-1, keepdim=True)
        self._lse = self._lse_of_keys if sink is None else self._lse_of_keys.logaddexp(sink)
        lse = self._lse.nan_to_num(nan=math.nan, neginf=0)  # so that a row with no key gets p = 0
        self.p = (masked - lse).exp_()
        if sink is not None:
            self._p_sink = (sink - lse).exp()
        self.noise = SoftmaxNoise(
            scores.value, scores.variance, masked, visible, sink, lse, self._lse_of_keys, self.p, length, rounding
        )
        if scores.offset is not None:
            self.noise.allow_for_absorbed(masked - lse, scores.variance, scores.offset)

    def lse(self, includes_sink: bool) -> tuple[Tensor, Tensor]:
        """Returns each row's log-sum-exp, and its variance."""
        noise = self.noise
        lse, variance = (self._lse, noise.var_lse) if includes_sink else (self._lse_of_keys, noise.var_lse_of_keys)
        if self._offset is None:
            return lse, variance
        return lse + self._offset, variance + noise.of_offset(self._offset)

    def backward(
        self, v: Tensor, grad: Tensor, out: Tensor, var_out: Tensor, factor: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the gradient of the scores and its variance, then `delta = grad . out` and its variance.

        `factor` is what dropout multiplied `p` by.
        """
        dp = grad @ v.mT
        var_dp = self.noise.of_dp(dp, grad, v, factor)
        if factor is not None:
            dp *= factor
        delta = row_sums(grad * out)
        var_delta = self.noise.of_delta(grad, var_out, dp, var_dp)
        dp -= delta
        var_ds = self.noise.of_ds(dp, var_dp, var_delta)
        return self.p * dp, var_ds, delta, var_delta

    def sink_gradient(self, delta: Tensor, var_delta: Tensor) -> tuple[Tensor, Tensor]:
        """Returns each row's share of the sink's gradient, and its variance."""
        return -self._p_sink * delta, self.noise.of_dsinks(self._p_sink, delta, var_delta)

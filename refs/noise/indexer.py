"""The rounding noise of the lightning indexer's scores, of its loss, and of the loss's gradients."""

import torch
from torch import Tensor

from .lookalikes import lookalikes
from .rounding import EXP, SHARED, TILE, Rounding, drift
from .softmax import OFFSET_ROUNDINGS, exp_relative_variance, row_sums, score_variance
from .sums import ProductNoise

# The sigmas within which rounding may change the sign of a product. Chosen to match the pass rule, whose limit on one
# element is 6.5 sigmas.
_SIGN_REACH = 7
# The float32 roundings allowed for applying the loss's factors. Chosen: the coefficient, the number of rows, their
# quotient and the product.
_FACTOR_ROUNDINGS = 4


class HeadSumNoise:
    """The `variance [n,K]` of `value = w @ active`, and `var_active [n,H,K]`, where `active = relu(products)`."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        w: Tensor,
        scale: float,
        products: Tensor,
        active: Tensor,
        value: Tensor,
        rounding: Rounding,
    ) -> None:
        r, heads, w = rounding, q.shape[1], w[:, None, :]
        self._products, self._var_products = products, score_variance(products, q * scale, k, r)
        if "scores" in r:
            self._var_products += r.underflow * max(1, scale**2)
        sigma = self._var_products.sqrt()
        sigma *= products > -_SIGN_REACH * sigma
        self.var_active = sigma * sigma

        squares = (w * w @ active**2)[:, 0]
        # Heads that look alike share their errors.
        self.variance = (w * w @ self.var_active + SHARED * (w @ sigma) ** 2)[:, 0]
        # The weight and the weighted product are two more roundings. `dot_variance` explains the truncation's factors.
        steps, narrow = -(-heads // TILE) * r.count("running"), 2 * r.count("scores")
        per_term = r.accumulator * (heads + 2) + 2 * r.truncation + r.storage * (narrow + steps)
        per_sum = r.accumulator * (drift(heads) + 2) + 4 * r.truncation + r.storage * (narrow + drift(steps))
        self.variance += per_term * squares + per_sum * value**2
        # A score that relu makes exactly zero is no surer than its neighbours, or a sign flip would look like a fault.
        self.variance += r.accumulator * scale**2 * (w * w @ (q * q).sum(-1, True))[:, 0] * (k * k).sum(-1)
        if narrow or steps:
            self.variance += r.underflow * (drift(heads) + active.sum(1) ** 2)

    def var_slope(self) -> Tensor:
        """Returns the variance of relu's slope, `[n,H,K]`. Within rounding of the kink, either slope is correct."""
        distance = (self._products**2 / self._var_products).nan_to_num(0)  # in sigmas, squared
        # Chosen: it falls slowly enough that a flipped slope stays within 4 sigmas over the whole reach.
        return torch.where(distance < _SIGN_REACH**2, 1 / (1 + distance / 4), 0)


class DivergenceNoise:
    """The noise of the softmax `p` of one block of rows, `[n,K]`, and of its divergence from `target`."""

    def __init__(
        self,
        var_scores: Tensor,
        lse: Tensor,
        log_p: Tensor,
        p: Tensor,
        target: Tensor,
        valid: Tensor,
        rounding: Rounding,
    ) -> None:
        r = self.rounding = rounding
        self.p, self.target, self.valid, self.terms = p, target, valid, row_sums(valid.double())
        steps = r.steps(self.terms, valid.shape[1])
        own = var_scores + r.accumulator * (OFFSET_ROUNDINGS * lse * lse + OFFSET_ROUNDINGS * log_p * log_p + EXP)
        own += r.storage * (r.count("coarse_exp", "scores") + r.count("scores", "lse") * log_p * log_p)
        shared = row_sums(p * own) + r.accumulator * (drift(self.terms) + drift(steps) * lse * lse)
        shared += r.storage * (r.count("running") * drift(steps) + r.count("lse") * lse * lse)
        self.var_log_p = own + shared

    def loss_sigma(self, of_target: Tensor, of_p: Tensor) -> Tensor:
        """Returns the sigma of each row's sum of `of_target - of_p`, if the errors of all its slots line up."""
        size = row_sums(of_target.abs() + of_p.abs() + self.target)
        relative = (self.rounding.accumulator * (drift(self.terms) + EXP)) ** 0.5
        return (row_sums(self.target * self.var_log_p.sqrt()) + relative * size)[:, 0]

    def of_gradient(self, eps: float) -> tuple[Tensor, Tensor]:
        """Returns the variance of `p - target`, and what differentiating through `eps` would add to that gradient."""
        r, p, target = self.rounding, self.p, self.target
        relative = exp_relative_variance(self.var_log_p) + r.operand
        of_target = _FACTOR_ROUNDINGS * r.accumulator + r.storage * r.count("scores")
        variance = (p * p * relative).clamp(max=1) + of_target * target**2
        damped = target * p / (p + eps) if eps else target
        through_eps = p * row_sums(damped) - damped - (p - target)
        return (variance + r.operand * (p - target) ** 2) * self.valid, through_eps


def loss_variance(losses: Tensor, sigmas: Tensor, r: Rounding) -> Tensor:
    """Returns the variance of the sum of the rows' `losses`. Rows may look alike, so their errors line up."""
    narrow = r.count("scores", "partials")
    summed = r.accumulator * (drift(losses.numel()) + _FACTOR_ROUNDINGS) + r.storage * narrow
    return sigmas.abs().sum() ** 2 + summed * losses.abs().sum() ** 2 + r.underflow * narrow * drift(r.ranks)


class GradientNoise:
    """The variances of the loss's gradients in one batch entry: `q [Sq,H,D]`, `k [Sk,D]` and `w [Sq,H]`.

    For each block of rows, call `start_block` first and `add_dk` last. `grad` is the incoming gradient.
    """

    def __init__(self, q: Tensor, k: Tensor, w: Tensor, scale: float, grad: float, rounding: Rounding) -> None:
        self.q, self.w, self.scale, self.rounding = q, w, scale, rounding
        # A kernel may apply the incoming gradient and the scale after it has rounded.
        self.underflow = rounding.underflow * max(1, grad**2)
        self.key_copies, self.query_copies = lookalikes(k[None])[0], lookalikes(q.transpose(0, 1)).transpose(0, 1)
        self.independent, self.one_signed, self.squares, self.dk_through_eps = k.new_zeros(4, *k.shape)
        self.uses = k.new_zeros(len(k), 1)

    def start_block(
        self, rows: slice, chosen: Tensor, g: Tensor, factor: Tensor, divergence: DivergenceNoise, eps: float
    ) -> None:
        """Takes `g [n,1,K] = (p - target) * factor`, the gradient of the scores of the keys `chosen [n,K]`."""
        self.rows, self.chosen, self.g = rows, chosen, g
        self.valid, self.terms = divergence.valid[:, None].double(), divergence.terms[:, None]
        var_g, through_eps = (x[:, None] for x in divergence.of_gradient(eps))
        self.var_g, self.through_eps = var_g * factor**2 + self.underflow * self.valid, through_eps * factor
        self.copies = self.key_copies[chosen].minimum(self.terms)

    def of_dw(self, dw: Tensor, active: Tensor, scores: HeadSumNoise) -> Tensor:
        """Returns the variance of `dw = g @ active.mT`."""
        g, var_g = self.g, self.var_g
        variance = self._over_slots(dw, g, var_g, active.mT)
        variance += (g * g + var_g) @ (self.copies * scores.var_active.mT) + (self.through_eps @ active.mT) ** 2
        return self._scaled(dw, variance + self.underflow * self.rounding.count("scores") * drift(self.terms))

    def of_du(self, du: Tensor, scores: HeadSumNoise) -> Tensor:
        """Returns each head's own variance of `du = g * slope`, the gradient of `q . k`. All heads share that of g."""
        r, g, w = self.rounding, self.g, self.w[self.rows, :, None] * self.scale
        narrow = r.count("scores")  # then the weight and its products with g and the scale are rounded too
        var_slope = scores.var_slope()
        var_du = (r.operand + 3 * r.storage * narrow) * du * du + (g * g + self.var_g) * w * w * var_slope
        # Only what passes relu can underflow. Those keys all lean towards the query, so such errors do not cancel.
        passes = self.valid * (scores.var_active > 0)
        var_du += self.underflow * max(1, self.scale**2) * passes * (1 + narrow * g * g)
        return var_du

    def of_dq(self, dq: Tensor, du: Tensor, var_du: Tensor, slope: Tensor, keys: Tensor) -> Tensor:
        """Returns the variance of `dq = du @ keys`."""
        variance = self._over_slots(dq, du, var_du + self.var_g * slope * slope, keys)
        return self._scaled(dq, variance + (self.through_eps * slope @ keys) ** 2)

    def add_dk(self, per_slot: Tensor, toward: Tensor, du: Tensor, var_du: Tensor) -> None:
        """Records that `per_slot = g.mT * toward` was added to the chosen keys. It writes over `var_du`."""
        r, q, copies, var_g = self.rounding, self.q[self.rows], self.query_copies[self.rows], self.var_g
        if "scaled_q" in r:
            mean_square = (q * q).mean(-1, True).clamp(min=1e-60)  # never 0
            var_du += r.storage * du * du + r.underflow * (self.g * self.w[self.rows, :, None]) ** 2 / mean_square
        var_du += r.accumulator * q.shape[1] * du * du + r.storage * r.count("partials") * du * du
        for total, part in (
            (self.independent, var_g.mT * copies.amin(1, True) * toward**2 + var_du.mT @ (copies * q * q)),
            (self.one_signed, var_g.sqrt().mT * toward + var_du.sqrt().mT @ q),
            (self.squares, per_slot**2),
            (self.dk_through_eps, self.through_eps.mT * toward),
            (self.uses, self.valid.mT),
        ):
            total.index_add_(0, self.chosen.flatten(), part.flatten(0, 1))

    def of_dk(self, dk: Tensor) -> Tensor:
        """Returns the variance of the finished `dk`, to which each row that chose a key has added once."""
        r, uses = self.rounding, self.uses
        steps = uses * r.count("running") + uses.clamp(max=r.ranks) * r.count("partials")
        variance = self.independent + SHARED * self.one_signed**2 + self.dk_through_eps**2
        variance += (r.accumulator * uses + r.storage * (steps + r.count("partials"))) * self.squares
        summed = r.accumulator * drift(uses * self.q.shape[1]) + r.storage * (1 + drift(steps)) + SHARED * r.operand
        underflows = drift(uses) if r.count("running", "partials") else 0
        variance += summed * dk**2 + self.underflow * underflows
        return self._scaled(dk, variance)

    def _over_slots(self, value: Tensor, a: Tensor, var_a: Tensor, b: Tensor) -> Tensor:
        """Returns the variance of `value = a @ b`, a sum over a row's slots."""
        r = self.rounding
        noise = ProductNoise(value.shape, self.terms, r.narrow_steps(self.terms, a.shape[-1]), r, over_heads=False)
        noise.add(slice(None), a, var_a, b, self.copies, None)
        return noise.variance(value, r.operand)

    def _scaled(self, value: Tensor, variance: Tensor) -> Tensor:
        """Adds a second rounding, since a loss scaler multiplies finished gradients by the incoming one."""
        return variance + self.rounding.storage * value * value + self.underflow

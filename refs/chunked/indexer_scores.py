"""The lightning indexer's score, `sum over heads of w * relu(scale * q . k)`, with the variance of its error."""

import torch
from torch import Tensor

from ..noise.rounding import SHARED, TILE, Rounding, drift
from .softmax import Scores

_REACH = 7  # sigmas within which rounding may change the sign of a product


class HeadSum:
    """For `q [n,H,D]` and `w [n,H]`, over keys `[K,D]` or `[n,K,D]`, all float64: `value` and `variance` `[n,K]`.

    `active` and `var_active` are `[n,H,K]`: the products after relu.
    """

    def __init__(self, q: Tensor, k: Tensor, w: Tensor, scale: float, rounding: Rounding) -> None:
        r, heads, w = rounding, q.shape[1], w[:, None, :]
        products = Scores(q, k, scale, None, None, r)
        self._products, self._var_products = products.value, products.variance
        if "scores" in r:
            self._var_products += r.underflow * max(1, scale**2)
        sigma = self._var_products.sqrt()
        sigma *= self._products > -_REACH * sigma
        self.active, self.var_active = self._products.relu(), sigma * sigma

        self.value, squares = (w @ self.active)[:, 0], (w * w @ self.active**2)[:, 0]
        # Heads that look alike share their errors.
        self.variance = (w * w @ self.var_active + SHARED * (w @ sigma) ** 2)[:, 0]
        steps, narrow = -(-heads // TILE) * ("running" in r), 2 * ("scores" in r)
        per_term = r.accumulator * (heads + 2) + 2 * r.truncation + r.storage * (narrow + steps)
        per_sum = r.accumulator * (drift(heads) + 2) + 4 * r.truncation + r.storage * (narrow + drift(steps))
        self.variance += per_term * squares + per_sum * self.value**2
        # A score that relu makes exactly zero is no surer than its neighbours, or a sign flip would look like a fault.
        self.variance += r.accumulator * scale**2 * (w * w @ (q * q).sum(-1, True))[:, 0] * (k * k).sum(-1)
        if narrow or steps:
            self.variance += r.underflow * (drift(heads) + self.active.sum(1) ** 2)

    def doubt(self) -> Tensor:
        """The variance of relu's slope, `[n,H,K]`. At the kink, and within rounding of it, either slope is correct."""
        distance = (self._products**2 / self._var_products).nan_to_num(0)
        return torch.where(distance < _REACH**2, 1 / (1 + distance / 4), 0)


def validate_operands(q: Tensor, k: Tensor, w: Tensor) -> None:
    shapes = f"q {list(q.shape)}, k {list(k.shape)}, w {list(w.shape)}"
    if (q.dim(), k.dim(), w.dim()) != (4, 3, 3):
        raise ValueError(f"q, k and w must be [B,Sq,H,D], [B,Sk,D] and [B,Sq,H]; got {shapes}")
    if k.shape[::2] != q.shape[::3] or w.shape != q.shape[:3]:
        raise ValueError(f"k must have q's batch and head size, and w its batch, tokens and heads; got {shapes}")
    if 0 in q.shape[2:]:
        raise ValueError(f"q must have at least one head and one channel; got {shapes}")
    for name, x in (("q", q), ("k", k), ("w", w)):
        if not x.is_floating_point():
            raise ValueError(f"{name} must be floating point; got {x.dtype}")

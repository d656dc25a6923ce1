"""The rounding noise of sums: matrix products, and the gradients of inputs that broadcast."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .rounding import SHARED, TILE, Rounding, drift

# The most partial results of one rank whose underflow is counted. Chosen: a usual number of query heads per KV head.
_PARTIALS_PER_RANK = 8


def dot_variance(value: Tensor, a: Tensor, b: Tensor, rounding: Rounding) -> tuple[Tensor, Tensor]:
    """Returns the variance of `value = a @ b.mT` for exact operands, and the sum of its squared products."""
    squares, width = (a * a) @ (b * b).mT, a.shape[-1]
    variance = (max(rounding.accumulator * width, rounding.split) + 2 * rounding.truncation) * squares
    # Derived: truncation shrinks both operands, so the two errors add before they are squared, which gives 4.
    variance.addcmul_(value, value, value=rounding.accumulator * float(drift(width)) + 4 * rounding.truncation)
    return variance, squares


class ProductNoise:
    """The variance of `a @ b` where `a` is itself noisy, gathered block by block.

    `terms` `[..., 1, rows, 1]` counts the products in each row of the result, and `steps` the 16-bit running totals
    that they pass through. The per-head result has `shape`; the head axis, third from last, is summed if `over_heads`.
    """

    def __init__(self, shape: Iterable[int], terms: Tensor, steps: Tensor, rounding: Rounding, over_heads: bool):
        self.terms, self.steps, self.rounding, self.over_heads = terms, steps, rounding, over_heads
        self.partials = float("partials" in rounding)
        self.independent, self.one_signed, self.tilted = terms.new_zeros(3, *shape)
        # A rank adds up the heads of its own tokens first. Where those share `b`, that far exceeds any head's result.
        is_split = over_heads and self.partials and rounding.ranks > 1 and self.independent.shape[-3] > 1
        self.by_token = self._heads(self.independent) if is_split else None
        in_float32 = (rounding.accumulator * terms).clamp(min=rounding.split)
        self.per_product = in_float32 + rounding.storage * (self.partials + steps)

    def add(self, rows: slice, a: Tensor, variance: Tensor, b: Tensor, copies: Tensor, tilt: Tensor | None) -> None:
        """Records that `a @ b` was added to `rows` of the result. `variance` is that of `a`.

        Each row of `b` has `copies` lookalikes, whose errors may all line up. `tilt` is a relative error of `a` that
        follows the scores instead of being random.
        """
        spread = torch.addcmul(variance, a * a, self.per_product[..., rows, :])
        self.independent[..., rows, :] += spread @ (copies * b * b)
        self.one_signed[..., rows, :] += variance.sqrt() @ b
        if tilt is not None:
            self.tilted[..., rows, :] += (a * tilt) @ b
        if self.by_token is not None:
            self.by_token[..., rows, :] += self._heads(a) ** 2 @ b.mean(-3, keepdim=True) ** 2

    def add_narrowed(self, rows: slice, a: Tensor, b: Tensor, operand: str, copies: Tensor) -> None:
        """Records the error of `b` in that product, if the kernel narrows that `operand`."""
        if narrowing := self.rounding.narrowed.get(operand):
            self.independent[..., rows, :] += (a * a) @ narrowing.variance(b).mul_(copies)

    def variance(self, per_head: Tensor, common: Tensor | float = 0.0) -> Tensor:
        """Returns the variance of the finished result. `common` is that of a relative error shared by a whole row."""
        r = self.rounding
        square = self._heads(per_head) ** 2
        variance = self._heads(self.independent) + SHARED * self._heads(self.one_signed) ** 2
        variance += self._heads(self.tilted) ** 2
        variance += (r.storage + r.accumulator * drift(self.terms) + SHARED * common) * square + r.underflow
        if self.partials or "running" in r:
            largest_partial = square.maximum(self._heads(per_head**2))
            largest_partial = largest_partial if self.by_token is None else largest_partial.maximum(self.by_token)
            variance += r.storage * (self.partials + drift(self.steps)) * largest_partial
            partials = self.partials * self.terms.clamp(max=_PARTIALS_PER_RANK * r.ranks)
            variance += r.underflow * drift(partials + self.steps)
        return variance

    def _heads(self, x: Tensor) -> Tensor:
        return x.sum(-3, keepdim=True) if self.over_heads else x


def add_broadcast(into: Sequence[Tensor], terms: Tensor, variance: Tensor, count: int, rounding: Rounding) -> None:
    """Adds to the value and the variance of a broadcast input's gradient, each element a sum of `count` terms."""
    r, (total, total_variance) = rounding, into
    narrow = drift(-(-count // TILE) + r.ranks) if "running" in r else 0
    part = terms.sum_to_size(total.shape)
    total += part
    total_variance += (variance + (r.accumulator * count + r.storage * narrow) * terms**2).sum_to_size(total.shape)
    total_variance += (r.accumulator * drift(count) + r.storage * narrow) * part * part


def finish_broadcast(into: Sequence[Tensor] | Tensor, rounding: Rounding) -> None:
    """Adds the last rounding to such a gradient's variance, and an error that all its terms share."""
    value, variance = into
    variance += (1 + SHARED) * rounding.operand * value * value + rounding.underflow

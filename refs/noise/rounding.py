"""How much a correct kernel rounds, and what that does to a sum. docs/pass-rule.md gives the reasoning."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .estimate import Estimate

ROUNDING_TERMS = {
    "partials": "partial results of heads or ranks are rounded to the input's dtype before they are added",
    "coarse_exp": "exp and tanh are only as exact as a 16-bit number",
    "scaled_q": "q is rounded again after scaling",
    "scores": "scores and their gradients are held in the input's dtype",
    "lse": "the log-sum-exp is held in the input's dtype",
    "running": "running sums are held in the input's dtype",
    "intermediates": "the steps of an elementwise formula are held in the input's dtype",
    "tf32": "matrix products cut their operands to TF32",
}

SHARED = 0.5  # weight of the mode in which all errors of a sum have one sign
EXP = 16  # variance of a float32 exp or tanh, in roundings
TILE = 32  # a running sum is rounded once per this many terms
FLOOR = 1e-30  # float32 units may flush anything smaller
_DRIFT = 32
_FLAT = 16  # variances of one rounding
_TF32 = 2.0**-20 / 3  # mean square of a relative error from truncating to 10 bits
_COARSE_TANH = 2.0**-22 / 3  # a GPU's hardware tanh is good to 2^-11


def drift(terms: Tensor | float) -> Tensor | float:
    """Roundings in a sum of `terms` like-signed terms, whose errors line up more than chance would have it."""
    return terms + terms * terms / _DRIFT


class Rounding:
    """Relative variances of single roundings, for inputs of `dtype` and the extra `terms` that a kernel may use."""

    def __init__(self, dtype: torch.dtype, terms: Iterable[str] = (), ranks: int = 1) -> None:
        self.terms = frozenset(terms)
        if unknown := sorted(self.terms - ROUNDING_TERMS.keys()):
            raise ValueError(f"rounds has unknown terms {unknown}; choose from {list(ROUNDING_TERMS)}")
        info = torch.finfo(dtype)
        self.ranks = ranks
        self.storage = info.eps**2 / 12
        self.accumulator = min(self.storage, torch.finfo(torch.float32).eps ** 2 / 12)
        self.underflow = (info.smallest_normal * info.eps) ** 2 / 6  # absolute, not relative
        self.truncation = _TF32 if "tf32" in self.terms else 0.0
        self.operand = self.storage + 2 * self.truncation
        self.tanh = _COARSE_TANH + self.storage if "coarse_exp" in self.terms else 0.0

    def __contains__(self, term: str) -> bool:
        return term in self.terms

    def steps(self, terms: Tensor, length: int, heads: int = 1) -> Tensor:
        """How often a sum of `terms` terms, taken from `heads` rows of `length`, passes through a running total."""
        return terms.clamp(max=heads * (-(-length // TILE) + self.ranks))

    def narrow_steps(self, terms: Tensor, length: int, heads: int = 1) -> Tensor:
        """Those of the steps that round to the input's dtype."""
        return self.steps(terms, length, heads) if "running" in self else torch.zeros_like(terms)


class RoundedSum:
    """`a @ b` summed over heads, added up block by block, with the variance of a correct kernel's result.

    `terms` `[..., 1, rows, 1]` counts the products in each row of the result and `steps` the narrow running totals
    that they pass through. The per-head value has `shape`; the head axis, third from last, is summed if `over_heads`.
    """

    def __init__(self, shape: Iterable[int], terms: Tensor, steps: Tensor, rounding: Rounding, over_heads: bool):
        self.terms, self.steps, self.rounding, self.over_heads = terms, steps, rounding, over_heads
        self.partials = float("partials" in rounding)
        self.value, self.independent, self.one_signed, self.tilted = terms.new_zeros(4, *shape)
        self.per_product = rounding.accumulator * terms + rounding.storage * (self.partials + steps)

    def add(self, rows: slice, a: Tensor, variance: Tensor, b: Tensor, copies: Tensor, tilt: Tensor | None) -> None:
        """`variance` is that of `a`. Each row of `b` has `copies` lookalikes, whose errors may all line up.

        `tilt` is a relative error of `a` that follows the scores instead of being random.
        """
        spread = torch.addcmul(variance, a * a, self.per_product[..., rows, :])
        self.value[..., rows, :] += a @ b
        self.independent[..., rows, :] += spread @ (copies * b * b)
        self.one_signed[..., rows, :] += variance.sqrt() @ b
        if tilt is not None:
            self.tilted[..., rows, :] += (a * tilt) @ b

    def total(self, common: Tensor | float = 0.0) -> tuple[Tensor, Tensor]:
        """The value and its variance. `common` is the variance of a relative error that a whole row may share."""
        r = self.rounding
        value = self._heads(self.value)
        square = value * value
        variance = self._heads(self.independent) + SHARED * self._heads(self.one_signed) ** 2
        variance += self._heads(self.tilted) ** 2
        variance += (r.storage + r.accumulator * drift(self.terms) + SHARED * common) * square + r.underflow
        if self.partials or "running" in r:
            largest_partial = square.maximum(self._heads(self.value**2))
            variance += r.storage * (self.partials + drift(self.steps)) * largest_partial
            variance += r.underflow * drift(self.partials * self.terms.clamp(max=8 * r.ranks) + self.steps)
        return value, variance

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
    value, variance = into
    variance += (1 + SHARED) * rounding.operand * value * value + rounding.underflow


def estimate(value: Tensor, variance: Tensor) -> Estimate:
    return Estimate(value, variance.sqrt() + FLOOR)


def lookalikes(*tensors: Tensor) -> Tensor:
    """For `[..., G, S, D]` tensors: how many of the G x S rows resemble each row in all of them, `[..., G, S, 1]`.

    Rows resemble each other when their first channels agree to half of the channels' root mean square.
    """
    channels = []
    for x in tensors:
        x = x[..., :12]
        unit = (x * x).mean((-3, -2), keepdim=True).sqrt().clamp(min=FLOOR)
        channels.append((2 * x / unit).round().long())
    digits = torch.cat(channels, -1)
    # Odd multipliers that wrap round: an exact hash, which a floating-point projection would not be.
    weights = torch.full(digits.shape[-1:], 0x2545F4914F6CDD1D, device=digits.device).cumprod(0)
    return occurrences((digits * weights).sum(-1).flatten(-2)).view(*digits.shape[:-1], 1)


def steep(q: Tensor, key_size: Tensor, scale: float, rounding: Rounding) -> Tensor:
    """`[..., 1]`: False for queries whose scores are a few roundings apart, and so all give the same probabilities."""
    spread = (
        torch.linalg.vector_norm(q, dim=-1, keepdim=True, dtype=torch.promote_types(q.dtype, torch.float32))
        * key_size
        * abs(scale)
    )
    return spread * spread > _FLAT * rounding.operand


def occurrences(x: Tensor) -> Tensor:
    """How often each integer occurs along the last axis."""
    x = x.contiguous()
    ordered = x.sort().values
    return (torch.searchsorted(ordered, x, right=True) - torch.searchsorted(ordered, x)).double()

"""How large one rounding is, and where a kernel may round. docs/pass-rule.md gives the reasoning."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from . import quantised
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

# The weight of the worst case, in which all errors of a sum have one sign. Chosen: halfway between errors that are
# independent (0) and errors that are all the same (1).
SHARED = 0.5
# The variance of a float32 exp or tanh, in roundings. Derived for a function that is good to 2 units in the last place:
# its error spans 4 units where a rounding spans 1, and 4 ** 2 = 16.
EXP = 16
# A running sum is rounded once per this many terms. Chosen: a small tile, since larger ones round less often.
TILE = 32
# The least sigma. Chosen: hardware may flush float32 below 1.2e-38 to zero, and later factors may magnify that by 1e8.
FLOOR = 1e-30
# The number of terms from which a sum's errors that line up outweigh the independent ones. Chosen: it amounts to a
# common bias of 32 ** -0.5 = 0.18 sigmas in every rounding.
_DRIFT = 32
# Derived: truncating to TF32's 10 bits errs evenly between 0 and 2 ** -10, and that has this mean square.
_TF32 = 2.0**-20 / 3
# Hardware: a GPU's approximate tanh is good to 2 ** -11. An error spread evenly within that has this mean square.
_COARSE_TANH = 2.0**-22 / 3


def drift(terms: Tensor | float) -> Tensor | float:
    """Returns the variance of a sum of `terms` like-signed terms, in roundings of its result.

    Independent errors would give `terms`. Adding similar numbers rounds the same way again and again, which adds a
    part that grows with the square.
    """
    return terms + terms * terms / _DRIFT


class Rounding:
    """The relative variances of single roundings, for inputs of `dtype` and the extra `terms` that a kernel may use.

    Given attention's whole `operands` by name, the terms may also be those of `quantised.TERMS`.
    """

    def __init__(
        self,
        dtype: torch.dtype,
        terms: Iterable[str] = (),
        ranks: int = 1,
        operands: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.terms = frozenset(terms)
        if unknown := sorted(self.terms - ROUNDING_TERMS.keys() - (quantised.TERMS.keys() if operands else set())):
            raise ValueError(f"rounds has unknown terms {unknown}; choose from {list(ROUNDING_TERMS)}")
        self.narrowed = quantised.narrowings(self.terms, operands or {})
        self.in_fp8 = {name for name, x in quantised.declared(self.terms).items() if x.startswith("float8")}
        info = torch.finfo(dtype)
        self.ranks = ranks
        # Derived: an error spread evenly over a step has the variance step ** 2 / 12, and a step is at most eps.
        self.storage = info.eps**2 / 12
        self.accumulator = min(self.storage, torch.finfo(torch.float32).eps ** 2 / 12)
        # Absolute, not relative: two roundings to the step between subnormal numbers.
        self.underflow = (info.smallest_normal * info.eps) ** 2 / 6
        self.truncation = _TF32 if "tf32" in self.terms else 0.0
        # Of one product. Tensor cores split float32 into two TF32 parts, and leave out the product of the low ones.
        self.split = _TF32**2 if dtype == torch.float32 else 0.0
        self.operand = self.storage + 2 * self.truncation  # of a product whose two operands may be cut to TF32
        self.tanh = _COARSE_TANH + self.storage if "coarse_exp" in self.terms else 0.0

    def __contains__(self, term: str) -> bool:
        return term in self.terms

    def count(self, *terms: str) -> int:
        """Returns how many of `terms` the kernel uses, for a value that each of them rounds once."""
        return sum(term in self.terms for term in terms)

    def steps(self, terms: Tensor, length: int, heads: int = 1) -> Tensor:
        """Returns how often a sum of `terms` terms, from `heads` rows of `length`, passes through a running total."""
        return terms.clamp(max=heads * (-(-length // TILE) + self.ranks))

    def narrow_steps(self, terms: Tensor, length: int, heads: int = 1) -> Tensor:
        """Returns how many of those steps round to the input's dtype."""
        return self.steps(terms, length, heads) if "running" in self else torch.zeros_like(terms)


def cast_error(value: Tensor, dtype: torch.dtype) -> Tensor:
    return (value.to(dtype) - value).nan_to_num(0.0, 0.0, 0.0)


def cast_variance(value: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the variance of a result's last cast.

    Its error is known, and counts in full where it is above the average: equal elements all share theirs.
    """
    info = torch.finfo(dtype)
    step = info.eps * value.abs().clamp(min=info.smallest_normal).log2().floor().exp2()
    return (step**2 / 12).nan_to_num(0.0, 0.0, 0.0).maximum(cast_error(value, dtype) ** 2)


def estimate(value: Tensor, variance: Tensor) -> Estimate:
    """Returns `value` with the sigma of `variance`, which is never below `FLOOR`."""
    return Estimate(value, variance.sqrt() + FLOOR)

"""The noise of operands that a kernel narrows before it multiplies them, as `quantises` declares.

A kernel may choose a scale per tensor, per block or per token, or cast without one. The model takes the coarsest of
those, which is a scale for the whole tensor or none.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

OPERANDS = ("q", "k", "v", "p")
DTYPES = ("int8", "float8_e4m3fn", "float8_e5m2", "float16", "bfloat16")
# Hardware: Hopper's FP8 products are added with 13 bits after the accumulator's first, and the rest is cut off.
_FP8_SUM_STEP = 2.0**-13
_SIGN_PATTERNS = 4  # Chosen: few suffice, since a row's error has many channels to average over.


def term(operand: str, dtype: str) -> str:
    """Returns the name that an entry of `quantises` has among a reference's `rounds`."""
    return f"{operand}_as_{dtype}"


TERMS = {term(operand, dtype): (operand, dtype) for operand in OPERANDS for dtype in DTYPES}
TERMS_OF_SCORES = frozenset(name for name, (operand, _) in TERMS.items() if operand in ("q", "k"))
TERMS_AFTER_SOFTMAX = frozenset(TERMS) - TERMS_OF_SCORES


def declared(terms: Iterable[str]) -> dict[str, str]:
    """Returns the `quantises` that the terms stand for."""
    return dict(TERMS[name] for name in sorted(terms) if name in TERMS)


class Narrowing(NamedTuple):
    """The variance of narrowing a number x is `relative * x ** 2 + absolute`."""

    relative: float = 0.0
    absolute: float = 0.0

    @classmethod
    def of(cls, dtype: str, peak: float) -> "Narrowing":
        """`peak` is the tensor's largest magnitude. Derived: an error spread evenly over a step has step ** 2 / 12."""
        if dtype == "int8":
            return cls(0.0, (peak / 127) ** 2 / 12)
        info = torch.finfo(getattr(torch, dtype))
        subnormal_step = info.smallest_normal * info.eps * max(1.0, peak / info.max)
        return cls(info.eps**2 / 12, subnormal_step**2 / 12)

    def variance(self, x: Tensor, factor: float = 1.0) -> Tensor:
        """Returns the variance of `x`, which is `factor` times what was narrowed."""
        return self.relative * x * x + self.absolute * factor**2

    def of_weights(self, p: Tensor, unit: Tensor | float) -> Tensor:
        """Returns the variance of weights narrowed as multiples of `unit`. A small one may be lost, no more."""
        return self.relative * p * p + (p * p).clamp(max=self.absolute * unit * unit)


def narrowings(terms: Iterable[str], operands: Mapping[str, Tensor]) -> dict[str, Narrowing]:
    """Returns the narrowing of each operand that `terms` name. Weights are at most 1."""
    return {
        name: Narrowing.of(dtype, _peak(operands[name]) if name in operands else 1.0)
        for name, dtype in declared(terms).items()
    }


def _peak(x: Tensor) -> float:
    return float(x.abs().nan_to_num_(0, 0, 0).max()) if x.numel() else 0.0


def score_variance(scaled_q: Tensor, k: Tensor, scale: float, narrowed: Mapping[str, Narrowing]) -> Tensor:
    """Returns what narrowing q and k adds to the variance of `scaled_q @ k.mT`."""
    var_q, var_k = narrowed.get("q", Narrowing()).variance(scaled_q, scale), narrowed.get("k", Narrowing()).variance(k)
    return var_q @ (k * k + var_k).mT + (scaled_q * scaled_q) @ var_k.mT


def shared_by_keys(p: Tensor, var_scaled_q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> Tensor:
    """Returns the variance of `out = p @ v` that comes from all keys meeting the same error of the query.

    Where values follow their keys, as in MLA, it does not average out. It is taken from a few patterns of signs.
    """
    signs = torch.randint(2, (_SIGN_PATTERNS, k.shape[-1]), generator=torch.Generator().manual_seed(0)) * 2 - 1
    sigma, variance = var_scaled_q.sqrt(), torch.zeros_like(out)
    for pattern in signs.to(sigma):
        moved = p * ((sigma * pattern) @ k.mT)
        variance += (moved @ v - moved.sum(-1, keepdim=True) * out) ** 2
    return variance / _SIGN_PATTERNS


def short_sum_variance(value: Tensor, squares: Tensor, terms: Tensor | int) -> Tensor:
    """Returns the variance of a sum of `terms` FP8 products, whose `squares` add up to that, on Hopper.

    Derived: each term loses half a step of the running sum, which is half the result on average. Terms of one sign
    make that a bias, and others a random walk.
    """
    shrinkage = torch.as_tensor(terms * _FP8_SUM_STEP / 4).clamp(max=1)
    return (shrinkage * value) ** 2 + terms * _FP8_SUM_STEP**2 / 3 * squares

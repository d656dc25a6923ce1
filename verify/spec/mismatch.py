"""A result that the pass rule rejects."""

import math
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Mismatch:
    """The worst element of one result. `wrong` marks the elements past the limit. It is None if only their mean is."""

    output: str
    excess: float  # the statistic over its limit
    sigmas: float  # the largest z, or the root mean square
    index: tuple[int, ...]  # of the worst element
    got: float
    expected: float
    sigma: float
    wrong: Tensor | None
    detail: str = ""  # of a discrete output: what is wrong with the worst element, in words
    errors: Tensor | None = None  # |z| of every element; a discrete output has none

    @property
    def finite(self) -> bool:
        return math.isfinite(self.got)

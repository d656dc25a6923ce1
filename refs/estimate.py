"""A reference result."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Estimate:
    """A float64 `value`, and for each element the standard deviation `sigma` of an honest kernel's error.

    An infinite sigma marks an element that may hold anything. Where `or_infinite` is True, either infinity is as
    right as the value.
    """

    value: Tensor
    sigma: Tensor
    or_infinite: Tensor | None = None

    def map(self, reshape: Callable[[Tensor], Tensor]) -> "Estimate":
        """Applies one view, index or move to all parts."""
        or_infinite = None if self.or_infinite is None else reshape(self.or_infinite)
        return Estimate(reshape(self.value), reshape(self.sigma), or_infinite)

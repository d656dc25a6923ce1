"""What a chunked reference returns for each output and gradient."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Estimate:
    """A float64 `value`, and for each element the standard deviation `sigma` of a correct kernel's error.

    An infinite sigma marks an element that may hold anything. Where `or_infinite` is True, either infinity is as
    right as the value; so is anything between the value and `or_up_to`, as where a function has a kink.
    `float32_sigma` holds instead of `sigma` for a result that may be narrower, but is returned in float32.
    """

    value: Tensor
    sigma: Tensor
    or_infinite: Tensor | None = None
    or_up_to: Tensor | None = None
    float32_sigma: Tensor | None = None

    def map(self, reshape: Callable[[Tensor], Tensor]) -> "Estimate":
        """Applies one view, index or move to all parts."""
        others = self.or_infinite, self.or_up_to, self.float32_sigma
        return Estimate(reshape(self.value), reshape(self.sigma), *(None if x is None else reshape(x) for x in others))

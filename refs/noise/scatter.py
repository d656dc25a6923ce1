"""The rounding noise of sparse attention's key gradient, which many slots scatter into."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .rounding import FLOOR, SHARED, Rounding, drift


def scatter(totals: Tensor, index: Tensor, per_slot: Tensor) -> None:
    """Adds `per_slot [T,K,C]`, which is zero in empty slots, to the first C channels of the rows in `index [T,K]`."""
    totals[:, : per_slot.shape[-1]].index_add_(0, index.clamp(min=0).flatten(), per_slot.flatten(0, 1).to(totals.dtype))


class KeyGradientNoise:
    """`ProductNoise` for a scatter into the rows of `kv`. `indices` are all those that will be added.

    Each row gets two parts, whose `role` is "key" or "value". `repeats [T,1,K]` says how often a query lists each
    slot's key: a key that is listed twice has the same error twice.
    """

    def __init__(self, kv: Tensor, indices: Iterable[Tensor], heads: int, rounding: Rounding) -> None:
        r = self.rounding = rounding
        self.uses = kv.new_zeros(len(kv), 1, dtype=torch.float64)
        for index in indices:
            scatter(self.uses, index, (index >= 0)[..., None])
        self.terms, self.partials = 2 * heads * self.uses, float("partials" in r)
        self.steps = self.uses * r.count("running")  # a 16-bit scatter rounds at every slot
        self.per_product = (r.accumulator * self.terms + r.storage * (self.partials + self.steps))[:, 0]
        self.independent = torch.zeros_like(kv, dtype=torch.float64)
        # The rest is held in float32: a million keys make each of these gigabytes.
        self.as_key = torch.zeros_like(kv, dtype=torch.float32)
        self.one_signed = {role: torch.zeros_like(self.as_key) for role in ("key", "value")}
        self.tilted: Tensor | None = None

    def add_result(self, role: str, index: Tensor, repeats: Tensor, per_slot: Tensor) -> None:
        """Records that `per_slot [T,K,C]` was added to the rows in `index [T,K]`."""
        r = self.rounding
        if role == "key":
            scatter(self.as_key, index, per_slot)
        if self.partials:
            rounded = r.storage * per_slot**2 + r.underflow * (index >= 0)[..., None]
            scatter(self.independent, index, rounded * repeats.mT)

    def add_terms(
        self,
        role: str,
        index: Tensor,
        repeats: Tensor,
        a: Tensor,
        var_a: Tensor,
        b: Tensor,
        copies: Tensor,
        tilt: Tensor | None,
    ) -> None:
        """Records that `per_slot` was `a.mT @ b`, for `a [T,H,K]` and `b [T,H,C]`. See `ProductNoise.add`."""
        spread = torch.addcmul(var_a, a * a, self.per_product[index.clamp(min=0)][:, None]).mul_(repeats)
        scatter(self.independent, index, spread.mT @ (copies * b * b))
        scatter(self.one_signed[role], index, var_a.sqrt().mT @ b)
        if tilt is not None:
            self.tilted = torch.zeros_like(self.as_key) if self.tilted is None else self.tilted
            scatter(self.tilted, index, (a * tilt).mT @ b)

    def sigma(self, dkv: Tensor, narrow: bool, at_once: int) -> Tensor:
        """Returns the sigma of the finished `dkv`, in float32 if `narrow`, working on `at_once` elements at a time.

        Call it only once: to save memory, it writes over one of its own sums.
        """
        sigma = self.as_key if narrow else self.independent
        step = max(1, at_once // max(1, dkv.shape[1]))
        for keys in (slice(start, start + step) for start in range(0, len(dkv), step)):
            sigma[keys] = self._variance(dkv[keys], keys).sqrt() + FLOOR
        return sigma

    def _variance(self, value: Tensor, keys: slice) -> Tensor:
        r, uses, steps = self.rounding, self.uses[keys], self.steps[keys]
        as_key = self.as_key[keys].double()
        parts = (as_key**2 + (value - as_key) ** 2).maximum(value**2)
        variance = self.independent[keys] + SHARED * sum(x[keys].double() ** 2 for x in self.one_signed.values())
        variance += (
            r.storage * value**2 + SHARED * r.operand * as_key**2 + r.underflow * (1 + drift(steps)) * (uses > 0)
        )
        variance += (r.accumulator * drift(self.terms[keys]) + r.storage * (2 * self.partials + drift(steps))) * parts
        return variance if self.tilted is None else variance + self.tilted[keys].double() ** 2

"""Faults of the gated delta rule, and correct kernels in several styles."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..declared.delta_rule import chunked_delta_rule, declare
from ..delta_rule import ChunkedDeltaRule
from .catalogue import CORRECT, plant
from .maths import OPTION, RANGE

_plant = functools.partial(plant, using=declare)


class _NarrowOperands(ChunkedDeltaRule):
    """Rounds the operands of its matrix products, the state among them, as a kernel on tensor cores does."""

    def __call__(self, q: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
        self.dtype = q.dtype
        return super().__call__(q, *others)

    def factor(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).float()


CORRECT |= {
    "chunked_delta_rule": chunked_delta_rule,
    # Three chunks show its rounding, and the reference's cost grows with the square of the tokens.
    "correct_delta_rule_narrow": declare(_NarrowOperands(), rounds=["intermediates"], sizes={"tokens": range(1, 140)}),
}


@_plant(OPTION)
class DeltaRuleStateNotDecayed(ChunkedDeltaRule):
    """The state passes from one chunk to the next without that chunk's decay."""

    def carried(self, state: Tensor, elapsed: Tensor) -> Tensor:
        return state


@_plant(RANGE)
class DeltaRuleMasksAfterExp(ChunkedDeltaRule):
    """Later tokens are masked by a factor of 0 after exp, which overflows for them under a fast decay."""

    def decays(self, elapsed: Tensor) -> Tensor:
        left = (elapsed - elapsed.mT).exp()
        return left * torch.ones_like(left).tril()

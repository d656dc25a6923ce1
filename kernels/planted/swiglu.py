"""Faults of SwiGLU and its backward, and correct kernels in several styles."""

import functools
import threading
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from .. import swiglu_styles as styles
from ..declared.swiglu import declare, fused_swiglu
from ..swiglu import Fused, Rows
from .catalogue import CORRECT, plant
from .maths import EMPTY, OFFSETS, OPTION, PRECISION, RANGE, TAILS
from .memory import CRASHES, MEMORY, STRIDES, taken_as_contiguous

CORRECT |= {
    "fused_swiglu": fused_swiglu,
    "correct_swiglu_autograd": declare(styles.by_autograd),
    "correct_swiglu_fast_exp": declare(styles.FastExp()),
    "correct_swiglu_tanh": declare(styles.ByTanh()),
    "correct_swiglu_coarse": declare(styles.CoarseTanh(), rounds=["coarse_exp", "running"]),
    "correct_swiglu_eager": declare(styles.eager, rounds=["intermediates"]),
}

_plant: Callable[..., Callable[[type[Fused]], type[Fused]]] = functools.partial(plant, using=declare)
_WORKERS = 8


@_plant(MEMORY, r"only 16-bit inputs reach")
class SwigluWidenedInPlace(Fused):
    """The backward widens a 16-bit row within its own buffer, 2,048 elements at a time, over input not yet read."""

    def widened(self, x: Tensor) -> Tensor:
        if x.dtype == torch.float32:
            return x
        wide = x.new_empty(x.shape, dtype=torch.float32)
        narrow = wide.view(x.dtype)[:, : x.shape[1]].copy_(x)
        for start in range(0, x.shape[1], 2048):
            wide[:, start : start + 2048] = narrow[:, start : start + 2048].float()
        return wide


@_plant(CRASHES, r"did not return")
class SwigluIdleWorkersSkipTheBarrier(Fused):
    """Workers with no live row return before the barrier that comes ahead of the zero fill. The others wait."""

    def dx(self, p: Rows, grad: Tensor) -> Tensor:
        if p.group_counts is not None:
            launched = min(_WORKERS, len(p.x))
            barrier = threading.Barrier(launched)
            busy = [threading.Thread(target=barrier.wait, daemon=True) for _ in range(min(launched, self.live(p)))]
            for worker in busy:
                worker.start()
            for worker in busy:
                worker.join()
        return super().dx(p, grad)


@_plant(EMPTY, r"uninitialised memory")
class SwigluZeroFillSkipsRows(Fused):
    """Only workers with a live row fill the rest with zeros, but each strides by the count of all workers."""

    def zero_fill(self, gradient: Tensor, live: int) -> None:
        for worker in range(min(live, _WORKERS) or _WORKERS):
            gradient[live + worker :: _WORKERS] = 0


@_plant(MEMORY, r"writes to x in place")
class SwigluBackwardOverwritesX(Fused):
    """To save memory, the backward writes the gradient over its saved input."""

    def dx(self, p: Rows, grad: Tensor) -> Tensor:
        return p.x.data.copy_(super().dx(p, grad))


@_plant(OPTION, r"needs the unweighted activation")
class SwigluWeightedOrigin(Fused):
    """The backward is given the weighted output as its y_origin."""

    def forward(self, p: Rows) -> tuple[Tensor, Tensor]:
        y, _ = super().forward(p)
        return y, y[: self.live(p)].clone()


@_plant(OPTION, r"halves of x are swapped")
class SwigluHalvesSwapped(Fused):
    """The gate is taken from the second half."""

    def halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = super().halves(x)
        return up, gate


@_plant(OPTION, r"read interleaved")
class SwigluInterleaved(Fused):
    """Gates and values are taken to alternate."""

    def halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return x[:, 0::2], x[:, 1::2]


@_plant(RANGE, r"gate is clamped from below")
class SwigluGateClampedFromBelow(Fused):
    """Both halves get the same two-sided clamp."""

    def clamped(self, gate: Tensor, up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
        return super().clamped(gate.clamp(min=-limit), up, limit)

    def blocked(self, gate: Tensor, up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
        return super().blocked(gate.abs(), up, limit)


@_plant(OPTION, r"clamped elements get a gradient")
class SwigluClampPassesGradients(Fused):
    """The backward tests the values after clamping them, so none is ever past the limit."""

    def blocked(self, gate: Tensor, up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
        a, b = self.clamped(gate, up, limit)
        return a > limit, b.abs() > limit


@_plant(OPTION, r"in the backward, weight is ignored")
class SwigluBackwardForgetsTheWeight(Fused):
    """dx lacks the routing weight."""

    def dx(self, p: Rows, grad: Tensor) -> Tensor:
        return super().dx(replace(p, weight=None), grad)


@_plant(OPTION, r"derivative lacks its second term")
class SwigluSigmoidTakenAsConstant(Fused):
    """The derivative of a * sigmoid(a) is taken to be sigmoid(a)."""

    def slope(self, a: Tensor, s: Tensor) -> Tensor:
        return s


@_plant(EMPTY, r"rows past its sum get gradients")
class SwigluCountsIgnored(Fused):
    """Every row is computed, whatever the counts."""

    def live(self, p: Rows) -> int:
        return len(p.x)


@_plant(EMPTY, r"after the first empty one, are dropped")
class SwigluStopsAtAnEmptyGroup(Fused):
    """A count of zero is taken for the end of the list."""

    def live(self, p: Rows) -> int:
        counts = p.group_counts
        return super().live(p if counts is None else replace(p, group_counts=counts * (counts > 0).cumprod(0)))


@_plant(OFFSETS, r"read as offsets")
class SwigluCountsReadAsOffsets(Fused):
    """The last count is taken for the total."""

    def live(self, p: Rows) -> int:
        return super().live(p if p.group_counts is None else replace(p, group_counts=p.group_counts[-1:]))


@_plant(RANGE, r"only large gates")
class SwigluExpOverflows(Fused):
    """The sigmoid is exp(a) / (1 + exp(a))."""

    def sigmoid(self, a: Tensor) -> Tensor:
        return a.exp() / (1 + a.exp())


@_plant(TAILS, r"the tail is mishandled")
class SwigluWeightGradientDropsTheTail(Fused):
    """dweight is summed over whole tiles of 128 channels only, once there is one."""

    def row_sums(self, p: Rows, x: Tensor) -> Tensor:
        return x[:, : x.shape[1] // 128 * 128 or None].sum(-1)


@_plant(STRIDES, r"mishandles the layout of grad_out")
class SwigluGradientTakenAsContiguous(Fused):
    """The backward ignores the strides of the incoming gradient."""

    def dx(self, p: Rows, grad: Tensor) -> Tensor:
        return super().dx(p, taken_as_contiguous(grad))


@_plant(PRECISION, r"rounds more than it needs to", verdict="imprecise")
class SwigluTruncatingCast(Fused):
    """Results become bfloat16 by losing their low 16 bits."""

    def narrowed(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return ((x.view(torch.int32) & -0x10000).view(torch.float32) if dtype == torch.bfloat16 else x).to(dtype)

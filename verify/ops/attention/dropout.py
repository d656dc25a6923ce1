"""Dropout: which weights a kernel keeps under a fixed seed, and whether they look like chance.

The reference is then given that pattern, so a backward that uses another one fails the `values` check.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ....fixtures.sizes import TILES
from ...spec.op import Tensors

Runner = Callable[[Tensors], Tensors]  # the forward's results for these inputs, always under one seed

_LOG_ODDS = -math.log(1e-11)  # each pattern meets about twenty tests
_COARSEST_RATE = 1 / 256  # kernels compare a random byte with a threshold


@dataclass(frozen=True)
class Pattern:
    kept: Tensor  # boolean
    visible: Tensor  # the same shape: where `kept` could be seen
    axes: tuple[str, ...]  # how to speak of two entries of each


def flaw(pattern: Pattern, rate: float, reseeded: Pattern) -> str | None:
    """What chance would not have done. `reseeded` is the pattern, or a part of it, under another seed."""
    dropped = ~pattern.kept[pattern.visible]
    if _far_from(dropped, rate):
        return f"{dropped.double().mean():.1%} of {len(dropped):,} weights are dropped, but dropout={rate:g}"
    disagreement = 2 * rate * (1 - rate)
    for sentence, differs in _pairs(pattern, reseeded):
        if _far_from(differs, disagreement):
            agree = f"{1 - differs.double().mean():.1%} of decisions agree, where chance gives {1 - disagreement:.1%}"
            return f"the dropout pattern repeats {sentence}: {agree}"
    return None


def _pairs(pattern: Pattern, reseeded: Pattern) -> Iterator[tuple[str, Tensor]]:
    """Whether decisions that should be independent differ. No decision is in two pairs of one set."""
    yield "under another seed", (pattern.kept != reseeded.kept)[reseeded.visible]
    for axis, words in enumerate(pattern.axes):
        length = pattern.kept.shape[axis]
        for lag in (lag for lag in (1, *TILES) if lag < length):
            first = torch.arange(length - lag)
            first = first[first // lag % 2 == 0]
            kept, visible = (
                [x.index_select(axis, first + n) for n in (0, lag)] for x in (pattern.kept, pattern.visible)
            )
            yield f"in {words} that are {lag} apart", (kept[0] != kept[1])[visible[0] & visible[1]]


def _far_from(events: Tensor, probability: float) -> bool:
    """By Bernstein's inequality."""
    count = len(events)
    variance = count * (probability * (1 - probability) + 2 * _COARSEST_RATE)
    limit = _LOG_ODDS / 3 + math.sqrt(_LOG_ODDS**2 / 9 + 2 * variance * _LOG_ODDS) + 2 * count * _COARSEST_RATE
    return abs(int(events.sum()) - count * probability) > limit

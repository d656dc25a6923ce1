"""Dropout: which weights a kernel keeps under a fixed seed, and whether they look like chance.

The reference is then given that pattern, so a backward that uses another one fails the `values` check.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ....fixtures.sizes import TILES
from ...checks.trial import Trial
from ...errors import Unsupported
from ...numerics.oracle import Oracle
from ...spec.op import Randomness
from ...spec.slot import Tensors
from .visibility import all_visible, zero_scores

Forward = Callable[[Tensors], Tensors]  # the forward's results for these inputs, always under one seed

_LOG_ODDS = -math.log(1e-11)  # each pattern meets about twenty tests
_COARSEST_RATE = 1 / 256  # kernels compare a random byte with a threshold


@dataclass(frozen=True)
class Pattern:
    kept: Tensor  # boolean
    visible: Tensor  # the same shape: where `kept` could be seen
    axes: tuple[str, ...]  # how to speak of two entries of each


def _pattern(oracle: Oracle, kept: Tensor, keys: int) -> Pattern:
    """The pattern of `kept [B,H,Sq,Sk]`, of which only the first `keys` were probed."""
    visible, axes = all_visible(oracle).clone(), ("batch entries", "heads", "queries", "keys")
    visible[..., keys:] = False
    return Pattern(kept[0], visible[0], axes[1:]) if oracle.case.documents else Pattern(kept, visible, axes)


def _probe(oracle: Oracle, forward: Forward, keys: int) -> Pattern:
    """Finds which weights of the first `keys` are kept, for all heads at once: one-hot values put them in `out`."""
    case, width = oracle.case, oracle.case.value_dim
    kept = torch.zeros(all_visible(oracle).shape, dtype=torch.bool)
    for start in range(0, min(keys, case.kv_len), width):
        count, inputs = min(width, case.kv_len - start), zero_scores(oracle.inputs)
        inputs["v"][..., start : start + count, :, :count] = torch.eye(count)[:, None]
        kept[..., start : start + count] = forward(inputs)["out"][..., :count].transpose(-2, -3) != 0
    return _pattern(oracle, kept, keys)


def _recover(oracle: Oracle, forward: Forward) -> Tensors:
    return {"kept": _probe(oracle, forward, oracle.case.kv_len).kept}


def pattern_of(oracle: Oracle) -> Pattern:
    """The whole pattern that the kernel gave the oracle's case."""
    kept = oracle.drawn()["kept"]
    return _pattern(oracle, kept[None] if oracle.case.documents else kept, oracle.case.kv_len)


def _flaw_of_kernel(trial: Trial) -> str | None:
    case, pattern = trial.case, pattern_of(trial.oracle)
    forwards = (functools.partial(trial.run_on, backward=False, case=case.replace(seed=case.seed + n)) for n in (0, 1))
    again, reseeded = (_probe(trial.oracle, forward, keys=case.value_dim) for forward in forwards)  # one call each
    if (again.kept != pattern.kept)[again.visible].any():
        raise Unsupported("its dropout does not repeat under torch.manual_seed, so the pattern cannot be recovered")
    return flaw(pattern, case.dropout, reseeded)


DROPOUT = Randomness("dropout", _recover, _flaw_of_kernel)


def flaw(pattern: Pattern, rate: float, reseeded: Pattern) -> str | None:
    """Says what chance would not have done. `reseeded` is the pattern, or a part of it, under another seed."""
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
    """Whether the share of `events` that are True is too far from `probability`, by Bernstein's inequality."""
    count = len(events)
    variance = count * (probability * (1 - probability) + 2 * _COARSEST_RATE)
    limit = _LOG_ODDS / 3 + math.sqrt(_LOG_ODDS**2 / 9 + 2 * variance * _LOG_ODDS) + 2 * count * _COARSEST_RATE
    return abs(int(events.sum()) - count * probability) > limit

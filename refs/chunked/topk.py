"""Top-k: the highest scores within each row's range of keys."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from .blocks import block_elements


@torch.no_grad()
def topk(
    scores: Tensor, starts: Tensor, ends: Tensor, *, k: int, rounds: Iterable[str] = (), ranks: int = 1
) -> dict[str, Estimate]:
    """The `k` highest of `scores [T,N]` in each row's range, from `starts [T]` up to but not including `ends [T]`.

    Returns `indices [T,k]`, one of the right answers: best first, then -1. Also returns `scores`, by which any other
    answer can be judged: their sigma is 0 within the range, since choosing rounds nothing, and infinite outside it.
    """
    if scores.dim() != 2 or not scores.is_floating_point():
        raise ValueError(f"scores must be floating point [T,N]; got {scores.dtype} {list(scores.shape)}")
    for name, x in (("starts", starts), ("ends", ends)):
        validate_bounds(name, x, scores.shape[:1], scores.shape[1])
    outside = ~in_range(starts, ends, scores.shape[1])
    value = scores.double().masked_fill(outside, -math.inf)
    if value.isnan().any():
        raise ValueError("scores holds NaN within a row's range, and NaN has no rank")
    ranked = Estimate(value, torch.zeros_like(value).masked_fill_(outside, math.inf))
    return {"indices": best(ranked, k), "scores": ranked}


def in_range(starts: Tensor, ends: Tensor, keys: int) -> Tensor:
    """Returns whether each of `keys` keys lies from `starts` to before `ends`."""
    key = torch.arange(keys, device=starts.device)
    return (key >= starts[..., None]) & (key < ends[..., None])


def best(scores: Estimate, k: int) -> Estimate:
    """Returns the `k` best candidates along the last axis, then -1. A candidate is a key whose sigma is finite."""
    if type(k) is not int or k < 1:
        raise ValueError(f"the number of keys to choose must be a positive integer; got {k!r}")
    value, sigma = scores.value.flatten(0, -2), scores.sigma.flatten(0, -2)
    indices, width = value.new_full((len(value), k), -1), min(k, value.shape[1])
    at_once = max(1, block_elements(value.device) // max(value.shape[1], 1))
    for rows in (slice(start, start + at_once) for start in range(0, len(value), at_once)):
        # A candidate of minus infinity still comes before a key that is none.
        ranked = value[rows].clamp(min=torch.finfo(value.dtype).min).masked_fill(sigma[rows].isinf(), -math.inf)
        top = ranked.topk(width)
        indices[rows, :width] = top.indices.masked_fill(top.values.isneginf(), -1)
    indices = indices.unflatten(0, scores.value.shape[:-1])
    return Estimate(indices, torch.zeros_like(indices))


def validate_bounds(name: str, x: Tensor, rows: torch.Size, keys: int) -> None:
    """Raises ValueError unless `x` holds a position from 0 to `keys` for each row."""
    if x.shape != rows or x.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be integers {list(rows)}, one for each row; got {x.dtype} {list(x.shape)}")
    if len(outside := x[(x < 0) | (x > keys)]):
        raise ValueError(f"{name} holds {int(outside[0])}; with {keys} keys, each must be from 0 to {keys}")

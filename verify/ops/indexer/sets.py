"""Judging chosen keys as a set. Two keys may change places only if rounding could exchange their scores."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ....fixtures import Case
from ....refs import Estimate
from ...numerics.compare import z_limit
from ...spec.mismatch import Mismatch
from ...spec.slot import Tensors

_BLOCK = 2**22  # scores looked at together


def with_sentinel(reference: Callable[..., dict[str, Estimate]]) -> Callable[..., dict[str, Estimate]]:
    """Wraps a reference so that its results also tell the judge what the kernel puts in an empty slot."""

    def judged(empty_index: int | str, **arguments: Any) -> dict[str, Estimate]:
        results = reference(**arguments)
        sentinel = torch.tensor(-1 if empty_index == -1 else results["scores"].value.shape[-1]).double()
        return results | {"empty_index": Estimate(sentinel, torch.tensor(math.inf))}

    return judged


def judge(case: Case, results: Tensors, expected: dict[str, Estimate]) -> list[Mismatch]:
    scores, shape = expected["scores"].map(lambda x: x.flatten(0, -2)), results["indices"].shape
    got = results["indices"].flatten(0, -2).to(scores.value.device).long()
    limit, empty = z_limit(scores.value.numel()), int(expected["empty_index"].value)

    def choice(rows: slice) -> _Choice:
        return _Choice(got[rows], scores.value[rows], scores.sigma[rows], limit, empty)

    step = max(1, _BLOCK // scores.value.shape[1])
    wrong = torch.cat([choice(slice(start, start + step)).wrong for start in range(0, len(got), step)]).cpu()
    if not wrong.any():
        return []
    row = int(wrong.any(1).nonzero()[0])
    slot, sentence = choice(slice(row, row + 1)).first_error()
    index = (*map(int, torch.unravel_index(torch.tensor(row), shape[:-1])), slot)
    detail = f"indices{list(index[:-1])} {sentence}"
    return [Mismatch("indices", math.inf, math.inf, index, int(got[row, slot]), math.nan, 0, wrong.view(shape), detail)]


class _Choice:
    """Rows of chosen keys `[rows, k]`, against the scores of all keys. A candidate is a key with a finite sigma."""

    def __init__(self, got: Tensor, value: Tensor, sigma: Tensor, limit: float, empty: int) -> None:
        self.got, self.value, self.sigma, self.empty = got, value, sigma, empty
        self.candidate, key = sigma.isfinite(), got.clamp(0, value.shape[1] - 1)
        proper = (key == got) & self.candidate.gather(1, key)
        self.outside = ~proper & (got != empty)
        uses = torch.zeros_like(value, dtype=torch.int32).scatter_add_(1, key, proper.int())
        self.repeated = proper & (uses.gather(1, key) > 1)

        left_out, slack = self.candidate & (uses == 0), limit * sigma.where(self.candidate, 0)
        self.unfilled = (got == empty) & left_out.any(1, keepdim=True)
        # The least that the best key left out may score, against the most that each chosen one may.
        least = (value - slack).clamp(min=torch.finfo(value.dtype).min).masked_fill(~left_out, -math.inf)
        floor, self.missing = least.max(1, keepdim=True)
        self.ceiling = (value + slack).clamp(min=torch.finfo(value.dtype).min).gather(1, key)
        self.extra = proper & (self.ceiling < floor)
        self.wrong = self.outside | self.repeated | self.unfilled | self.extra

    def first_error(self) -> tuple[int, str]:
        """A wrong slot of the first row, and what is wrong with it."""
        keys, missing = self.candidate[0].nonzero()[:, 0], int(self.missing[0])
        if self.outside[0].any():
            slot = int(self.outside[0].nonzero()[0])
            span = f"its candidates are keys {int(keys[0])}..{int(keys[-1])}" if len(keys) else "it has no candidate"
            short = f", and a spare slot must hold {self.empty}" if len(keys) < self.got.shape[1] else ""
            return slot, f"holds {int(self.got[0, slot])}, but {span}{short}"
        if self.repeated[0].any():
            slot = int(self.repeated[0].nonzero()[0])
            key = int(self.got[0, slot])
            return slot, f"holds {self._name(key)} {int((self.got[0] == key).sum())} times"
        if self.unfilled[0].any():
            spare = int(self.unfilled[0].sum())
            slots = f"{spare} of its {self.got.shape[1]} slots {'holds' if spare == 1 else 'hold'} {self.empty}"
            return int(self.unfilled[0].nonzero()[0]), f"lacks {self._name(missing)}, though {slots}"
        slot = int(self.ceiling[0].masked_fill(~self.extra[0], math.inf).argmin())
        extra = int(self.got[0, slot])
        margin = float(self.value[0, missing] - self.value[0, extra])
        sigma = float(self.sigma[0, missing].hypot(self.sigma[0, extra]))
        size = f" ({margin / sigma:.0f} sigma)" if margin < 1e5 * sigma else ""
        return slot, f"lacks {self._name(missing)}, but holds {self._name(extra)}: lower by {margin:.3g}{size}"

    def _name(self, key: int) -> str:
        score, candidates = self.value[0, key], self.value[0, self.candidate[0]]
        return f"key {key} (score {float(score):.8g}, rank {int((candidates > score).sum()) + 1} of {len(candidates)})"

"""Faults in choosing the best keys, and correct ways to do it."""

import torch
from torch import Tensor

from ..declared.indexer import declare_topk, torch_topk
from ..topk import NO_RANK, RadixTopK, TopK
from .catalogue import CORRECT, plant
from .maths import EMPTY, OFFSETS, RANGE, TAILS


class _Shuffled(TopK):
    """Returns int64 indices in a random order, with the number of keys in the spare slots."""

    def __call__(self, scores: Tensor, starts: Tensor, ends: Tensor, k: int) -> Tensor:
        keys = scores.shape[1]
        # Flipped, so that ties go the other way.
        flipped = super().__call__(scores.flip(1), keys - ends, keys - starts, k).long()
        return (keys - 1 - flipped)[:, torch.randperm(k)]


CORRECT |= {
    "torch_topk": torch_topk,
    "correct_radix_topk": declare_topk(RadixTopK()),
    "correct_shuffled_topk": declare_topk(_Shuffled(), empty_index="kv_len"),
}


@plant(RANGE, r"a bucket of the selection overflows", using=declare_topk)
class TopkBucketOverflows(RadixTopK):
    """Only 4,096 candidates of the threshold bucket are kept."""

    def stashed(self, in_threshold_bucket: Tensor) -> Tensor:
        return in_threshold_bucket & (in_threshold_bucket.cumsum(-1) <= 4096)


@plant(RANGE, r"negative scores are ranked in reverse", using=declare_topk)
class TopkComparesBits(TopK):
    """Floats are compared as signed integers."""

    def ranks(self, scores: Tensor) -> Tensor:
        return scores.view(torch.int32).clamp(min=NO_RANK + 1)


@plant(RANGE, r"after rounding to float16", using=declare_topk)
class TopkOnFloat16(TopK):
    """The selection stops at float16's bits."""

    def ranks(self, scores: Tensor) -> Tensor:
        return super().ranks(scores.half().float())


@plant(RANGE, r"ties are mishandled", using=declare_topk)
class TopkDropsTies(TopK):
    """Only scores above the best one left out are taken, so a tie leaves slots empty."""

    def shortlist(self, scores: Tensor, ranks: Tensor, width: int) -> Tensor:
        if width == ranks.shape[-1]:
            return ranks
        return ranks.where(ranks > ranks.topk(width + 1).values[..., -1:], NO_RANK)


@plant(OFFSETS, r"end is taken as inclusive", using=declare_topk)
class TopkEndInclusive(TopK):
    """The key at `ends` is a candidate."""

    def candidates(self, starts: Tensor, ends: Tensor, keys: int) -> Tensor:
        return super().candidates(starts, ends + 1, keys)


@plant(OFFSETS, r"count from the range's start", using=declare_topk)
class TopkRelativeIndices(TopK):
    """The range's start is never added back."""

    def __call__(self, scores: Tensor, starts: Tensor, ends: Tensor, k: int) -> Tensor:
        return (super().__call__(scores, starts, ends, k) - starts[:, None]).clamp(min=-1)


@plant(EMPTY, r"spare slots are not marked", using=declare_topk)
class TopkPadsWithMaskedKeys(TopK):
    """A short row is filled up with keys from outside its range."""

    def emptied(self, indices: Tensor, spare: Tensor) -> Tensor:
        return indices


@plant(TAILS, using=declare_topk)
class TopkWidthCapped(TopK):
    """The buffer of winners has 2,048 entries, so the last three of 2,051 slots stay empty."""

    def emptied(self, indices: Tensor, spare: Tensor) -> Tensor:
        return super().emptied(indices, spare | (torch.arange(spare.shape[-1]) >= 2048))

"""Top-k within each row's range, in plain PyTorch. Each step is a method, so that a variant can change one."""

import torch
import torch.nn.functional as F
from torch import Tensor

NO_RANK = -(2**31)  # below the `ranks` of every score


class TopK:
    def __call__(self, scores: Tensor, starts: Tensor, ends: Tensor, k: int) -> Tensor:
        """Returns `indices [...,k]` into float32 `scores [...,N]`, in no order, with -1 in the spare slots."""
        ranks = self.ranks(scores).masked_fill(~self.candidates(starts, ends, scores.shape[-1]), NO_RANK)
        width = min(k, scores.shape[-1])
        top = self.shortlist(scores, ranks, width).topk(width, sorted=False)
        return F.pad(self.emptied(top.indices, top.values == NO_RANK), (0, k - width), value=-1).int()

    def candidates(self, starts: Tensor, ends: Tensor, keys: int) -> Tensor:
        key = torch.arange(keys, device=starts.device)
        return (key >= starts[..., None]) & (key < ends[..., None])

    def ranks(self, scores: Tensor) -> Tensor:
        """Maps the scores to integers in the same order.

        That leaves room for `NO_RANK` below them. Masking with minus infinity would confuse a hidden key with a
        candidate that has that score.
        """
        bits = scores.view(torch.int32)
        return torch.where(bits < 0, -(bits & (2**31 - 1)), bits)

    def shortlist(self, scores: Tensor, ranks: Tensor, width: int) -> Tensor:
        """Returns `ranks`. A variant may first set those that cannot be among the best `width` to `NO_RANK`."""
        return ranks

    def emptied(self, indices: Tensor, spare: Tensor) -> Tensor:
        """Writes -1 into the slots that got no candidate."""
        return indices.masked_fill(spare, -1)


class RadixTopK(TopK):
    """Selects as GPU kernels do: a histogram of float16's first byte finds the one bucket that needs a closer look."""

    def shortlist(self, scores: Tensor, ranks: Tensor, width: int) -> Tensor:
        byte, candidate = (scores + 0.0).half().view(torch.int16).long() >> 8, ranks != NO_RANK
        bucket = torch.where(byte < 0, byte + 256, 127 - byte)  # the best comes first
        counts = bucket.new_zeros(*bucket.shape[:-1], 256).scatter_add_(-1, bucket, candidate.long())
        threshold = (counts.cumsum(-1) < width).sum(-1, keepdim=True)
        return ranks.where((bucket < threshold) | self.stashed(candidate & (bucket == threshold)), NO_RANK)

    def stashed(self, in_threshold_bucket: Tensor) -> Tensor:
        """Returns which candidates of the threshold bucket are kept for that closer look: all of them."""
        return in_threshold_bucket

"""Flash-decoding over a paged cache in plain PyTorch: the keys are split, and the splits' results merged.

No shape depends on a tensor's values, so a CUDA graph can hold it. Every step is a small method, as in `tiled.py`.
Inside, the requests are padded to the longest, and tensors are float32 `[B,H,S,D]`.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Batch:
    """The inputs of one call."""

    q: Tensor
    k_cache: Tensor
    v_cache: Tensor
    block_table: Tensor
    cu_seqlens_q: Tensor
    kv_lens: Tensor
    max_seqlen_q: int
    scale: float
    causal: bool = False
    window: tuple[int, int] | None = None
    sinks: Tensor | None = None
    softcap: float | None = None
    alibi_slopes: Tensor | None = None
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None
    k_new: Tensor | None = None
    v_new: Tensor | None = None

    @property
    def page_size(self) -> int:
        return self.k_cache.shape[1]

    def arange(self, *bounds: int) -> Tensor:
        return torch.arange(*bounds, device=self.q.device)


class Paged:
    """Attention of each request over its pages, `split` keys at a time."""

    split = 256

    def __call__(self, b: Batch) -> tuple[Tensor, Tensor]:
        """Returns `out` and `lse`."""
        request, row = self.owners(b)
        if b.k_new is not None and b.v_new is not None:
            self.append(b, request, row, b.k_cache, b.k_new, b.k_scale)
            self.append(b, request, row, b.v_cache, b.v_new, b.v_scale)
        tokens = (b.cu_seqlens_q[:-1, None] + b.arange(b.max_seqlen_q)).clamp(max=len(b.q) - 1)
        q, size = b.q[tokens].transpose(1, 2).float(), self.split_size(b)
        starts = range(0, b.block_table.shape[1] * b.page_size, size)
        parts = [self.attend(b, q, b.arange(start, min(start + size, starts.stop))) for start in starts]
        out, lse = self.merge(b, *(torch.stack(part) for part in zip(*parts)))
        return out[request, :, row].to(b.q.dtype), lse[request, :, row, 0].T.contiguous()

    def owners(self, b: Batch) -> tuple[Tensor, Tensor]:
        """Returns each token's request, and its row in that. Spare tokens repeat the last real one."""
        tokens = b.arange(len(b.q)).minimum(b.cu_seqlens_q[-1] - 1)
        request = torch.searchsorted(b.cu_seqlens_q[1:].long(), tokens, right=True)
        return request, tokens - b.cu_seqlens_q[request]

    def split_size(self, b: Batch) -> int:
        return self.split

    def first_position(self, b: Batch) -> Tensor:
        """Returns the position of each request's first query."""
        return b.kv_lens - b.cu_seqlens_q.diff()

    def append(self, b: Batch, request: Tensor, row: Tensor, cache: Tensor, new: Tensor, scale: Tensor | None) -> None:
        position, new = self.first_position(b)[request] + row, new[b.cu_seqlens_q[request] + row]
        if cache.element_size() == 1:
            new = new.float() if scale is None else new.float() / scale[:, None]
            new = new if cache.is_floating_point() else new.round()
        new = new.to(cache.dtype)
        self.write(_raw(cache), b.block_table[request, position // b.page_size], position % b.page_size, _raw(new))

    def write(self, cache: Tensor, page: Tensor, slot: Tensor, new: Tensor) -> None:
        cache[page, slot] = new

    def attend(self, b: Batch, q: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the output and the log-sum-exp of one split."""
        k, v = self.load(b, b.k_cache, b.k_scale, keys), self.load(b, b.v_cache, b.v_scale, keys)
        ahead = keys - (self.first_position(b)[:, None] + b.arange(b.max_seqlen_q))[:, None, :, None]
        s = self.scores(b, q, k, ahead).masked_fill(~self.visible(b, keys, ahead), -math.inf)
        largest = self.shift(s.amax(-1, keepdim=True))
        weights = (s - largest).exp()
        total = weights.sum(-1, keepdim=True)
        out = weights.to(b.q.dtype).float() @ self.without_unused(b, v, keys)
        return out / total.masked_fill(total == 0, 1), largest + total.log()

    def load(self, b: Batch, cache: Tensor, scale: Tensor | None, keys: Tensor) -> Tensor:
        """Returns the real values of these keys of every request, repeated for each query head that they serve."""
        x = _raw(cache)[self.pages(b, keys), keys % b.page_size].view(cache.dtype).float()
        x = x if scale is None else x * self.scale_of_heads(scale)[:, None]
        return x.transpose(1, 2).repeat_interleave(b.q.shape[1] // cache.shape[2], 1)

    def pages(self, b: Batch, keys: Tensor) -> Tensor:
        return b.block_table[:, keys // b.page_size]

    def scale_of_heads(self, scale: Tensor) -> Tensor:
        return scale

    def without_unused(self, b: Batch, v: Tensor, keys: Tensor) -> Tensor:
        """Zeroes the values past each request's length, since a weight of 0 would not remove a NaN."""
        return v.where(self.exists(b, keys).mT, 0)

    def exists(self, b: Batch, keys: Tensor) -> Tensor:
        return keys < b.kv_lens[:, None, None, None]

    def visible(self, b: Batch, keys: Tensor, ahead: Tensor) -> Tensor:
        left, right = (math.inf if n < 0 else n for n in b.window or (-1, -1))
        return self.exists(b, keys) & (ahead >= -left) & (ahead <= (0 if b.causal else right))

    def scores(self, b: Batch, q: Tensor, k: Tensor, ahead: Tensor) -> Tensor:
        s = q @ k.mT * b.scale
        if b.softcap:
            s = b.softcap * (s / b.softcap).tanh()
        return s if b.alibi_slopes is None else s - b.alibi_slopes[:, None, None] * ahead.abs()

    def shift(self, largest: Tensor) -> Tensor:
        return largest.masked_fill(largest == -math.inf, 0)

    def merge(self, b: Batch, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        """Merges the splits, which are the first axis."""
        lse = lses.logsumexp(0)
        lse = lse if b.sinks is None else lse.logaddexp(b.sinks[:, None, None])
        return (outs * (lses - lse.masked_fill(lse == -math.inf, 0)).exp()).sum(0), lse


def _raw(x: Tensor) -> Tensor:
    return x.view(torch.uint8) if x.element_size() == 1 else x

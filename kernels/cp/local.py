"""What a context-parallel algorithm needs of an attention kernel on one device."""

import abc
import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

Gradients = tuple[Tensor, Tensor, Tensor]


@dataclass(frozen=True)
class Documents:
    """Packed documents, each with at least one query and one key."""

    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    device: torch.device

    @functools.cached_property
    def cu_seqlens_q(self) -> Tensor:
        return self._offsets(self.q_lens)

    @functools.cached_property
    def cu_seqlens_k(self) -> Tensor:
        return self._offsets(self.kv_lens)

    def _offsets(self, lengths: tuple[int, ...]) -> Tensor:
        return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=self.device)


class LocalKernel(abc.ABC):
    """Attention of `q [B,Sq,Hq,D]` over one block of keys, `k [B,Sk,Hkv,D]` and `v [B,Sk,Hkv,Dv]`, without autograd.

    Tensors may have any strides, are never empty and must not be changed. At most one of `causal` and `mask` is on.
    `causal` is aligned bottom right, and comes with Sq <= Sk. `mask` is `[B or 1, Hq or 1, Sq, Sk]`; True is visible.
    `out` and the gradients may be returned in the inputs' dtype or in float32.
    """

    @abc.abstractmethod
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        """Returns `out [B,Sq,Hq,Dv]` and the natural-log float32 `lse [B,Hq,Sq]`: 0 and -inf where no key is seen."""

    @abc.abstractmethod
    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        *,
        scale: float,
        causal: bool,
        mask: Tensor | None,
    ) -> Gradients:
        """Returns this block's part of dq, dk and dv, given `out` and `lse` over all blocks.

        An `lse` of -inf arrives as 0.
        """

    def forward_packed(
        self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, *, scale: float, causal: bool
    ) -> tuple[Tensor, Tensor]:
        """Runs `forward` on each document, with B = 1. A kernel that takes offsets overrides both packed methods."""
        split = zip(q.split(documents.q_lens, 1), *(x.split(documents.kv_lens, 1) for x in (k, v)))
        outs, lses = zip(*(self.forward(*document, scale=scale, causal=causal, mask=None) for document in split))
        return torch.cat(outs, 1), torch.cat(lses, 2)

    def backward_packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        documents: Documents,
        *,
        scale: float,
        causal: bool,
    ) -> Gradients:
        """Runs `backward` on each document."""
        rows, keys = documents.q_lens, documents.kv_lens
        inputs = q.split(rows, 1), k.split(keys, 1), v.split(keys, 1)
        split = zip(*inputs, out.split(rows, 1), lse.split(rows, 2), grad_out.split(rows, 1))
        dq, dk, dv = zip(*(self.backward(*document, scale=scale, causal=causal, mask=None) for document in split))
        return torch.cat(dq, 1), torch.cat(dk, 1), torch.cat(dv, 1)


def merge(out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
    """Merges the results of attention over two sets of keys. Here `lse` has the axes of `out`, the last of size 1.

    The new lse is float64, so that its rounding does not grow with the number of merges.
    """
    lse, part_lse = lse.double(), part_lse.double()
    total = lse.logaddexp(part_lse)
    finite = total.clamp(min=torch.finfo(total.dtype).min)  # two empty rows must not give -inf minus -inf
    return (out * (lse - finite).exp_().float()).addcmul_(part, (part_lse - finite).exp_().float()), total

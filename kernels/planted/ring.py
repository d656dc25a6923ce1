"""Declares variants of the masked ring. They hide padding themselves, and so take `seqlens`."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..cp.ring import MaskedRing


def declare_ring(implementation: MaskedRing, **keywords: Any) -> Callable[..., Any]:
    @kernel("attention", partition="contiguous", **keywords)
    def ring_attention(
        q: Tensor, k: Tensor, v: Tensor, *, group: Any, seqlens: Tensor, scale: float, causal: bool
    ) -> tuple[Tensor, Tensor]:
        # In float32, so that no device rounds a partial result.
        out, lse = implementation.attend(q.float(), k.float(), v.float(), None, group, scale, causal, int(seqlens[0]))
        return out.to(q.dtype), lse

    return ring_attention

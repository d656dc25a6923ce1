"""A correct ring attention over a contiguous split, for the context-parallel faults to vary.

It hides padding itself, and so takes `seqlens`. Tensors are float32 and `[B,H,S,D]` inside.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...verify import kernel


@dataclass(frozen=True)
class Layout:
    group: Any
    ranks: int
    rank: int
    share: int  # tokens on each rank
    real: int  # tokens that are not padding
    scale: float
    causal: bool


class Ring:
    def forward(self, ring: Layout, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = q.new_zeros(*q.shape[:3], v.shape[-1]), q.new_full((*q.shape[:3], 1), -math.inf)
        kv = torch.cat([k, v], -1)
        for step in range(ring.ranks):
            keys, values = kv.split([k.shape[-1], v.shape[-1]], -1)
            s = self.scores(ring, q, keys, step)
            part_lse = s.logsumexp(-1, keepdim=True)
            out, lse = self.merge(out, lse, _weights(s, part_lse) @ values, part_lse)
            kv = self.shift(ring, kv)
        return out, lse

    def backward(
        self, ring: Layout, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad: Tensor
    ) -> tuple[Tensor, ...]:
        widths, delta = [k.shape[-1], v.shape[-1]], (grad * out).sum(-1, keepdim=True)
        dq, local = torch.zeros_like(q), torch.cat([k, v], -1)
        kv, dkv = local, torch.zeros_like(local)
        for step in range(ring.ranks):
            keys, values = self.block_for_backward(local, kv).split(widths, -1)
            weights = _weights(self.scores(ring, q, keys, step), lse)
            ds = weights * (grad @ values.mT - delta) * ring.scale
            dq += ds @ keys
            kv, dkv = self.shift(ring, kv), self.shift(ring, dkv + torch.cat([ds.mT @ q, weights.mT @ grad], -1))
        return dq, *dkv.split(widths, -1)

    def block_for_backward(self, local: Tensor, visiting: Tensor) -> Tensor:
        return visiting

    def position(self, ring: Layout) -> int:
        return ring.rank

    def real_keys(self, ring: Layout, owner: int) -> int:
        return ring.real - owner * ring.share

    def scores(self, ring: Layout, q: Tensor, keys: Tensor, step: int) -> Tensor:
        owner, local = (self.position(ring) - step) % ring.ranks, torch.arange(ring.share, device=q.device)
        visible = local < self.real_keys(ring, owner)
        if ring.causal:
            visible = visible & (owner * ring.share + local <= self.position(ring) * ring.share + local[:, None])
        return (q @ keys.mT * ring.scale).masked_fill(~visible, -math.inf)

    def merge(self, out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
        total = lse.logaddexp(part_lse)
        return out * _weights(lse, total) + part * _weights(part_lse, total), total

    def shift(self, ring: Layout, x: Tensor) -> Tensor:
        """What the previous rank holds."""
        if ring.ranks == 1:
            return x
        arriving = torch.zeros_like(x)
        sending = dist.isend(x, group=ring.group, group_dst=(ring.rank + 1) % ring.ranks)
        receiving = dist.irecv(arriving, group=ring.group, group_src=(ring.rank - 1) % ring.ranks)
        return self.collect(arriving, sending, receiving)

    def collect(self, arriving: Tensor, sending: Any, receiving: Any) -> Tensor:
        sending.wait()
        receiving.wait()
        return arriving


def _weights(s: Tensor, lse: Tensor) -> Tensor:
    return (s - lse.masked_fill(lse == -math.inf, 0)).exp()


class _Autograd(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, implementation: Ring, ring: Layout, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = implementation.forward(ring, q, k, v)
        ctx.implementation, ctx.ring = implementation, ring
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.implementation.backward(ctx.ring, *ctx.saved_tensors, grad)


def declare_ring(implementation: Ring, **keywords: Any) -> Callable[..., Any]:
    @kernel("attention", partition="contiguous", layout="bhsd", **keywords)
    def ring_attention(
        q: Tensor, k: Tensor, v: Tensor, *, group: Any, seqlens: Tensor, scale: float, causal: bool
    ) -> tuple[Tensor, Tensor]:
        ring = Layout(
            group, dist.get_world_size(group), dist.get_rank(group), q.shape[2], int(seqlens[0]), scale, causal
        )
        keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        out, lse = _Autograd.apply(implementation, ring, q.float(), keys, values)
        return out.to(q.dtype), lse.squeeze(-1)

    return ring_attention

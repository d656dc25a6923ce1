"""Sparse MLA in plain PyTorch, rounding where a fused kernel does and nowhere else.

Every step is a small method, so that a rounding style or a planted fault is a subclass that changes one of them.
"""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .autograd import with_backward

_GATHERED_ELEMENTS = 2**24  # in one block of queries; it bounds the memory


@dataclass(frozen=True)
class SparseProblem:
    q: Tensor  # [B,S,H,D]
    kv: Tensor  # [B,Skv,D]
    indices: Tensor  # [B,S,K]; -1 is an empty slot
    scale: float
    value_dim: int
    sinks: Tensor | None = None  # [H]
    topk_length: Tensor | None = None  # [B,S]
    causal: bool = False

    def but(self, **changes: Any) -> "SparseProblem":
        return dataclasses.replace(self, **changes)

    def rounded(self, x: Tensor) -> Tensor:
        return x.to(self.q.dtype).float()


class Gathered:
    """Gathers each query's keys and attends to them, a block of queries at a time."""

    def __call__(self, problem: SparseProblem) -> tuple[Tensor, Tensor]:
        """Returns `out` and `lse`, with `out` differentiable."""
        return with_backward(self, problem, ("q", "kv", "sinks"))

    def forward(self, p: SparseProblem) -> tuple[Tensor, Tensor]:
        out, lse = p.q.new_empty(*p.q.shape[:3], p.value_dim), p.q.new_empty(p.q.shape[:3], dtype=torch.float32)
        for rows, slots in self.blocks(p, backward=False):
            keys = self.gather(p, slots)
            s = self.scores(p, p.q[:, rows].float(), keys, slots)
            largest = s.amax(-1, keepdim=True)
            largest = largest if p.sinks is None else largest.maximum(p.sinks[:, None])
            largest = largest.masked_fill(largest == -math.inf, 0)
            weights = (s - largest).exp()
            total = weights.sum(-1, keepdim=True) + (0 if p.sinks is None else (p.sinks[:, None] - largest).exp())
            out[:, rows] = self.normalise(p.rounded(weights) @ self.values(p, keys), total)
            lse[:, rows] = (largest + total.log()).squeeze(-1)
        return out, lse

    def backward(self, p: SparseProblem, out: Tensor, lse: Tensor, grad_out: Tensor) -> dict[str, Tensor]:
        """Returns float32 gradients, by the names of the inputs."""
        dq, dkv = (torch.zeros(x.shape, device=x.device) for x in (p.q, p.kv))
        lse, grad = lse.masked_fill(lse == -math.inf, 0)[..., None], grad_out.float().contiguous()
        delta = (grad * out).sum(-1, keepdim=True)
        for rows, slots in self.blocks(p, backward=True):
            q, keys = p.q[:, rows].float(), self.gather(p, slots)
            weights = (self.scores(p, q, keys, slots) - lse[:, rows]).exp()
            ds = p.rounded(weights * (grad[:, rows] @ self.values(p, keys).mT - delta[:, rows]))
            dq[:, rows] = ds @ keys * p.scale
            self.scatter(p, dkv, slots, self.per_slot(p, ds.mT @ q * p.scale, p.rounded(weights).mT @ grad[:, rows]))
        if p.sinks is None:
            return {"q": dq, "kv": dkv}
        return {"q": dq, "kv": dkv, "sinks": -((p.sinks[:, None] - lse).exp() * delta).sum((0, 1, 3))}

    def slots(self, p: SparseProblem, backward: bool) -> Tensor:
        """Returns the indices, with -1 in each slot that `topk_length` or `causal` hides."""
        slots, (_, q_len, width) = p.indices.long(), p.indices.shape
        if p.topk_length is not None:
            slots = slots.where(torch.arange(width, device=slots.device) < p.topk_length[..., None], -1)
        positions = torch.arange(q_len, device=slots.device)[:, None] + p.kv.shape[1] - q_len
        return slots.where(slots <= positions, -1) if p.causal else slots

    def blocks(self, p: SparseProblem, backward: bool) -> Iterator[tuple[slice, Tensor]]:
        """Yields each block's queries and their slots."""
        slots = self.slots(p, backward)
        step = max(1, _GATHERED_ELEMENTS // max(1, len(slots) * slots.shape[2] * max(p.q.shape[2:])))
        for start in range(0, slots.shape[1], step):
            yield slice(start, start + step), slots[:, start : start + step]

    def gather(self, p: SparseProblem, slots: Tensor) -> Tensor:
        """Returns the slots' keys as `[B,rows,K,D]`, with zeros in empty slots."""
        entry = torch.arange(len(slots), device=slots.device).view(-1, 1, 1)
        return p.kv[entry, slots.clamp(min=0)].float().masked_fill_(slots[..., None] < 0, 0)

    def values(self, p: SparseProblem, keys: Tensor) -> Tensor:
        return keys[..., : p.value_dim]

    def scores(self, p: SparseProblem, q: Tensor, keys: Tensor, slots: Tensor) -> Tensor:
        return (q.contiguous() @ keys.mT * p.scale).masked_fill(slots[:, :, None] < 0, -math.inf)

    def normalise(self, acc: Tensor, total: Tensor) -> Tensor:
        return acc / total.masked_fill(total == 0, 1)

    def per_slot(self, p: SparseProblem, as_key: Tensor, as_value: Tensor) -> Tensor:
        """Adds a slot's gradient as a value to its gradient as a key, since both are one row of `kv`."""
        self.values(p, as_key).add_(as_value)
        return as_key

    def scatter(self, p: SparseProblem, dkv: Tensor, slots: Tensor, gradients: Tensor) -> None:
        """Adds each slot's gradient to its key's row of `dkv`."""
        for total, keys, terms in zip(dkv, slots, gradients):
            if total.is_cuda:  # each device has one way to add in a fixed order
                total.index_put_((keys[keys >= 0],), terms[keys >= 0], accumulate=True)
            else:
                total.index_add_(0, keys[keys >= 0], terms[keys >= 0])

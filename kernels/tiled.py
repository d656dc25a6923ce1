"""FlashAttention's algorithm in plain PyTorch, rounding where such kernels do and nowhere else.

Every step is a small method, so that a rounding style or a planted fault is a subclass that changes one of them.
Inside, tensors are float32 and `[B,H,S,D]`.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .autograd import with_backward

Gradients = dict[str, Tensor]
_ABSORBING = -(2.0**24)  # beside a bias below this, a float32 lse cannot hold the logarithm of a row's sum


@dataclass(frozen=True)
class Problem:
    """The inputs of one call. `q`, `k` and `v` are `[B,S,H,D]`, or `[T,H,D]` where there are offsets."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    causal: bool = False
    window: tuple[int, int] | None = None
    mask: Tensor | None = None
    bias: Tensor | None = None
    sinks: Tensor | None = None
    softcap: float | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    offset: Tensor | float = 0.0  # taken off the bias of each row
    alibi_slopes: Tensor | None = None

    def but(self, **changes: Any) -> "Problem":
        return dataclasses.replace(self, **changes)

    def rounded(self, x: Tensor) -> Tensor:
        return x.to(self.q.dtype).float()


class Tiled:
    """Attention with an online softmax, over `tile` keys at a time."""

    tile = 64

    def __call__(self, problem: Problem) -> tuple[Tensor, Tensor]:
        """Returns `out` and `lse`, with `out` differentiable."""
        inputs = ("q", "k", "v", "bias", "sinks")
        if (offset := self.row_offset(problem)) is None:
            return with_backward(self, problem, inputs)
        out, lse = with_backward(self, problem.but(offset=offset), inputs)
        return out, lse + offset.squeeze(-1)

    def row_offset(self, p: Problem) -> Tensor | None:
        """Returns the largest bias of each row that a finite one hides whole, and 0 for the other rows.

        Left in the scores, it would swallow the row's sum in lse, and the backward would give every key a weight of 1.
        """
        if p.bias is None or p.sinks is not None or not (p.bias < _ABSORBING).any():
            return None
        bias = p.bias.detach().float()
        largest = bias.new_tensor(-math.inf)
        for keys in self.tiles(p, backward=False):
            seen = _tile_of(bias, keys).where(self.visible(p, keys, backward=False), -math.inf)
            largest = largest.maximum(seen.amax(-1, keepdim=True))
        return self.shift(largest).where(largest < _ABSORBING, 0)

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        q, k, v = self.operands(p)
        largest = q.new_full((*q.shape[:3], 1), -math.inf)
        total, acc = torch.zeros_like(largest), q.new_zeros(*q.shape[:3], v.shape[-1])
        if p.sinks is not None:
            largest, total = p.sinks.view(-1, 1, 1).expand_as(largest), total + 1
        for keys in self.tiles(p, backward=False):
            s = self.scores(p, q, k, keys)[0].masked_fill(~self.visible(p, keys, backward=False), -math.inf)
            before, largest = largest, largest.maximum(s.amax(-1, keepdim=True))
            weights, shrink = self.exp(p, s - self.shift(largest)), (before - self.shift(largest)).exp()
            total = total * shrink + weights.sum(-1, keepdim=True)
            acc = self.carry(p, acc * shrink + self.product(self.as_operand(p, weights), v[:, :, keys]))
        out = self.normalise(acc, total).transpose(1, 2).to(p.q.dtype)
        return out, self.keep_lse(p, (largest + total.log()).squeeze(-1))

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        """Returns float32 gradients, by the names of the inputs. It rebuilds each tile's weights from `lse`."""
        q, k, v = self.operands(p)
        grad, lse = grad_out.transpose(1, 2).float(), self.shift(lse[..., None])
        delta = (grad * out.transpose(1, 2)).sum(-1, keepdim=True)
        dq, dk, dv = torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        dbias = None if p.bias is None else q.new_zeros(*p.bias.shape[:3], k.shape[2])
        for keys in self.tiles(p, backward=True):
            s, slope = self.scores(p, q, k, keys)
            weights = self.exp(p, s - lse).masked_fill(~self.visible(p, keys, backward=True), 0)
            ds = weights * (self.product(grad, v[:, :, keys].mT) - delta)
            if dbias is not None:
                dbias[..., keys] = ds.sum_to_size(dbias[..., keys].shape)
            ds = p.rounded(ds * slope)
            dq = self.carry(p, dq + self.product(ds, k[:, :, keys]) * p.scale)
            dk[:, :, keys] = self.product(ds.mT, q) * p.scale
            dv[:, :, keys] = self.product(self.as_operand(p, weights).mT, grad)
        gradients = {"q": dq, "k": self.over_heads(p, dk), "v": self.over_heads(p, dv)}
        gradients = {name: x.transpose(1, 2) for name, x in gradients.items()}
        if p.bias is not None and dbias is not None:
            gradients["bias"] = dbias.sum_to_size(p.bias.shape)
        if p.sinks is not None:
            gradients["sinks"] = -((p.sinks.view(-1, 1, 1) - lse).exp() * delta).sum((0, 2, 3))
        return gradients

    def operands(self, p: Problem) -> tuple[Tensor, Tensor, Tensor]:
        """Returns q, k and v as float32 `[B,H,S,D]`, with k and v repeated for each query head that they serve."""
        q, k, v = (x.transpose(1, 2).float().contiguous() for x in (p.q, p.k, p.v))
        serving = self.kv_head_of(torch.arange(q.shape[1], device=q.device), q.shape[1], k.shape[1])
        return q, k[:, serving], v[:, serving]

    def kv_head_of(self, head: Tensor, heads: int, kv_heads: int) -> Tensor:
        return head // (heads // kv_heads)

    def over_heads(self, p: Problem, gradient: Tensor) -> Tensor:
        """Sums dK or dV over the query heads that share a KV head."""
        return gradient.unflatten(1, (p.k.shape[2], p.q.shape[2] // p.k.shape[2])).sum(2)

    def tiles(self, p: Problem, backward: bool) -> list[slice]:
        length = p.k.shape[1]
        return [slice(start, min(start + self.tile, length)) for start in range(0, length, self.tile)]

    def diagonal(self, p: Problem) -> int:
        """Returns the key that query 0 lines up with."""
        return p.k.shape[1] - p.q.shape[1]

    def ahead(self, p: Problem, keys: slice) -> Tensor:
        """Returns by how much each of these keys is ahead of each query."""
        queries = torch.arange(p.q.shape[1], device=p.q.device)[:, None] + self.diagonal(p)
        return torch.arange(keys.start, keys.stop, device=p.q.device) - queries

    def visible(self, p: Problem, keys: slice, backward: bool) -> Tensor:
        """Returns which of these keys each query sees, in a shape that broadcasts to `[B,H,Sq,keys]`."""
        ahead = self.ahead(p, keys)
        left, right = (math.inf if n < 0 else n for n in p.window or (-1, -1))
        visible = (ahead >= -left) & (ahead <= (0 if p.causal else right))
        return visible if p.mask is None else visible & _tile_of(p.mask, keys)

    def scores(self, p: Problem, q: Tensor, k: Tensor, keys: slice) -> tuple[Tensor, Tensor | float]:
        """Returns a tile's scores, and the soft cap's derivative at them."""
        s, slope = self.scaled_products(p, q, k[:, :, keys]), 1.0
        if p.softcap:
            tanh = (s / p.softcap).tanh()
            s, slope = p.softcap * tanh, 1 - tanh * tanh  # type: ignore[assignment]
        if p.alibi_slopes is not None:
            s = s - p.alibi_slopes.view(-1, 1, 1) * self.ahead(p, keys).abs()
        return s if p.bias is None else s + (_tile_of(p.bias, keys).float() - p.offset), slope

    def scaled_products(self, p: Problem, q: Tensor, k: Tensor) -> Tensor:
        return self.product(q, k.mT) * p.scale

    def as_operand(self, p: Problem, weights: Tensor) -> Tensor:
        """Returns the weights as a matrix product takes them."""
        return p.rounded(weights)

    def product(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def exp(self, p: Problem, x: Tensor) -> Tensor:
        return x.exp()

    def shift(self, largest: Tensor) -> Tensor:
        """Returns what to subtract before exp: the row's maximum, or 0 for minus infinity, which would give NaN."""
        return largest.masked_fill(largest == -math.inf, 0)

    def carry(self, p: Problem, running_sum: Tensor) -> Tensor:
        """Returns a running sum as it is kept from one tile to the next. A variant may round it."""
        return running_sum

    def normalise(self, acc: Tensor, total: Tensor) -> Tensor:
        return acc / total.masked_fill(total == 0, 1)

    def keep_lse(self, p: Problem, lse: Tensor) -> Tensor:
        return lse


def _tile_of(x: Tensor, keys: slice) -> Tensor:
    return x if x.shape[-1] == 1 else x[..., keys]


class Packed(Tiled):
    """`Tiled` on packed documents, one after another."""

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        out = p.q.new_zeros(*p.q.shape[:2], p.v.shape[-1])
        lse = p.q.new_zeros(p.q.shape[1], len(p.q), dtype=torch.float32)
        for rows, _, document in self.documents(p):
            out[rows], lse[:, rows] = (x[0] for x in super().forward(document))
        return out, lse

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = {name: self.blank(p, name) for name in ("q", "k", "v", "sinks") if getattr(p, name) is not None}
        for rows, keys, document in self.documents(p):
            own = super().backward(document, out[None, rows], lse[None, :, rows], grad_out[None, rows])
            for name, x in own.items():
                if name == "sinks":
                    gradients[name] += x
                else:
                    gradients[name][rows if name == "q" else keys] = x[0]
        return gradients

    def blank(self, p: Problem, name: str) -> Tensor:
        """Allocates an input's gradient, as zeros, since no document writes some of its rows."""
        return p.q.new_zeros(getattr(p, name).shape, dtype=torch.float32)

    def offsets(self, p: Problem) -> tuple[list[int], list[int]]:
        if p.cu_seqlens_q is None or p.cu_seqlens_k is None:
            raise ValueError("packed attention needs cu_seqlens_q and cu_seqlens_k")
        return p.cu_seqlens_q.tolist(), p.cu_seqlens_k.tolist()

    def documents(self, p: Problem) -> Iterator[tuple[slice, slice, Problem]]:
        """Yields the query rows, the key rows and the problem of each document that has queries."""
        for q_span, k_span in zip(*map(itertools.pairwise, self.offsets(p))):
            rows, keys = slice(*q_span), slice(*k_span)
            if rows.stop > rows.start:
                yield rows, keys, p.but(q=p.q[None, rows], k=p.k[None, keys], v=p.v[None, keys])

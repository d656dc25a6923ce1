"""What the algorithms have in common: blocks of attention, their running sums, and autograd.

Inside, q is `[B,S,Hq,D]`, K and V travel as one tensor `kv [B,S,Hkv,D+Dv]`, lse is `[B,S,Hq,1]`, and sums are float32.
"""

import abc
import math
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

from .collectives import size_and_rank
from .fused import Fused
from .local import Documents, LocalKernel, merge

L = TypeVar("L")
Rows = slice | Tensor | None  # along the tokens; None is all of them


@dataclass(frozen=True)
class Block:
    """One call of the local kernel: these rows of q against these of kv."""

    rows: Rows = None
    keys: Rows = None
    causal: bool = False
    mask: Tensor | None = None
    documents: Documents | None = None


class Queries(NamedTuple):
    """All that the backward of a block needs from the queries' side."""

    q: Tensor
    out: Tensor
    lse: Tensor
    grad_out: Tensor


def take(x: Tensor, rows: Rows) -> Tensor:
    return x if rows is None else x[:, rows]


def add(total: Tensor, rows: Rows, part: Tensor) -> None:
    """Adds `part` to these rows of `total`, in place. Rows may repeat."""
    if isinstance(rows, Tensor):
        total.index_add_(1, rows, part.float())
    else:
        take(total, rows).add_(part)


@dataclass(frozen=True)
class Job(Generic[L]):
    """One call of an algorithm on one rank. `layout` is the algorithm's own."""

    group: Any
    ranks: int
    rank: int
    layout: L
    scale: float
    local: LocalKernel
    widths: list[int]  # D and Dv

    def forward(self, block: Block, q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the local kernel on one block, and returns its out and lse."""
        k, v = take(kv, block.keys).split_with_sizes(self.widths, -1)
        q, scale, causal = take(q, block.rows), self.scale, block.causal
        if block.documents:
            out, lse = self.local.forward_packed(q, k, v, block.documents, scale=scale, causal=causal)
        else:
            out, lse = self.local.forward(q, k, v, scale=scale, causal=causal, mask=block.mask)
        return out, lse.mT.unsqueeze(-1)

    def backward(self, block: Block, queries: Queries, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Runs the local kernel's backward on one block, and returns dq of its rows and dkv of its keys."""
        q, out, lse, grad_out = (take(x, block.rows) for x in queries)
        k, v = take(kv, block.keys).split_with_sizes(self.widths, -1)
        tensors, scale, causal = (q, k, v, out, lse.squeeze(-1).mT, grad_out), self.scale, block.causal
        if block.documents:
            dq, dk, dv = self.local.backward_packed(*tensors, block.documents, scale=scale, causal=causal)
        else:
            dq, dk, dv = self.local.backward(*tensors, scale=scale, causal=causal, mask=block.mask)
        return dq, torch.cat([dk, dv], -1)

    def empty_result(self, q: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the out and lse of queries that have seen no key, from which merging starts."""
        rows = q.shape[:-1]
        out = q.new_zeros(*rows, self.widths[1], dtype=torch.float32)
        return out, q.new_full((*rows, 1), -math.inf, dtype=torch.float64)


class Algorithm(abc.ABC, Generic[L]):
    """The base of the algorithms. A subclass gives `forward` and `backward`, and this adds autograd."""

    def __call__(
        self, q: Tensor, k: Tensor, v: Tensor, layout: L, group: Any, scale: float | None, local: LocalKernel | None
    ) -> tuple[Tensor, Tensor]:
        """Returns `out [B,S,Hq,Dv]`, differentiable, and `lse [B,Hq,S]`."""
        scale = q.shape[-1] ** -0.5 if scale is None else scale
        job = Job(group, *size_and_rank(group), layout, scale, local or Fused(), [k.shape[-1], v.shape[-1]])
        return _Autograd.apply(self, job, q, k, v)

    @abc.abstractmethod
    def forward(self, job: Job[L], q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Returns this rank's out and lse."""

    @abc.abstractmethod
    def backward(self, job: Job[L], queries: Queries, kv: Tensor) -> tuple[Tensor, Tensor]:
        """Returns this rank's dq and dkv."""

    def merge(self, out: Tensor, lse: Tensor, part: Tensor, part_lse: Tensor) -> tuple[Tensor, Tensor]:
        return merge(out, lse, part, part_lse)


class _Autograd(torch.autograd.Function):
    """Keeps only this rank's share for the backward, which fetches the other ranks' keys again."""

    @staticmethod
    def forward(ctx: Any, algorithm: Algorithm, job: Job, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        with torch.autocast(q.device.type, enabled=False):
            out, lse = algorithm.forward(job, q, torch.cat([k, v], -1))
        # Copies, since autograd forbids changing in place an output that is a view.
        out = out.to(q.dtype, memory_format=torch.contiguous_format, copy=True)
        lse = lse.squeeze(-1).mT.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        ctx.algorithm, ctx.job = algorithm, job
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        queries = Queries(q, out, lse.masked_fill(lse == -math.inf, 0).mT.unsqueeze(-1), grad_out)
        with torch.autocast(q.device.type, enabled=False):
            dq, dkv = ctx.algorithm.backward(ctx.job, queries, torch.cat([k, v], -1))
        return None, None, *(x.to(q.dtype) for x in (dq, *dkv.split(ctx.job.widths, -1)))

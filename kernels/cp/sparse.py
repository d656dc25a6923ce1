"""Sparse MLA and the indexer's loss under context parallelism. A query may list any key, so all keys are gathered."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..indexer_loss import IndexerLoss, LossProblem
from ..sparse import Gathered, SparseProblem
from .collectives import all_gather, reduce_scatter, size_and_rank


class _Split:
    """Which tokens of `[B,S,D]` each rank holds."""

    def __init__(self, keys: Tensor, group: Any, zigzag: bool) -> None:
        self.group, (ranks, rank), share = group, size_and_rank(group), keys.shape[1]
        if zigzag and share % 2:
            raise ValueError(f"{share * ranks} tokens do not split into 2 * ranks = {2 * ranks} chunks; pad them")
        self.order = torch.arange(share * ranks, device=keys.device)
        if zigzag:
            chunks = self.order.view(2 * ranks, -1)
            self.order = torch.stack([chunks[:ranks], chunks[ranks:].flip(0)], 1).flatten()
        self.positions = self.order.view(ranks, -1)[rank]

    def gather(self, share: Tensor) -> Tensor:
        return all_gather(share.transpose(0, 1), self.group)[self.order.argsort()].transpose(0, 1).contiguous()

    def reduce(self, gradient: Tensor) -> Tensor:
        return reduce_scatter(gradient.transpose(0, 1)[self.order].float(), self.group).transpose(0, 1)


def _check(q: Tensor, keys: Tensor, indices: Tensor) -> None:
    if (q.dim(), keys.dim(), indices.dim()) != (4, 3, 3) or not q.shape[:2] == keys.shape[:2] == indices.shape[:2]:
        raise ValueError(
            "q [B,S,H,D], the keys [B,S,D] and indices [B,S,K] must all hold this rank's share of the tokens; "
            f"got {list(q.shape)}, {list(keys.shape)} and {list(indices.shape)}"
        )


def sparse_mla_attention(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    group: Any = None,
    scale: float | None = None,
    value_dim: int | None = None,
    sinks: Tensor | None = None,
    topk_length: Tensor | None = None,
    causal: bool = False,
    zigzag: bool = False,
    local: Gathered | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs sparse MLA over all ranks' keys, and returns this rank's `out` and `lse [B,S/ranks,H]`.

    Tokens are split contiguously, or zigzag; `indices` holds global positions. The gradient of `sinks` is this rank's
    part, as for any replicated parameter.
    """
    _check(q, kv, indices)
    split, width = _Split(kv, group, zigzag), q.shape[-1]
    if causal:
        indices = indices.where(indices <= split.positions[:, None], -1)
    problem = SparseProblem(
        q, kv, indices, width**-0.5 if scale is None else scale, value_dim or width, sinks, topk_length
    )
    return _SparseMla.apply(local or Gathered(), problem, split, q, kv, sinks)


class _SparseMla(torch.autograd.Function):
    """Gathers again in the backward, so that only this rank's keys are kept."""

    @staticmethod
    def forward(
        ctx: Any, local: Gathered, problem: SparseProblem, split: _Split, *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = local.forward(problem.but(kv=split.gather(problem.kv)))
        ctx.local, ctx.split, ctx.options = local, split, (problem.scale, problem.value_dim)
        ctx.save_for_backward(*tensors, problem.indices, problem.topk_length, out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        (q, kv, sinks, indices, topk_length, out, lse), (scale, value_dim) = ctx.saved_tensors, ctx.options
        problem = SparseProblem(q, ctx.split.gather(kv), indices, scale, value_dim, sinks, topk_length)
        gradients = ctx.local.backward(problem, out, lse, grad_out)
        return None, None, None, gradients["q"], ctx.split.reduce(gradients["kv"]), gradients.get("sinks")


class _AllKeys(torch.autograd.Function):
    """Gathers the keys as float32, so that the ranks' gradients are added before they are rounded."""

    @staticmethod
    def forward(ctx: Any, share: Tensor, split: _Split) -> Tensor:
        ctx.split = split
        return split.gather(share).float()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return ctx.split.reduce(gradient), None


class SharedLoss:
    """Does the work of `indexer_loss`, as a class so that a variant can change `count`."""

    def __call__(
        self, problem: LossProblem, group: Any, length: int | None, zigzag: bool, local: IndexerLoss | None = None
    ) -> Tensor:
        _check(problem.q, problem.k, problem.indices)
        split = _Split(problem.k, group, zigzag)
        if length is not None and not 0 <= length <= len(split.order):
            raise ValueError(f"length={length} must lie in 0..{len(split.order)}, the tokens that the ranks hold")
        kept = (split.positions < (len(split.order) if length is None else length)).expand(len(problem.q), -1)
        kept = kept if problem.loss_mask is None else kept & problem.loss_mask
        keys, count = _AllKeys.apply(problem.k, split), self.count(kept, group).clamp(min=1)
        return (local or IndexerLoss())(problem.but(k=keys, loss_mask=kept, count=count))

    def count(self, kept: Tensor, group: Any) -> Tensor:
        """Counts the kept rows of all ranks, since the mean is over all of them."""
        count = kept.sum()
        dist.all_reduce(count, group=group)
        return count


def indexer_loss(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    indices: Tensor,
    target: Tensor,
    *,
    group: Any = None,
    scale: float | None = None,
    coeff: float = 1.0,
    loss_mask: Tensor | None = None,
    length: int | None = None,
    zigzag: bool = False,
    local: IndexerLoss | None = None,
) -> Tensor:
    """Returns this rank's part of the loss; the ranks' parts add up to the whole. Rows from `length` on are padding."""
    problem = LossProblem(q, k, w, indices, target, q.shape[-1] ** -0.5 if scale is None else scale, coeff, loss_mask)
    return SharedLoss()(problem, group, length, zigzag, local)

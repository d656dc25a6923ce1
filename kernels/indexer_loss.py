"""The indexer's loss in plain PyTorch, computed as a fused kernel would: on the chosen keys alone, in float32."""

import dataclasses
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

EPS = 1e-10  # added inside each logarithm


@dataclass(frozen=True)
class LossProblem:
    """The inputs of one call. `count` is N, the rows that the mean is over: under context parallelism, of all ranks."""

    q: Tensor
    k: Tensor
    w: Tensor
    indices: Tensor
    target: Tensor
    scale: float
    coeff: float = 1.0
    loss_mask: Tensor | None = None
    count: int | Tensor | None = None
    eps: float = EPS

    def but(self, **changes: Any) -> "LossProblem":
        return dataclasses.replace(self, **changes)

    def rounded(self, x: Tensor) -> Tensor:
        return x.to(self.q.dtype).float()


class IndexerLoss:
    """The loss. Each step is a method, so that a variant can change one. Blocks are `[B,rows,...]`."""

    block_elements = 2**22

    def __call__(self, problem: LossProblem) -> Tensor:
        return _Function.apply(self, problem, problem.q, problem.k, problem.w)

    def count(self, p: LossProblem) -> int | Tensor:
        """Returns N, by which the sum over the rows is divided."""
        if p.count is not None:
            return p.count
        return max(math.prod(p.q.shape[:2]), 1) if p.loss_mask is None else p.loss_mask.sum().clamp(min=1)

    def blocks(self, p: LossProblem) -> Iterator[slice]:
        """Splits the queries so that a block's gathered keys have about `block_elements` elements."""
        batch, q_len, heads, head_dim = p.q.shape
        step = max(1, self.block_elements // max(batch * p.indices.shape[2] * max(heads, head_dim), 1))
        return (slice(start, start + step) for start in range(0, q_len, step))

    def valid(self, p: LossProblem, rows: slice) -> Tensor:
        """Returns which slots hold a key, in the rows that `loss_mask` keeps."""
        valid = p.indices[:, rows] >= 0
        return valid if p.loss_mask is None else valid & p.loss_mask[:, rows, None]

    def addresses(self, p: LossProblem, rows: slice) -> Tensor:
        """Returns each slot's row in the keys of all batch entries laid end to end. Empty slots get their first key."""
        first = torch.arange(len(p.k), device=p.k.device)[:, None, None] * p.k.shape[1]
        return p.indices[:, rows].clamp(min=0) + first

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b

    def products(self, p: LossProblem, q: Tensor, keys: Tensor) -> Tensor:
        return self.matmul(q, keys.mT) * p.scale

    def activate(self, products: Tensor) -> Tensor:
        return products.relu()

    def passes(self, products: Tensor) -> Tensor:
        """Returns where relu lets the gradient through."""
        return products > 0

    def probabilities(self, p: LossProblem, scores: Tensor, valid: Tensor) -> Tensor:
        return scores.masked_fill(~valid, -math.inf).softmax(-1).masked_fill(~valid, 0)

    def scatter(self, p: LossProblem, dk: Tensor, addresses: Tensor, by_slot: Tensor) -> None:
        """Adds each slot's gradient to its key's, with the operator that is deterministic on this device."""
        if dk.is_cuda:
            dk.index_put_((addresses,), by_slot, accumulate=True)
        else:
            dk.index_add_(0, addresses, by_slot)

    def _block(self, p: LossProblem, rows: slice) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the chosen keys, their products with the queries, the probabilities and the target."""
        valid, keys = self.valid(p, rows), p.k.flatten(0, 1)[self.addresses(p, rows)].float()
        products = self.products(p, p.q[:, rows].float(), keys)
        scores = self.matmul(p.w[:, rows, None].float(), self.activate(products))[:, :, 0]
        return keys, products, self.probabilities(p, scores, valid), p.target[:, rows].masked_fill(~valid, 0)

    def forward(self, p: LossProblem) -> Tensor:
        """Returns `coeff` times the mean KL divergence between the target and the softmax of the scores."""
        total = p.q.new_zeros((), dtype=torch.float32)
        for rows in self.blocks(p):
            _, _, probabilities, target = self._block(p, rows)
            total += (target.xlogy(target + p.eps) - target.xlogy(probabilities + p.eps)).sum()
        return total * p.coeff / self.count(p)

    def backward(self, p: LossProblem, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns dq, dk and dw."""
        dq, dw = torch.empty_like(p.q), torch.empty_like(p.w)
        dk = p.k.new_zeros(p.k.shape, dtype=torch.float32)
        for rows in self.blocks(p):
            keys, products, probabilities, target = self._block(p, rows)
            by_score = ((probabilities - target) * (grad * p.coeff / self.count(p)))[:, :, None]
            dw[:, rows] = self.matmul(by_score, self.activate(products).mT)[:, :, 0]
            by_product = p.rounded(by_score * p.w[:, rows, :, None] * p.scale * self.passes(products))
            dq[:, rows] = self.matmul(by_product, keys)
            by_slot = self.matmul(by_product.mT, p.q[:, rows].float())
            self.scatter(p, dk.flatten(0, 1), self.addresses(p, rows).flatten(), by_slot.flatten(0, 2))
        return dq, dk.to(p.k.dtype), dw


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, implementation: IndexerLoss, p: LossProblem, q: Tensor, k: Tensor, w: Tensor) -> Tensor:
        ctx.implementation, ctx.options = implementation, (p.scale, p.coeff, p.count, p.eps)
        ctx.save_for_backward(q, k, w, p.indices, p.target, p.loss_mask)
        return implementation.forward(p)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, w, indices, target, loss_mask), (scale, coeff, count, eps) = ctx.saved_tensors, ctx.options
        problem = LossProblem(q, k, w, indices, target, scale, coeff, loss_mask, count, eps)
        return None, None, *ctx.implementation.backward(problem, grad)

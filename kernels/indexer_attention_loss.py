"""The indexer's loss against the main attention in plain PyTorch, a block of queries at a time."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

_QUERIES = 32


@dataclass(frozen=True)
class Distillation:
    """The inputs of one call: the indexer's `q`, `k` and `w`, and the attention that it learns from."""

    q: Tensor
    k: Tensor
    w: Tensor
    indices: Tensor
    attn_q: Tensor
    attn_k: Tensor
    loss_mask: Tensor | None
    sparse: bool
    scale: float | None
    coeff: float
    eps: float | None


class BlockedLoss:
    """The kernel. Each step is a method, so that a variant can change one. Autograd gives the backward."""

    def __call__(self, p: Distillation) -> Tensor:
        k, tokens = p.k.float(), p.q.shape[1]
        losses = torch.cat([self.block(p, k, slice(at, at + _QUERIES)) for at in range(0, tokens, _QUERIES)], 1)
        counted = torch.ones_like(losses) if p.loss_mask is None else p.loss_mask.float()
        return p.coeff * (losses * counted).sum() / self.count(p, counted)

    def count(self, p: Distillation, counted: Tensor) -> Tensor:
        return counted.sum().clamp(min=1)

    def visible(self, p: Distillation, rows: slice) -> Tensor:
        keys = torch.arange(p.k.shape[1], device=p.k.device)
        if p.sparse:
            return (p.indices[:, rows, :, None] == keys).any(2)
        return (keys <= keys[rows, None])[None]

    def target(self, logits: Tensor) -> Tensor:
        """Takes masked logits `[B,Sq,H,Sk]`."""
        weights = logits.softmax(3).sum(2)
        return weights / weights.sum(2, keepdim=True)

    def block(self, p: Distillation, k: Tensor, rows: slice) -> Tensor:
        visible, scale = self.visible(p, rows), p.attn_q.shape[3] ** -0.5 if p.scale is None else p.scale
        queries = p.attn_q[:, rows].float().unflatten(2, (p.attn_k.shape[2], -1))
        logits = torch.einsum("bthgd,bshd->bthgs", queries, p.attn_k.float()).flatten(2, 3) * scale
        target = self.target(logits.masked_fill(~visible[:, :, None], -math.inf))
        matches = (p.q[:, rows].float() @ k[:, None].mT).clamp(min=0)
        scores = (matches * p.w[:, rows, :, None].float()).sum(2)
        log_p = scores - scores.masked_fill(~visible, -math.inf).logsumexp(2, keepdim=True)
        log_p = log_p.masked_fill(~visible, 0)
        if p.eps:
            return (target * ((target + p.eps).log() - (log_p.exp() + p.eps).log())).sum(2)
        return (torch.xlogy(target, target) - target * log_p).sum(2)

"""Cross-entropy in plain PyTorch: an online softmax over blocks of the vocabulary, and a hand-written backward."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from .autograd import differentiable

BLOCK = 1024


@dataclass(frozen=True)
class Logits:
    """The inputs of one call: `logits [T,V]` and `labels [T]`."""

    logits: Tensor
    labels: Tensor
    ignore_index: int
    label_smoothing: float
    softcap: float | None
    reduction: str


class OnlineCrossEntropy:
    """The kernel. Each step is a method, so that a variant can change one."""

    def __call__(self, p: Logits) -> Tensor:
        return differentiable(self, p, ("logits",))[0]

    def capped(self, p: Logits) -> Tensor:
        x = p.logits.float()
        return torch.tanh(x / p.softcap) * p.softcap if p.softcap else x

    def rescaled(self, total: Tensor, top: Tensor, new_top: Tensor) -> Tensor:
        return total * (top - new_top).exp()

    def lse(self, x: Tensor) -> Tensor:
        top, total = torch.full_like(x[:, :1], -math.inf), torch.zeros_like(x[:, :1])
        for start in range(0, x.shape[1], BLOCK):
            block = x[:, start : start + BLOCK]
            new_top = top.maximum(block.amax(1, keepdim=True))
            total = self.rescaled(total, top, new_top) + (block - new_top).exp().sum(1, keepdim=True)
            top = new_top
        return top + total.log()

    def targets(self, p: Logits) -> Tensor:
        vocab = p.logits.shape[1]
        is_label = torch.arange(vocab, device=p.labels.device) == p.labels[:, None]
        return is_label.float() * (1 - p.label_smoothing) + p.label_smoothing / vocab

    def weights(self, p: Logits) -> Tensor:
        """Returns each token's share in the result."""
        counts = (p.labels != p.ignore_index).float()
        return counts / counts.sum() if p.reduction == "mean" else counts

    def forward(self, p: Logits) -> tuple[Tensor]:
        x = self.capped(p)
        losses = (self.lse(x)[:, 0] - (self.targets(p) * x).sum(1)) * self.weights(p)
        return (losses if p.reduction == "none" else losses.sum(),)

    def through_cap(self, p: Logits, x: Tensor, grad: Tensor) -> Tensor:
        return grad * (1 - (x / p.softcap) ** 2) if p.softcap else grad

    def backward(self, p: Logits, dloss: Tensor) -> dict[str, Tensor]:
        x = self.capped(p)
        grad = ((x - self.lse(x)).exp() - self.targets(p)) * (dloss.float() * self.weights(p))[:, None]
        return {"logits": self.through_cap(p, x, grad)}

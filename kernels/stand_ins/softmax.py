"""The attention behind the stand-ins, on `[B,S,H,D]`. It works in float32, and keeps each row's statistics."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

_ROWS = 256  # queries whose scores are held at a time


@dataclass(frozen=True)
class Scores:
    """How scores are made. Query i sees keys i + shift - left to i + shift + right, where None is no limit."""

    scale: float
    shift: int = 0
    left: int | None = None
    right: int | None = None
    hidden: Tensor | None = None  # boolean, and broadcasts to [B,H,Sq,Sk]
    softcap: float = 0.0
    slopes: Tensor | None = None  # of ALiBi: [H] or [B,H]

    def by_rows(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, Tensor, Tensor | float]]:
        """For `[B,H,S,D]` operands: some rows, their scores, and the derivative of those by q . k."""
        keys = torch.arange(k.shape[2], device=q.device)
        for start in range(0, q.shape[2] if len(keys) else 0, _ROWS):
            rows = slice(start, min(start + _ROWS, q.shape[2]))
            ahead = keys - torch.arange(rows.start, rows.stop, device=q.device)[:, None] - self.shift
            scores = q[:, :, rows] @ k.mT * self.scale
            derivative: Tensor | float = self.scale
            if self.softcap > 0:
                capped = (scores / self.softcap).tanh()
                scores, derivative = capped * self.softcap, (1 - capped.square()) * self.scale
            if self.slopes is not None:
                scores = scores - self.slopes[..., None, None] * ahead.abs()
            if self.left is not None:
                scores = scores.masked_fill(ahead < -self.left, -torch.inf)
            if self.right is not None:
                scores = scores.masked_fill(ahead > self.right, -torch.inf)
            if self.hidden is not None:
                scores = scores.masked_fill(self.hidden[..., rows, :], -torch.inf)
            yield rows, scores, derivative


def _by_head(heads: int, *tensors: Tensor) -> list[Tensor]:
    if any(heads % x.shape[2] for x in tensors):
        raise RuntimeError("the number of heads in key and value must divide the number of heads in query")
    return [x.detach().float().transpose(1, 2).repeat_interleave(heads // x.shape[2], 1) for x in tensors]


def forward(q: Tensor, k: Tensor, v: Tensor, rule: Scores) -> tuple[Tensor, Tensor, Tensor]:
    """Returns out, and each row's largest score and sum of exp(score - largest) as `[B,H,Sq]`: 0 if it sees no key."""
    dtype, (q, k, v) = q.dtype, _by_head(q.shape[2], q, k, v)
    out, largest, total = q.new_zeros(*q.shape[:3], v.shape[3]), q.new_zeros(q.shape[:3]), q.new_zeros(q.shape[:3])
    for rows, scores, _ in rule.by_rows(q, k):
        top = scores.amax(-1, keepdim=True)
        weights = (scores - (top := top.masked_fill(top.isneginf(), 0))).exp()
        sums = weights.sum(-1, keepdim=True)
        out[:, :, rows] = weights @ v / sums.masked_fill(sums == 0, 1)
        largest[:, :, rows], total[:, :, rows] = top[..., 0], sums[..., 0]
    return out.transpose(1, 2).contiguous().to(dtype), largest, total


def lse_of(largest: Tensor, total: Tensor) -> Tensor:
    """Plus infinity for a row that sees no key, which makes its weights zero in a backward."""
    return (largest + total.log()).masked_fill(total == 0, torch.inf)


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rule: Scores) -> list[Tensor]:
    """Returns dq, dk and dv. `out` and `lse` are trusted: in a ring they cover more keys than these."""
    dtype, heads, kv_heads = q.dtype, q.shape[2], k.shape[2]
    dout, q, k, v, out = _by_head(heads, dout, q, k, v, out)
    dq, dk, dv = map(torch.zeros_like, (q, k, v))
    delta = (dout * out).sum(-1, keepdim=True)
    for rows, scores, derivative in rule.by_rows(q, k):
        weights = (scores - lse[:, :, rows, None]).exp()
        dscores = weights * (dout[:, :, rows] @ v.mT - delta[:, :, rows]) * derivative
        dq[:, :, rows] = dscores @ k
        dk += dscores.mT @ q[:, :, rows]
        dv += weights.mT @ dout[:, :, rows]
    dk, dv = (x.unflatten(1, (kv_heads, heads // kv_heads)).sum(2) for x in (dk, dv))
    return [x.transpose(1, 2).contiguous().to(dtype) for x in (dq, dk, dv)]

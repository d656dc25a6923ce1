"""The loss that trains the lightning indexer, and its gradients, a block of query rows at a time."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from ..noise.indexer import DivergenceNoise, GradientNoise, loss_variance
from ..noise.rounding import Rounding, estimate
from .blocks import block_elements
from .indexer_scores import HeadSum, validate_operands


@torch.no_grad()
def indexer_loss(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    indices: Tensor,
    target: Tensor,
    *,
    grad_out: Tensor | None = None,
    scale: float | None = None,
    coeff: float | Tensor = 1.0,
    loss_mask: Tensor | None = None,
    eps: float = 1e-10,
    rounds: Iterable[str] = (),
    ranks: int = 1,
) -> dict[str, Estimate]:
    """The mean KL divergence from `target [B,Sq,K]` to the softmax of the indexer's scores at `indices [B,Sq,K]`.

    `q` is `[B,Sq,H,D]`, `k` `[B,Sk,D]` and `w` `[B,Sq,H]`. An index of -1 is an empty slot; each row of `target` sums
    to 1 over its other slots. The mean is over the rows that `loss_mask [B,Sq]` keeps, empty ones included, times
    `coeff`, which may differ by row. Returns `loss`; given the scalar `grad_out`, also `dq`, `dk` and `dw`. They ignore
    the `eps` in the logarithms, and their noise covers a gradient that does not.
    """
    _validate(q, k, w, indices, target, grad_out, loss_mask)
    if not eps >= 0:
        raise ValueError(f"eps={eps} must not be negative")
    (batch, q_len, heads, head_dim), slots = q.shape, indices.shape[2]
    r, scale = Rounding(q.dtype, rounds, ranks), head_dim**-0.5 if scale is None else scale
    kept = q.new_ones(batch, q_len, dtype=torch.bool) if loss_mask is None else loss_mask
    per_row = q.new_ones(batch, q_len, dtype=torch.float64) * coeff / max(int(kept.sum()), 1)
    valid = (indices >= 0) & kept[..., None]
    by_row = q.new_zeros(2, batch, q_len, dtype=torch.float64)  # the divergence and its sigma
    inputs = {} if grad_out is None else {"dq": q, "dk": k, "dw": w}
    totals = {name: q.new_zeros(2, *x.shape, dtype=torch.float64) for name, x in inputs.items()}

    budget = block_elements(q.device)
    at_once = max(1, budget // max(slots * max(heads, head_dim), 1))
    for b in (b for b in range(batch) if valid[b].any()):
        queries, keys, weights = q[b].double(), k[b].double(), w[b].double()
        if grad_out is not None:
            into = {name: total[:, b] for name, total in totals.items()}
            backward = _Backward(queries, keys, weights, scale, per_row[b], float(grad_out), r, into)
        for rows in (slice(start, start + at_once) for start in range(0, q_len, at_once)):
            chosen = indices[b, rows].long().clamp(min=0)
            gathered = keys[chosen].masked_fill_(~valid[b, rows, :, None], 0)
            scores = HeadSum(queries[rows], gathered, weights[rows], scale, r)
            divergence = _Divergence(scores, target[b, rows].double(), valid[b, rows], eps, r)
            by_row[0, b, rows], by_row[1, b, rows] = divergence.loss()
            if grad_out is not None:
                backward.add(rows, chosen, gathered, scores, divergence)
        if grad_out is not None:
            backward.finish()

    losses, sigmas = by_row * per_row
    gradients = {name: estimate(*total) for name, total in totals.items()}
    return {"loss": estimate(losses.sum(), loss_variance(losses, sigmas, r))} | gradients


class _Divergence:
    """The softmax `p` of one block of rows, `[n,K]`, against its target."""

    def __init__(self, scores: HeadSum, target: Tensor, valid: Tensor, eps: float, rounding: Rounding) -> None:
        self.target, self.eps = target.where(valid, 0), eps
        masked = scores.value.masked_fill(~valid, -math.inf)
        lse = masked.logsumexp(-1, keepdim=True).nan_to_num(nan=math.nan, neginf=0)
        self.log_p, self.p = scores.value - lse, (masked - lse).exp()
        self.noise = DivergenceNoise(scores.noise.variance, lse, self.log_p, self.p, self.target, valid, rounding)

    def loss(self) -> tuple[Tensor, Tensor]:
        """Returns each row's divergence, and its sigma."""
        of_target = torch.xlogy(self.target, self.target + self.eps)
        of_p = self.target * ((self.p + self.eps).log() if self.eps else self.log_p)
        return (of_target - of_p).sum(-1), self.noise.loss_sigma(of_target, of_p)


class _Backward:
    """The gradients of one batch entry. Writes values and variances `into` tensors with a leading axis of two."""

    def __init__(
        self,
        q: Tensor,
        k: Tensor,
        w: Tensor,
        scale: float,
        per_row: Tensor,
        grad: float,
        rounding: Rounding,
        into: dict[str, Tensor],
    ) -> None:
        self.q, self.w, self.scale, self.factor, self.into = q, w, scale, per_row * grad, into
        self.noise = GradientNoise(q, k, w, scale, grad, rounding)

    def add(self, rows: slice, chosen: Tensor, keys: Tensor, scores: HeadSum, divergence: _Divergence) -> None:
        """Adds a block of rows, which chose the `keys [n,K,D]` at `chosen [n,K]`."""
        noise, factor = self.noise, self.factor[rows, None, None]
        g = (divergence.p - divergence.target)[:, None] * factor  # the gradient of the scores
        noise.start_block(rows, chosen, g, factor, divergence.noise, divergence.eps)

        dw = g @ scores.active.mT
        self._store("dw", rows, dw[:, 0], noise.of_dw(dw, scores.active, scores.noise)[:, 0])

        slope = self.w[rows, :, None] * self.scale * (scores.active > 0)  # of a score, with respect to u = q . k
        du = g * slope
        var_du = noise.of_du(du, scores.noise)
        dq = du @ keys
        self._store("dq", rows, dq, noise.of_dq(dq, du, var_du, slope, keys))

        toward = slope.mT @ self.q[rows]
        per_slot = g.mT * toward
        self.into["dk"][0].index_add_(0, chosen.flatten(), per_slot.flatten(0, 1))
        noise.add_dk(per_slot, toward, du, var_du)

    def finish(self) -> None:
        """Writes the variance of `dk`, once all rows have been added."""
        self.into["dk"][1] = self.noise.of_dk(self.into["dk"][0])

    def _store(self, name: str, rows: slice, value: Tensor, variance: Tensor) -> None:
        self.into[name][0, rows], self.into[name][1, rows] = value, variance


def _validate(
    q: Tensor, k: Tensor, w: Tensor, indices: Tensor, target: Tensor, grad_out: Tensor | None, loss_mask: Tensor | None
) -> None:
    validate_operands(q, k, w)
    rows = list(q.shape[:2])
    if indices.dim() != 3 or list(indices.shape[:2]) != rows or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(
            f"indices must be integers [B,Sq,K] for rows {rows}; got {indices.dtype} {list(indices.shape)}"
        )
    if target.shape != indices.shape:
        raise ValueError(f"target must have the shape of indices, {list(indices.shape)}; got {list(target.shape)}")
    if len(outside := indices[(indices < -1) | (indices >= k.shape[1])]):
        raise ValueError(f"indices holds {int(outside[0])}; each must be -1 or one of the {k.shape[1]} keys")
    if (target[indices >= 0] < 0).any():
        raise ValueError("target must hold probabilities; it has a negative entry")
    if loss_mask is not None and (loss_mask.dtype != torch.bool or list(loss_mask.shape) != rows):
        raise ValueError(f"loss_mask must be boolean {rows}; got {loss_mask.dtype} {list(loss_mask.shape)}")
    if grad_out is not None and grad_out.dim():
        raise ValueError(f"grad_out must be a scalar, as the loss is; got {list(grad_out.shape)}")

"""The loss that trains the lightning indexer, and its gradients, a block of query rows at a time."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from ..noise.rounding import EXP, SHARED, RoundedSum, Rounding, drift, estimate, lookalikes
from .blocks import block_elements
from .indexer_scores import HeadSum, validate_operands

_ALL = slice(None)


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

    # Rows may look alike, so their errors are taken to line up.
    losses, sigmas = by_row * per_row
    narrow = ("scores" in r) + ("partials" in r)
    summed = r.accumulator * (drift(batch * q_len) + 4) + r.storage * narrow
    variance = sigmas.abs().sum() ** 2 + summed * losses.abs().sum() ** 2 + r.underflow * narrow * drift(ranks)
    return {"loss": estimate(losses.sum(), variance)} | {name: estimate(*total) for name, total in totals.items()}


def _rows(x: Tensor) -> Tensor:
    return x.sum(-1, keepdim=True)


class _Divergence:
    """The softmax of one block of rows, `[n,K]`, against its target."""

    def __init__(self, scores: HeadSum, target: Tensor, valid: Tensor, eps: float, rounding: Rounding) -> None:
        r, self.rounding, self.valid, self.eps = rounding, rounding, valid, eps
        self.target, self.terms = target.where(valid, 0), _rows(valid.double())
        hidden = scores.value.masked_fill(~valid, -math.inf)
        lse = hidden.logsumexp(-1, keepdim=True).nan_to_num(nan=math.nan, neginf=0)
        self.log_p = log_p = scores.value - lse
        self.p = (hidden - lse).exp()
        steps = r.steps(self.terms, valid.shape[1])
        own = scores.variance + r.accumulator * (4 * lse * lse + 4 * log_p * log_p + EXP)
        own += r.storage * (("coarse_exp" in r) + ("scores" in r) + (("scores" in r) + ("lse" in r)) * log_p * log_p)
        shared = _rows(self.p * own) + r.accumulator * (drift(self.terms) + drift(steps) * lse * lse)
        shared += r.storage * (("running" in r) * drift(steps) + ("lse" in r) * lse * lse)
        self.var_log_p = own + shared

    def loss(self) -> tuple[Tensor, Tensor]:
        """Each row's divergence, and its sigma if the errors of all its slots line up."""
        r, target = self.rounding, self.target
        of_target = torch.xlogy(target, target + self.eps)
        of_p = target * ((self.p + self.eps).log() if self.eps else self.log_p)
        size = _rows(of_target.abs() + of_p.abs() + target)
        sigma = _rows(target * self.var_log_p.sqrt()) + (r.accumulator * (drift(self.terms) + EXP)) ** 0.5 * size
        return (of_target - of_p).sum(-1), sigma[:, 0]

    def gradient(self) -> tuple[Tensor, Tensor, Tensor]:
        """Of the scores: `p - target`, its variance, and what differentiating through `eps` would add."""
        r, p, target = self.rounding, self.p, self.target
        relative = ((3 * self.var_log_p.sqrt()).clamp(max=100).expm1() / 3) ** 2 + r.operand
        variance = (p * p * relative).clamp(max=1) + (4 * r.accumulator + r.storage * ("scores" in r)) * target**2
        felt = target * p / (p + self.eps) if self.eps else target
        through_eps = p * _rows(felt) - felt - (p - target)
        return p - target, (variance + r.operand * (p - target) ** 2) * self.valid, through_eps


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
        self.q, self.w, self.scale, self.factor, self.rounding, self.into = q, w, scale, per_row * grad, rounding, into
        # A kernel may apply the incoming gradient and the scale after it has rounded.
        self.underflow = rounding.underflow * max(1, grad**2)
        self.key_copies, self.query_copies = lookalikes(k[None])[0], lookalikes(q.transpose(0, 1)).transpose(0, 1)
        self.dk, self.independent, self.one_signed, self.squares, self.through_eps = k.new_zeros(5, *k.shape)
        self.uses = k.new_zeros(len(k), 1)

    def add(self, rows: slice, chosen: Tensor, keys: Tensor, scores: HeadSum, divergence: _Divergence) -> None:
        r, q, w = self.rounding, self.q[rows], self.w[rows, :, None] * self.scale
        valid, terms = divergence.valid[:, None].double(), divergence.terms[:, None]
        g, var_g, through_eps = (x[:, None] for x in divergence.gradient())
        factor = self.factor[rows, None, None]
        g, var_g, through_eps = g * factor, var_g * factor**2, through_eps * factor
        var_g += self.underflow * valid
        copies = self.key_copies[chosen].minimum(terms)

        dw = RoundedSum((len(q), 1, q.shape[1]), terms, r.narrow_steps(terms, keys.shape[1]), r, over_heads=False)
        dw.add(_ALL, g, var_g, scores.active.mT, copies, None)
        value, variance = dw.total(r.operand)
        variance += (g * g + var_g) @ (copies * scores.var_active.mT) + (through_eps @ scores.active.mT) ** 2
        self._store("dw", rows, value[:, 0], (variance + self.underflow * ("scores" in r) * drift(terms))[:, 0])

        # u is the gradient of q . k. All heads share the error of g; the rest is each head's own.
        slope = w * (scores.active > 0)
        u = g * slope
        var_u = (r.operand + 3 * r.storage * ("scores" in r)) * u * u + (g * g + var_g) * w * w * scores.doubt()
        var_u += self.underflow * max(1, self.scale**2) * valid * (1 + ("scores" in r) * g * g)
        dq = RoundedSum(q.shape, terms, r.narrow_steps(terms, keys.shape[1]), r, over_heads=False)
        dq.add(_ALL, u, var_u + var_g * slope * slope, keys, copies, None)
        value, variance = dq.total(r.operand)
        self._store("dq", rows, value, variance + (through_eps * slope @ keys) ** 2)

        copies, toward = self.query_copies[rows], slope.mT @ q
        if "scaled_q" in r:
            var_u += r.storage * u * u + r.underflow * (g * self.w[rows, :, None]) ** 2 / _mean_square(q)
        var_u += r.accumulator * q.shape[1] * u * u + r.storage * ("partials" in r) * u * u
        by_slot = {
            self.dk: g.mT * toward,
            self.independent: var_g.mT * copies.amin(1, True) * toward**2 + var_u.mT @ (copies * q * q),
            self.one_signed: var_g.sqrt().mT * toward + var_u.sqrt().mT @ q,
            self.squares: (g.mT * toward) ** 2,
            self.through_eps: through_eps.mT * toward,
            self.uses: valid.mT,
        }
        for total, part in by_slot.items():
            total.index_add_(0, chosen.flatten(), part.flatten(0, 1))

    def finish(self) -> None:
        """Each row that chose a key adds to it once."""
        r, uses = self.rounding, self.uses
        steps = uses * ("running" in r) + uses.clamp(max=r.ranks) * ("partials" in r)
        variance = self.independent + SHARED * self.one_signed**2 + self.through_eps**2
        variance += (r.accumulator * uses + r.storage * (steps + ("partials" in r))) * self.squares
        summed = r.accumulator * drift(uses * self.q.shape[1]) + r.storage * (1 + drift(steps)) + SHARED * r.operand
        variance += summed * self.dk**2 + self.underflow * drift(uses * bool({"running", "partials"} & r.terms))
        self._store("dk", _ALL, self.dk, variance)

    def _store(self, name: str, rows: slice, value: Tensor, variance: Tensor) -> None:
        """Allows for a second rounding: a loss scaler multiplies finished gradients by the incoming one."""
        self.into[name][0, rows] = value
        self.into[name][1, rows] = variance + self.rounding.storage * value * value + self.underflow


def _mean_square(q: Tensor) -> Tensor:
    return (q * q).mean(-1, True).clamp(min=1e-60)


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

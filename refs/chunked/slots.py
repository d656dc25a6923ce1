"""Attention in which each query lists its keys, a block of queries at a time. All heads share one key and value."""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from ..noise.rounding import (
    FLOOR,
    SHARED,
    Rounding,
    add_broadcast,
    drift,
    estimate,
    finish_broadcast,
    lookalikes,
    occurrences,
    steep,
)
from .blocks import BLOCK_ELEMENTS, block_elements
from .softmax import Scores, Softmax

Slots = Callable[[slice], Tensor]  # for some queries, `[queries, width]` rows of kv, with -1 for none
_NARROW_SIGMA = 2**26  # elements from which a result's sigma is held in float32


@torch.no_grad()
def attend_slots(
    q: Tensor,
    kv: Tensor,
    slots: Slots,
    width: int,
    *,
    grad_out: Tensor | None,
    scale: float,
    value_dim: int,
    sinks: Tensor | None,
    lse_includes_sink: bool,
    rounding: Rounding,
) -> dict[str, Estimate]:
    """For `q [T,H,D]` and `kv [N,D]`: `out [T,H,Dv]` and `lse [T,H]`; given `grad_out`, `dq`, `dkv` and `dsinks`."""
    r, (tokens, heads, head_dim) = rounding, q.shape
    budget = block_elements(q.device)
    step = max(1, 2 * budget // max(1, width * (head_dim + 2 * heads)))
    blocks = [slice(start, start + step) for start in range(0, tokens if width and q.numel() and len(kv) else 0, step)]
    sink, key_sketch = None if sinks is None else sinks.double().view(-1, 1), _sketch(kv)
    results = {"out": _zero(q, tokens, heads, value_dim), "lse": _zero(q, tokens, heads, 1)}
    results["lse"].value[:] = sink if sink is not None and lse_includes_sink else -math.inf
    if grad_out is not None:
        q_sketch, grad_sketch = _sketch(q), _sketch(grad_out)
        query_copies, grad_copies = lookalikes(q_sketch, grad_sketch), lookalikes(grad_sketch)
        key_size = (
            torch.linalg.vector_norm(kv, dtype=torch.float32 if kv.itemsize < 4 else None) / max(kv.numel(), 1) ** 0.5
        )
        weight_copies = lookalikes(q_sketch * steep(q, key_size, scale, r), grad_sketch)
        results["dq"], dkv = _zero(q, *q.shape), _KeyGradient(kv, map(slots, blocks), heads, r)
        sink_totals = q.new_zeros(2, heads, 1, dtype=torch.float64)

    def store(name: str, rows: slice, value: Tensor, variance: Tensor) -> None:
        results[name].value[rows], results[name].sigma[rows] = value, estimate(value, variance).sigma

    for rows in blocks:
        index = slots(rows)
        visible, q_rows = (index >= 0)[:, None], q[rows].double()
        k = kv[index.clamp(min=0)].masked_fill_(~visible.mT, 0).double()
        v = k[..., :value_dim]
        copies = lookalikes((key_sketch[index.clamp(min=0)] * visible.mT)[:, None])[:, 0]
        scores = Scores(q_rows, k, scale, None, None, r)
        soft = Softmax(scores, visible, sink, r.steps(visible.sum(-1, keepdim=True).double(), width), r)
        out = soft.over_keys(soft.p, soft.var_p, v, copies, width)
        lse = (soft.lse, soft.var_lse) if lse_includes_sink else (soft.lse_of_keys, soft.var_lse_of_keys)
        store("out", rows, *out)
        store("lse", rows, *lse)
        if grad_out is None:
            continue

        grad = grad_out[rows].double()
        ds, var_ds, delta, var_delta = soft.backward(v, grad, *out)
        if sink is not None:
            dsinks, variance = soft.sink_gradient(delta, var_delta)
            add_broadcast(sink_totals.unbind(), dsinks, variance * grad_copies[rows], tokens, r)
        ds, var_ds = soft.scaled(ds, var_ds, scale)
        store("dq", rows, *soft.over_keys(ds, var_ds, k, copies, width, soft.common))
        through_keys = ds, soft.for_keys(ds, var_ds, q_rows, scale), q_rows, query_copies[rows]
        dkv.add(index, through_keys, (soft.p, soft.var_p, grad, weight_copies[rows]), soft.tilt)

    results["lse"] = results["lse"].map(lambda x: x.squeeze(-1))
    if grad_out is not None and sink is not None:
        finish_broadcast(sink_totals, r)
        results["dsinks"] = estimate(*sink_totals.squeeze(-1))
    return results if grad_out is None else results | {"dkv": dkv.total()}


def _zero(like: Tensor, *shape: int) -> Estimate:
    narrow = math.prod(shape) >= _NARROW_SIGMA
    sigma = like.new_full(shape, FLOOR, dtype=torch.float32 if narrow else torch.float64)
    return Estimate(like.new_zeros(shape, dtype=torch.float64), sigma)


def _sketch(x: Tensor) -> Tensor:
    """Twelve mixtures of all channels, so that rows which differ only far along still do not look alike."""
    mixing = torch.randn(x.shape[-1], 12, generator=torch.Generator().manual_seed(0)).to(x.device)
    x = x.to(torch.float32, copy=True).nan_to_num_(0, 0, 0)
    unit = torch.linalg.vector_norm(x.flatten(0, -2), dim=0).clamp(min=FLOOR)
    return (x @ (mixing / unit[:, None])).double()


# Weights `[T,H,K]`, their variance, the rows `[T,H,D]` that they weigh, and how many lookalikes each of those has.
Product = tuple[Tensor, Tensor, Tensor, Tensor]


class _KeyGradient:
    """`RoundedSum` for a scatter. Each key's gradient has two parts, one as a key and one as a value."""

    def __init__(self, kv: Tensor, indices: Iterable[Tensor], heads: int, rounding: Rounding) -> None:
        """`indices` are all those that will be added."""
        r = self.rounding = rounding
        self.uses = kv.new_zeros(len(kv), 1, dtype=torch.float64)
        for index in indices:
            _scatter(self.uses, index, (index >= 0)[..., None])
        self.terms, self.partials = 2 * heads * self.uses, float("partials" in r)
        self.steps = self.uses * ("running" in r)  # a 16-bit scatter rounds at every slot
        self.per_product = (r.accumulator * self.terms + r.storage * (self.partials + self.steps))[:, 0]
        self.value, self.independent = (torch.zeros_like(kv, dtype=torch.float64) for _ in range(2))
        # What only feeds the noise is held in float32: a million keys make each of these gigabytes.
        self.as_key, *self.one_signed = (torch.zeros_like(kv, dtype=torch.float32) for _ in range(3))
        self.tilted: Tensor | None = None

    def add(self, index: Tensor, as_key: Product, as_value: Product, tilt: Tensor | None) -> None:
        r, repeats = self.rounding, occurrences(index)[:, None]  # a key listed twice has the same error twice
        per_product = self.per_product[index.clamp(min=0)][:, None]
        for part, (a, variance, b, copies) in enumerate((as_key, as_value)):
            value = a.mT @ b
            _scatter(self.value, index, value)
            if part == 0:
                _scatter(self.as_key, index, value)
            if self.partials:
                rounded = r.storage * value**2 + r.underflow * (index >= 0)[..., None]
                _scatter(self.independent, index, rounded * repeats.mT)
            del value
            spread = torch.addcmul(variance, a * a, per_product).mul_(repeats)
            _scatter(self.independent, index, spread.mT @ (copies * b * b))
            _scatter(self.one_signed[part], index, variance.sqrt().mT @ b)
            if tilt is not None:
                self.tilted = torch.zeros_like(self.as_key) if self.tilted is None else self.tilted
                _scatter(self.tilted, index, (a * tilt).mT @ b)

    def total(self) -> Estimate:
        # Its memory is that of a sum which is read here for the last time.
        sigma = self.as_key if self.value.numel() >= _NARROW_SIGMA else self.independent
        step = max(1, BLOCK_ELEMENTS["cuda"] // 2 // max(1, self.value.shape[1]))
        for keys in (slice(start, start + step) for start in range(0, len(self.value), step)):
            sigma[keys] = estimate(self.value[keys], self._variance(keys)).sigma
        return Estimate(self.value, sigma)

    def _variance(self, keys: slice) -> Tensor:
        r, value, uses, steps = self.rounding, self.value[keys], self.uses[keys], self.steps[keys]
        as_key = self.as_key[keys].double()
        parts = (as_key**2 + (value - as_key) ** 2).maximum(value**2)
        variance = self.independent[keys] + SHARED * sum(x[keys].double() ** 2 for x in self.one_signed)
        variance += (
            r.storage * value**2 + SHARED * r.operand * as_key**2 + r.underflow * (1 + drift(steps)) * (uses > 0)
        )
        variance += (r.accumulator * drift(self.terms[keys]) + r.storage * (2 * self.partials + drift(steps))) * parts
        return variance if self.tilted is None else variance + self.tilted[keys].double() ** 2


def _scatter(totals: Tensor, index: Tensor, per_slot: Tensor) -> None:
    """Adds `per_slot [T,K,C]`, which is zero in empty slots, to the first C channels of the rows in `index [T,K]`."""
    totals[:, : per_slot.shape[-1]].index_add_(0, index.clamp(min=0).flatten(), per_slot.flatten(0, 1).to(totals.dtype))

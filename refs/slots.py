"""Attention in which each query lists its keys, a block of queries at a time. All heads share one key and value."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .dense import BLOCK_ELEMENTS
from .estimate import Estimate
from .rounding import (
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
from .softmax import Scores, Softmax

Slots = Callable[[slice], Tensor]  # for some queries, `[queries, width]` rows of kv, with -1 for none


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
    shapes: dict[str, tuple[int, ...]] = {"out": (tokens, heads, value_dim), "lse": (tokens, heads, 1)}
    sink = None if sinks is None else sinks.double().view(-1, 1)
    if grad_out is not None:
        shapes |= {"dq": q.shape} | ({} if sink is None else {"dsinks": sink.shape})
        dkv, q_sketch, grad_sketch = _KeyGradient(kv, value_dim, heads, r), _sketch(q), _sketch(grad_out)
        query_copies, grad_copies = lookalikes(q_sketch, grad_sketch), lookalikes(grad_sketch)
        key_size = (
            torch.linalg.vector_norm(kv, dtype=torch.float32 if kv.itemsize < 4 else None) / max(kv.numel(), 1) ** 0.5
        )
        weight_copies = lookalikes(q_sketch * steep(q, key_size, scale, r), grad_sketch)
    totals = {name: q.new_zeros(2, *shape, dtype=torch.float64) for name, shape in shapes.items()}
    totals["lse"][0] = sink if sink is not None and lse_includes_sink else -math.inf
    key_sketch = _sketch(kv)

    budget = BLOCK_ELEMENTS.get(q.device.type, BLOCK_ELEMENTS["cpu"])
    step = max(1, 2 * budget // max(1, width * (head_dim + 2 * heads)))
    for start in range(0, tokens if width and q.numel() and len(kv) else 0, step):
        rows = slice(start, start + step)
        index = slots(rows)
        visible, q_rows = (index >= 0)[:, None], q[rows].double()
        k = kv[index.clamp(min=0)].double().masked_fill_(~visible.mT, 0)
        v = k[..., :value_dim]
        copies = lookalikes((key_sketch[index.clamp(min=0)] * visible.mT)[:, None])[:, 0]
        scores = Scores(q_rows, k, scale, None, None, r)
        soft = Softmax(scores, visible, sink, r.steps(visible.sum(-1, keepdim=True).double(), width), r)
        out = soft.over_keys(soft.p, soft.var_p, v, copies, width)
        lse = (soft.lse, soft.var_lse) if lse_includes_sink else (soft.lse_of_keys, soft.var_lse_of_keys)
        totals["out"][:, rows], totals["lse"][:, rows] = torch.stack(out), torch.stack(lse)
        if grad_out is None:
            continue

        grad = grad_out[rows].double()
        ds, var_ds, delta, var_delta = soft.backward(v, grad, *out)
        if sink is not None:
            dsinks, variance = soft.sink_gradient(delta, var_delta)
            add_broadcast(totals["dsinks"].unbind(), dsinks, variance * grad_copies[rows], tokens, r)
        ds, var_ds = soft.scaled(ds, var_ds, scale)
        totals["dq"][:, rows] = torch.stack(soft.over_keys(ds, var_ds, k, copies, width, soft.common))
        through_keys = ds, soft.for_keys(ds, var_ds, q_rows, scale), q_rows, query_copies[rows]
        dkv.add(index, through_keys, (soft.p, soft.var_p, grad, weight_copies[rows]), soft.tilt)

    if "dsinks" in totals:
        finish_broadcast(totals["dsinks"], r)
    results = {name: Estimate(value, variance.sqrt_().add_(FLOOR)) for name, (value, variance) in totals.items()}
    results |= {name: results[name].map(lambda x: x.squeeze(-1)) for name in results.keys() & {"lse", "dsinks"}}
    return results if grad_out is None else results | {"dkv": dkv.total()}


def _sketch(x: Tensor) -> Tensor:
    """Twelve mixtures of all channels, so that rows which differ only far along still do not look alike."""
    mixing = torch.randn(x.shape[-1], 12, generator=torch.Generator().manual_seed(0)).to(x.device)
    x = x.float().nan_to_num(0, 0, 0)
    unit = torch.linalg.vector_norm(x.flatten(0, -2), dim=0).clamp(min=FLOOR)
    return (x @ (mixing / unit[:, None])).double()


# Weights `[T,H,K]`, their variance, the rows `[T,H,D]` that they weigh, and how many lookalikes each of those has.
Product = tuple[Tensor, Tensor, Tensor, Tensor]


class _KeyGradient:
    """`RoundedSum` for a scatter. Each key's gradient has two parts, one as a key and one as a value."""

    def __init__(self, kv: Tensor, value_dim: int, heads: int, rounding: Rounding) -> None:
        self.rounding, self.value_dim, self.heads = rounding, value_dim, heads
        self.value, self.independent = (torch.zeros_like(kv, dtype=torch.float64) for _ in range(2))
        self.uses = kv.new_zeros(len(kv), 1, dtype=torch.float64)
        # What only feeds the noise is held in float32: a million keys make each of these gigabytes.
        self.as_key, *self.one_signed = (torch.zeros_like(kv, dtype=torch.float32) for _ in range(3))
        self.squares = torch.zeros_like(self.as_key)  # the root of the sum of all squared products
        self.tilted: Tensor | None = None

    def add(self, index: Tensor, as_key: Product, as_value: Product, tilt: Tensor | None) -> None:
        r, repeats = self.rounding, occurrences(index)[:, None]  # a key listed twice has the same error twice
        keys, places = index.clamp(min=0).flatten().unique(return_inverse=True)

        def by_key(x: Tensor) -> Tensor:
            return x.new_zeros(len(keys), x.shape[-1]).index_add_(0, places, x.flatten(0, 1))

        self.uses[keys] += by_key((index >= 0).double()[..., None])
        for part, (a, variance, b, copies) in enumerate((as_key, as_value)):
            where = keys, slice(0, b.shape[-1])
            per_slot, b_squared = a.mT @ b, copies * b * b
            self.value[where] += (value := by_key(per_slot))
            independent = (variance * repeats).mT @ b_squared
            if "partials" in r:
                independent += (r.storage * per_slot**2 + r.underflow * (index >= 0)[..., None]) * repeats.mT
            self.independent[where] += by_key(independent)
            squares = self.squares[where].double() ** 2 + by_key((a * a * repeats).mT @ b_squared)
            self.squares[where] = squares.sqrt().float()
            self.one_signed[part][where] += by_key(variance.sqrt().mT @ b).float()
            if part == 0:
                self.as_key[where] += value.float()
            if tilt is not None:
                self.tilted = torch.zeros_like(self.as_key) if self.tilted is None else self.tilted
                self.tilted[where] += by_key((a * tilt).mT @ b).float()

    def total(self) -> Estimate:
        step = max(1, BLOCK_ELEMENTS["cuda"] // max(1, self.value.shape[1]))
        for keys in (slice(start, start + step) for start in range(0, len(self.value), step)):
            self.independent[keys] = estimate(self.value[keys], self._variance(keys)).sigma
        return Estimate(self.value, self.independent)

    def _variance(self, keys: slice) -> Tensor:
        r, value, uses = self.rounding, self.value[keys], self.uses[keys]
        terms, partials = 2 * self.heads * uses, float("partials" in r)
        steps = uses * ("running" in r)  # a 16-bit scatter rounds at every slot
        as_key = self.as_key[keys].double()
        parts = (as_key**2 + (value - as_key) ** 2).maximum(value**2)
        variance = self.independent[keys] + SHARED * sum(x[keys].double() ** 2 for x in self.one_signed)
        variance += (r.accumulator * terms + r.storage * (partials + steps)) * self.squares[keys].double() ** 2
        variance += (
            r.storage * value**2 + SHARED * r.operand * as_key**2 + r.underflow * (1 + drift(steps)) * (uses > 0)
        )
        variance += (r.accumulator * drift(terms) + r.storage * (2 * partials + drift(steps))) * parts
        return variance if self.tilted is None else variance + self.tilted[keys].double() ** 2

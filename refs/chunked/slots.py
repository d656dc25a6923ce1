"""Attention in which each query lists its keys, a block of queries at a time. All heads share one key and value."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from ..noise.lookalikes import CHANNELS, lookalikes, occurrences, scores_vary, sketch
from ..noise.rounding import FLOOR, Rounding, estimate
from ..noise.scatter import KeyGradientNoise, scatter
from ..noise.sums import add_broadcast, finish_broadcast
from .blocks import BLOCK_ELEMENTS, block_elements
from .softmax import Scores, Softmax

Slots = Callable[[slice], Tensor]  # for some queries, `[queries, width]` rows of kv, with -1 for none
_PER_SLOT = 2 * CHANNELS  # elements that any slot takes, also an empty one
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
    empty_lse: float | None,
    rounding: Rounding,
) -> dict[str, Estimate]:
    """Attention of `q [T,H,D]` over the rows of `kv [N,D]` that `slots` lists, at most `width` for each query.

    Returns `out [T,H,Dv]` and `lse [T,H]`; given `grad_out`, also `dq`, `dkv` and `dsinks`.
    """
    r, (tokens, heads, head_dim) = rounding, q.shape
    budget = block_elements(q.device)

    def split(elements_per_query: int) -> list[slice]:
        step = max(1, 2 * budget // max(1, elements_per_query))
        return [
            slice(start, start + step) for start in range(0, tokens if width and q.numel() and len(kv) else 0, step)
        ]

    # Under a narrow window most slots are empty, and are left out.
    in_use = max((int((slots(rows) >= 0).sum(-1).max()) for rows in split(width * _PER_SLOT)), default=0)
    kept = max(in_use, 1) if 2 * in_use < width else width
    blocks = split(max(kept * (head_dim + 2 * heads), width * _PER_SLOT))
    sink, key_sketch = None if sinks is None else sinks.double().view(-1, 1), sketch(kv)
    results = {"out": _zero(q, tokens, heads, value_dim), "lse": _zero(q, tokens, heads, 1)}
    results["lse"].value[:] = sink if sink is not None and lse_includes_sink else -math.inf
    has_keys = torch.zeros(tokens, dtype=torch.bool, device=q.device)
    if grad_out is not None:
        q_sketch, grad_sketch = sketch(q), sketch(grad_out)
        query_copies, grad_copies = lookalikes(q_sketch, grad_sketch), lookalikes(grad_sketch)
        norm = torch.linalg.vector_norm(kv, dtype=torch.float32 if kv.itemsize < 4 else None)
        key_size = norm / max(kv.numel(), 1) ** 0.5
        weight_copies = lookalikes(q_sketch * scores_vary(q, key_size, scale, r), grad_sketch)
        results["dq"], dkv = _zero(q, *q.shape), torch.zeros_like(kv, dtype=torch.float64)
        dkv_noise = KeyGradientNoise(kv, map(slots, blocks), heads, r)
        sink_totals = q.new_zeros(2, heads, 1, dtype=torch.float64)

    def store(name: str, rows: slice, value: Tensor, variance: Tensor) -> None:
        results[name].value[rows], results[name].sigma[rows] = value, estimate(value, variance).sigma

    for rows in blocks:
        index = slots(rows)
        copies = lookalikes((key_sketch[index.clamp(min=0)] * (index >= 0)[..., None])[:, None])[:, 0]
        if kept < index.shape[1]:
            order = (index < 0).byte().argsort(stable=True)[:, :kept]
            index, copies = index.gather(1, order), copies.gather(1, order[..., None])
        visible, q_rows = (index >= 0)[:, None], q[rows].double()
        has_keys[rows] = (index >= 0).any(-1)
        k = kv[index.clamp(min=0)].masked_fill_(~visible.mT, 0).double()
        v = k[..., :value_dim]
        scores = Scores(q_rows, k, scale, None, None, r)
        soft = Softmax(scores, visible, sink, width, r)
        out = soft.p @ v
        var_out = soft.noise.of_product(out, soft.p, soft.noise.var_p, v, copies)
        store("out", rows, out, var_out)
        store("lse", rows, *soft.lse(lse_includes_sink))
        if grad_out is None:
            continue

        grad = grad_out[rows].double()
        ds, var_ds, delta, var_delta = soft.backward(v, grad, out, var_out)
        if sink is not None:
            dsinks, variance = soft.sink_gradient(delta, var_delta)
            add_broadcast(sink_totals.unbind(), dsinks, variance * grad_copies[rows], tokens, r)
        ds, var_ds = ds * scale, soft.noise.after_scale(var_ds, scale)
        dq = ds @ k
        store("dq", rows, dq, soft.noise.of_product(dq, ds, var_ds, k, copies, soft.noise.common))
        del dq  # or it would outlive its block

        # Each key's gradient has two parts: ds.mT @ q as a key, and p.mT @ grad as a value.
        var_ds, repeats = soft.noise.with_rounded_q(ds, var_ds, q_rows, scale), occurrences(index)[:, None]
        for role, a, var_a, b, b_copies in (
            ("key", ds, var_ds, q_rows, query_copies[rows]),
            ("value", soft.p, soft.noise.var_p, grad, weight_copies[rows]),
        ):
            per_slot = a.mT @ b
            scatter(dkv, index, per_slot)
            dkv_noise.add_result(role, index, repeats, per_slot)
            del per_slot  # as large as the gathered keys
            dkv_noise.add_terms(role, index, repeats, a, var_a, b, b_copies, soft.noise.tilt)

    results["lse"] = results["lse"].map(lambda x: x.squeeze(-1))
    if empty_lse is not None:
        results["lse"].value[~has_keys], results["lse"].sigma[~has_keys] = empty_lse, FLOOR
    if grad_out is None:
        return results
    if sink is not None:
        finish_broadcast(sink_totals, r)
        results["dsinks"] = estimate(*sink_totals.squeeze(-1))
    sigma = dkv_noise.sigma(dkv, narrow=dkv.numel() >= _NARROW_SIGMA, at_once=BLOCK_ELEMENTS["cuda"] // 2)
    return results | {"dkv": Estimate(dkv, sigma)}


def _zero(like: Tensor, *shape: int) -> Estimate:
    """Returns an estimate of exactly zero, to be filled in."""
    narrow = math.prod(shape) >= _NARROW_SIGMA
    sigma = like.new_full(shape, FLOOR, dtype=torch.float32 if narrow else torch.float64)
    return Estimate(like.new_zeros(shape, dtype=torch.float64), sigma)

"""Attention over a batch of equally long sequences, a block of query rows at a time."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from ..band import Band
from ..noise.estimate import Estimate
from ..noise.lookalikes import CHANNELS, lookalikes, scores_vary
from ..noise.rounding import Rounding, estimate
from ..noise.sums import ProductNoise, add_broadcast, finish_broadcast
from .blocks import block_elements
from .softmax import Scores, Softmax, absorbing_offset

_MIN_ROWS = 32  # in a block, so that long rows still make matrix products and not vector products
_ALL = slice(None)


@torch.no_grad()
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grad_out: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    mask: Tensor | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout: float | None = None,
    kept: Tensor | None = None,
    causal_align: str = "bottom_right",
    lse_includes_sink: bool = True,
    rounds: Iterable[str] | Rounding = (),
    ranks: int = 1,
    alibi_slopes: Tensor | None = None,
) -> dict[str, Estimate]:
    """Attention of `q [B,Sq,Hq,D]` over `k [B,Sk,Hkv,D]` and `v [B,Sk,Hkv,Dv]`.

    Returns `out [B,Sq,Hq,Dv]` and `lse [B,Hq,Sq]`; given `grad_out`, also `dq`, `dk`, `dv`, `dbias` and `dsinks`.
    `mask` (True = visible) and `bias` are 4-D and broadcast to `[B,Hq,Sq,Sk]`; `sinks` and `alibi_slopes` are `[Hq]`.
    A row that sees no key has a zero output and no gradient. The noise is that of a flash-style kernel in `q`'s dtype
    which also rounds in the places that `rounds` names, split over `ranks`; a part of a larger call passes that call's
    `Rounding`. With `dropout`, the boolean `kept [B,Hq,Sq,Sk]` says which weights survive.
    """
    _validate(q, k, v, grad_out, mask, bias, {"sinks": sinks, "alibi_slopes": alibi_slopes}, softcap)
    batch, q_len, heads, head_dim = q.shape
    if dropout and not (0 < dropout < 1 and kept is not None and kept.shape == (batch, heads, q_len, k.shape[1])):
        raise ValueError(
            f"dropout={dropout} must be below 1, and needs kept of shape {[batch, heads, q_len, k.shape[1]]}"
        )
    kv_len, kv_heads = k.shape[1:3]
    problem = _Problem(
        band=Band.of(q_len, kv_len, causal, window, causal_align),
        scale=head_dim**-0.5 if scale is None else scale,
        softcap=softcap,
        dropout=dropout,
        lse_includes_sink=lse_includes_sink,
        rounding=rounds if isinstance(rounds, Rounding) else Rounding(q.dtype, rounds, ranks, {"q": q, "k": k, "v": v}),
    )

    def grouped(x: Tensor) -> Tensor:
        """Views `[B,H,...]` as `[B,Hkv,G,...]`, keeping an axis of one that broadcasts."""
        return x.unflatten(1, (min(kv_heads, x.shape[1]), -1)) if x.numel() else x.new_empty(0)

    shapes: dict[str, tuple[int, ...]] = {"out": (batch, q_len, heads, v.shape[-1]), "lse": (batch, q_len, heads, 1)}
    given = {"q": q, "k": k, "v": v}
    if grad_out is not None:
        shapes |= {"dq": q.shape, "dk": k.shape, "dv": v.shape}
        given["grad_out"] = grad_out
    totals = {name: q.new_zeros(2, *shape, dtype=torch.float64) for name, shape in shapes.items()}
    totals["lse"][0] = sinks.view(-1, 1) if sinks is not None and lse_includes_sink else -math.inf
    whole = {name: grouped(x.transpose(1, 2)) for name, x in given.items()}
    whole |= {name: grouped(x) for name, x in (("mask", mask), ("bias", bias), ("kept", kept)) if x is not None}
    per_head = (("sinks", sinks), ("alibi_slopes", alibi_slopes))
    whole |= {name: grouped(x.view(1, -1, 1, 1)) for name, x in per_head if x is not None}
    targets = {name: [grouped(x.transpose(1, 2)) for x in pair] for name, pair in totals.items()}
    for name, x in (("bias", bias), ("sinks", sinks)):
        if x is not None and grad_out is not None:
            totals[f"d{name}"] = q.new_zeros(2, *x.shape, dtype=torch.float64)
            targets[f"d{name}"] = [total.view(whole[name].shape) for total in totals[f"d{name}"]]

    if q.numel() and k.numel():
        budget = block_elements(q.device)
        per_row = heads // kv_heads * kv_len
        for part in _parts(batch, kv_heads, budget // (per_row * q_len)):
            problem.solve(
                {name: _cut(x, *part) for name, x in whole.items()},
                {name: [_cut(x, *part) for x in pair] for name, pair in targets.items()},
                rows_at_once=max(_MIN_ROWS, budget // per_row),
            )

    for name in totals.keys() & {"dbias", "dsinks"}:
        finish_broadcast(totals[name], problem.rounding)
    results = {name: estimate(value, variance) for name, (value, variance) in totals.items()}
    results["lse"] = results["lse"].map(lambda x: x.squeeze(-1).transpose(1, 2))
    return results


def _parts(batch: int, kv_heads: int, at_once: int) -> Iterator[tuple[slice, slice]]:
    """Yields slices of batch entries and KV heads, about `at_once` pairs at a time."""
    entries, heads = max(1, at_once // kv_heads), max(1, at_once)
    for b, h in itertools.product(range(0, batch, entries), range(0, kv_heads, heads)):
        yield slice(b, b + entries), slice(h, h + heads)


def _cut(x: Tensor, *index: slice) -> Tensor:
    """Slices the leading axes, except those that broadcast."""
    return x[tuple(_ALL if size == 1 else part for size, part in zip(x.shape, index))]


def _block(x: Tensor, rows: slice, keys: slice) -> Tensor:
    return _cut(x, _ALL, _ALL, _ALL, rows, keys)


@dataclass(frozen=True)
class _Problem:
    """The options of one call."""

    band: Band
    scale: float
    softcap: float | None
    dropout: float | None
    lse_includes_sink: bool
    rounding: Rounding

    def solve(self, x: dict[str, Tensor], into: dict[str, list[Tensor]], rows_at_once: int) -> None:
        """Writes values and variances for inputs laid out `[B,Hkv,G,S,D]`."""
        r, q_len, kv_len = self.rounding, self.band.q_len, self.band.kv_len
        q, k, v = (x[name].double().contiguous() for name in "qkv")
        sink = x["sinks"].double() if "sinks" in x else None
        key_copies = lookalikes(k, v)
        blocks = [slice(i, min(i + rows_at_once, q_len)) for i in range(0, q_len, rows_at_once)]
        spans = [(rows, keys) for rows in blocks if (keys := self.band.keys(rows)).stop > keys.start]
        if backward := "grad_out" in x:
            grad = x["grad_out"].double().contiguous()
            query_copies, grad_copies = lookalikes(q, grad), lookalikes(grad)
            key_size = (k * k).mean((-2, -1), keepdim=True).sqrt()
            weight_copies = lookalikes(q[..., :CHANNELS] * scores_vary(q, key_size, self.scale, r), grad)
            seen_by = q.new_zeros(*k.shape[:-1], 1)
            for rows, keys in spans:
                visible = self._visible(x, rows, keys).expand(*q.shape[:3], -1, -1)
                seen_by[..., keys, :] += visible.sum((2, 3))[:, :, None, :, None]
            steps = r.narrow_steps(seen_by, q_len, heads=q.shape[2])
            dk, dv = (q.new_zeros(*q.shape[:3], *y.shape[3:]) for y in (k, v))  # of each query head
            dk_noise, dv_noise = (ProductNoise(y.shape, seen_by, steps, r, over_heads=True) for y in (dk, dv))

        for rows, keys in spans:
            q_rows, k_seen, v_seen, copies = q[..., rows, :], k[..., keys, :], v[..., keys, :], key_copies[..., keys, :]
            bias = _block(x["bias"], rows, keys).double() if "bias" in x else None
            visible = self._visible(x, rows, keys)
            offset = absorbing_offset(bias, visible) if bias is not None and sink is None else None
            scores = Scores(q_rows, k_seen, self.scale, self.softcap, bias, r, offset)
            if "alibi_slopes" in x:
                scores.add_alibi(x["alibi_slopes"].double(), self.band.distance(rows, keys, q.device), kv_len, r)
            soft = Softmax(scores, visible, sink, kv_len, r)
            noise = soft.noise
            factor = _block(x["kept"], rows, keys).double() / (1 - self.dropout) if self.dropout else None
            p, var_p = soft.p if factor is None else soft.p * factor, noise.after_dropout(factor)
            out = p @ v_seen
            var_out = noise.of_product(out, p, var_p, v_seen, copies, operand="v")
            if r.narrowed:
                var_out += noise.of_narrowed_output(out, p, q_rows, k_seen, v_seen, self.scale)
            _store(into["out"], rows, (out, var_out))
            _store(into["lse"], rows, soft.lse(self.lse_includes_sink))
            if not backward:
                continue

            grad_rows = grad[..., rows, :]
            ds, var_ds, delta, var_delta = soft.backward(v_seen, grad_rows, out, var_out, factor)
            if bias is not None:
                lined_up = grad_copies[..., rows, :] if bias.shape[-2] == 1 or bias.shape[2] == 1 else 1.0
                lined_up = lined_up * (noise.terms if bias.shape[-1] == 1 else 1.0)
                self._add([_block(total, rows, keys) for total in into["dbias"]], ds, var_ds * lined_up)
            if sink is not None:
                dsinks, variance = soft.sink_gradient(delta, var_delta)
                self._add(into["dsinks"], dsinks, variance * grad_copies[..., rows, :])
            ds, var_ds = scores.through_cap(ds, var_ds)
            ds, var_ds = ds * self.scale, noise.after_scale(var_ds, self.scale)

            dq = ds @ k_seen
            dk[..., keys, :] += ds.mT @ q_rows
            dv[..., keys, :] += p.mT @ grad_rows

            _store(into["dq"], rows, (dq, noise.of_product(dq, ds, var_ds, k_seen, copies, noise.common, "k")))
            var_ds = noise.with_rounded_q(ds, var_ds, q_rows, self.scale)
            tilt = None if noise.tilt is None else noise.tilt.mT
            dk_noise.add(keys, ds.mT, var_ds.mT, q_rows, query_copies[..., rows, :], tilt)
            dk_noise.add_narrowed(keys, ds.mT, q_rows, "q", query_copies[..., rows, :])
            dv_noise.add(keys, p.mT, noise.in_backward(p, var_p).mT, grad_rows, weight_copies[..., rows, :], tilt)
            del dq  # or it would outlive its block
        if backward:
            _store(into["dk"], _ALL, (dk.sum(-3, keepdim=True), dk_noise.variance(dk, common=r.operand)))
            _store(into["dv"], _ALL, (dv.sum(-3, keepdim=True), dv_noise.variance(dv)))

    def _visible(self, x: dict[str, Tensor], rows: slice, keys: slice) -> Tensor:
        """Returns which of `keys` each of `rows` sees, under the band, the mask and the bias."""
        visible = self.band.visible(rows, keys, x["q"].device)
        if "mask" in x:
            visible = visible & _block(x["mask"], rows, keys)
        if "bias" in x:
            visible = visible & (_block(x["bias"], rows, keys) != -math.inf)
        return visible

    def _add(self, into: list[Tensor], terms: Tensor, variance: Tensor) -> None:
        """Adds a block's share to the gradient of the bias or the sinks."""
        total = into[0]
        count = terms.numel() // total.numel() * (self.band.q_len // terms.shape[-2] if total.shape[-2] == 1 else 1)
        add_broadcast(into, terms, variance, count, self.rounding)


def _store(into: list[Tensor], rows: slice, result: tuple[Tensor, Tensor]) -> None:
    for total, part in zip(into, result):
        total[..., rows, :] = part


def _validate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grad_out: Tensor | None,
    mask: Tensor | None,
    bias: Tensor | None,
    per_head: dict[str, Tensor | None],
    softcap: float | None,
) -> None:
    shapes = f"q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"
    if not q.dim() == k.dim() == v.dim() == 4:
        raise ValueError(f"q, k and v must be [batch, tokens, heads, channels]; got {shapes}")
    if not q.is_floating_point():
        raise ValueError(f"q must be floating point; got {q.dtype}")
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3]:
        raise ValueError(f"k must have q's batch and head size, and v's tokens and heads; got {shapes}")
    if k.shape[2] == 0 or q.shape[2] % k.shape[2]:
        raise ValueError(f"{q.shape[2]} query heads do not divide among {k.shape[2]} KV heads")
    if grad_out is not None and grad_out.shape != (expected := (*q.shape[:3], v.shape[3])):
        raise ValueError(f"grad_out must have the output's shape {list(expected)}; got {list(grad_out.shape)}")
    full = (q.shape[0], q.shape[2], q.shape[1], k.shape[1])
    for name, x in (("mask", mask), ("bias", bias)):
        if x is not None and (x.dim() != 4 or any(size not in (1, whole) for size, whole in zip(x.shape, full))):
            raise ValueError(f"{name} must be 4-D and broadcast to {list(full)}; got {list(x.shape)}")
    if mask is not None and mask.dtype != torch.bool:
        raise ValueError(f"mask must be boolean (True = visible); got {mask.dtype}. Pass additive masks as bias")
    for name, x in per_head.items():
        if x is not None and x.shape != q.shape[2:3]:
            raise ValueError(f"{name} must have one entry for each of {q.shape[2]} query heads; got {list(x.shape)}")
    if softcap is not None and not softcap > 0:
        raise ValueError(f"softcap={softcap} must be positive, or None for no cap")

"""Attention over packed documents."""

import itertools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..noise.estimate import Estimate
from ..noise.rounding import FLOOR, Rounding
from ..partitions import checked_offsets
from .dense import attention


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | Sequence[int],
    cu_seqlens_k: Tensor | Sequence[int],
    *,
    grad_out: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    dropout: float | None = None,
    kept: Tensor | None = None,
    causal_align: str = "bottom_right",
    lse_includes_sink: bool = True,
    rounds: Iterable[str] = (),
    ranks: int = 1,
    alibi_slopes: Tensor | None = None,
) -> dict[str, Estimate]:
    """`attention` within each document of `q [Tq,Hq,D]`, `k [Tk,Hkv,D]` and `v [Tk,Hkv,Dv]`.

    The offsets start at 0. Returns `out [Tq,Hq,Dv]`, `lse [Hq,Tq]` and, given `grad_out`, the gradients. Rows after
    the last document have zero gradients; their `out` and `lse` may be anything. `kept` is `[Hq,Tq,Tk]`.
    """
    if not q.dim() == k.dim() == v.dim() == 3:
        raise ValueError(f"q, k and v must be [tokens, heads, channels]; got {[list(x.shape) for x in (q, k, v)]}")
    if len(k) != len(v) or (grad_out is not None and len(grad_out) != len(q)):
        raise ValueError("v must have as many rows as k, and grad_out as many as q")
    q_offsets = checked_offsets(cu_seqlens_q, "cu_seqlens_q", rows=len(q))
    k_offsets = checked_offsets(cu_seqlens_k, "cu_seqlens_k", rows=len(k))
    if len(q_offsets) != len(k_offsets):
        raise ValueError(f"cu_seqlens_q has {len(q_offsets) - 1} documents but cu_seqlens_k has {len(k_offsets) - 1}")
    rounding = Rounding(q.dtype, rounds, ranks, {"q": q, "k": k, "v": v})

    def blank(*shape: int, sigma: float) -> Estimate:
        return Estimate(*(q.new_full(shape, fill, dtype=torch.float64) for fill in (0.0, sigma)))

    results = {"out": blank(*q.shape[:2], v.shape[2], sigma=math.inf), "lse": blank(*q.shape[:2], sigma=math.inf)}
    if grad_out is not None:
        results |= {name: blank(*x.shape, sigma=FLOOR) for name, x in (("dq", q), ("dk", k), ("dv", v))}
        if sinks is not None:
            results["dsinks"] = blank(*sinks.shape, sigma=FLOOR)

    for q_span, k_span in zip(itertools.pairwise(q_offsets), itertools.pairwise(k_offsets)):
        rows, keys = slice(*q_span), slice(*k_span)
        document = attention(
            q[None, rows],
            k[None, keys],
            v[None, keys],
            grad_out=None if grad_out is None else grad_out[None, rows],
            scale=scale,
            causal=causal,
            window=window,
            sinks=sinks,
            softcap=softcap,
            dropout=dropout,
            kept=None if kept is None else kept[None, :, rows, keys],
            causal_align=causal_align,
            lse_includes_sink=lse_includes_sink,
            rounds=rounding,
            alibi_slopes=alibi_slopes,
        )
        document["lse"] = document["lse"].map(lambda x: x.mT)
        for name, part in document.items():
            if name == "dsinks":
                results[name].value.add_(part.value)
                results[name].sigma.add_(part.sigma)
            else:
                place = keys if name in ("dk", "dv") else rows
                results[name].value[place], results[name].sigma[place] = part.value[0], part.sigma[0]
    results["lse"] = results["lse"].map(lambda x: x.mT)
    return results

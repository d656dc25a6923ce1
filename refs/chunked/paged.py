"""Attention over a paged cache, a request at a time."""

import itertools
import math
from collections.abc import Iterable

import torch
from torch import Tensor

from .. import pages
from ..noise import quantised
from ..noise.estimate import Estimate
from ..noise.rounding import Rounding
from ..partitions import checked_offsets
from .dense import attention


@torch.no_grad()
def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    cu_seqlens_q: Tensor,
    kv_lens: Tensor,
    *,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    k_new: Tensor | None = None,
    v_new: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: tuple[int, int] | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
    alibi_slopes: Tensor | None = None,
    causal_align: str = "bottom_right",
    lse_includes_sink: bool = True,
    rounds: Iterable[str] = (),
    ranks: int = 1,
) -> dict[str, Estimate]:
    """`attention` of each request's rows of `q [T,Hq,D]` over its keys in `k_cache [N,P,Hkv,D]` and `v_cache`.

    Key j of request b is slot `j % P` of page `block_table[b, j // P]`, for j below `kv_lens[b]`. A stored value stands
    for itself times its head's scale, exactly. `k_new [T,Hkv,D]` and `v_new` are the queries' own keys and values,
    which count in `kv_lens` but are not in the cache yet. Returns `out [T,Hq,Dv]` and `lse [Hq,T]`; after the last
    request they may be anything.
    """
    offsets = checked_offsets(cu_seqlens_q, "cu_seqlens_q", rows=len(q))
    _validate(q, k_cache, v_cache, block_table, kv_lens, len(offsets) - 1)
    caches = {"k": (k_cache, k_scale, k_new), "v": (v_cache, v_scale, v_new)}
    for name, (cache, own_scale, new) in caches.items():
        _validate_companions(name, cache, own_scale, new, cu_seqlens_q.diff(), kv_lens)
    rounding = _rounding(q, caches, tuple(rounds), ranks)

    def blank(*shape: int) -> Estimate:
        return Estimate(*(q.new_full(shape, fill, dtype=torch.float64) for fill in (0.0, math.inf)))

    out, lse = blank(*q.shape[:2], v_cache.shape[3]), blank(q.shape[1], len(q))
    for (start, stop), row, length in zip(itertools.pairwise(offsets), block_table, kv_lens.tolist()):
        if start == stop:
            continue
        rows, slots = slice(start, stop), pages.slots_of(row, length, k_cache.shape[1])
        k, v = (_of_request(*cache, slots, rows) for cache in caches.values())
        request = attention(
            q[None, rows],
            k[None],
            v[None],
            scale=scale,
            causal=causal,
            window=window,
            sinks=sinks,
            softcap=softcap,
            alibi_slopes=alibi_slopes,
            causal_align=causal_align,
            lse_includes_sink=lse_includes_sink,
            rounds=rounding,
        )
        out.value[rows], out.sigma[rows] = request["out"].value[0], request["out"].sigma[0]
        lse.value[:, rows], lse.sigma[:, rows] = request["lse"].value[0], request["lse"].sigma[0]
    return {"out": out, "lse": lse}


def _of_request(cache: Tensor, scale: Tensor | None, new: Tensor | None, slots: Tensor, rows: slice) -> Tensor:
    values = pages.read(cache, slots, scale)
    if new is not None:
        values[rows.start - rows.stop :] = pages.real(pages.stored(new[rows], cache.dtype, scale), scale)
    return values


def _rounding(
    q: Tensor, caches: dict[str, tuple[Tensor, Tensor | None, Tensor | None]], terms: tuple[str, ...], ranks: int
) -> Rounding:
    operands = {"q": q}
    for name in caches.keys() & quantised.declared(terms).keys():
        cache, scale, new = caches[name]
        largest = pages.real(cache.float().abs().nan_to_num(0, 0, 0).amax((0, 1)), scale)
        operands[name] = largest if new is None else largest.maximum(new.abs().amax(0))
    rounding = Rounding(q.dtype, terms, ranks, operands)
    rounding.in_fp8 |= {name for name, (x, _, _) in caches.items() if x.is_floating_point() and x.element_size() == 1}
    return rounding


def _validate(q: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, kv_lens: Tensor, requests: int) -> None:
    shapes = f"q {list(q.shape)}, k_cache {list(k_cache.shape)}, v_cache {list(v_cache.shape)}"
    if q.dim() != 3 or k_cache.dim() != 4 or v_cache.dim() != 4 or k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError(f"q must be [tokens, heads, channels], and both caches [pages, slots, heads, _]; got {shapes}")
    if block_table.dim() != 2 or len(block_table) != requests or kv_lens.shape != (requests,):
        got = f"{list(block_table.shape)} and {list(kv_lens.shape)}"
        raise ValueError(f"block_table and kv_lens must have one row for each of {requests} requests; got {got}")
    count, page_size = k_cache.shape[:2]
    most = block_table.shape[1] * page_size
    if len(bad := kv_lens[(kv_lens < 0) | (kv_lens > most)]):
        raise ValueError(f"kv_lens holds {int(bad[0])}, but a row of block_table has room for 0 to {most} keys")
    used = torch.arange(block_table.shape[1], device=kv_lens.device) * page_size < kv_lens[:, None]
    if len(bad := block_table[used & ((block_table < 0) | (block_table >= count))]):
        raise ValueError(f"block_table names page {int(bad[0])} for a request's keys, but the cache has {count} pages")


def _validate_companions(
    name: str, cache: Tensor, scale: Tensor | None, new: Tensor | None, q_lens: Tensor, kv_lens: Tensor
) -> None:
    if scale is not None and scale.shape not in ((1,), cache.shape[2:3]):
        raise ValueError(f"{name}_scale must be [1] or [{cache.shape[2]}], by KV head; got {list(scale.shape)}")
    if new is not None and (new.shape[1:] != cache.shape[2:] or len(new) < q_lens.sum()):
        raise ValueError(f"{name}_new must have a row {list(cache.shape[2:])} for each query; got {list(new.shape)}")
    if new is not None and (q_lens > kv_lens).any():
        raise ValueError(f"kv_lens must count the keys in {name}_new, but a request has more queries than keys")

"""Reading and writing a paged cache `[N,P,Hkv,D]`. Slot s is token `s % P` of page `s // P`."""

import torch
from torch import Tensor


def slots_of(pages: Tensor, length: int, page_size: int) -> Tensor:
    """Returns the slot of each of a request's `length` keys. `pages` is its row of the table."""
    keys = torch.arange(length, device=pages.device)
    return pages.long()[keys // page_size] * page_size + keys % page_size


def new_slots(block_table: Tensor, cu_seqlens_q: Tensor, kv_lens: Tensor, page_size: int) -> Tensor:
    """Returns the slot of each query's own key: a request's queries are its last tokens."""
    requests = zip(block_table, kv_lens.tolist(), cu_seqlens_q.diff().tolist())
    return torch.cat([slots_of(pages, length, page_size)[length - new :] for pages, length, new in requests])


def read(cache: Tensor, slots: Tensor, scale: Tensor | None) -> Tensor:
    """Returns the real values `[slots,Hkv,D]` in float64."""
    page_size = cache.shape[1]
    return real(_indexable(cache)[slots // page_size, slots % page_size].view(cache.dtype), scale)


def real(stored: Tensor, scale: Tensor | None) -> Tensor:
    """Returns what stored values `[...,Hkv,D]` stand for, in float64."""
    return stored.double() if scale is None else stored.double() * scale.double()[:, None]


def stored(values: Tensor, dtype: torch.dtype, scale: Tensor | None) -> Tensor:
    """Returns the nearest numbers of `dtype` to `values [...,Hkv,D]` divided by `scale`."""
    if dtype.itemsize > 1:
        return values.to(dtype)
    scaled = values.float() if scale is None else values.float() / scale[:, None]
    if dtype.is_floating_point:
        return scaled.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
    return scaled.round().clamp(-128, 127).to(dtype)


def written(cache: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
    """Returns a copy of `cache` that has `rows`, of its own dtype, in `slots`."""
    copy = cache.clone(memory_format=torch.contiguous_format)
    _indexable(copy).flatten(0, 1)[slots] = _indexable(rows)
    return copy


def _indexable(x: Tensor) -> Tensor:
    """Views 8-bit values as bytes, since torch lacks some ways of indexing for FP8."""
    return x.view(torch.uint8) if x.element_size() == 1 else x

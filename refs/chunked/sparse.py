"""Sparse MLA: each query attends to the keys that its row of `indices` lists."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ..band import Band
from ..noise.estimate import Estimate
from ..noise.rounding import Rounding
from .slots import attend_slots

SLOTS_READ = ("all", "until_empty", "cann")


def sparse_mla(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    *,
    grad_out: Tensor | None = None,
    scale: float | None = None,
    value_dim: int | None = None,
    sinks: Tensor | None = None,
    topk_length: Tensor | None = None,
    causal: bool = False,
    causal_align: str = "bottom_right",
    lse_includes_sink: bool = True,
    slots_read: str = "all",
    empty_lse: float | None = None,
    rounds: Iterable[str] = (),
    ranks: int = 1,
) -> dict[str, Estimate]:
    """Attention of `q [B,S,H,D]` over the rows of `kv [B,Skv,D]` in `indices [B,S,K]`.

    Returns `out [B,S,H,value_dim]` and `lse [B,S,H]`; given `grad_out`, also `dq`, `dkv` and `dsinks`. The values are
    the keys' first `value_dim` channels. An index of -1 is an empty slot, and one that is listed twice counts twice.
    Slots past `topk_length [B,S]` are ignored, and with `causal` so are keys past the query's position.
    docs/ops.md defines `slots_read` and `empty_lse`.
    """
    shapes = f"q {list(q.shape)}, kv {list(kv.shape)}, indices {list(indices.shape)}"
    if (
        (q.dim(), kv.dim(), indices.dim()) != (4, 3, 3)
        or kv.shape[::2] != q.shape[::3]
        or indices.shape[:2] != q.shape[:2]
    ):
        raise ValueError(f"q must be [B,S,H,D], kv [B,Skv,D] and indices [B,S,K]; got {shapes}")
    value_dim = q.shape[-1] if value_dim is None else value_dim
    check_common(q, grad_out, sinks, value_dim, slots_read)
    check_indices("indices", indices, topk_length)
    if indices.numel() and (largest := int(indices.max())) >= kv.shape[1]:
        raise ValueError(f"indices holds {largest}, but there are {kv.shape[1]} keys; an empty slot is -1")

    slots = slots_in_use(indices, kv.shape[1], topk_length, causal, causal_align, slots_read)
    first_key = torch.arange(len(q), device=q.device).view(-1, 1, 1) * kv.shape[1]
    rows_of_kv = (slots + first_key * (slots >= 0)).flatten(0, 1)
    results = attend_slots(
        q.flatten(0, 1),
        kv.flatten(0, 1),
        rows_of_kv.__getitem__,
        indices.shape[-1],
        grad_out=None if grad_out is None else grad_out.flatten(0, 1),
        scale=q.shape[-1] ** -0.5 if scale is None else scale,
        value_dim=value_dim,
        sinks=sinks,
        lse_includes_sink=lse_includes_sink,
        empty_lse=empty_lse,
        rounding=Rounding(q.dtype, rounds, ranks),
    )

    def batched(name: str, result: Estimate) -> Estimate:
        return result.map(lambda x: x.unflatten(0, (kv if name == "dkv" else q).shape[:2]))

    return {name: x if name == "dsinks" else batched(name, x) for name, x in results.items()}


def slots_in_use(
    indices: Tensor, kv_len: int, topk_length: Tensor | None, causal: bool, causal_align: str, slots_read: str
) -> Tensor:
    """Returns `indices` as int64, with -1 in every slot that is ignored."""
    q_len = indices.shape[1]
    last = torch.arange(q_len, device=indices.device)[:, None] + Band.of(q_len, kv_len, causal, None, causal_align).high
    return leading(indices, topk_length, slots_read, (last + 1).clamp(max=kv_len)).masked_fill(indices > last, -1)


def leading(indices: Tensor, lengths: Tensor | None, slots_read: str, end: Tensor) -> Tensor:
    """Returns `indices` as int64, with -1 in the slots that are not read. A row may see keys below its `end [S,1]`."""
    listed, slot = indices.long(), torch.arange(indices.shape[-1], device=indices.device)
    if lengths is not None:
        listed = listed.masked_fill(slot >= lengths[..., None], -1)
    if slots_read != "all":
        listed = listed.masked_fill((indices < 0).cumsum(-1) > 0, -1)
    return listed.masked_fill(slot >= end, -1) if slots_read == "cann" else listed


def check_common(q: Tensor, grad_out: Tensor | None, sinks: Tensor | None, value_dim: int, slots_read: str) -> None:
    """Raises ValueError for a bad argument among those that both MLA ops take."""
    if slots_read not in SLOTS_READ:
        raise ValueError(f"slots_read must be one of {', '.join(SLOTS_READ)}; got {slots_read!r}")
    if not q.is_floating_point():
        raise ValueError(f"q must be floating point; got {q.dtype}")
    if not 0 < value_dim <= q.shape[-1]:
        raise ValueError(f"value_dim={value_dim} must be from 1 to the head size, {q.shape[-1]}")
    if grad_out is not None and grad_out.shape != (expected := (*q.shape[:-1], value_dim)):
        raise ValueError(f"grad_out must have the output's shape {list(expected)}; got {list(grad_out.shape)}")
    if sinks is not None and sinks.shape != q.shape[-2:-1]:
        raise ValueError(f"sinks must have one entry for each of {q.shape[-2]} heads; got {list(sinks.shape)}")


def check_indices(name: str, indices: Tensor, lengths: Tensor | None) -> None:
    """Raises ValueError unless `indices` holds integers from -1 up, and `lengths` one entry for each row."""
    if indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"{name} must be int32 or int64; got {indices.dtype}")
    if indices.numel() and (least := int(indices.min())) < -1:
        raise ValueError(f"{name} holds {least}; an empty slot is -1")
    if lengths is not None and lengths.shape != indices.shape[:-1]:
        raise ValueError(f"{name} {list(indices.shape)} needs one length for each row; got {list(lengths.shape)}")

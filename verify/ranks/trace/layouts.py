"""What NCCL makes of the tensors of an operation that are not contiguous."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

IN_PLACE = ("all_reduce", "broadcast", "reduce")

_RAISES, _WRONG = "NCCL would raise an error", "NCCL would silently give wrong values"
# By operation: for the tensor that it fills and the one that it reads, where each is one tensor and not a list.
_SINGLE = {
    "all_gather": (_RAISES, _RAISES),
    "all_to_all": (_RAISES, _RAISES),
    "reduce_scatter": (_WRONG, _WRONG),
}
# And where they are lists. NCCL copies those with an empty string.
_LISTS = {
    **dict.fromkeys(IN_PLACE, (_RAISES,)),
    "all_gather": ("", _RAISES),
    "all_to_all": (_RAISES, _RAISES),
    "reduce_scatter": (_RAISES, ""),
    "gather": ("", _RAISES),
}
_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # these count as contiguous


def tensors_in(x: Any) -> list[Tensor]:
    """Returns the tensors in `x`, which may be nested lists and tuples."""
    if isinstance(x, list | tuple):
        return [tensor for part in x for tensor in tensors_in(part)]
    return [x] if isinstance(x, Tensor) else []


def on_nccl(kind: str, args: Sequence[Any]) -> str:
    """Describes the first tensor whose strides would break this call of a `ProcessGroup` method, if there is one."""
    if kind in ("send", "recv"):
        broken = [(x, _RAISES) for x in tensors_in(args[0]) if in_memory_order(x) is None]
    else:
        outcomes = (_SINGLE if args and isinstance(args[0], Tensor) else _LISTS).get(kind, ())
        sides = [(x, outcome) for side, outcome in zip(args, outcomes) if outcome for x in tensors_in(side)]
        broken = [(x, outcome) for x, outcome in sides if not _is_contiguous(x)]
    for x, outcome in broken:
        return f"gets a tensor that is not contiguous (shape {list(x.shape)}, strides {list(x.stride())}): {outcome}"
    return ""


def _is_contiguous(x: Tensor) -> bool:
    return x.is_contiguous() or x.is_contiguous(memory_format=_CHANNELS_LAST.get(x.dim(), torch.contiguous_format))


def in_memory_order(x: Tensor) -> Tensor | None:
    """The view of `x` that NCCL sends or fills. None if its elements have gaps or overlap."""
    if x.is_contiguous():
        return x
    view = x.permute(sorted(range(x.dim()), key=x.stride, reverse=True))
    return view if view.is_contiguous() else None

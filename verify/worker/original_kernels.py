"""torch's own kernels for the operators that guarded memory overrides. Each takes the dispatch keys first."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def originals(names: Iterable[str], device: torch.device) -> dict[str, Callable[..., Tensor]]:
    """Before torch 2.9 an overridden kernel is out of reach, and is imitated."""
    if hasattr(torch.library, "get_kernel"):
        key = torch._C._dispatch_key_for_device(device.type)
        return {name: torch.library.get_kernel(f"aten::{name}", key).call_boxed for name in names}
    aten, blanks = torch.ops.aten, _blanks(device)
    return {
        "empty.memory_format": functools.partial(_allocate, blanks, aten.empty.memory_format),
        "empty_strided": functools.partial(_allocate, blanks, aten.empty_strided.default),
        "resize_": _resize,
    }


@functools.cache
def _blanks(device: torch.device) -> dict[torch.dtype, Tensor]:
    dtypes = (x for x in vars(torch).values() if isinstance(x, torch.dtype) and x != torch.complex32)
    return {x: torch.empty(0, dtype=x, device=device) for x in dtypes if not str(x).startswith("torch.q")}


def _allocate(blanks: dict[torch.dtype, Tensor], operator: Any, keys: Any, *args: Any, **kwargs: Any) -> Tensor:
    like = operator(*args, **kwargs | {"device": "meta", "pin_memory": None})
    blank = blanks[like.dtype].data  # a new tensor, made without allocating
    storage = torch.UntypedStorage(like.untyped_storage().nbytes(), device=blank.device)
    return blank.set_(storage, 0, like.shape, like.stride())


def _resize(keys: Any, x: Tensor, size: Sequence[int], *, memory_format: Any = None) -> Tensor:
    if list(x.shape) == list(size) and memory_format is None:
        return x
    strides = torch.empty(size, device="meta", memory_format=memory_format or torch.contiguous_format).stride()
    return x.set_(x.untyped_storage(), x.storage_offset(), size, strides)

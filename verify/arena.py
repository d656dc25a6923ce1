"""Memory under the harness's control: guard bands round tensors, and poison in whatever a kernel allocates."""

import contextlib
import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

# 32-bit words that mean the same in float32, bfloat16 and float16.
ZERO = 0
NAN = -1
FINITE = 0x47474747
SUBNORMAL = 0x00010001  # an atomic add of zero flushes it, and changes no other value

_PAGE = 4096
_WIDEST_BAND = 2**19
_GUARDED_PER_PHASE = 64  # buffers that matter come first; a kernel written in PyTorch allocates thousands more
_GUARDED_BYTES = 2**30


@dataclass(frozen=True)
class _Guarded:
    label: str
    tensor: Tensor
    shape: torch.Size
    raw: Tensor  # bytes: band, data, band
    start: int
    stop: int


class Arena:
    """The memory of one call. `bands` fills the guards; `fresh`, unless None, fills each new allocation."""

    def __init__(self, device: torch.device, bands: int, fresh: int | None, guard_fronts: bool = True) -> None:
        self.device, self.bands, self.fresh, self.guard_fronts = device, bands, fresh, guard_fronts
        self._guarded: list[_Guarded] = []
        self._busy = False

    def place(self, label: str, source: Tensor, strides: Sequence[int], offset: int = 0) -> Tensor:
        """A copy of `source` with these strides, between guard bands."""
        placed = self._strided(label, source.shape, source.dtype, strides, offset)
        overwrite(placed, source)
        return placed

    def empty(self, shape: Sequence[int] | int, dtype: torch.dtype) -> Tensor:
        """What a kernel that names `empty` gets."""
        like = torch.empty(shape, dtype=dtype, device="meta")
        self._busy = True
        try:
            label = f"a {_title(like)} tensor from empty()"
            raw, start, _ = self._raw(like.nbytes, _band(like.nbytes), NAN if self.fresh is None else self.fresh)
            tensor = torch.empty(0, dtype=dtype, device=self.device).set_(raw.untyped_storage()[start:], 0, like.shape)
            self._guarded.append(_Guarded(label, tensor, like.shape, raw, start, start + like.nbytes))
            return tensor
        finally:
            self._busy = False

    def _strided(self, label: str, shape: torch.Size, dtype: torch.dtype, strides: Sequence[int], offset: int) -> Tensor:
        span = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if math.prod(shape) else 0
        raw, start, stop = self._raw(span * dtype.itemsize, _band(2 * span * dtype.itemsize), None)
        tensor = torch.empty(0, dtype=dtype, device=self.device)
        tensor.set_(raw.untyped_storage(), start // dtype.itemsize + offset, shape, strides)
        self._guarded.append(_Guarded(label, tensor, shape, raw, start, stop))
        return tensor

    def _raw(self, nbytes: int, band: int, fill: int | None, front: bool = True) -> tuple[Tensor, int, int]:
        start = band * front
        words = torch.empty((start + nbytes + band + 3) // 4, dtype=torch.int32, device=self.device).fill_(self.bands)
        raw = words.view(torch.uint8)
        if fill is not None and fill != self.bands:
            raw.narrow(0, start, nbytes).fill_(fill & 0xFF)
        return raw, start, start + nbytes

    @contextlib.contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        """Poisons and guards every `empty` tensor, also those made inside C++ operators and extensions."""
        if self.fresh is None:
            yield
            return
        if self.device.type == "cuda":
            _soak_cuda_cache(self.device, self.fresh)
        self._phase, self._room = phase, [_GUARDED_PER_PHASE, _GUARDED_BYTES]
        library, key = torch.library.Library("aten", "IMPL"), self.device.type.upper()
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # torch warns of any override
                for name in ("empty.memory_format", "empty_strided"):
                    library.impl(name, self._override(torch.library.get_kernel(f"aten::{name}", key)), key, with_keyset=True)
            yield
        finally:
            library._destroy()

    def _override(self, original: Any) -> Callable[..., Tensor]:
        def allocate(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
            if self._busy:
                return original.call_boxed(keys, *args, **kwargs)
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                tensor = original.call_boxed(keys, *args, **kwargs)
                if not kwargs.get("pin_memory") and tensor.device == self.device:
                    self._busy = True
                    try:
                        self._adopt(tensor)
                    finally:
                        self._busy = False
                return tensor

        return torch.compiler.disable(allocate) if "torch._dynamo" in sys.modules else allocate

    def _adopt(self, tensor: Tensor) -> None:
        storage = tensor.untyped_storage()
        nbytes, fresh = storage.nbytes(), self.fresh or ZERO
        # Operators make an empty or one-element result and resize it, which guarded storage cannot do.
        if tensor.numel() <= 1 or self._room[0] == 0 or nbytes > self._room[1]:
            if nbytes:
                storage.fill_(fresh & 0xFF)
            return
        self._room = [self._room[0] - 1, self._room[1] - nbytes]
        raw, start, stop = self._raw(nbytes, _band(nbytes), fresh, self.guard_fronts)
        # The data must start its storage: autograd's formulas take a new tensor's offset to be zero.
        tensor.set_(raw.untyped_storage()[start:] if start else raw.untyped_storage(), 0, tensor.shape, tensor.stride())
        label = f"a {_title(tensor)} tensor allocated in the {self._phase}"
        self._guarded.append(_Guarded(label, tensor, tensor.shape, raw, start, stop))

    def stray_writes(self, results: dict[str, Tensor]) -> list[str]:
        """Where the bands have changed, such as "512 bytes past the end of dq"."""
        names = {x.data_ptr(): name for name, x in results.items() if x.numel()}
        found = []
        for g in self._guarded:
            if g.tensor.shape != g.shape or g.raw.untyped_storage().nbytes() != g.raw.shape[0]:
                continue  # resized, so it may use the band
            data = g.raw if g.raw.is_cuda else g.raw.numpy()
            for side, first, band in (("before the start", 0, data[: g.start]), ("past the end", g.stop, data[g.stop :])):
                got = (band.cpu().numpy() if isinstance(band, Tensor) else band).tobytes()
                if not _pattern(self.bands).startswith(got, first % 4):
                    intact = _pattern(self.bands)[first % 4 :][: len(got)]
                    changed = numpy.flatnonzero(numpy.frombuffer(got, "u1") != numpy.frombuffer(intact, "u1"))
                    reach = int(changed[-1]) + 1 if first else len(got) - int(changed[0])
                    reach += -reach % g.tensor.element_size()
                    label = g.label if " " not in g.label else names.get(g.tensor.data_ptr(), g.label)
                    found.append(f"up to {reach} bytes {side} of {label}")
        return found


def overwrite(target: Tensor, source: Tensor) -> None:
    """`copy_`, for a target that may be expanded."""
    distinct = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    with torch.no_grad():
        target[distinct].copy_(source[distinct])


@functools.cache
def _pattern(word: int) -> bytes:
    return word.to_bytes(4, sys.byteorder, signed=True) * (_WIDEST_BAND // 4 + 2)


def _band(nbytes: int) -> int:
    return min(_WIDEST_BAND, max(2 * _PAGE, nbytes + -nbytes % _PAGE))


def _title(x: Tensor) -> str:
    return f"{str(x.dtype).removeprefix('torch.')} {list(x.shape)}"


def _soak_cuda_cache(device: torch.device, word: int) -> None:
    """Fills the caching allocator's free blocks, for compiled code that allocates without the dispatcher."""
    segments = (segment for segment in torch.cuda.memory_snapshot() if segment["device"] == device.index)
    free = [block["size"] for segment in segments for block in segment["blocks"] if block["state"] == "inactive"]
    held = [torch.empty(size // 4, dtype=torch.int32, device=device).fill_(word) for size in sorted(free, reverse=True)]
    del held

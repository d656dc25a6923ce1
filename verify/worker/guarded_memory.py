"""Memory under the harness's control: guard bands round tensors, and poison in whatever a kernel allocates."""

import contextlib
import functools
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from ...fixtures.case import dtype_name
from ..accelerator import kind_of
from .original_kernels import originals

# 32-bit words that mean the same in float32, bfloat16 and float16.
ZERO = 0
NAN = -1
FINITE = 0x47474747
SUBNORMAL = 0x00010001  # an atomic add of zero flushes it, and changes no other value

_EMPTY = "empty.memory_format"
_PAGE = 4096
_WIDEST_BAND = 2**19
# A kernel written in PyTorch allocates thousands of tensors. All are poisoned; the first ones are guarded, and so,
# up to a larger count, are those as large as a result.
_GUARDED_FIRST = 48
_GUARDED_IN_ALL = 256
_GUARDED_BYTES = 2**30


class _Guarded(NamedTuple):
    name: str | None  # of an input
    origin: str  # of an allocation, such as "from empty()"
    tensor: Tensor
    raw: Tensor  # bytes: band, data, band
    start: int
    stop: int
    word: int  # that fills the bands


@dataclass(frozen=True)
class StrayWrite:
    """A change in a guard band."""

    reach: int  # bytes from the tensor to the farthest change
    past_end: bool  # or else before the start
    name: str | None  # of the tensor, if it is an input or a result
    dtype: torch.dtype
    shape: tuple[int, ...]
    origin: str

    def __str__(self) -> str:
        tensor = self.name or f"a {dtype_name(self.dtype)} {list(self.shape)} tensor {self.origin}"
        return f"up to {self.reach} bytes {'past the end' if self.past_end else 'before the start'} of {tensor}"


class GuardedMemory:
    """The memory of one call. `bands` fills the guards; `fresh`, unless None, fills each new allocation."""

    def __init__(self, device: torch.device, bands: int, fresh: int | None, guard_fronts: bool = True) -> None:
        self.device, self.bands, self.fresh, self.guard_fronts = device, bands, fresh, guard_fronts
        self._guarded: list[_Guarded] = []
        # Another word round allocations, or a copy from an input's band into an output's would not show.
        self._allocation_bands = bands and bands ^ 0x00240024
        self._busy = False
        self._result_sizes: set[int] = set()

    def place(self, name: str, source: Tensor, strides: Sequence[int], offset: int = 0) -> Tensor:
        """A copy of `source` with these strides, between guard bands."""
        placed = self._strided(name, source.shape, source.dtype, strides, offset)
        overwrite(placed, source)
        self._result_sizes |= {source.numel(), math.prod(source.shape[:-1])}
        return placed

    def empty(self, shape: Sequence[int] | int, dtype: torch.dtype) -> Tensor:
        """A poisoned, guarded tensor. A kernel that names `empty` gets this function."""
        like = torch.empty(shape, dtype=dtype, device="meta")
        self._busy = True
        try:
            raw, start, _ = self._raw(
                like.nbytes, _band(like.nbytes), self._allocation_bands, NAN if self.fresh is None else self.fresh
            )
            tensor = torch.empty(0, dtype=dtype, device=self.device).set_(
                raw.untyped_storage()[start:], 0, like.shape, like.stride()
            )
            self._guarded.append(
                _Guarded(None, "from empty()", tensor, raw, start, start + like.nbytes, self._allocation_bands)
            )
            return tensor
        finally:
            self._busy = False

    def _strided(self, name: str, shape: torch.Size, dtype: torch.dtype, strides: Sequence[int], offset: int) -> Tensor:
        span = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides)) if math.prod(shape) else 0
        raw, start, stop = self._raw(span * dtype.itemsize, _band(2 * span * dtype.itemsize), self.bands, None)
        tensor = torch.empty(0, dtype=dtype, device=self.device)
        tensor.set_(raw.untyped_storage(), start // dtype.itemsize + offset, shape, strides)
        self._guarded.append(_Guarded(name, "", tensor, raw, start, stop, self.bands))
        return tensor

    def _raw(
        self, nbytes: int, band: int, word: int, fill: int | None, front: bool = True, keys: Any = None
    ) -> tuple[Tensor, int, int]:
        """Within the override, its dispatch `keys` let this allocate without passing through it again."""
        start = band if front else 0
        empty = torch.empty if keys is None else functools.partial(self._originals[_EMPTY], keys)
        raw = (
            empty([(start + nbytes + band + 3) // 4], dtype=torch.int32, device=self.device)
            .fill_(word)
            .view(torch.uint8)
        )
        if fill is not None and fill != word:
            raw.narrow(0, start, nbytes).fill_(fill & 0xFF)
        return raw, start, start + nbytes

    @contextlib.contextmanager
    def watching(self, phase: str) -> Iterator[None]:
        """Poisons and guards every `empty` tensor, also those made inside C++ operators and extensions."""
        if self.fresh is None:
            yield
            return
        if self.device.type == "cuda":
            poison_cuda_cache(self.device, self.fresh)
        self._origin, self._count, self._room = f"allocated in the {phase}", 0, _GUARDED_BYTES
        library, key = torch.library.Library("aten", "IMPL"), torch._C._dispatch_key_for_device(self.device.type)
        try:
            wrappers = {_EMPTY: self._allocating, "empty_strided": self._allocating, "resize_": self._resizing}
            self._originals = originals(wrappers, self.device)
            with _first_override():
                for name, original in self._originals.items():
                    override = wrappers[name](original)
                    if "torch._dynamo" in sys.modules:
                        override = torch.compiler.disable(override)
                    library.impl(name, override, key, with_keyset=True)
            yield
        finally:
            library._destroy()

    def _allocating(self, original: Any) -> Callable[..., Tensor]:
        def allocate(keys: Any, *args: Any, **kwargs: Any) -> Tensor:
            if self._busy:
                return original(keys, *args, **kwargs)
            with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
                tensor = original(keys, *args, **kwargs)
                if not kwargs.get("pin_memory") and tensor.device == self.device:
                    self._busy = True
                    try:
                        self._poison_and_guard(tensor, keys)
                    finally:
                        self._busy = False
                return tensor

        return allocate

    def _resizing(self, original: Any) -> Callable[..., Tensor]:
        def resize(keys: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            if tensor.numel() > 1:  # it may grow into its band
                self._guarded = [g for g in self._guarded if g.tensor.data_ptr() != tensor.data_ptr()]
            return original(keys, tensor, *args, **kwargs)

        return resize

    def _poison_and_guard(self, tensor: Tensor, keys: Any) -> None:
        storage: Any = tensor.untyped_storage()
        nbytes, fresh = storage.nbytes(), self.fresh or ZERO
        # Operators make an empty or one-element result and resize it, which guarded storage cannot do.
        most = _GUARDED_IN_ALL if tensor.numel() in self._result_sizes else _GUARDED_FIRST
        if tensor.numel() <= 1 or self._count >= most or nbytes > self._room:
            if nbytes:
                storage.fill_(fresh & 0xFF)
            return
        self._count, self._room = self._count + 1, self._room - nbytes
        raw, start, stop = self._raw(nbytes, _band(nbytes), self._allocation_bands, fresh, self.guard_fronts, keys)
        # The data must start its storage: autograd's formulas take a new tensor's offset to be zero.
        tensor.set_(raw.untyped_storage()[start:] if start else raw.untyped_storage(), 0, tensor.shape, tensor.stride())
        self._guarded.append(_Guarded(None, self._origin, tensor, raw, start, stop, self._allocation_bands))

    def stray_writes(self, results: dict[str, Tensor]) -> list[StrayWrite]:
        """Where the bands have changed. `results` lend their names to the allocations that they are."""
        names = {x.data_ptr(): name for name, x in results.items() if x.numel()}
        found = []
        for g in self._suspects():
            for past_end, first, last in ((False, 0, g.start), (True, g.stop, None)):
                got = (g.raw.numpy()[first:last] if g.raw.is_cpu else g.raw[first:last].cpu().numpy()).tobytes()
                if not _pattern(g.word).startswith(got, first % 4):
                    intact = _pattern(g.word)[first % 4 :][: len(got)]
                    changed = numpy.flatnonzero(numpy.frombuffer(got, "u1") != numpy.frombuffer(intact, "u1"))
                    reach = int(changed[-1]) + 1 if first else len(got) - int(changed[0])
                    reach += -reach % g.tensor.element_size()
                    name = g.name or names.get(g.tensor.data_ptr())
                    found.append(StrayWrite(reach, past_end, name, g.tensor.dtype, tuple(g.tensor.shape), g.origin))
        return found

    def _suspects(self) -> list[_Guarded]:
        """The tensors whose bands are worth reading: on a GPU, only those that have changed."""
        kept = [g for g in self._guarded if g.raw.untyped_storage().nbytes() == g.raw.shape[0]]  # not regrown
        kept = [g for g in kept if g.name or g.tensor.nbytes <= g.stop - g.start]  # nor resized into its band
        if self.device.type == "cpu" or not kept:
            return kept
        patterns = {
            word: torch.full((_WIDEST_BAND // 4 + 2,), word, dtype=torch.int32, device=self.device).view(torch.uint8)
            for word in (self.bands, self._allocation_bands)
        }
        changed = []
        for g in kept:
            front, back, pattern = g.raw[: g.start], g.raw[g.stop :], patterns[g.word]
            changed.append((front != pattern[: g.start]).any() | (back != pattern[g.stop % 4 :][: len(back)]).any())
        return list(itertools.compress(kept, torch.stack(changed).tolist()))  # one wait for the device, not hundreds


@functools.cache
def why_unguarded(device: str) -> str | None:
    """Why allocations on this device cannot be poisoned and guarded. A vendor's storage may be of its own kind."""
    if kind_of(device) in ("cpu", "cuda"):
        return None
    memory = GuardedMemory(torch.empty(0, device=device).device, NAN, NAN)
    try:
        with memory.watching("forward"):
            fresh = torch.empty(4, device=device)
        problem = "" if fresh.isnan().all() and not memory.stray_writes({}) else "they are not intercepted"
    except RuntimeError as error:
        problem = str(error).partition("\n")[0]
    return f"allocations on {kind_of(device)} cannot be guarded ({problem})" if problem else None


_overrides = itertools.count()


@contextlib.contextmanager
def _first_override() -> Iterator[None]:
    """Hides torch's warning about the first override. Doing so each time would make the kernel's warnings repeat."""
    if next(_overrides):
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def overwrite(target: Tensor, source: Tensor) -> None:
    """Copies `source` into a `target` that may be expanded."""
    distinct = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in target.stride())
    with torch.no_grad():
        target[distinct].copy_(source[distinct])


@functools.cache
def _pattern(word: int) -> bytes:
    return word.to_bytes(4, sys.byteorder, signed=True) * (_WIDEST_BAND // 4 + 2)


def _band(nbytes: int) -> int:
    return min(_WIDEST_BAND, max(2 * _PAGE, nbytes + -nbytes % _PAGE))


def poison_cuda_cache(device: torch.device, word: int, every_stream: bool = False) -> None:
    """Fills the caching allocator's free blocks, for compiled code that allocates without the dispatcher."""
    for segment in torch.cuda.memory_snapshot():
        address = segment["address"]
        is_wanted = not segment["stream"] or (every_stream and not any(segment["segment_pool_id"]))  # not a graph's
        for block in segment["blocks"]:
            if block["state"] == "inactive" and segment["device"] == device.index and is_wanted:
                free: Any = torch._C._construct_storage_from_data_pointer(address, device, block["size"])
                free.fill_(word & 0xFF)
            address += block["size"]
    if every_stream:
        torch.cuda.synchronize(device)

"""Holds CUDA streams back during a pass, so that work which does not wait for them overtakes them.

Every such delay could also happen by chance, so code that orders its streams properly is not affected.
"""

import contextlib
import enum
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from .guarded_memory import NAN, poison_cuda_cache

# About 15 ms in all. It comes in pieces, since one would also run out while the GPU serves another process.
_PIECES, _CYCLES = 50, 6 * 10**5
_LONGER = 10
_MOST_DELAYS = 64  # in one pass


class Timing(enum.Flag):
    """What runs late, and what is made safe to see whether it was to blame."""

    USUAL = 0
    LATE_MAIN = enum.auto()
    LATE_SIDE = enum.auto()
    LATE_COMMUNICATION = enum.auto()
    LONG = enum.auto()  # the delays outlast a slow host, as in a new process's first calls
    KEEP_MEMORY = enum.auto()  # no tensor is freed
    COPY_SENT = enum.auto()  # communication gets copies of what it sends
    IN_ORDER = enum.auto()  # a stream, or a transfer, finishes before the host goes on


class Streams:
    """One worker's. `seen` has the delays that would have affected a pass since it was last cleared."""

    active: ClassVar["Streams | None"] = None  # not per thread: the backward runs in a thread of its own

    def __init__(self) -> None:
        self.timing = self.seen = Timing.USUAL
        self._is_own_switch, self._delays = False, 0
        self._kept: list[object] = []

    @contextlib.contextmanager
    def watching(self, device: torch.device, timing: Timing, inputs: Sequence[Tensor]) -> Iterator[None]:
        """Surrounds a pass. If the main stream is late, it is also late in writing the `inputs`."""
        if device.type != "cuda":
            yield
            return
        _hook_switches()
        self._main = self._current = torch.cuda.current_stream(device)
        self.timing, self._delays, self._kept = timing, 0, []
        if timing:  # or a result that is read too early may be the previous call's, which is right
            poison_cuda_cache(device, NAN, every_stream=True)
        if Timing.LATE_MAIN in timing:
            self._write_late([x.data for x in inputs if x.is_floating_point()])
        Streams.active = self
        try:
            with _KeepResults(self._kept) if Timing.KEEP_MEMORY in timing else contextlib.nullcontext():
                yield
        finally:
            Streams.active, self.timing = None, Timing.USUAL

    @contextlib.contextmanager
    def communicating(self) -> Iterator[None]:
        """Surrounds the call that starts an asynchronous operation, which waits for the stream that it is made on."""
        if Streams.active:
            self.seen |= Timing.LATE_COMMUNICATION
        if Timing.LATE_COMMUNICATION not in self.timing:
            yield
            return
        self._late.wait_stream(torch.cuda.current_stream())
        self._is_own_switch = True
        try:
            with torch.cuda.stream(self._late):
                self._delay()
                yield
        finally:
            self._is_own_switch = False

    def kept(self, x: Tensor) -> Tensor:
        """Returns `x`, and keeps it until the next pass."""
        self._kept.append(x)
        return x

    @functools.cached_property
    def _late(self) -> torch.cuda.Stream:
        return torch.cuda.Stream()

    def switched(self) -> None:
        """Follows a change of the current stream."""
        if self._is_own_switch or torch.cuda.is_current_stream_capturing():
            return
        left, self._current = self._current, torch.cuda.current_stream()
        if self._current == left:
            return
        self.seen |= Timing.LATE_MAIN | Timing.LATE_SIDE
        if Timing.IN_ORDER in self.timing:
            left.synchronize()
        if (Timing.LATE_MAIN if self._current == self._main else Timing.LATE_SIDE) in self.timing:
            self._delay()

    def _write_late(self, inputs: list[Tensor]) -> None:
        copies = [self.kept(x.clone()) for x in inputs]
        for x in inputs:
            x.fill_(torch.nan)
        self._main.synchronize()
        self._delay()
        for x, copy in zip(inputs, copies):
            x.copy_(copy)

    def _delay(self) -> None:
        self._delays += 1
        if self._delays <= _MOST_DELAYS and not torch.cuda.is_current_stream_capturing():
            for _ in range(_PIECES):
                torch.cuda._sleep(_CYCLES * (_LONGER if Timing.LONG in self.timing else 1))


class _KeepResults(TorchDispatchMode):
    """Keeps the memory of every operator's results, so that the allocator hands none out a second time."""

    def __init__(self, kept: list[object]) -> None:
        super().__init__()
        self._kept = kept

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **(kwargs or {}))
        results = result if isinstance(result, tuple | list) else [result]
        self._kept += [x.untyped_storage() for x in results if type(x) is Tensor]
        return result


@functools.cache
def _hook_switches() -> None:
    """Wraps the two ways to change the current stream: `torch.cuda.stream(s)`, and `with s`."""

    def followed(original: Callable[..., Any]) -> Callable[..., Any]:
        def switch(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            if Streams.active:
                Streams.active.switched()
            return result

        return switch

    ways = (torch._C, "_cuda_setStream"), (torch.cuda.Stream, "__enter__"), (torch.cuda.Stream, "__exit__")
    for owner, name in (way for way in ways if hasattr(*way)):
        setattr(owner, name, followed(getattr(owner, name)))

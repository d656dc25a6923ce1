"""Intercepts the operations of every process group in a worker.

It writes each operation into the journal, so that a hang can be explained. On gloo it also holds back the results of
asynchronous operations until `wait()`, so that a missing wait always shows, and stages a device's tensors through the
host, since gloo cannot send them. NCCL gets the kernel's own tensors, and its `wait()` holds the host too.
"""

import contextlib
import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ...worker.state import Worker
from ...worker.streams import Streams, Timing
from .deadlock import ANY_SOURCE
from .journal import NO_ENTRY, Journal
from .layouts import IN_PLACE, in_memory_order, tensors_in
from .operations import METHODS, Recorder
from .works import Deliveries, DeviceWork, HeldWork, SelfMessage

_DELAY_SECONDS = 0.05  # meant to be far longer than a small transfer over loopback takes
_LONGEST_TRANSFER = 1.0  # seconds; one that takes longer may need a call that the kernel has yet to make


class Tracer:
    """Patches `ProcessGroup`'s methods for the rest of the process's life."""

    def __init__(
        self, journal: Journal, worker: Worker, group: dist.ProcessGroup, mesh: DeviceMesh | None = None
    ) -> None:
        self.journal, self.backend = journal, str(dist.get_backend(group))
        self._holds_back, self._delays = True, False
        self._streams, self._device = worker.streams, worker.device
        self._batch: list[tuple[int, object]] = []  # the entries and tokens of the batch that NCCL is being given
        self._connected: set[tuple[Any, ...]] = set()  # the groups and peers of unbatched messages
        self.unwaited: defaultdict[int, list[tuple[Tensor, Any]]] = defaultdict(list)  # of functional collectives
        self._recorder = Recorder(group, mesh, tagged=self.backend == "gloo")
        self._to_self: defaultdict[tuple[str, int], deque[Tensor]] = defaultdict(deque)  # by group and tag
        self._issued: set[object] = set()  # a token for each unfinished operation
        self._all_to_all_single, self._all_reduce = dist.ProcessGroup.alltoall_base, dist.ProcessGroup.allreduce
        for kind, methods in METHODS.items():
            for method in methods:
                if original := getattr(dist.ProcessGroup, method, None):
                    setattr(dist.ProcessGroup, method, self._wrap(kind, original))
        if self.backend != "gloo":
            dist.ProcessGroup._end_coalescing = self._wrap_batch(dist.ProcessGroup._end_coalescing)  # type: ignore[method-assign]

    def reset(self, hold_back: bool, timing: bool) -> None:
        """Starts a request, and chooses how gloo's asynchronous operations behave during it.

        With `hold_back`, results arrive only at `wait()`. Without it, each call sleeps until they have most likely
        arrived, which hides a missing wait. `timing` turns both off.
        """
        self._holds_back, self._delays = hold_back and not timing, not hold_back and not timing
        self.unwaited.clear()
        self._to_self.clear()
        self._issued.clear()
        self._batch.clear()
        self._recorder.reset()

    def end_set_up(self) -> None:
        self._recorder.end_set_up()

    @property
    def in_flight(self) -> bool:
        """Whether an operation of this request has not been seen to finish."""
        return bool(self._issued)

    def _wrap(self, kind: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def issue(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            arguments = (*args, *kwargs.values())
            if self.backend == "gloo" and kind in ("send", "recv") and arguments[1] == group.rank():
                queue = self._to_self[group.group_name, arguments[2]]
                return SelfMessage(queue, arguments[0][0], sending=kind == "send")
            index = self.journal.append(self._recorder.entry(kind, group, arguments))
            self._issued.add(token := object())
            asynchronous = kind in ("recv", ANY_SOURCE) or any(getattr(x, "asyncOp", False) for x in arguments)
            if self.backend != "gloo":
                call = functools.partial(original, group, **kwargs)
                return self._on_device(kind, call, group, args, asynchronous or kind == "send", (index, token))
            if kind in ("send", "recv") and args:
                args = ([x if (view := in_memory_order(x)) is None else view for x in args[0]], *args[1:])
            args, deliveries = _staged(kind, args, hold=asynchronous and self._holds_back)
            if _needs_emulation(kind, args):
                work, deliveries = self._emulate(group, kind, args, deliveries)
            else:
                work = original(group, *args, **kwargs)
            if self._delays and (asynchronous or kind == "send"):
                time.sleep(_DELAY_SECONDS)  # so that the transfer ends before the kernel reads its buffer
            return HeldWork(work, deliveries, self.journal, index, functools.partial(self._issued.discard, token))

        return issue

    def _on_device(
        self,
        kind: str,
        call: Callable[..., Any],
        group: dist.ProcessGroup,
        args: tuple[Any, ...],
        asynchronous: bool,
        issued: tuple[int, object],
    ) -> Any:
        """Starts an operation on NCCL, or on another device's own back end."""
        batched = group in dist.distributed_c10d._world.pg_coalesce_state
        if Timing.COPY_SENT in self._streams.timing and asynchronous and kind not in ("recv", *IN_PLACE):
            place = int(kind != "send")
            args = tuple(_copies(x, self._streams) if at == place else x for at, x in enumerate(args))
        # NCCL connects ranks at their first such operation, and then the call itself waits for them.
        if kind in ("send", "recv") and not batched and (group.group_name, *args[1:2]) not in self._connected:
            self._connected.add((group.group_name, *args[1:2]))
            self.journal.set_waiting(issued[0])
        elif not asynchronous and not batched:  # its wait() comes next in any case
            self.journal.set_waiting(issued[0])
        try:
            with self._streams.communicating() if asynchronous else contextlib.nullcontext():
                work = call(*args)
        finally:
            self.journal.set_waiting(NO_ENTRY)
        if batched:
            self._batch.append(issued)
            return work
        return self._watched(work, [issued])

    def _wrap_batch(self, original: Callable[..., Any]) -> Callable[..., Any]:
        def end(*args: Any, **kwargs: Any) -> Any:
            batch, self._batch = self._batch, []
            work = original(*args, **kwargs)
            return self._watched(work, batch) if batch else work

        return end

    def _watched(self, work: Any, issued: list[tuple[int, object]]) -> Any:
        """Wraps a device's work, which is None where the operation runs on the current stream."""
        deadline = time.monotonic() + _LONGEST_TRANSFER
        if self._delays or Timing.IN_ORDER in self._streams.timing:
            while work and not work.is_completed() and time.monotonic() < deadline:
                time.sleep(0.001)
        held = self._device if (self._holds_back or self._delays) and not self._streams.timing else None
        finished = functools.partial(self._issued.difference_update, [token for _, token in issued])
        return DeviceWork(work, held, self.journal, issued[-1][0], finished)

    def _emulate(
        self, group: dist.ProcessGroup, kind: str, args: tuple[Any, ...], deliveries: Deliveries
    ) -> tuple[Any, Deliveries]:
        """Runs a reduce-scatter of lists as an all-reduce, and an all-to-all or all-gather as `all_to_all_single`."""
        if kind == "reduce_scatter":
            (output,), inputs, options = args[0], tensors_in(args[1]), dist.AllreduceOptions()
            options.reduceOp, whole = args[2].reduceOp, torch.cat([x.detach().flatten() for x in inputs])
            own = whole.split([x.numel() for x in inputs])[group.rank()].view(output.shape)
            return self._all_reduce(group, [whole], options), [(output, own), *deliveries]
        outputs, inputs = tensors_in(args[0]), tensors_in(args[1]) * (group.size() if kind == "all_gather" else 1)
        sizes = [[x.numel() for x in side] for side in (outputs, inputs)]
        arriving = outputs[0].new_empty(sum(sizes[0]))
        work = self._all_to_all_single(group, arriving, torch.cat([x.detach().flatten() for x in inputs]), *sizes)
        parts = [(x, part.view(x.shape)) for x, part in zip(outputs, arriving.split(sizes[0]))]
        return work, parts + deliveries


def _needs_emulation(kind: str, args: tuple[Any, ...]) -> bool:
    """Whether this is an operation on lists of tensors that NCCL takes, and gloo may not."""
    if kind == "reduce_scatter":
        return (
            torch.__version__ < "2.11" and len(args) == 3 and isinstance(args[1], list) and isinstance(args[1][0], list)
        )
    if kind not in ("all_to_all", "all_gather") or len(args) < 2 or not isinstance(args[0], list):
        return False
    return kind == "all_to_all" or (len(tensors_in(args[1])) == 1 and len({x.shape for x in tensors_in(args[0])}) > 1)


def _staged(kind: str, args: tuple[Any, ...], hold: bool) -> tuple[tuple[Any, ...], Deliveries]:
    """Replaces a device's tensors, and results if `hold`, by copies on the host. Also returns what to copy back."""
    targets = [] if kind == "send" else tensors_in(args[:1])
    held = {id(x) for x in targets} if hold else set()

    def substitute(x: Any) -> Any:
        if isinstance(x, list):
            return [substitute(part) for part in x]
        if not isinstance(x, Tensor) or (x.is_cpu and id(x) not in held):
            return x
        return _host_buffer(x) if kind == "recv" and x.nbytes and x.is_contiguous() else x.detach().to("cpu", copy=True)

    staged = tuple(map(substitute, args))
    if held and kind not in IN_PLACE:
        _poison(targets, tensors_in(args[1:]))
    return staged, [pair for pair in zip(targets, tensors_in(staged[:1])) if pair[0] is not pair[1]]


def _host_buffer(x: Tensor) -> Tensor:
    """Allocates a buffer like `x`. `torch.empty` would poison it, and use up a guard that is meant for the kernel."""
    return torch.frombuffer(bytearray(x.nbytes), dtype=x.dtype).view(x.shape)


def _poison(targets: list[Tensor], inputs: list[Tensor]) -> None:
    """Fills receive buffers with NaN, so that a read before `wait()` shows. Skips those that also hold an input."""
    shared = {x.untyped_storage().data_ptr() for x in inputs}
    for target in targets:
        if target.is_floating_point() and target.untyped_storage().data_ptr() not in shared:
            target.data.fill_(torch.nan)


def _copies(x: Any, streams: Streams) -> Any:
    if isinstance(x, list):
        return [_copies(part, streams) for part in x]
    return streams.kept(x.clone()) if isinstance(x, Tensor) else x

"""A watch on every process group of a worker.

It writes each operation into the journal, so that a hang can be explained. On gloo it also holds back the results of
asynchronous operations until `wait()`, so that a missing wait always shows, and stages CUDA tensors through the host,
since gloo cannot send them. NCCL gets every call as it was made.
"""

import functools
import time
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from .deadlock import ANY_SOURCE
from .journal import NOTHING, Journal
from .operations import METHODS, Recorder, tensors_in

_IN_PLACE = ("all_reduce", "broadcast", "reduce")
_AMPLE_SECONDS = 0.05

Deliveries = list[tuple[Tensor, Tensor]]  # the kernel's buffer, and the one that gloo fills in its place


class Watch:
    def __init__(self, journal: Journal, group: dist.ProcessGroup, mesh: DeviceMesh | None = None) -> None:
        self.journal, self.backend = journal, str(dist.get_backend(group))
        self._holds_back, self._dawdles = True, False
        self.unwaited: defaultdict[int, list[tuple[Tensor, Any]]] = defaultdict(list)  # of functional collectives
        self._recorder = Recorder(group, mesh, tagged=self.backend == "gloo")
        self._to_self: defaultdict[tuple[str, int], deque[Tensor]] = defaultdict(deque)  # by group and tag
        self._exchange = dist.ProcessGroup.alltoall_base
        for title, methods in METHODS.items():
            for method in methods:
                if original := getattr(dist.ProcessGroup, method, None):
                    setattr(dist.ProcessGroup, method, self._wrap(title, original))

    def reset(self, hold_back: bool, timing: bool) -> None:
        self._holds_back, self._dawdles = hold_back and not timing, not hold_back and not timing
        self.unwaited.clear()
        self._recorder.reset()

    def _wrap(self, title: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def issue(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            everything = (*args, *kwargs.values())
            if self.backend == "gloo" and title in ("send", "recv") and everything[1] == group.rank():
                queue = self._to_self[group.group_name, everything[2]]
                return _SelfMessage(queue, everything[0][0], sending=title == "send")
            index = self.journal.append(self._recorder.entry(title, group, everything))
            if self.backend != "gloo":
                return original(group, *args, **kwargs)
            asynchronous = title in ("recv", ANY_SOURCE) or any(getattr(x, "asyncOp", False) for x in everything)
            args, deliveries = _staged(title, args, hold=asynchronous and self._holds_back)
            if _is_beyond_gloo(title, args):
                work, deliveries = self._through_exchange(group, title, args, deliveries)
            else:
                work = original(group, *args, **kwargs)
            if self._dawdles and (asynchronous or title == "send"):
                time.sleep(_AMPLE_SECONDS)  # so that it arrives before anyone looks
            return _HeldWork(work, deliveries, self.journal, index)

        return issue

    def _through_exchange(
        self, group: dist.ProcessGroup, title: str, args: tuple[Any, ...], deliveries: Deliveries
    ) -> tuple[Any, Deliveries]:
        """Lists of tensors of different shapes, which NCCL takes, as one all_to_all_single."""
        outputs, inputs = tensors_in(args[0]), tensors_in(args[1]) * (group.size() if title == "all_gather" else 1)
        sizes = [[x.numel() for x in side] for side in (outputs, inputs)]
        arriving = outputs[0].new_empty(sum(sizes[0]))
        work = self._exchange(group, arriving, torch.cat([x.detach().flatten() for x in inputs]), *sizes)
        parts = [(x, part.view(x.shape)) for x, part in zip(outputs, arriving.split(sizes[0]))]
        return work, parts + deliveries


def _is_beyond_gloo(title: str, args: tuple[Any, ...]) -> bool:
    if title not in ("all_to_all", "all_gather") or len(args) < 2 or not isinstance(args[0], list):
        return False
    return title == "all_to_all" or (len(tensors_in(args[1])) == 1 and len({x.shape for x in tensors_in(args[0])}) > 1)


def _staged(title: str, args: tuple[Any, ...], hold: bool) -> tuple[tuple[Any, ...], Deliveries]:
    """The arguments with copies on the host for CUDA tensors, and for results that are held back."""
    targets = [] if title == "send" else tensors_in(args[:1])
    held = {id(x) for x in targets} if hold else set()

    def stand_in(x: Any) -> Any:
        if isinstance(x, list):
            return [stand_in(part) for part in x]
        if not isinstance(x, Tensor) or not (x.is_cuda or id(x) in held):
            return x
        return _blank(x) if title == "recv" and x.nbytes and x.is_contiguous() else x.detach().to("cpu", copy=True)

    staged = tuple(map(stand_in, args))
    if held and title not in _IN_PLACE:
        _spoil(targets, tensors_in(args[1:]))
    return staged, [pair for pair in zip(targets, tensors_in(staged[:1])) if pair[0] is not pair[1]]


def _blank(x: Tensor) -> Tensor:
    """Not from `torch.empty`, where it would be poisoned, and use up one of the guards meant for the kernel."""
    return torch.frombuffer(bytearray(x.nbytes), dtype=x.dtype).view(x.shape)


def _spoil(targets: list[Tensor], inputs: list[Tensor]) -> None:
    """A buffer that is being received into may hold anything. One that also holds the input is left alone."""
    shared = {x.untyped_storage().data_ptr() for x in inputs}
    for target in targets:
        if target.is_floating_point() and target.untyped_storage().data_ptr() not in shared:
            target.data.fill_(torch.nan)


class _HeldWork(dist.Work):
    def __init__(self, work: Any, deliveries: Deliveries, journal: Journal, index: int) -> None:
        super().__init__()
        self._work, self._deliveries, self._journal = work, deliveries, journal
        self._request, self._index, self._done = journal.request, index, False

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if not self._done:
            gives_up = any((*args, *kwargs.values()))  # a wait with a timeout is no deadlock
            self._journal.post(self._index if self._request == self._journal.request and not gives_up else NOTHING)
            try:
                self._work.wait(*args, **kwargs)
            finally:
                self._journal.post(NOTHING)
            self._deliver()
        return True

    def is_completed(self) -> bool:
        return self._done or (self._work.is_completed() and self.wait())

    def get_future(self) -> Any:
        def delivered(future: Any) -> Any:
            self._deliver()
            return future.value()

        return self._work.get_future().then(delivered)

    def _source_rank(self) -> int:
        return int(self._work._source_rank())

    def _deliver(self) -> None:
        for target, arrived in () if self._done else self._deliveries:
            target.data.copy_(arrived)  # through .data, since a real collective does not bump the version either
        self._done = True


class _SelfMessage(dist.Work):
    """A ring of one rank sends to itself, which gloo cannot."""

    def __init__(self, queue: deque[Tensor], tensor: Tensor, sending: bool) -> None:
        super().__init__()
        self._queue, self._target = queue, None if sending else tensor
        if sending:
            queue.append(tensor.detach().clone())

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if self._target is not None:
            if not self._queue:
                raise RuntimeError("this rank waits for a message from itself that it has not sent")
            self._target.data.copy_(self._queue.popleft().view_as(self._target))
            self._target = None
        return True

    def is_completed(self) -> bool:
        return (self._target is None or bool(self._queue)) and self.wait()

"""A watch on every process group of a worker.

It posts what the rank is waiting for, so that a hang can be explained. It holds back the results of asynchronous
operations until `wait()`, so that a missing wait always shows. And it stages CUDA tensors through the host, since
gloo cannot send them and NCCL refuses several ranks on one GPU.
"""

import functools
import mmap
import os
import struct
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# Methods of ProcessGroup, in any supported torch, by the name that users know. The first argument is what they fill.
_METHODS = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": ("allgather", "_allgather_base", "all_gather_single"),
    "reduce_scatter": ("reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    "recv": ("recv", "recv_anysource"),
    **{name: (name,) for name in ("broadcast", "reduce", "gather", "scatter", "barrier", "send")},
}
_IN_PLACE = ("all_reduce", "broadcast", "reduce")
_AMPLE_SECONDS = 0.05
_ENTRY = struct.Struct("qqq?111s")
_TORCH = os.path.dirname(torch.__file__)


@dataclass(frozen=True)
class Status:
    issued: int  # collectives on the group under test, in this request
    waiting: "Waiting"


@dataclass(frozen=True)
class Waiting:
    """What a rank is blocked in; by default, nothing."""

    number: int = 0  # of a collective on the group under test
    peer: int = -1  # of a send or a receive within that group
    on_outsider: bool = False  # a rank outside the group, which runs no kernel, would have to take part
    where: str = ""  # such as "reduce_scatter #3 (ring.py:88)"


class Board:
    """A file that every rank writes its status to, and that the driver can read while they are stuck."""

    def __init__(self, path: str, ranks: int, create: bool = False) -> None:
        with open(path, "w+b" if create else "r+b") as file:
            if create:
                file.truncate(ranks * _ENTRY.size)
            self._memory = mmap.mmap(file.fileno(), 0)

    def post(self, rank: int, status: Status) -> None:
        *facts, where = vars(status.waiting).values()
        _ENTRY.pack_into(self._memory, rank * _ENTRY.size, status.issued, *facts, where.encode())

    def read(self, rank: int) -> Status:
        issued, number, peer, on_outsider, where = _ENTRY.unpack_from(self._memory, rank * _ENTRY.size)
        return Status(issued, Waiting(number, peer, on_outsider, where.rstrip(b"\0").decode(errors="replace")))


class Watch:
    def __init__(self, board: Board, rank: int, group: dist.ProcessGroup) -> None:
        self.board, self.rank, self.group, self.issued = board, rank, group, 0
        self._to_self: defaultdict[tuple[str, int], deque[Tensor]] = defaultdict(deque)  # by group and tag
        for title, methods in _METHODS.items():
            for method in methods:
                if original := getattr(dist.ProcessGroup, method, None):
                    setattr(dist.ProcessGroup, method, self._wrap(title, original))

    def reset(self, hold_back: bool) -> None:
        self.issued, self.hold_back = 0, hold_back
        self.post()

    def post(self, waiting: Waiting | None = None) -> None:
        self.board.post(self.rank, Status(self.issued, waiting or Waiting()))

    def _note(self, title: str, group: dist.ProcessGroup, args: tuple[Any, ...], caller: str) -> Waiting:
        """Counts an operation, and describes the wait for it."""
        beyond = group is dist.group.WORLD and group is not self.group
        suffix = (
            f"{' on the default group' if beyond else '' if group is self.group else ' on another group'} ({caller})"
        )
        if title in ("send", "recv") and len(args) > 2:
            where = f"{title} {'to' if title == 'send' else 'from'} rank {args[1]}{suffix}"
            outsider = beyond and args[1] not in dist.get_process_group_ranks(self.group)
            return Waiting(peer=args[1] if group is self.group else -1, on_outsider=outsider, where=where)
        if title == "recv" or group is not self.group:
            return Waiting(on_outsider=beyond and title != "recv", where=title + suffix)
        self.issued += 1
        self.post()
        return Waiting(number=self.issued, where=f"{title} #{self.issued}{suffix}")

    def _wrap(self, title: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def issue(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if title in ("send", "recv") and len(args) > 2 and args[1] == group.rank():
                return _SelfMessage(self._to_self[group.group_name, args[2]], args[0][0], sending=title == "send")
            waiting = self._note(title, group, args, _caller())
            asynchronous = title == "recv" or any(getattr(x, "asyncOp", False) for x in args[1:])
            targets = [x for x in tree_leaves(args[:1]) if isinstance(x, Tensor) and title != "send"]
            held = {id(x) for x in targets if asynchronous and self.hold_back}
            given = [x for x in tree_leaves(args[1:]) if isinstance(x, Tensor)]
            args = tree_map_only(
                Tensor, lambda x: x.detach().to("cpu", copy=True) if x.is_cuda or id(x) in held else x, args
            )
            deliveries = [pair for pair in zip(targets, tree_leaves(args[:1])) if pair[0] is not pair[1]]
            if held and title not in _IN_PLACE:
                _spoil(targets, given)
            work = _HeldWork(original(group, *args, **kwargs), deliveries, self, waiting)
            if not self.hold_back and (asynchronous or title == "send"):
                time.sleep(_AMPLE_SECONDS)  # so that it arrives before anyone looks
            return work

        return issue


class _HeldWork(dist.Work):
    def __init__(self, work: Any, deliveries: list[tuple[Tensor, Tensor]], watch: Watch, waiting: Waiting):
        super().__init__()
        self._work, self._deliveries, self._watch, self._waiting = work, deliveries, watch, waiting
        self._done = False

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if not self._done:
            self._watch.post(self._waiting)
            self._work.wait(*args, **kwargs)
            self._watch.post()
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


def _spoil(targets: list[Tensor], inputs: list[Tensor]) -> None:
    """A buffer that is being received into may hold anything. One that also holds the input is left alone."""
    shared = {x.untyped_storage().data_ptr() for x in inputs}
    for target in targets:
        if target.is_floating_point() and target.untyped_storage().data_ptr() not in shared:
            target.data.fill_(torch.nan)


def _caller() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"

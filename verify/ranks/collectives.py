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
_AMPLE_SECONDS = 0.05
_ENTRY = struct.Struct("qq112s")
_TORCH = os.path.dirname(torch.__file__)


@dataclass(frozen=True)
class Status:
    issued: int  # collectives on the group under test, in this request
    awaited: int  # the number of the one that the rank is blocked in, if any
    where: str  # such as "reduce_scatter #3 (ring.py:88)" while it is blocked


class Board:
    """A file that every rank writes its status to, and that the driver can read while they are stuck."""

    def __init__(self, path: str, ranks: int, create: bool = False) -> None:
        with open(path, "w+b" if create else "r+b") as file:
            if create:
                file.truncate(ranks * _ENTRY.size)
            self._memory = mmap.mmap(file.fileno(), 0)

    def post(self, rank: int, status: Status) -> None:
        _ENTRY.pack_into(self._memory, rank * _ENTRY.size, status.issued, status.awaited, status.where.encode())

    def read(self, rank: int) -> Status:
        issued, awaited, where = _ENTRY.unpack_from(self._memory, rank * _ENTRY.size)
        return Status(issued, awaited, where.rstrip(b"\0").decode(errors="replace"))


class Watch:
    def __init__(self, board: Board, rank: int, group: dist.ProcessGroup) -> None:
        self.board, self.rank, self.group, self.issued = board, rank, group, 0
        for title, methods in _METHODS.items():
            for method in methods:
                if original := getattr(dist.ProcessGroup, method, None):
                    setattr(dist.ProcessGroup, method, self._wrap(title, original))

    def reset(self, hold_back: bool) -> None:
        self.issued, self.hold_back = 0, hold_back
        self.post()

    def post(self, awaited: int = 0, where: str = "") -> None:
        self.board.post(self.rank, Status(self.issued, awaited, where))

    def _wrap(self, title: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def issue(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            number, label = 0, title
            if title in ("send", "recv"):
                label += f" {'to' if title == 'send' else 'from'} rank {args[1]}" if len(args) > 2 else ""
            elif group is self.group:
                self.issued = number = self.issued + 1
                label += f" #{number}"
                self.post()
            else:
                label += " on the default group" if group is dist.group.WORLD else " on another group"
            asynchronous = title == "recv" or any(getattr(x, "asyncOp", False) for x in args[1:])
            targets = [x for x in tree_leaves(args[:1]) if isinstance(x, Tensor) and title != "send"]
            held = {id(x) for x in targets if asynchronous and self.hold_back}
            args = tree_map_only(
                Tensor, lambda x: x.detach().to("cpu", copy=True) if x.is_cuda or id(x) in held else x, args
            )
            deliveries = [pair for pair in zip(targets, tree_leaves(args[:1])) if pair[0] is not pair[1]]
            work = _HeldWork(original(group, *args, **kwargs), deliveries, self, number, f"{label} ({_caller()})")
            if not self.hold_back and (asynchronous or title == "send"):
                time.sleep(_AMPLE_SECONDS)  # so that it arrives before anyone looks
            return work

        return issue


class _HeldWork(dist.Work):
    def __init__(self, work: Any, deliveries: list[tuple[Tensor, Tensor]], watch: Watch, number: int, where: str):
        super().__init__()
        self._work, self._deliveries, self._watch, self._number, self._where = work, deliveries, watch, number, where
        self._done = False

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if not self._done:
            self._watch.post(self._number, self._where)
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


def _caller() -> str:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_code.co_filename.startswith(_TORCH):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"

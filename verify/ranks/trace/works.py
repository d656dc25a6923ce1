"""What the kernel gets to wait on, in place of a back end's own work."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...accelerator import is_capturing, module_of
from .journal import NO_ENTRY, Journal

Deliveries = list[tuple[Tensor, Tensor]]  # the kernel's buffer, and the one that gloo fills instead


class HeldWork(dist.Work):
    """Wraps a back end's work: `wait()` is noted in the journal, and then fills the kernel's buffers."""

    def __init__(
        self, work: Any, deliveries: Deliveries, journal: Journal, index: int, finished: Callable[[], None]
    ) -> None:
        super().__init__()
        self._work, self._deliveries, self._journal, self._finished = work, deliveries, journal, finished
        self._request, self._index, self._done = journal.request, index, False

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        if not self._done:
            with self._noted(has_timeout=any((*args, *kwargs.values()))):
                self._work.wait(*args, **kwargs)
        return True

    def is_completed(self) -> bool:
        return self._done or (self._work.is_completed() and self.wait())

    @contextlib.contextmanager
    def _noted(self, has_timeout: bool) -> Iterator[None]:
        """Surrounds a wait. One with a timeout is no deadlock."""
        is_open = self._request == self._journal.request and not (has_timeout or self._done)
        self._journal.set_waiting(self._index if is_open else NO_ENTRY)
        try:
            yield
        finally:
            self._journal.set_waiting(NO_ENTRY)
        self._deliver()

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
        self._finished()


class DeviceWork(HeldWork):
    """NCCL's work, or None for an operation on the current stream. Each `wait()` holds the stream that is current then.

    With a device in `held` it holds the host too, so that a deadlock can be proved.
    """

    def __init__(
        self, work: Any, held: torch.device | None, journal: Journal, index: int, finished: Callable[[], None]
    ) -> None:
        super().__init__(work, [], journal, index, finished)
        self._held = held

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        with self._noted(has_timeout=any((*args, *kwargs.values()))):
            if self._work:
                self._work.wait(*args, **kwargs)
            if self._held and not is_capturing(self._held):
                module_of(self._held).current_stream().synchronize()
        return True

    def is_completed(self) -> bool:
        return bool(self._work.is_completed())


class SelfMessage(dist.Work):
    """A send or receive whose peer is the rank itself. A ring of one rank needs that, and gloo cannot do it."""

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

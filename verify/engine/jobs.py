"""Running the cases that are waiting on several sets of workers at once. Their results are taken in order."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from ...fixtures import Case, Space
from ..ranks.executor import Executor
from ..ranks.many_ranks import is_many
from ..ranks.torchrun.world import current_world
from ..settings import cores
from ..worker.device import is_out_of_memory, memory_free

R = TypeVar("R")

_BYTES_PER_PROCESS = 2 * 2**30  # a framework's imports on the host; a context and small cases on a GPU
_JOBS_PER_SPARE = 4
_POLL = 0.5  # seconds; a signal that reaches another thread does not end a wait
_MOST_BY_DEFAULT = 16  # the driver judges them all, and more would only wait for it


def job_count(executor: Executor, space: Space) -> int:
    """As many as were asked for, or else as the cores and the memory allow. A job has a process for each rank."""
    if current_world():
        return 1
    if executor.settings.jobs:
        return executor.settings.jobs
    ranks = max((n for n in space.ranks if not is_many(n)), default=1)
    if (most := min(cores() // ranks, _MOST_BY_DEFAULT)) < 2:
        return 1
    room = min(map(memory_free, {"cpu", executor.device})) // _BYTES_PER_PROCESS
    return max(1, min(most, room // sum(space.ranks) - 1))


class _Cancelled(KeyboardInterrupt):
    """Ends a job's case, and its workers, when the run no longer needs it."""


@dataclass(eq=False)
class Task(Generic[R]):
    """A case that waits for its turn, with the checks that it will get."""

    case: Case
    thorough: bool
    checks: list[str]
    variant: Hashable = None  # equal for cases that are thought to need the same compiled code
    result: R | BaseException | None = None


def _lacked_memory(task: Task[R]) -> bool:
    return isinstance(task.result, BaseException) and is_out_of_memory(task.result)


class Jobs(Generic[R]):
    """Each job is a thread with workers of its own. One thread runs at a time, and gives way while it waits for those.

    So the driver's state needs no other lock. `is_stale` tells a result that depends on what has changed since.
    """

    def __init__(
        self, executor: Executor, count: int, run: Callable[[Task[R]], R], is_stale: Callable[[Task[R], R], bool]
    ) -> None:
        self.tasks: deque[Task[R]] = deque()
        self.shares_variants = False  # a worker can load what another has compiled, so any may take any case
        self._executor, self._count, self._run, self._is_stale = executor, count, run, is_stale
        self._turn = threading.Condition(threading.RLock())  # only its owner can release it
        self._finished = threading.Event()  # set as a task ends
        self._threads: list[threading.Thread] = []
        self._owners: dict[Hashable, int] = {}  # the job that had each variant first
        self._compiled: set[Hashable] = set()
        self._running: list[Task[R]] = []
        self._is_awaited = self._is_closed = self._took_large = False

    def __enter__(self) -> "Jobs[R]":
        self._turn.acquire()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_closed = True
        with self._turn:
            self._turn.notify_all()
        with contextlib.suppress(RuntimeError):  # Ctrl-C may have come while this thread waited for its turn
            self._turn.release()
        try:
            for thread in self._threads:
                thread.join()
        finally:
            self._executor.waiting = contextlib.nullcontext

    def take(self) -> R:
        """Removes the first task, and returns its result. The others go on while the caller waits for workers."""
        first = self.tasks[0]
        if not self._threads and self._count > 1 and len(self.tasks) > 1:
            self._start(first.case)
        self._took_large, is_alone = self._is_large(first.case), False
        self._finish(first)
        while _lacked_memory(first) and not is_alone:
            self._halve()
            is_alone = self._count == 1
            self._finish(first)
        if isinstance(result := self.tasks.popleft().result, BaseException):
            raise result
        return result  # type: ignore[return-value]

    def _finish(self, task: Task[R]) -> None:
        if self._threads:
            return self._wait_while(lambda: task in self._running or self._is_due(task))
        try:
            task.result = self._run(task)
        except Exception as error:
            task.result = error

    def _wait_while(self, is_pending: Callable[[], bool]) -> None:
        self._is_awaited = True
        try:
            self._turn.notify_all()
            while is_pending():
                self._finished.clear()
                with self._giving_way():  # not the condition's wait, which ignores Ctrl-C until it has the turn again
                    self._finished.wait(_POLL)
        finally:
            self._is_awaited = False

    def _halve(self) -> None:
        """Goes on with half of the jobs, on new workers. The tasks that lacked memory are due again."""
        half, self._count = max(1, self._count // 2), 0  # so no job takes another task meanwhile
        self._wait_while(lambda: bool(self._running))
        for task in filter(_lacked_memory, self.tasks):
            task.result = None
        self._count = half
        self._owners.clear()
        self._executor.make_room(self._count)

    def _start(self, case: Case) -> None:
        if not self._executor.has_workers(case):
            self._count = 1
            return
        self._executor.waiting, self._executor.spares = self._giving_way, self._count // _JOBS_PER_SPARE
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None
        self._threads = [threading.Thread(target=self._work, args=(n, gpu), daemon=True) for n in range(self._count)]
        for thread in self._threads:
            thread.start()

    @contextlib.contextmanager
    def _giving_way(self) -> Iterator[None]:
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()
        if self._is_closed:
            raise _Cancelled

    def _work(self, job: int, gpu: int | None) -> None:
        if gpu is not None:
            torch.cuda.set_device(gpu)
        with self._turn:
            while not self._is_closed:
                if task := (self._is_awaited or not self._took_large) and self._choose(job):
                    self._perform(task, job)
                else:
                    with self._executor.lending():
                        self._turn.wait()
            self._executor.restart()

    def _perform(self, task: Task[R], job: int) -> None:
        self._owners.setdefault(task.variant, job)
        if self._executor.declaration.op.policy(task.case).held_alone or task.case.period or is_many(task.case.ranks):
            self._executor.restart(every_job=True)  # their memory is needed
        task.result = None
        self._running.append(task)
        try:
            task.result = self._run(task)
        except BaseException as error:
            task.result = error
        self._running.remove(task)
        self._compiled.add(task.variant)
        self._finished.set()
        self._turn.notify_all()

    def _choose(self, job: int) -> Task[R] | None:
        """The first task that is due and whose variant is not another job's. A large one waits until it is alone."""
        if job >= self._count or any(self._is_large(task.case) for task in self._running):
            return None
        for place, task in enumerate(self.tasks):
            if task in self._running or not self._is_due(task):
                continue
            if is_large := self._is_large(task.case):
                if place or not self._is_awaited:
                    continue
                if self._running:
                    return None
            is_shared = self.shares_variants and task.variant in self._compiled
            if is_shared or self._owners.get(task.variant, job) == job:
                return task
            if is_large:
                return None
        return None

    def _is_due(self, task: Task[R]) -> bool:
        result = task.result
        return result is None or (not isinstance(result, BaseException) and self._is_stale(task, result))

    def _is_large(self, case: Case) -> bool:
        policy = self._executor.declaration.op.policy(case)
        return policy.frees_memory or policy.held_alone or bool(case.period) or is_many(case.ranks)

"""Where a kernel's calls run: in pools of workers, or, on request or of necessity, in this process."""

import contextlib
import dataclasses
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from ...fixtures import Case
from ..errors import CallFailed, DeviceFull, NoDevice, TorchError, Unsupported, UsageError
from ..settings import INTERPRETER, Settings, cores
from ..spec.discovery import Target
from ..worker import torch_state
from ..worker.compilers.events import Compiling, Event, Variant
from ..worker.compilers.watch import Watch
from ..worker.device import release_gpu_memory
from ..worker.guarded_memory import why_unguarded
from ..worker.state import Worker
from ..worker.torch_errors import recognise
from .deadline import Deadline
from .groups import describe_backends
from .kernel_globals import differing, globals_read
from .pool import Meanwhile, Pool, await_killed_workers
from .requests import USUAL, Conditions, Reply, Request, perform
from .server import ServerLost
from .shipping import Shipment, Unshippable
from .torchrun.world import current_world
from .trace.journal import Snapshot
from .transport import decode, encode

_PAUSES = (0.5, 2.0, 5.0)  # a GPU can turn new processes away for a moment, as when many share it
_MOST_SETUPS = 4  # pools that are kept of one rank count, for different params of the set-up
_MAKE_IT_IMPORTABLE = "Define it at the top level of a file that can be imported, and leave isolate on"


class _Key(NamedTuple):
    """What a pool serves."""

    thread: int
    ranks: int
    subgroup: bool
    params: tuple[tuple[str, Any], ...]  # that the set-up names: it runs once in a process


class _Heard(threading.local):
    """What the workers of one thread have told."""

    def __init__(self) -> None:
        self.latest: list[Event] = []  # during the latest request
        self.journals: list[Snapshot] = []  # likewise, by rank
        self.variants: set[Variant] = set()  # since it was last emptied


class Executor:
    """Runs procedures on the ranks of one kernel, and starts workers as they are needed. Each thread has its own."""

    def __init__(self, target: Target, device: str, settings: Settings) -> None:
        self.target, self.device, self.settings = target, device, settings
        self.declaration = target.declaration.interpreted() if settings.interpret else target.declaration
        if reason := why_unguarded(device):
            skipped = {"poison": reason, "guards": reason, **self.declaration.skip}
            self.declaration = dataclasses.replace(self.declaration, skip=skipped)
        self._notes: list[str] = []
        self._backends: dict[tuple[int, bool], str] = {}  # on a GPU, by the ranks and whether they are a subgroup
        self.passes = 0  # forwards and backwards
        self.slowest = 0.0  # seconds that a worker has spent on one request
        self.heard = _Heard()
        self.on_compiling: Callable[[Compiling], None] = lambda event: None
        self.waiting: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self._pools: dict[_Key, Pool] = {}
        self._refused_setups: dict[tuple[int, Any], str] = {}  # the reason, by ranks and params
        self._not_on_subgroups: dict[tuple[int, Any], str] = {}  # likewise
        self.spares = 0  # pools to start ahead, where there are cores for that
        self._spares: dict[tuple[int, bool], list[Pool]] = {}
        self._has_started: set[_Key] = set()
        self._idle: set[int] = set()  # threads whose workers another may take
        self._guard_fronts = True
        self._in_process: Worker | None = None
        self._shipment: Shipment | None = None
        self._import_name = target.import_name
        self._torch_state = torch_state.without(torch_state.current(), "number of threads")  # as the kernel sees it
        self._compares_globals = settings.inherit
        self._variables = INTERPRETER if settings.interpret else {}
        if settings.transport == "nccl" and "cuda" not in device and self.declaration.partition is not None:
            raise UsageError(f"--transport nccl needs a CUDA device, and {target.name} would run on {device}")
        if not settings.isolate:
            self._run_in_this_process("isolate=False was given")

    def __enter__(self) -> "Executor":
        # Threads spin while they wait for each other: beside busy ranks, two judge ten times slower than one.
        self._state_before = torch_state.current()
        torch_state.apply({**torch_state.STANDARD, "number of threads": 1})
        return self

    def __exit__(self, *_: object) -> None:
        torch_state.apply(self._state_before)
        self.restart(every_job=True)

    @property
    def notes(self) -> list[str]:
        return [*self._notes, *filter(None, [describe_backends(self._backends)])]

    def restart(self, case: Case | None = None, every_job: bool = False) -> None:
        """Ends this thread's workers, or only those that would run `case`. New processes remember no earlier call."""
        while every_job and self._spares:
            for spare in self._spares.popitem()[1]:
                spare.close()
        for key in list(self._pools):
            is_meant = every_job or (key == self._key(case) if case else key.thread == threading.get_ident())
            if is_meant and (pool := self._pools.pop(key, None)):  # after a second Ctrl-C, jobs do this meanwhile
                pool.close()
        if every_job:
            await_killed_workers()

    def make_room(self, jobs: int) -> None:
        """Ends all workers, after memory has run out. The run goes on with this many `jobs`."""
        self.spares = 0
        self.restart(every_job=True)
        release_gpu_memory()
        self._note(f"Memory ran out, so the run went on with new workers and {jobs} {'jobs' if jobs > 1 else 'job'}.")

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Meanwhile a thread whose workers have failed may take this one's, which have loaded all that a call needs."""
        self._idle.add(thread := threading.get_ident())
        try:
            yield
        finally:
            self._idle.remove(thread)

    def has_workers(self, case: Case) -> bool:
        """Whether the kernel runs in other processes. Where that is in doubt, it starts some to find out."""
        if self._compares_globals or self._import_name is None:
            self._pool(case)
        return self._in_process is None

    def hear(self, event: Event) -> None:
        if isinstance(event, Compiling):
            return self.on_compiling(event)
        self.heard.latest.append(event)
        if isinstance(event, Variant):
            self.heard.variants.add(event)

    def ask(
        self,
        procedure: Callable[..., Any],
        case: Case,
        arguments: Mapping[str, Any],
        conditions: Conditions = USUAL,
        may_compile: bool = False,
        meanwhile: Meanwhile = None,
    ) -> list[Any]:
        """What `procedure(worker, case, **arguments)` returns on each rank. Raises `CallFailed` or `Unsupported`."""
        policy = self.declaration.op.policy(case)
        request = Request(procedure, case, arguments, cores() if case.period else 1, conditions)
        sharing = 1 if current_world() else max(1, case.ranks / max(8, cores()))  # many ranks take turns on few cores
        if policy.frees_memory:
            release_gpu_memory()
            await_killed_workers()
        try:
            replies = self._replies(request, may_compile, sharing * policy.time_factor, meanwhile)
        except ServerLost as error:
            self._note(f"The run stopped because {error}.")
            raise
        except CallFailed as error:
            if error.torch_error is not TorchError.FIXED_STORAGE or not self._had_guarded_fronts(case):
                raise
            self._guard_fronts = False
            self._note("The kernel resizes its own buffers, so those have a guard band only after their end.")
            self.restart()
            if self._in_process:
                self._in_process.guard_fronts = False
            return self.ask(procedure, case, arguments, conditions, may_compile)
        self.heard.journals = [reply.snapshot for reply in replies if reply.snapshot]
        self.passes += replies[0].passes
        for setting in (name for reply in replies for name in reply.changed_settings):
            self._note(f"The kernel changed torch's {setting} and did not restore it.")
        self._pass_on_notes(replies)
        return [reply.value for reply in replies]

    def _pass_on_notes(self, replies: list[Reply]) -> None:
        for note in sorted({note for reply in replies for note in reply.notes}):
            self._note(note)

    def _had_guarded_fronts(self, case: Case) -> bool:
        """Another thread may have given them up since these workers started."""
        return (self._in_process or self._pools[self._key(case)]).guard_fronts

    def _replies(self, request: Request, may_compile: bool, allowance: float, meanwhile: Meanwhile) -> list[Reply]:
        case, self.heard.latest = request.case, []
        if isinstance(pool := self._set_up_pool(case, allowance), Worker):
            with torch_state.applied(self._torch_state):
                reply = perform(pool, request)
                self._torch_state = torch_state.current()
            if reply.failure and reply.failure.kind == "device_full":
                raise DeviceFull(reply.failure.detail)
            if reply.failure or reply.refusal:
                raise reply.failure or Unsupported(reply.refusal)
            return [decode(encode(reply))]  # on the CPU, as from a worker
        size = case.replace(seed=0, values=(), strides={})
        timeout = (
            self.settings.timeout if size in pool.compiled and not may_compile else self.settings.first_call_timeout
        )
        pool.compiled.add(size)
        limits = request.conditions.time_limit or timeout * allowance, self.settings.first_call_timeout * allowance
        replies = pool.ask(request, Deadline(*limits), meanwhile)
        self.slowest = max(self.slowest, *(reply.seconds for reply in replies))
        return replies

    def _key(self, case: Case) -> _Key:
        params = self.declaration.setup_params(case)
        subgroup = case.subgroup and (case.ranks, params) not in self._not_on_subgroups
        return _Key(threading.get_ident(), case.ranks, subgroup, params)

    def _set_up_pool(self, case: Case, allowance: float) -> Pool | Worker:
        """The case's workers, after their set-up. If that fails on a subgroup, they are the whole world instead."""
        key = self._key(case)
        if reason := self._refused_setups.get(setup := (key.ranks, key.params)):
            raise Unsupported(reason)
        if isinstance(pool := self._pool(case), Pool) and pool.needs_setup:
            for other in [x for x in list(self._pools) if x[:3] == key[:3] and x != key][::-1][_MOST_SETUPS - 1 :]:
                self._pools.pop(other).close()
            try:
                self._pass_on_notes(pool.set_up(case, self.settings.first_call_timeout * allowance))
            except (CallFailed, Unsupported) as error:
                if key.subgroup:
                    self._not_on_subgroups[setup] = error.detail if isinstance(error, CallFailed) else str(error)
                    return self._set_up_pool(case, allowance)
                if isinstance(error, Unsupported):
                    self._refused_setups[setup] = str(error)
                else:
                    error.detail += " (in its setup)"
                raise
        if case.subgroup and not key.subgroup:
            self._note(
                f"Cases for a subgroup ran on a whole world, for the setup's sake: {self._not_on_subgroups[setup]}."
            )
        return pool

    def _pool(self, case: Case) -> Pool | Worker:
        key, pauses = self._key(case), list(_PAUSES)
        if key in self._pools and self._pools[key].closed:
            lent = (key._replace(thread=thread) for thread in self._idle)
            if other := next((x for x in lent if x in self._pools and not self._pools[x].closed), None):
                self._pools[key] = self._pools.pop(other)
        while self._in_process is None and (key not in self._pools or self._pools[key].closed):
            by_name = self._import_name
            try:
                inherited = self._torch_state if self.settings.inherit else None
                self._shipment = self._shipment or Shipment.of(
                    self.target, by_name, inherited, self._variables, self.settings.transport
                )
                self._pools[key] = self._started_pool(key, self._shipment)
                if self.device != "cpu" and (backend := self._pools[key].backend):
                    self._backends[key.ranks, key.subgroup] = backend
                if self._compares_globals:
                    self._compare_globals(self._pools[key], self._shipment)
            except NoDevice as error:
                if not pauses:
                    raise (DeviceFull if recognise(error) is TorchError.OUT_OF_MEMORY else UsageError)(
                        f"the workers of {self.target.name} could not open the GPU: {error}. Each rank is a process, "
                        "so the GPU must have memory to spare and must not be in exclusive mode"
                    ) from error
                time.sleep(pauses.pop(0))
            except Unshippable as error:
                if by_name is None:
                    self._run_in_this_process(f"it could not be sent to a worker ({error})")
                self._shipment = self._import_name = None
        return self._in_process or self._pools[key]

    def _started_pool(self, key: _Key, shipment: Shipment) -> Pool:
        """Once a thread needs new workers a second time, as in shrinking a crash, the next ones start ahead."""
        spares = self._spares.setdefault(shape := (key.ranks, key.subgroup), [])
        wanted = 1 + (self.spares if key in self._has_started else 0)
        while len(spares) < wanted:
            spares.append(Pool(self.declaration, shipment, self.device, *shape, self._guard_fronts, self))
        (pool := spares.pop(0)).await_start()
        self._has_started.add(key)
        return pool

    def _compare_globals(self, pool: Pool, shipment: Shipment) -> None:
        """Gives up the workers if they would verify something other than what the caller has patched together."""
        if changed := differing(globals_read(self.declaration), pool.globals):
            # A value that differs between any two imports, such as a rank or a temporary folder, is no patch.
            alone = dataclasses.replace(self.declaration, partition=None, mesh=None)
            with contextlib.closing(Pool(alone, shipment, self.device, 1, False, self._guard_fronts, self)) as other:
                other.await_start()
                changed = [name for name in changed if other.globals.get(name) == pool.globals[name]]
        self._compares_globals = False
        if changed:
            self.restart()
            self._run_in_this_process(
                f"{changed[0]} has changed since its import, and a worker would not see that",
                "Make the change in the declaration's `context`, or through an environment variable",
            )

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def _run_in_this_process(self, reason: str, remedy: str = _MAKE_IT_IMPORTABLE) -> None:
        if self.declaration.partition is not None:
            raise UsageError(f"{self.target.name} needs a process for each rank, but {reason}. {remedy}")
        if not self._variables.items() <= os.environ.items():
            raise UsageError(f"{self.target.name} needs a process of its own to be interpreted, but {reason}. {remedy}")
        self._note(f"Ran in the calling process, because {reason}. A crash or a hang would have ended the run.")
        device = torch.empty(0, device=self.device).device
        self._in_process = Worker(self.declaration, device)
        self._in_process.watch = Watch(self.hear)

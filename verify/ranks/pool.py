"""The worker processes of one group of ranks, kept between cases."""

import contextlib
import dataclasses
import os
import re
import signal
import sys
import time
import uuid
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any, Protocol, cast

from ...fixtures import Case
from ..errors import COMPILING, BrokenContract, CallFailed, DeviceFull, NoDevice, TorchError, Unsupported
from ..spec.declaration import Declaration
from ..spec.discovery import BUILT_IN
from ..stacks import kernels_frames, places_in_dump
from ..worker.compilers.events import Compiling, Event
from .deadline import Deadline
from .kernel_globals import Globals
from .requests import HARNESS, Reply, Request, only_set_up
from .server import Host, ServerLost, WorkerHandle, ask_hosts, shared_server
from .shipping import Assignment, Shipment, Unshippable
from .torchrun.world import current_world
from .trace.deadlock import Traffic, name_ranks
from .transport import encode, receive, send_to_each

_POLL = 0.1
_GRACE = 0.3  # for the other ranks to report, once one has failed
_GRACE_FOR_A_DEATH = 5.0
_START = 600.0  # to import the kernel's module, which may compile
_STACK_SECONDS = 5.0  # a rank that has been stopped never writes one
_MOST_STACKS = 8
_RUNPY = re.compile(r'(<frozen runpy>|/runpy\.py)"')
# Imported once by the fork server if the driver has them, or each worker would import them again. None touches CUDA.
_PRELOADED = ("kernvet.verify.declare", BUILT_IN, "kernvet.kernels.planted")
Meanwhile = Callable[[], object] | None  # fills a cache while the ranks work
_hosts_of_killed: set[Host] = set()
os.register_at_fork(after_in_child=_hosts_of_killed.clear)


class Client(Protocol):
    """Whoever a pool works for."""

    waiting: Callable[[], contextlib.AbstractContextManager[Any]]  # surrounds each wait for the workers

    def hear(self, event: Event) -> None: ...


class Pool:
    """The workers of one rank count. It closes itself after a failure that may have left a device or a rank unsound."""

    def __init__(
        self,
        declaration: Declaration,
        shipment: Shipment,
        device: str,
        ranks: int,
        subgroup: bool,
        guard_fronts: bool,
        client: Client,
    ) -> None:
        self._client, self.guard_fronts = client, guard_fronts
        if world := current_world():
            world.require(ranks)
        self._file = None if world else os.path.join(shared_server().folder, uuid.uuid4().hex)
        self._everyone: list[WorkerHandle] = []
        self._requests = 0
        self.backend: str | None = None
        self.globals: Globals = {}  # that the kernel reads, as rank 0 imported them
        self.closed = False
        self.compiled: set[Any] = set()  # the sizes that these processes have seen
        self._given_token: str | None = None  # of the inputs that they hold
        self.needs_setup = declaration.setup is not None
        stride = 2 if subgroup else 1
        members = list(range(stride - 1, stride * ranks, stride))
        job = Assignment(
            shipment=shipment,
            device=device,
            rendezvous=self._file or uuid.uuid4().hex,
            launch=world.launch if world else None,
            loopback=world is None or world.loopback,
            world_rank=0,
            world_size=ranks * stride,
            members=members,
            distributed=declaration.partition is not None,
            mesh_shape=declaration.mesh_shape(ranks) if declaration.takes_mesh else None,
            guard_fronts=guard_fronts,
        )
        try:
            for rank in range(job.world_size):
                # Rank r of the group runs on torchrun's rank r, with the idle rank before it, if there is one.
                host = world.host(rank // stride) if world else shared_server()
                if rank == 0 or host is not self._everyone[-1].host:
                    host.request("preload", [name for name in _PRELOADED if name in sys.modules])
                self._everyone.append(worker := host.fork())
                with contextlib.suppress(OSError):  # a dead worker is noticed below
                    worker.connection.send_bytes(encode(job._replace(world_rank=rank)))
        except BaseException:
            self.close()
            raise
        self._members = [self._everyone[rank] for rank in members]

    def await_start(self) -> None:
        """Waits until the workers have loaded the kernel, which they do meanwhile."""
        try:
            replies = self._collect(self._everyone, Deadline(_START))
        except BaseException as error:
            self.close()
            if isinstance(error, CallFailed) and error.kind == "no_device":
                raise NoDevice(str(error)) from error
            if isinstance(error, CallFailed):
                raise Unshippable(error.sentence(before_exception="")) from error
            raise
        self.backend, self.globals = replies[self._everyone.index(self._members[0])].value

    def set_up(self, case: Case, timeout: float) -> list[Reply]:
        """Has every rank of the world run the declaration's set-up. One that does not finish closes the pool."""
        try:
            replies = self._ask(self._everyone, Request(only_set_up, case), Deadline(timeout))
        except (CallFailed, Unsupported):
            self.close()
            raise
        self.needs_setup = False
        return replies

    def ask(self, request: Request, deadline: Deadline, meanwhile: Meanwhile = None) -> list[Reply]:
        """Every rank's reply. Raises `CallFailed` or `Unsupported` unless all are done."""
        return self._ask(self._members, request, deadline, meanwhile)

    def _ask(
        self, workers: list[WorkerHandle], request: Request, deadline: Deadline, meanwhile: Meanwhile = None
    ) -> list[Reply]:
        self._requests += 1
        try:
            send_to_each([worker.connection for worker in workers], self._without_held_inputs(request))
            if meanwhile:
                with contextlib.suppress(Exception):  # whoever needs its result meets the error again
                    meanwhile()
            replies = self._collect(workers, deadline)
        except KeyboardInterrupt:
            self.close()
            raise
        self._given_token = request.conditions.given.token if request.conditions.given else None
        return replies

    def _without_held_inputs(self, request: Request) -> Request:
        """Leaves out the given tensors if the request before brought the same ones."""
        given, held, self._given_token = request.conditions.given, self._given_token, None
        if given is None or given.token != held:
            return request
        conditions = dataclasses.replace(request.conditions, given=dataclasses.replace(given, inputs={}))
        return dataclasses.replace(request, conditions=conditions)

    def close(self) -> None:
        self.closed = True
        workers, self._everyone = self._everyone, []
        for host in dict.fromkeys(worker.host for worker in workers):
            with contextlib.suppress(ServerLost):  # it has taken its workers with it
                host.request("kill", [worker.pid for worker in workers if worker.host is host])
                _hosts_of_killed.add(host)
        for worker in workers:
            worker.connection.close()
        if self._file:
            with contextlib.suppress(OSError):
                os.remove(self._file)

    def _collect(self, workers: list[WorkerHandle], deadline: Deadline) -> list[Reply]:
        replies, stuck = self._await(workers, deadline)
        failures = {rank: reply.failure for rank, reply in replies.items() if reply.failure}
        refusals = {rank: reply.refusal for rank, reply in replies.items() if reply.refusal}
        if full := next((x for x in failures.values() if x.kind == "device_full"), None):
            self.close()
            raise DeviceFull(full.detail)
        if failures:
            failure = min(failures.values(), key=_lost_a_peer)  # a rank that only lost its peer is not the cause
            alike = [
                rank for rank, x in failures.items() if (x.error_type, x.detail) == (failure.error_type, failure.detail)
            ]
            failure.ranks = _named(alike, workers)
        elif refusals and len(refusals) < len(workers):
            why = next(iter(refusals.values()))
            detail = f"the kernel raised Unsupported ({why}), but a refusal must come from every rank"
            failure = BrokenContract("refusal", detail)
            failure.ranks = _named(list(refusals), workers)
        elif len(replies) < len(workers):
            failure = self._hang(workers, replies, None if stuck else deadline)
        elif mismatch := self._traffic(workers, replies).mismatch():
            failure = CallFailed("hang", mismatch)  # gloo let it pass, but the next call may not, nor NCCL
        elif refusals:
            if any(reply.in_flight for reply in replies.values()):
                self.close()  # a ring that refuses after its first send would leave the next call that message
            raise Unsupported(refusals[0])
        else:
            return [replies[rank] for rank in range(len(workers))]
        if not self._is_sound(workers, replies, failure):
            self.close()
        raise failure

    def _is_sound(self, workers: list[WorkerHandle], replies: dict[int, Reply], failure: CallFailed) -> bool:
        """Whether every rank has answered, with its device usable and nothing on its way to another."""
        if len(replies) < len(workers) or failure.kind == "hang":
            return False
        return not any(x.in_flight or (x.failure and x.failure.context_lost) for x in replies.values())

    def _await(self, workers: list[WorkerHandle], deadline: Deadline) -> tuple[dict[int, Reply], bool]:
        """The replies that came in time, and whether it is proved that the others never will."""
        pending = {worker.connection: rank for rank, worker in enumerate(workers)}
        replies: dict[int, Reply] = {}
        before, still = None, 0
        deadline.start()
        while pending:
            with self._client.waiting():
                ready = wait(list(pending), _POLL * (1 + len(workers) // 32))
            ready = ready or wait(list(pending), 0)  # other jobs may have taken a long turn since
            for line in cast(list[Connection], ready):
                try:
                    reply = receive(line)
                except (EOFError, OSError):
                    raise self._crash(workers, replies, pending[line]) from None
                if isinstance(reply, Compiling):
                    deadline.hear(pending[line], reply)
                if not isinstance(reply, Reply):
                    self._client.hear(reply)
                    continue
                replies[pending.pop(line)] = reply
                if reply.failure:
                    deadline.cut_to(_GRACE_FOR_A_DEATH if _lost_a_peer(reply.failure) else _GRACE)
            if ready:
                continue
            if deadline.compiling:  # or a log would be silent for as long as a compile takes
                self._client.hear(Compiling())
            statuses = ask_hosts("statuses", [workers[rank] for rank in pending.values()])
            for (line, rank), status in zip(pending.items(), statuses):
                if status is None and not line.poll():
                    raise self._crash(workers, replies, rank)
            # The journals are read one after another, so they prove something only if they held still meanwhile.
            before, still = statuses, still + 1 if statuses == before else 0
            if still == 1 and len(workers) > 1 and not any(reply.failure for reply in replies.values()):
                traffic = self._traffic(workers, replies)
                unchanged = statuses == ask_hosts("statuses", [workers[rank] for rank in pending.values()])
                if traffic.mismatch() or (unchanged and traffic.deadlocked()):
                    return replies, True
                before = statuses if unchanged else None
            if deadline.has_passed() and None not in statuses:
                break
        return replies, False

    def _traffic(self, workers: list[WorkerHandle], replies: dict[int, Reply]) -> Traffic:
        silent = [rank for rank in range(len(workers)) if rank not in replies]
        snapshots = dict(zip(silent, ask_hosts("snapshots", [workers[rank] for rank in silent])))
        snapshots |= {rank: reply.snapshot for rank, reply in replies.items() if reply.snapshot}
        current = {rank: x for rank, x in snapshots.items() if x.status.request == self._requests}
        current = current if len(workers) == len(self._members) else {}  # journals number ranks within the group
        return Traffic(len(workers), current, set(replies))

    def _crash(self, workers: list[WorkerHandle], replies: dict[int, Reply], rank: int) -> CallFailed:
        mismatch = self._traffic(workers, replies).mismatch()  # gloo aborts on a message that is too long
        (exit_info,) = ask_hosts("end", [workers[rank]])
        failure = CallFailed(
            "crash", f"the process crashed: it {_ending(exit_info.code)}", ranks=_named([rank], workers)
        )
        failure = CallFailed("hang", mismatch) if mismatch else failure
        failure.stack = _own_frames(exit_info.stack)
        failure.places = places_in_dump(failure.stack)
        workers[rank].connection.close()
        self._everyone = [worker for worker in self._everyone if worker is not workers[rank]]
        self.close()
        return failure

    def _hang(self, workers: list[WorkerHandle], replies: dict[int, Reply], deadline: Deadline | None) -> CallFailed:
        traffic = self._traffic(workers, replies)
        silent = {rank: worker for rank, worker in enumerate(workers) if rank not in replies}
        stacks = _stacks(list(silent.values()))
        if deadline and (compiling := [rank for rank in silent if rank in deadline.compiling]):
            message = f"the kernel was still compiling after {deadline.seconds:.3g} s; --compile-timeout allows more"
            stack, ranks = stacks[list(silent).index(compiling[0])], _named(compiling, workers)
            return CallFailed("hang", message, stack, places=places_in_dump(stack), error_type=COMPILING, ranks=ranks)
        message = (
            f"the kernel hung: it did not return within {deadline.seconds:.3g} s"
            if deadline
            else "the ranks are deadlocked"
        )
        if len(workers) == 1:
            return CallFailed("hang", message, stacks[0], places=places_in_dump(stacks[0]))
        alike: dict[str, list[int]] = {}
        for rank, stack in zip(silent, stacks):
            alike.setdefault(stack, []).append(rank)
        shown = sorted(alike.items(), key=lambda item: len(item[1]))[:_MOST_STACKS]
        stack = "\n".join(f"{name_ranks(ranks, len(workers))}:\n{text}" for text, ranks in shown if text)
        places = [place for text, ranks in shown for place in places_in_dump(text, name_ranks(ranks, len(workers)))]
        return CallFailed("hang", traffic.mismatch() or f"{message}: {traffic.describe_ranks()}", stack, places=places)


def await_killed_workers() -> None:
    """Returns once the workers of every closed pool have gone, and their memory is free."""
    while _hosts_of_killed:
        with contextlib.suppress(ServerLost, KeyError):  # after a second Ctrl-C, jobs do this meanwhile
            _hosts_of_killed.pop().request("end", [])


def _stacks(workers: list[WorkerHandle]) -> list[str]:
    ask_hosts("dump_stacks", workers)
    deadline, texts = time.monotonic() + _STACK_SECONDS, [""]
    while time.monotonic() < deadline:
        time.sleep(0.02)
        before, texts = texts, ask_hosts("stacks", workers)
        if all(texts) and texts == before:  # a stack is written a line at a time
            break
    return [_own_frames(text) for text in texts]


def _own_frames(text: str) -> str:
    """What faulthandler wrote of the kernel, without the harness's own frames."""
    return "\n".join(line for line in kernels_frames(text) if HARNESS not in line and not _RUNPY.search(line))


def _ending(code: int) -> str:
    if code >= 0:
        return f"exited with status {code}"
    name = next((x.name for x in signal.Signals if x == -code), f"signal {-code}")
    return f"was killed by {name} (out of memory?)" if code == -signal.SIGKILL else f"was killed by {name}"


def _lost_a_peer(failure: CallFailed) -> bool:
    return failure.torch_error is TorchError.LOST_PEER


def _named(ranks: list[int], workers: list[WorkerHandle]) -> str:
    return name_ranks(ranks, len(workers)) if len(workers) > 1 else ""

"""Running on torchrun's ranks: rank 0 drives, and each of the others lends it a fork server and waits for the verdict.

No kernel runs in a process that torchrun started, so no crash or hang of one makes torchrun end the job.
"""

import contextlib
import dataclasses
import os
import signal
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from ...errors import UsageError
from ..server import (
    Host,
    ServerLost,
    WorkerHandle,
    close_shared_server,
    shared_server,
    signal_when_orphaned,
    start_supervisor,
)
from .channel import LOOPBACK
from .launch import Launch

if TYPE_CHECKING:
    from ...settings import Settings
    from ...spec.declaration import Declaration

_ANSWER_SECONDS = 120
_LAST_WORD_SECONDS = 5
_INTERRUPTED = 128 + signal.SIGINT
_worlds: list["World"] = []


class World:
    """Rank 0's view. From its making until `finish`, every pool of this process runs on torchrun's ranks."""

    def __init__(self, launch: Launch) -> None:
        _attach(launch)
        shared_server()  # it imports torch while this process does
        from .rendezvous import gather, open_store

        self.launch, self.environment, self.lost = launch, dict(os.environ), False
        self._store = open_store(launch, "meeting", hosts=True)
        self.listener, lines = gather(launch, self._store)
        self.loopback = self.listener.host == LOOPBACK
        self._others = {rank: _RemoteServer(self, rank, line) for rank, line in lines.items()}
        _worlds.append(self)

    def host(self, rank: int) -> Host:
        return self._others[rank] if rank else shared_server()

    def require(self, ranks: int) -> None:
        if ranks > (size := self.launch.size):
            raise UsageError(
                f"{ranks} ranks were asked for, but torchrun started {size}. Ask for at most {size}, raise "
                "--nproc-per-node or --nnodes, or run without torchrun, where kernvet starts any number itself"
            )

    def finish(self, status: int) -> int:
        """Tells every rank the exit status. torchrun ends them all once one has failed, so the report comes first."""
        _ignore_signals()
        _worlds.remove(self)
        status = status or _INTERRUPTED * self.lost
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        close_shared_server()
        for server in self._others.values():
            server.finish(status)
        self.listener.close()
        return status


class _RemoteServer:
    def __init__(self, world: World, rank: int, line: Connection) -> None:
        self._world, self._rank, self._line = world, rank, line
        self._lock = threading.RLock()
        self._in_step = True  # False once an answer has gone unread

    def fork(self) -> WorkerHandle:
        with self._lock:
            pid = self.request("fork")
            while (caller := self._world.listener.next(_ANSWER_SECONDS)) and caller[0] != self._rank:
                caller[1].close()
            return WorkerHandle(self, pid, caller[1]) if caller else self._give_up()

    def request(self, verb: str, *arguments: Any) -> Any:
        with self._lock, contextlib.suppress(EOFError, OSError):
            if not self._in_step:
                raise ServerLost(f"torchrun's rank {self._rank} no longer answers")
            self._in_step = False
            self._line.send((verb, *arguments))
            if self._line.poll(_ANSWER_SECONDS):
                answer, self._in_step = self._line.recv(), True
                return answer
        self._give_up()

    def finish(self, status: int) -> None:
        with contextlib.suppress(OSError):
            self._line.send(("finish", status))

    def _give_up(self) -> NoReturn:
        self._world.lost = True
        _ignore_signals()  # torchrun is about to end this rank too, which has a report to write
        raise ServerLost(f"torchrun's rank {self._rank} was ended, or its machine no longer answers")


class Follower:
    """A rank other than 0. Its fork server works for the driver, whatever this process does meanwhile."""

    def __init__(self, launch: Launch) -> None:
        _attach(launch)
        self._rank = launch.rank
        self._process, self._lifeline = start_supervisor(stdout=None)

    def finish(self, interrupted: bool = False) -> int:
        """Waits for the driver's exit status. A signal has most likely reached the driver too, so it gets a moment."""
        with contextlib.suppress(KeyboardInterrupt):
            self._lifeline.poll(0 if interrupted else None)
        _ignore_signals()
        try:
            status = self._lifeline.recv() if self._lifeline.poll(_LAST_WORD_SECONDS) else _INTERRUPTED
        except (EOFError, OSError):
            status = "its fork server was killed, or failed with the error above"
        self._lifeline.close()
        self._process.terminate()
        self._process.wait()
        if isinstance(status, str):
            print(f"kernvet: rank {self._rank} stops: {status}", file=sys.stderr)
            return 2
        return int(status)


def current_world() -> World | None:
    return _worlds[0] if _worlds else None


def fit_ranks(settings: "Settings", declaration: "Declaration") -> "Settings":
    """Under torchrun, the default rank counts are the usual ones that fit into its world, and the world's size."""
    if (world := current_world()) is None or declaration.partition is None:
        return settings
    if settings.ranks:
        world.require(max(settings.ranks))
        return settings
    size = world.launch.size
    return dataclasses.replace(settings, ranks=(*(n for n in declaration.space().ranks if n < size), size))


def run_command(launch: Launch, command: Callable[[], object]) -> int:
    """Runs it on rank 0 alone, and returns its exit status on every rank."""
    if launch.rank:
        return Follower(launch).finish()
    try:
        world = World(launch)
    except UsageError as error:
        print(f"kernvet: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return _INTERRUPTED
    status = 0
    try:
        command()
    except SystemExit as stop:
        status = stop.code if isinstance(stop.code, int) else int(stop.code is not None)
    except KeyboardInterrupt:
        status = _INTERRUPTED
    except Exception as error:
        sys.excepthook(type(error), error, error.__traceback__)
        status = 1
    return world.finish(status)


def _attach(launch: Launch) -> None:
    launch.claim()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # torchrun passes on what it gets
        signal.signal(number, signal.default_int_handler)
    signal_when_orphaned(signal.SIGTERM)


def _ignore_signals() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)

"""Runs kernels on torchrun's ranks. Rank 0 is the driver; each other rank runs a fork server for it, and waits.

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

_REPLY_SECONDS = 120  # for another rank's fork server to reply
_STATUS_SECONDS = 5  # for the driver's exit status to arrive, after a signal
_INTERRUPTED = 128 + signal.SIGINT
_worlds: list["World"] = []


class World:
    """torchrun's ranks, as rank 0 sees them. Until `finish`, every pool of this process runs on them."""

    def __init__(self, launch: Launch) -> None:
        _attach(launch)
        shared_server()  # started first, so that both processes import torch at the same time
        from .rendezvous import gather, open_store

        self.launch, self.environment, self.lost = launch, dict(os.environ), False
        self._store = open_store(launch, "meeting", hosts=True)
        self.listener, connections = gather(launch, self._store)
        self.loopback = self.listener.host == LOOPBACK
        self._others = {rank: _RemoteServer(self, rank, connection) for rank, connection in connections.items()}
        _worlds.append(self)

    def host(self, rank: int) -> Host:
        """Returns the fork server of one of torchrun's ranks."""
        return self._others[rank] if rank else shared_server()

    def require(self, ranks: int) -> None:
        """Raises `UsageError` if torchrun started fewer ranks than this."""
        if ranks > (size := self.launch.size):
            raise UsageError(
                f"{ranks} ranks were asked for, but torchrun started {size}. Ask for at most {size}, raise "
                "--nproc-per-node or --nnodes, or run without torchrun, where kernvet starts any number itself"
            )

    def resume(self, goes_on: bool) -> None:
        """Ends every other rank's `await_kernels`, which returns `goes_on`."""
        for server in self._others.values():
            with contextlib.suppress(ServerLost):  # `finish` reports it
                server.request("resume", goes_on)

    def finish(self, status: int) -> int:
        """Sends every rank the exit status, and returns it.

        Output is flushed first, because torchrun ends all ranks as soon as one has failed.
        """
        _ignore_signals()
        _worlds.remove(self)
        status = status or (_INTERRUPTED if self.lost else 0)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError):
                stream.flush()
        close_shared_server()
        for server in self._others.values():
            server.finish(status)
        self.listener.close()
        return status


class _RemoteServer:
    """The driver's handle on another rank's fork server."""

    def __init__(self, world: World, rank: int, connection: Connection) -> None:
        self._world, self._rank, self._connection = world, rank, connection
        self._lock = threading.RLock()
        self._in_sync = True  # False once an answer has gone unread

    def fork(self) -> WorkerHandle:
        with self._lock:
            pid = self.request("fork")
            while (accepted := self._world.listener.next(_REPLY_SECONDS)) and accepted[0] != self._rank:
                accepted[1].close()
            return WorkerHandle(self, pid, accepted[1]) if accepted else self._give_up()

    def request(self, verb: str, *arguments: Any) -> Any:
        with self._lock, contextlib.suppress(EOFError, OSError):
            if not self._in_sync:
                raise ServerLost(f"torchrun's rank {self._rank} no longer answers")
            self._in_sync = False
            self._connection.send((verb, *arguments))
            if self._connection.poll(_REPLY_SECONDS):
                answer, self._in_sync = self._connection.recv(), True
                return answer
        self._give_up()

    def finish(self, status: int) -> None:
        with contextlib.suppress(OSError):
            self._connection.send(("finish", status))

    def _give_up(self) -> NoReturn:
        """Marks the run as interrupted, and raises `ServerLost`."""
        self._world.lost = True
        _ignore_signals()  # torchrun is about to end this rank too, which has a report to write
        raise ServerLost(f"torchrun's rank {self._rank} was ended, or its machine no longer answers")


class Follower:
    """A rank other than 0. It starts a fork server, which serves the driver whatever this process does meanwhile."""

    def __init__(self, launch: Launch) -> None:
        _attach(launch)
        self._rank = launch.rank
        self._process, self._to_supervisor = start_supervisor(stdout=None)
        self._status: int | str | None = None  # the driver's, or the reason why there is none

    def await_kernels(self) -> bool:
        """Waits until the driver is done with the kernels, and returns whether it goes on to other work."""
        return self._receive(None)

    def _receive(self, timeout: float | None) -> bool:
        """Reads a message of the fork server's: a status, which is kept, or whether the driver goes on."""
        try:
            message = self._to_supervisor.recv() if self._to_supervisor.poll(timeout) else _INTERRUPTED
        except (EOFError, OSError):
            message = "its fork server was killed, or failed with the error above"
        if isinstance(message, tuple):
            return bool(message[1])
        self._status = message
        return False

    def finish(self, interrupted: bool = False) -> int:
        """Waits for the driver's exit status, and returns it.

        After a signal it waits only briefly: the driver has most likely had the signal too, and is about to end.
        """
        with contextlib.suppress(KeyboardInterrupt):
            while self._status is None and not interrupted:
                self._receive(None)
        _ignore_signals()
        while (status := self._status) is None:
            self._receive(_STATUS_SECONDS)
        self._to_supervisor.close()
        self._process.terminate()
        self._process.wait()
        if isinstance(status, str):
            print(f"kernvet: rank {self._rank} stops: {status}", file=sys.stderr)
            return 2
        return int(status)


def current_world() -> World | None:
    """Returns the `World` on torchrun's rank 0, and None anywhere else."""
    return _worlds[0] if _worlds else None


def fit_ranks(settings: "Settings", declaration: "Declaration") -> "Settings":
    """Fits the rank counts to torchrun's world: by default, the usual ones below its size, and its size."""
    if (world := current_world()) is None or declaration.partition is None:
        return settings
    if settings.ranks:
        world.require(max(settings.ranks))
        return settings
    size = world.launch.size
    return dataclasses.replace(settings, ranks=(*(n for n in declaration.space().ranks if n < size), size))


def run_command(launch: Launch, command: Callable[[], object]) -> int:
    """Runs `command` on rank 0 alone, and returns its exit status on every rank."""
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
    """Claims the rank, and turns torchrun's signals, or its death, into `KeyboardInterrupt`."""
    launch.claim()
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):  # torchrun passes on what it gets
        signal.signal(number, signal.default_int_handler)
    signal_when_orphaned(signal.SIGTERM)


def _ignore_signals() -> None:
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)

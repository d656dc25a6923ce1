"""The driver's handles on fork servers (`supervisor.py`) and on their workers."""

import atexit
import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from typing import Any, NamedTuple, Protocol

# By default glibc would hand every freed tensor back to the system, and each call would fault it in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}
_PR_SET_PDEATHSIG = 1


class ServerLost(KeyboardInterrupt):
    """A fork server has gone. No kernel is to blame, so the run ends as after Ctrl-C, with a report so far."""


class ExitInfo(NamedTuple):
    code: int  # the exit status, or minus the number of the signal that ended the worker
    stack: str


class Host(Protocol):
    """A fork server, on this machine or on another of torchrun's ranks."""

    def fork(self) -> "WorkerHandle": ...

    def request(self, verb: str, *arguments: Any) -> Any:
        """Calls the method `verb` of the server's `Supervisor`, and returns its result."""


class WorkerHandle(NamedTuple):
    """The driver's handle on one worker process."""

    host: Host
    pid: int
    connection: Connection


def ask_hosts(verb: str, workers: Sequence[WorkerHandle]) -> list[Any]:
    """Calls a `Supervisor` method with the workers' pids, once for each host, and returns a result for each worker."""
    answers: dict[WorkerHandle, Any] = {}
    for host in dict.fromkeys(worker.host for worker in workers):
        own = [worker for worker in workers if worker.host is host]
        answers.update(zip(own, host.request(verb, [worker.pid for worker in own])))
    return [answers[worker] for worker in workers]


def start_supervisor(*arguments: str, stdout: int | None) -> tuple[subprocess.Popen[bytes], Connection]:
    """Starts a fork server, and returns its process and the connection to it."""
    ours, theirs = socket.socketpair()
    with theirs:
        options = ["-P"] if sys.version_info >= (3, 11) else []
        options += ["-O"] if sys.flags.optimize else []
        process = subprocess.Popen(
            [sys.executable, *options, "-m", f"{__package__}.supervisor", str(theirs.fileno()), *arguments],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            env=os.environ | {"OPENBLAS_NUM_THREADS": "1", **_KEEP_FREED_MEMORY},
            start_new_session=True,  # Ctrl-C is for the driver, which still has a report to write
        )
    return process, Connection(ours.detach())


class Server:
    """This process's own fork server. It ends its workers and removes `folder` when the driver ends, for any reason."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.folder = tempfile.mkdtemp(prefix="kernvet-")
        self._lock = threading.Lock()
        self._process, self._connection = start_supervisor(self.folder, stdout=subprocess.DEVNULL)
        atexit.register(self.close)

    @property
    def alive(self) -> bool:
        return self.owner == os.getpid() and not self._connection.closed and self._process.poll() is None

    def fork(self) -> WorkerHandle:
        """Starts a worker, which prints to this process's current stdout and stderr."""
        ours, theirs = socket.socketpair()
        with ours, theirs:
            return WorkerHandle(
                self, self.request("fork", descriptors=[theirs.fileno(), 1, 2]), Connection(ours.detach())
            )

    def request(self, verb: str, *arguments: Any, descriptors: Sequence[int] = ()) -> Any:
        """Calls a method of the `Supervisor`, and passes it `descriptors`. Any failure closes the server."""
        with self._lock:
            try:
                self._connection.send((verb, *arguments))
                for descriptor in descriptors:
                    send_handle(self._connection, descriptor, self._process.pid)
                return self._connection.recv()
            except (EOFError, OSError) as error:
                self.close()
                raise ServerLost("kernvet's fork server was killed, or failed with the error above") from error
            except BaseException:
                self.close()  # an answer may still be on its way, and would be taken for the next one
                raise

    def close(self) -> None:
        if self.owner == os.getpid() and not self._connection.closed:
            self._connection.close()
            self._process.terminate()
            self._process.wait()
            shutil.rmtree(self.folder, ignore_errors=True)


_shared: list[Server] = []


def shared_server() -> Server:
    """Returns the fork server that all pools of this process share, and starts one if none is alive."""
    if not _shared or not _shared[0].alive:
        close_shared_server()
        _shared[:] = [Server()]
    return _shared[0]


@contextlib.contextmanager
def loading_kernels() -> Iterator[None]:
    """Closes the fork server if a kernel's file sets an environment variable, which torch may read on import."""
    before = dict(os.environ)
    yield
    if os.environ != before:
        close_shared_server()


def close_shared_server() -> None:
    while _shared:
        _shared.pop().close()


def signal_when_orphaned(number: signal.Signals) -> None:
    """Has Linux send this process the signal when its parent ends, even by SIGKILL."""
    with contextlib.suppress(AttributeError):
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number))

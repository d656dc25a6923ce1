"""A process that has imported torch once and forks workers from that state in milliseconds.

multiprocessing's own fork server runs the user's main script again in every child, and so would start a `check`
inside each worker of a script that has no main guard.
"""

import atexit
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle

# glibc would hand every freed tensor back to the system, and each call would fault its pages in again.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**25), "MALLOC_TRIM_THRESHOLD_": str(2**28)}


class Server:
    """The driver's handle. The server ends its workers and removes `folder` when the driver goes, however it goes."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self.folder = tempfile.mkdtemp(prefix="kernvet-")
        self._lock = threading.Lock()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    *["-O"] * bool(sys.flags.optimize),
                    "-m",
                    __name__,
                    str(theirs.fileno()),
                    self.folder,
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", **_KEEP_FREED_MEMORY},
                start_new_session=True,  # Ctrl-C is for the driver, which still has a report to write
            )
        self._connection = Connection(ours.detach())
        atexit.register(self.close)

    @property
    def alive(self) -> bool:
        return self.owner == os.getpid() and not self._connection.closed and self._process.poll() is None

    def fork(self) -> tuple[int, Connection]:
        """A new worker's process id and the line to it. It prints wherever this process now does."""
        ours, theirs = socket.socketpair()
        with theirs:
            return self._request(None, [theirs.fileno(), 1, 2]), Connection(ours.detach())

    def end(self, pid: int) -> int:
        """Kills the worker with all that it started, and returns its exit code: minus the signal, if one ended it."""
        return self._request(pid, []) if self.alive else -signal.SIGKILL

    def _request(self, pid: int | None, descriptors: list[int]) -> int:
        with self._lock:
            try:
                self._connection.send(pid)
                for descriptor in descriptors:
                    send_handle(self._connection, descriptor, self._process.pid)
                return int(self._connection.recv())
            except (EOFError, OSError) as error:
                self.close()
                raise RuntimeError("kernvet's fork server has ended; its error output is above") from error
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
    if not _shared or not _shared[0].alive:
        _shared[:] = [Server()]
    return _shared[0]


def _end(pid: int) -> int:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def _serve(connection: Connection, folder: str) -> None:
    workers: set[int] = set()
    try:
        # Nothing imported here may touch CUDA, or no forked worker could use it.
        from .worker import main

        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        while True:
            if (pid := connection.recv()) is not None:
                workers.discard(pid)
                connection.send(_end(pid))
                continue
            descriptors = [recv_handle(connection) for _ in range(3)]
            if (pid := os.fork()) == 0:
                try:
                    signal.signal(signal.SIGTERM, signal.SIG_DFL)
                    connection.close()
                    os.dup2(descriptors[1], 1)
                    os.dup2(descriptors[2], 2)
                    main(Connection(descriptors[0]))
                finally:
                    os._exit(1)
            workers.add(pid)
            os.setpgid(pid, pid)
            for descriptor in descriptors:
                os.close(descriptor)
            connection.send(pid)
    except (EOFError, OSError):
        pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        for pid in workers:
            _end(pid)
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])), sys.argv[2])
    os._exit(0)  # unloading torch takes half a second that the driver would wait for

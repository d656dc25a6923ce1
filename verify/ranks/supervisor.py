"""The fork server: a process that has imported torch once, and forks, watches and ends the workers of one machine.

multiprocessing's own fork server runs the user's main script again in every child, and so would start a `check`
inside each worker of a script that has no main guard.
"""

import contextlib
import gc
import importlib
import os
import shutil
import signal
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.reduction import recv_handle

from ..errors import UsageError
from ..stacks import STACK_SIGNAL
from .build_locks import BuildLocks
from .server import ExitInfo, signal_when_orphaned
from .torchrun.launch import Launch
from .trace.journal import Journal, Snapshot, Status


class _Child:
    """A worker's journal, stack dumps and list of locks. None has a name, so none can be left behind."""

    def __init__(self) -> None:
        self.journal, self.stacks = Journal(), tempfile.TemporaryFile()  # noqa: SIM115
        self.locks = BuildLocks()
        self.code: int | None = None

    def close(self) -> None:
        self.journal.close()
        self.stacks.close()
        self.locks.close()


class Supervisor:
    """Serves the driver, which calls its public methods. It ends its workers once the driver or its parent has gone.

    The driver is the parent, unless `connect` is given: that opens a connection to a driver on torchrun's rank 0.
    """

    def __init__(self, to_parent: Connection, connect: Callable[[], Connection] | None) -> None:
        # Nothing imported here may touch CUDA, or no forked worker could use it.
        import torch

        from .worker_loop import main

        torch.set_num_threads(1)  # once an import has started OpenMP's threads, a forked worker would wait for them
        gc.freeze()  # or each worker's first collection would copy every page of torch's objects
        self._main, self._to_parent, self._connect = main, to_parent, connect
        self._control = connect() if connect else to_parent
        self._children: dict[int, _Child] = {}
        self._killed: set[int] = set()  # those of them that nobody waits for

    def serve(self) -> int | None:
        """Answers requests until the run ends. Returns its exit status, if the driver sends one."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            while wait({self._control, self._to_parent}) == [self._control]:
                verb, *arguments = self._control.recv()
                if verb == "finish":
                    return int(arguments[0])
                self._remove_killed(os.WNOHANG)
                answer = getattr(self, verb)(*arguments)
                with contextlib.suppress(OSError):  # the driver may have gone, and left a "finish" to be read
                    self._control.send(answer)
        except (EOFError, OSError):
            pass
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self.end(list(self._children))
        return None

    def preload(self, modules: list[str]) -> None:
        """Imports modules once, so that each worker need not. Only for kernvet's own, which leave CUDA alone."""
        for name in modules:
            with contextlib.suppress(Exception):  # the worker gets the same error, and reports it
                importlib.import_module(name)
        gc.freeze()

    def resume(self, goes_on: bool) -> None:
        """Tells the rank that started this server that the driver is done with the kernels."""
        self._to_parent.send(("resume", goes_on))

    def fork(self) -> int:
        """Forks a worker in a process group of its own, connected to the driver, and returns its pid."""
        if self._connect:
            connection, outputs = self._connect(), []
        else:
            connection, outputs = Connection(recv_handle(self._control)), [recv_handle(self._control) for _ in range(2)]
        child, parent = _Child(), os.getpid()
        if (pid := os.fork()) == 0:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal_when_orphaned(signal.SIGKILL)
                self._control.close()
                self._to_parent.close()
                for sibling in self._children.values():
                    sibling.close()
                for target, descriptor in enumerate(outputs, 1):
                    os.dup2(descriptor, target)
                child.locks.watch()
                if os.getppid() == parent:
                    self._main(connection, child.journal, child.stacks.fileno())
            finally:
                os._exit(1)
        self._children[pid] = child
        os.setpgid(pid, pid)
        connection.close()
        for descriptor in outputs:
            os.close(descriptor)
        return pid

    def statuses(self, pids: list[int]) -> list[Status | None]:
        """Returns the header of each worker's journal, or None for a worker that has died.

        The driver cannot tell that from the connection, which a process that the worker started may keep open.
        """
        return [self._children[pid].journal.status() if self._reap(pid, os.WNOHANG) is None else None for pid in pids]

    def snapshots(self, pids: list[int]) -> list[Snapshot]:
        return [self._children[pid].journal.snapshot() for pid in pids]

    def dump_stacks(self, pids: list[int]) -> list[str]:
        """Signals each live worker to dump its stack, and returns what has been written so far."""
        for pid in pids:
            if self._children[pid].code is None:
                os.kill(pid, STACK_SIGNAL)
        return self.stacks(pids)

    def stacks(self, pids: list[int]) -> list[str]:
        return [os.pread(self._children[pid].stacks.fileno(), 2**20, 0).decode(errors="replace") for pid in pids]

    def kill(self, pids: list[int]) -> None:
        """Kills the workers and the processes that they started. It does not wait: freeing a GPU takes a while."""
        for pid in pids:
            if self._children[pid].code is None:
                _kill_group(pid)
        self._killed.update(pids)

    def end(self, pids: list[int]) -> list[ExitInfo]:
        """Kills the workers, waits for them and for all that were killed before, and returns how these ones ended."""
        self.kill(pids)
        codes = [self._reap(pid, 0) or 0 for pid in pids]
        exit_info = list(map(ExitInfo, codes, self.stacks(pids)))
        self._remove_killed(0)
        return exit_info

    def _remove_killed(self, options: int) -> None:
        for pid in [pid for pid in self._killed if self._reap(pid, options) is not None]:
            self._killed.remove(pid)
            self._children[pid].locks.remove_held()
            self._children.pop(pid).close()

    def _reap(self, pid: int, options: int) -> int | None:
        """Returns a worker's exit code if it has ended, and then kills the rest of its process group."""
        child = self._children[pid]
        if child.code is None and (ended := os.waitpid(pid, options))[0]:
            child.code = os.waitstatus_to_exitcode(ended[1])
            _kill_group(pid)
        return child.code


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _serve_remote_driver(to_parent: Connection) -> None:
    """Serves torchrun's rank 0, then sends the parent the run's exit status, or the reason why there is none."""
    signal_when_orphaned(signal.SIGTERM)
    from .torchrun.rendezvous import find_driver

    try:
        status: int | str | None = Supervisor(to_parent, find_driver(Launch.read())).serve()
    except (UsageError, OSError, EOFError, RuntimeError) as error:
        status = f"it could not reach rank 0: {error}"
    with contextlib.suppress(OSError):
        to_parent.send("rank 0 ended without a report" if status is None else status)


if __name__ == "__main__":
    try:
        if sys.argv[2:]:
            Supervisor(Connection(int(sys.argv[1])), None).serve()
        else:
            _serve_remote_driver(Connection(int(sys.argv[1])))
    finally:
        for folder in sys.argv[2:]:
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # unloading torch takes half a second that the driver would wait for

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
from .server import ExitInfo, signal_when_orphaned
from .torchrun.launch import Launch
from .trace.journal import Journal, Page, Status


class _Child:
    """Its journal and its stacks have no name in the file system, so they cannot be left behind."""

    def __init__(self) -> None:
        self.journal, self.stacks = Journal(), tempfile.TemporaryFile()  # noqa: SIM115
        self.code: int | None = None

    def close(self) -> None:
        self.journal.close()
        self.stacks.close()


class Supervisor:
    """The driver calls its public methods through `control`. It ends its workers when that or `lifeline` closes.

    Both are the line to its parent, unless the driver is another of torchrun's ranks, which `dial` calls.
    """

    def __init__(self, lifeline: Connection, dial: Callable[[], Connection] | None) -> None:
        # Nothing imported here may touch CUDA, or no forked worker could use it.
        from .worker_loop import main

        gc.freeze()  # or each worker's first collection would copy every page of torch's objects
        self._main, self._lifeline, self._dial = main, lifeline, dial
        self._control = dial() if dial else lifeline
        self._children: dict[int, _Child] = {}

    def serve(self) -> int | None:
        """Returns the run's exit status, if the driver sends one."""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        try:
            while wait({self._control, self._lifeline}) == [self._control]:
                verb, *arguments = self._control.recv()
                if verb == "finish":
                    return int(arguments[0])
                answer = getattr(self, verb)(*arguments)
                with contextlib.suppress(OSError):  # its last word may still be waiting to be read
                    self._control.send(answer)
        except (EOFError, OSError):
            pass
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            self.end(list(self._children))
        return None

    def preload(self, modules: list[str]) -> None:
        """For kernvet's own modules, which are known to leave CUDA alone. Each worker would import them again."""
        for name in modules:
            with contextlib.suppress(Exception):  # the worker meets it too, and reports it
                importlib.import_module(name)
        gc.freeze()

    def fork(self) -> int:
        if self._dial:
            line, outputs = self._dial(), []
        else:
            line, outputs = Connection(recv_handle(self._control)), [recv_handle(self._control) for _ in range(2)]
        child, parent = _Child(), os.getpid()
        if (pid := os.fork()) == 0:
            try:
                signal.signal(signal.SIGTERM, signal.SIG_DFL)
                signal_when_orphaned(signal.SIGKILL)
                self._control.close()
                self._lifeline.close()
                for sibling in self._children.values():
                    sibling.close()
                for target, descriptor in enumerate(outputs, 1):
                    os.dup2(descriptor, target)
                if os.getppid() == parent:
                    self._main(line, child.journal, child.stacks.fileno())
            finally:
                os._exit(1)
        self._children[pid] = child
        os.setpgid(pid, pid)
        line.close()
        for descriptor in outputs:
            os.close(descriptor)
        return pid

    def statuses(self, pids: list[int]) -> list[Status | None]:
        """None for a worker that has died. Its line may outlive it, in a process that it started."""
        return [self._children[pid].journal.status() if self._reap(pid, os.WNOHANG) is None else None for pid in pids]

    def pages(self, pids: list[int]) -> list[Page]:
        return [self._children[pid].journal.page() for pid in pids]

    def demand_stacks(self, pids: list[int]) -> list[str]:
        for pid in pids:
            if self._children[pid].code is None:
                os.kill(pid, signal.SIGUSR1)
        return self.stacks(pids)

    def stacks(self, pids: list[int]) -> list[str]:
        return [os.pread(self._children[pid].stacks.fileno(), 2**20, 0).decode(errors="replace") for pid in pids]

    def end(self, pids: list[int]) -> list[ExitInfo]:
        """Kills the workers with all that they started."""
        for pid in pids:
            if self._children[pid].code is None:
                _kill_group(pid)
        codes = [self._reap(pid, 0) or 0 for pid in pids]
        exit_info = list(map(ExitInfo, codes, self.stacks(pids)))
        for pid in pids:
            self._children.pop(pid).close()
        return exit_info

    def _reap(self, pid: int, options: int) -> int | None:
        child = self._children[pid]
        if child.code is None and (ended := os.waitpid(pid, options))[0]:
            child.code = os.waitstatus_to_exitcode(ended[1])
            _kill_group(pid)
        return child.code


def _kill_group(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, signal.SIGKILL)


def _follow(lifeline: Connection) -> None:
    """Serves torchrun's rank 0, and tells the parent how the run ended: by a status, or a reason for having none."""
    signal_when_orphaned(signal.SIGTERM)
    from .torchrun.rendezvous import find_driver

    try:
        status: int | str | None = Supervisor(lifeline, find_driver(Launch.read())).serve()
    except (UsageError, OSError, EOFError, RuntimeError) as error:
        status = f"it could not reach rank 0: {error}"
    with contextlib.suppress(OSError):
        lifeline.send("rank 0 ended without a report" if status is None else status)


if __name__ == "__main__":
    try:
        if sys.argv[2:]:
            Supervisor(Connection(int(sys.argv[1])), None).serve()
        else:
            _follow(Connection(int(sys.argv[1])))
    finally:
        for folder in sys.argv[2:]:
            shutil.rmtree(folder, ignore_errors=True)
    os._exit(0)  # unloading torch takes half a second that the driver would wait for

"""`torchrun -m pytest`: rank 0 runs the kernels on all ranks, and reports. Other tests run on every rank, as usual.

The kernels come first, and the other ranks wait for them outside any test: a collective of the user's would time out.
A session without kernels is somebody's own distributed test suite, and is left as it is.
"""

import io
import os
from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import pytest

from ...errors import UsageError
from .launch import Launch

if TYPE_CHECKING:
    from .world import Follower, World


class OnTorchrun:
    """The pytest plugin of one of torchrun's ranks."""

    def __init__(self, launch: Launch, kernel_item: type[pytest.Item]) -> None:
        self._launch, self._kernel_item = launch, kernel_item
        self._world: World | None = None
        self._follower: Follower | None = None
        self._others_wait = False  # for this rank's kernels
        self._writer: Any = None  # pytest's, while its output is buffered

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionstart(self, session: pytest.Session) -> None:
        """Buffers the output of every rank but 0. Whether to print it is known only after collection."""
        self._session = session
        if (
            self._launch.rank
            and not _uses_xdist(session.config)
            and session.config.pluginmanager.has_plugin("terminalreporter")
        ):
            self._writer = session.config.get_terminal_writer()
            self._terminal, self._writer._file = self._writer._file, io.StringIO()

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """If there are kernels to test, makes rank 0 the driver, and takes them off the other ranks' lists."""
        others = [item for item in session.items if not isinstance(item, self._kernel_item)]
        if len(others) == len(session.items) or _uses_xdist(session.config):
            return self._release_output()
        from .world import Follower, World

        if self._launch.rank == 0:
            session.items.sort(key=lambda item: not isinstance(item, self._kernel_item))
            try:
                self._world, self._others_wait = World(self._launch), True
            except UsageError as error:
                raise pytest.UsageError(f"kernvet: {error}") from error
            return None
        session.items[:] = others
        plugins = session.config.pluginmanager
        for plugin in plugins.get_plugins():
            if type(plugin).__name__ == "LogXML":  # --junitxml: it would write over rank 0's file
                plugin.logfile = os.devnull
        if capture := plugins.get_plugin("capturemanager"):
            with capture.global_and_fixture_disabled():
                self._follower = Follower(self._launch)
        else:
            self._follower = Follower(self._launch)
        return None

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        """If rank 0 stops before the other tests, as with -x, no rank runs them."""
        if self._follower and not self._follower.await_kernels():
            session.items.clear()
        try:
            return (yield)
        finally:
            self._resume_others(goes_on=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item) -> Generator[None, object, object]:
        if not isinstance(item, self._kernel_item):
            self._resume_others(goes_on=True)
        return (yield)

    def _resume_others(self, goes_on: bool) -> None:
        if self._world and self._others_wait:
            self._others_wait = False
            self._world.resume(goes_on)

    def pytest_runtest_setup(self, item: pytest.Item) -> None:
        if isinstance(item, self._kernel_item) and _uses_xdist(item.config):
            pytest.fail("under torchrun the kernels take turns on its ranks; leave out -n", pytrace=False)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> Generator[None, None, None]:
        """Makes a follower wait for rank 0's exit status. It prints its output only if one of its own tests failed."""
        yield
        if self._follower is None or session.testsfailed:
            self._release_output()
        if self._follower:
            status = self._follower.finish(interrupted=session.exitstatus == pytest.ExitCode.INTERRUPTED)
            session.exitstatus = status or (session.exitstatus if session.testsfailed else pytest.ExitCode.OK)

    def pytest_unconfigure(self) -> None:
        if self._world:
            self._session.exitstatus = self._world.finish(int(self._session.exitstatus))

    def _release_output(self) -> None:
        """Prints what was buffered, and stops buffering."""
        if self._writer:
            self._terminal.write(self._writer._file.getvalue())
            self._terminal.flush()
            self._writer._file, self._writer = self._terminal, None


def _uses_xdist(config: pytest.Config) -> bool:
    return hasattr(config, "workerinput") or config.pluginmanager.has_plugin("dsession")

"""The pytest plugin: every `@kernel` function in a test file becomes a test.

It loads in every pytest run of an environment, so it imports torch only when a kernel is run.
"""

import inspect
from pathlib import Path
from typing import Any

import pytest

from .errors import KernelFault, UsageError
from .ranks.torchrun.launch import launched
from .spec.marker import is_kernel

_FLAGS: dict[str, dict[str, Any]] = {
    "cases": {"type": int, "help": "cases to draw per kernel"},
    "seconds": {"type": float, "help": "draw for this long per kernel instead"},
    "timeout": {"type": float, "help": "seconds that a check of one case may take"},
    "compile_timeout": {"type": float, "help": "the same for the first call at a new size"},
    "seed": {"type": int, "help": "the same seed gives the same cases"},
    "ranks": {"help": "rank counts for context-parallel kernels, such as 2,4"},
    "device": {"help": "cpu, cuda, cuda:N or any other torch device"},
    "jobs": {"type": int, "help": "cases of one kernel to run at once"},
    "transport": {"help": "gloo or nccl"},
    "interpret": {"action": "store_true", "help": "run Triton kernels on the CPU, in Triton's interpreter"},
    "huge": {"action": "store_true", "help": "add cases past 2^31 and 2^32 elements"},
    "strict": {"action": "store_true", "help": "fail on imprecise, and on every incomplete"},
}
_PROPERTY = "kernvet"


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("kernvet")
    for name, details in _FLAGS.items():
        group.addoption(f"--kernvet-{name.replace('_', '-')}", **details)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "kernvet(**flags): a declared kernel; flags such as cases=50 go to its check")
    if launch := launched():
        from .ranks.torchrun.pytest_ranks import OnTorchrun

        config.pluginmanager.register(OnTorchrun(launch, KernelItem))


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Collector, name: str, obj: Any) -> "KernelItem | None":
    """Collects a declared kernel as a test, with its marks."""
    if not is_kernel(obj):
        return None

    def stand_in() -> None:
        """Takes no arguments, or pytest would look for fixtures with the names of the kernel's."""

    stand_in.pytestmark = list(getattr(obj, "pytestmark", ()))  # type: ignore[attr-defined]
    item = KernelItem.from_parent(collector, name=name, callobj=stand_in, kernel=obj)
    item.add_marker("kernvet")
    return item


class KernelItem(pytest.Function):
    """The test that verifies one declared kernel, between the setup and the teardown of its fixtures."""

    def __init__(self, *, kernel: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.kernel: Any = kernel

    def setup(self) -> None:
        """Runs the fixtures, except under torchrun: there only rank 0 has this test, and they may wait for others."""
        if not launched():
            super().setup()
        elif fixtures := [name for name in self.fixturenames if not name.startswith("_")]:
            self.warn(UserWarning(f"under torchrun {self.name} runs without the fixtures {', '.join(fixtures)}"))

    def _refuse_marks(self) -> None:
        """Raises `UsageError` for a mark that would have no effect."""
        if self.get_closest_marker("parametrize"):
            raise UsageError(
                f"{self.name}: `parametrize` cannot reach a kernel. Parametrise a test instead, and in it call "
                "check(kernel(...)(functools.partial(function, name=value)))"
            )
        if self.get_closest_marker("usefixtures") and launched():
            raise UsageError(
                f"{self.name}: under torchrun a kernel's fixtures would run on rank 0 alone. Do their work in the "
                "declaration's `context`"
            )
        if any(mark.args for mark in self.iter_markers("kernvet")):
            raise UsageError(f"{self.name}: the `kernvet` mark takes only keywords, such as cases=50")

    def runtest(self) -> None:
        """Runs `check`. The command line's flags override the marks, and a nearer mark overrides a farther one."""
        from .api import check
        from .report.wording import error_text, full_text, incomplete_warning, verdict_lines
        from .spec.discovery import Target

        self._refuse_marks()
        flags: dict[str, Any] = {}
        for mark in reversed(list(self.iter_markers("kernvet"))):
            flags |= mark.kwargs
        given = {name: self.config.getoption(f"kernvet_{name}") for name in _FLAGS}
        flags |= {name: value for name, value in given.items() if value is not None and value is not False}
        module: Any = self.getparent(pytest.Module)
        module = module.obj
        target = (
            Target(self.name, self.kernel, module)
            if vars(module).get(self.name) is self.kernel
            else Target.of(self.kernel)
        )
        verbose = flags.pop("verbose", False) or self.config.getoption("verbose", 0) > 0
        report = check(target, raises=False, **flags)
        if verbose:
            self.user_properties.append((_PROPERTY, full_text(report)))
        else:
            self.user_properties.append((_PROPERTY, "\n".join(verdict_lines(report))))
        if report.failed:
            raise KernelFault(error_text(report, verbose), report)
        if report.unchecked:
            raise UsageError(error_text(report, verbose))
        if report.skipped:
            pytest.skip(f"{self.name}: {report.skipped}")
        if report.verdict == "incomplete":
            self.warn(UserWarning(incomplete_warning(report)))

    def repr_failure(self, excinfo: pytest.ExceptionInfo[BaseException], style: Any = None) -> Any:
        """Shows kernvet's own text without a traceback, which would only lead into the harness."""
        if isinstance(excinfo.value, KernelFault | UsageError):
            return str(excinfo.value)
        return super().repr_failure(excinfo)

    def reportinfo(self) -> tuple[Path, int, str]:
        code = getattr(inspect.unwrap(self.kernel), "__code__", None)
        here = code is not None and Path(code.co_filename) == self.path
        return self.path, code.co_firstlineno - 1 if code and here else 0, f"kernel {self.name}"


def pytest_terminal_summary(terminalreporter: Any) -> None:
    """Lists what a green dot would hide: each verdict, what qualifies it and what was not reached."""
    passed = (report for report in terminalreporter.stats.get("passed", ()) if report.when == "call")
    texts = [text for report in passed for name, text in report.user_properties if name == _PROPERTY]
    if texts:
        terminalreporter.section("kernvet")
        for text in texts:
            terminalreporter.line(text)

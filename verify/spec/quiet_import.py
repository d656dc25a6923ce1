"""Importing a file for its kernels, without running the `check`s at its top level, which would recurse."""

import ast
import functools
import importlib
import inspect
import itertools
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FrameType, ModuleType
from typing import Any

from ..errors import UsageError
from .code import names_in
from .marker import is_kernel

_DECLARING = {"kernel", "layer"}


class _Stop(BaseException):
    """The import has come to a `check` after which no kernel is declared."""


@dataclass
class _Import:
    name: str
    last_line: int | None
    module: ModuleType | None = None  # once it has come to a `check`
    checked: list[Any] = field(default_factory=list)  # what each `check` was given


_running: list[_Import] = []


def import_quietly(module: ModuleType | str, wanted: str | None = None, last_line: int | None = None) -> ModuleType:
    """Imports a module, or runs a new one, as far as the first top-level `check` after its last kernel.

    A `check` at or after `last_line` ends it too. An error after a `check` is ignored if it hides no kernel, or not
    the `wanted` one: the script expected a real report.
    """
    _running.append(state := _Import(module if isinstance(module, str) else module.__name__, last_line))
    try:
        if isinstance(module, str):
            state.module = importlib.import_module(module)
        else:
            sys.modules[state.name] = module
            module.__loader__.exec_module(module)  # type: ignore[union-attr]
            state.module = module
    except _Stop:
        pass
    except BaseException as error:
        if not isinstance(module, str):
            sys.modules.pop(state.name, None)
        if state.module is None or not isinstance(error, Exception | SystemExit):
            raise
        if not is_kernel(getattr(state.module, wanted or "", None)):
            _refuse_if_it_hides_kernels(error)
    finally:
        _running.pop()
    loaded: Any = state.module
    sys.modules[state.name] = loaded
    _name_kernels(loaded, state.checked)
    return loaded


def skips_check(kernel: Any) -> bool:
    """Whether a `check` is to do nothing, as a file is being searched for kernels. Ends that once none can follow."""
    if not _running:
        return False
    state = _running[-1]
    state.checked.append(kernel)
    if (module := sys.modules.get(state.name)) is None:  # its package is still being imported
        return True
    state.module = module
    if state.last_line is not None:
        goes_on = (running_line(state.name) or state.last_line) < state.last_line
    else:
        inside = itertools.takewhile(lambda x: x[0].f_code is not import_quietly.__code__, _stack())
        # The innermost file has done with its line. The others are in the middle of an import.
        top = [(frame, line) for frame, line in inside if _is_top_level(frame)]
        goes_on = any(_may_declare(frame, line + (depth == 0)) for depth, (frame, line) in enumerate(top))
    if not goes_on:
        raise _Stop
    return True


def running_line(module: str) -> int | None:
    """Returns the line that the module's top level has come to, if it is still being imported."""
    return next((line for x, line in _stack() if _is_top_level(x) and x.f_globals.get("__name__") == module), None)


def _stack() -> Iterator[tuple[FrameType, int]]:
    return traceback.walk_stack(sys._getframe(1))


def _is_top_level(frame: FrameType) -> bool:
    return frame.f_code.co_name == "<module>"


def _refuse_if_it_hides_kernels(error: BaseException) -> None:
    top = [(frame, line) for frame, line in traceback.walk_tb(error.__traceback__) if _is_top_level(frame)]
    if isinstance(error, UsageError):  # a wrong declaration
        raise error
    if any(_may_declare(frame, line) for frame, line in top):
        raise UsageError(
            f"{error!r} keeps the kernels after it from being found. A top-level `check` does nothing while the file "
            'is searched for kernels; move it, and what uses its report, under `if __name__ == "__main__":`'
        ).with_traceback(error.__traceback__) from error


def _name_kernels(module: ModuleType, checked: Iterable[Any]) -> None:
    """Gives a name to each kernel that the file checks but keeps under none, as one declared in a loop."""
    for kernel in filter(is_kernel, checked):
        if not any(value is kernel for value in vars(module).values()):
            own = getattr(kernel, "__name__", "kernel").strip("<>")
            names = itertools.chain([own], (f"{own}_{number}" for number in itertools.count(2)))
            setattr(module, next(name for name in names if not hasattr(module, name)), kernel)


def _may_declare(frame: FrameType, first_line: int) -> bool:
    """Whether the file may declare or import a kernel from this line on, or in a loop round it."""
    if not (source := "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))):
        return True
    nodes: list[Any] = [x for x in ast.walk(ast.parse(source)) if isinstance(x, ast.stmt | ast.expr)]
    loops = [x for x in nodes if isinstance(x, ast.For | ast.While | ast.ListComp | ast.DictComp)]
    unfinished: list[Any] = [x for x in loops if (x.end_lineno or 0) >= first_line - 1]
    unfinished += [x for x in nodes if isinstance(x, ast.Assign) and (x.end_lineno or 0) >= first_line]
    first_line = min([first_line, *(x.lineno for x in unfinished)])
    rest = [x for x in nodes if x.lineno >= first_line]
    imported = [x.module or "" for x in rest if isinstance(x, ast.ImportFrom)]
    if any(name.partition(".")[0] not in sys.stdlib_module_names for name in imported):
        return True
    if any(isinstance(x, ast.FunctionDef) and x.decorator_list for x in rest):
        return True
    names = {x.id if isinstance(x, ast.Name) else x.attr for x in rest if isinstance(x, ast.Name | ast.Attribute)}
    return _leads_to_declaration(names, frame.f_globals)


def _leads_to_declaration(names: set[str], scope: Mapping[str, Any], depth: int = 3) -> bool:
    """Whether one of the names is a decorator that declares kernels, or a function that uses one."""
    if names & _DECLARING:
        return True
    values = [scope.get(name) for name in names]
    values += [vars(module).get(name) for module in values if inspect.ismodule(module) for name in names]
    functions = filter(inspect.isfunction, (x.func if isinstance(x, functools.partial) else x for x in values))
    return any(
        x.__name__ in _DECLARING
        if (x.__module__ or "").startswith("kernvet.verify")
        else depth > 0 and _leads_to_declaration(names_in(x.__code__), x.__globals__, depth - 1)
        for x in functions
    )

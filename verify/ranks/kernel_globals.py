"""The globals that a kernel's Python reads, so that the caller's can be compared with those of a fresh import.

A worker imports the kernel's file anew. What a fixture or a test has patched since is not there.
"""

import argparse
import enum
import functools
import inspect
import sys
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ..spec.code import assigned_in, names_in
from ..spec.declaration import Declaration
from ..stacks import is_installed

Globals = Mapping[str, str]  # each value in words, by an expression for it

_PLAIN = (bool, int, float, str, type(None), torch.dtype, enum.Enum)
_CALLED_IMPLICITLY = {"__call__", "__enter__", "__wrapped__", "forward", "backward", "setup_context", "fn"}
_MOST_ITEMS = 256  # of one container
_DEEPEST = 40
_MISSING = object()


def globals_read(declaration: Declaration) -> Globals:
    """Follows the names in the kernel's code through the user's own modules, and describes the values found.

    What that code assigns itself, such as a cache that it fills on first use, is left out.
    """
    walk = _Walk()
    while True:  # an object may be met before the code that names its attributes
        known = len(walk.names), len(walk.assigned)
        walk.seen, walk.values = {}, {}
        for name in ("function", "backward", "context", "setup", "partition"):
            walk.visit(name, getattr(declaration, name), 0)
        if known == (len(walk.names), len(walk.assigned)):
            return {path: " or ".join(sorted(values)) for path, values in walk.values.items()}


def differing(ours: Globals, theirs: Globals) -> list[str]:
    """Returns the expressions that both processes have, with different values."""
    return [name for name, value in ours.items() if theirs.get(name, value) != value]


class _Walk:
    def __init__(self) -> None:
        self.names, self.assigned = set(_CALLED_IMPLICITLY), set[str]()
        self.seen: dict[int, Any] = {}  # holds each object, so that its id is not used again
        self.values: dict[str, set[str]] = {}  # two, if a function that was pickled has its own copy of a global

    def visit(self, path: str, value: Any, depth: int) -> None:
        self.values.setdefault(path, set()).add(_describe(value))
        if not _is(value, _PLAIN) and id(value) not in self.seen and depth < _DEEPEST:
            self.seen[id(value)] = value
            for inner, part in list(self._parts(path, value)):
                self.visit(inner, part, depth + 1)

    def _parts(self, path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if _is(value, types.FunctionType) and _is_own(value.__globals__):
            yield from self._read_by(path, value)
        if _is(value, types.MethodType):
            yield from ((f"{path}.__func__", value.__func__), (f"{path}.__self__", value.__self__))
        elif _is(value, staticmethod | classmethod):
            yield f"{path}.__func__", value.__func__
        elif _is(value, property):
            yield f"{path}.fget", value.fget
        elif _is(value, functools.partial):
            yield from ((f"{path}.{name}", getattr(value, name)) for name in ("func", "args", "keywords"))
        elif _is(value, dict):
            yield from ((f"{path}[{key!r}]", x) for key, x in _named_items(value))
        elif _is(value, list | tuple):
            yield from ((f"{path}[{index}]", x) for index, x in enumerate(value[:_MOST_ITEMS]))
        else:
            found = ((name, inspect.getattr_static(value, name, _MISSING)) for name in self._attributes(value))
            yield from ((f"{path}.{name}", x) for name, x in found if x is not _MISSING)

    def _read_by(self, path: str, function: types.FunctionType) -> Iterator[tuple[str, Any]]:
        code, scope = function.__code__, function.__globals__
        self.names |= (names := names_in(code))
        self.assigned |= assigned_in(code)
        yield from ((f"{scope.get('__name__')}.{x}", scope[x]) for x in sorted(names - self.assigned) if x in scope)
        for name, value in zip(code.co_freevars, function.__closure__ or ()):
            if value != types.CellType():  # an empty cell is compared without asking the contents
                yield f"{path}.{name}", value.cell_contents

    def _attributes(self, value: Any) -> list[str]:
        """Returns the attributes to follow. Of a library's objects, those are only the functions that they wrap."""
        if _is(value, types.ModuleType):
            is_open = value.__name__.partition(".")[0] not in (*sys.stdlib_module_names, "kernvet")
        else:
            module = sys.modules.get((value if _is(value, type) else type(value)).__module__)
            is_open = _is(value, types.SimpleNamespace | argparse.Namespace) or bool(module and _is_own(vars(module)))
        return sorted(self.names - self.assigned) if is_open else ["__wrapped__", "fn"]


def _is(value: Any, kind: Any) -> bool:
    """`isinstance`, without asking the value, which a lazy module or a mock would answer."""
    return issubclass(type(value), kind)


def _is_own(scope: Mapping[str, Any]) -> bool:
    """Whether these are the globals of a module of the user's, and not of a library."""
    package, file = str(scope.get("__name__")).partition(".")[0], scope.get("__file__") or ""
    return package != "kernvet" and not is_installed(file) and (bool(file) or package == "__main__")


def _named_items(table: dict[Any, Any]) -> list[tuple[str, Any]]:
    return [(key, value) for key, value in list(dict.items(table))[:_MOST_ITEMS] if isinstance(key, str)]


def _describe(value: Any) -> str:
    if _is(value, _PLAIN):
        return repr(value)
    if _is(value, dict):  # a flag may have been added; the entries of a cache are seldom plain
        return repr(sorted(key for key, x in _named_items(value) if _is(x, _PLAIN)))
    if _is(value, types.FunctionType) and _is_own(value.__globals__):
        return getattr(value.__code__, "co_qualname", value.__code__.co_name)  # Python 3.10 has only the name
    is_named = _is(value, types.FunctionType | types.BuiltinFunctionType | type)
    name = str(value.__name__ if is_named else type(value).__name__)
    return "JITFunction" if name == "InterpretedFunction" else name  # with --interpret, only the workers interpret

"""Finding kernels: in a file, in a module, or among the built-in ones."""

import importlib
import importlib.util
import os
import sys
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from ..errors import UsageError, unknown
from ..stacks import in_packages
from .marker import MARKER, is_kernel
from .quiet_import import import_quietly

if TYPE_CHECKING:
    from .declaration import Declaration

BUILT_IN = "kernvet.kernels.declared"


@dataclass(frozen=True)
class Target:
    """A declared kernel, with the name that reports give it."""

    name: str
    function: Callable[..., Any]
    module: ModuleType | None  # that has it under `name`

    @classmethod
    def of(cls, function: Any) -> "Target":
        if not is_kernel(function):
            title = getattr(function, "__name__", repr(function))
            raise UsageError(f'{title} is not declared as a kernel; decorate it, as in @kernel("attention")')
        own = getattr(function, "__name__", "kernel")
        frame: Any = sys._getframe(1)
        callers = []
        while frame := frame.f_back:
            callers.append(frame.f_globals.get("__name__"))
        for module in filter(None, map(sys.modules.get, dict.fromkeys([BUILT_IN, function.__module__, *callers]))):
            if names := [name for name, value in vars(module).items() if value is function]:
                return cls(own if own in names else names[0], function, module)
        return cls(own, function, None)

    @property
    def declaration(self) -> "Declaration":
        return getattr(self.function, MARKER)

    @property
    def import_name(self) -> tuple[str, str] | None:
        """The module and the name under which a worker can import it. None in a script: importing would run it."""
        if self.module is None or self.module.__name__ == "__main__" or not getattr(self.module, "__file__", None):
            return None
        return self.module.__name__, self.name

    @property
    def locator(self) -> str | None:
        """The TARGET that finds it again."""
        file = getattr(self.module, "__file__", None)
        if self.module is None or not file or not os.path.isfile(file):
            return None
        if self.module.__name__.startswith("kernvet.") or in_packages(file):
            return self.name if self.module.__name__ == BUILT_IN else f"{self.module.__name__}:{self.name}"
        return f"{shortest_path(file)}:{self.name}"


def shortest_path(path: str | Path) -> str:
    absolute = Path(path).resolve()
    return str(absolute.relative_to(Path.cwd()) if absolute.is_relative_to(Path.cwd()) else absolute)


def built_in(quick: bool = False) -> list[Target]:
    module = importlib.import_module(BUILT_IN)
    return [target for target in _kernels_of(module) if not quick or target.name in module.QUICK]


def resolve(text: str) -> list[Target]:
    """The kernels that a TARGET names: `file.py`, `file.py:name`, `module`, `module:name` or a built-in one."""
    place, _, name = text.rpartition(":") if ":" in text and not os.path.isfile(text) else (text, "", "")
    place = place.removesuffix(":")  # pytest's file.py::name
    if place.endswith(".py") or os.sep in place:
        module = _from_file(Path(place), name)
    elif not name and (matches := [target for target in built_in() if target.name == text]):
        return matches
    else:
        module = _from_module(place, name)
    targets = _kernels_of(module)
    if name and hasattr(module, name):
        return [Target(name, Target.of(getattr(module, name)).function, module)]
    if not targets:
        raise UsageError(f'{place} declares no kernel; decorate a function, as in @kernel("attention")')
    if name:
        raise unknown(f"kernel in {place}:", name, (target.name for target in targets))
    return targets


def resolve_one(text: str) -> Target:
    target, *others = resolve(text)
    if others:
        raise UsageError(f"{text} declares {1 + len(others)} kernels; choose one, as in {text}:{target.name}")
    return target


def _kernels_of(module: ModuleType) -> list[Target]:
    named = {id(value): (name, value) for name, value in reversed(vars(module).items()) if is_kernel(value)}
    order = list(vars(module))
    return [
        Target(name, value, module) for name, value in sorted(named.values(), key=lambda pair: order.index(pair[0]))
    ]


def _from_module(name: str, wanted: str) -> ModuleType:
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    if not all(part.isidentifier() for part in name.split(".")) or not importlib.util.find_spec(name.partition(".")[0]):
        if not wanted:
            raise unknown("file, module or built-in kernel", name, (target.name for target in built_in()))
        raise UsageError(f"there is no module {name!r}; give a file as {name}.py")
    return _reporting_errors(name, name, wanted)


def _from_file(path: Path, wanted: str) -> ModuleType:
    if not path.is_file():
        raise UsageError(f"{path} is a folder; name a Python file in it" if path.is_dir() else f"{path}: no such file")
    if path.suffix != ".py":
        raise UsageError(f"{path} is not a Python file")
    file = path.resolve()
    parts, root = [file.stem], file.parent
    while (root / "__init__.py").is_file():
        parts, root = [root.name, *parts], root.parent
    for folder in {str(root)} - set(sys.path):
        sys.path.insert(0, folder)
    if len(parts) > 1:  # relative imports need its package
        return _reporting_errors(str(path), ".".join(parts).removesuffix(".__init__"), wanted)
    name = file.stem.replace(".", "_")
    while name in sys.modules or name in sys.stdlib_module_names:
        if getattr(sys.modules.get(name), "__file__", None) == str(file):
            return sys.modules[name]
        name += "_"
    spec: Any = importlib.util.spec_from_file_location(name, file)
    return _reporting_errors(str(path), importlib.util.module_from_spec(spec), wanted)


def _reporting_errors(title: str, module: ModuleType | str, wanted: str) -> ModuleType:
    try:
        return import_quietly(module, wanted)
    except (Exception, SystemExit) as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if "importlib" not in f.filename]
        theirs = [f for f in frames if not f.filename.startswith(os.path.dirname(os.path.dirname(__file__)))]
        where = f" ({shortest_path(theirs[0].filename)}, line {theirs[0].lineno})" if theirs else ""
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        raise UsageError(f"cannot load {title}{where}: {cause}") from error

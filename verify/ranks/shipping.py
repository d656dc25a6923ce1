"""Sends a kernel to a worker: by its import name where it has one, otherwise pickled by value."""

import importlib.abc
import importlib.util
import io
import marshal
import os
import pickle
import sys
import sysconfig
import types
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

import cloudpickle
import torch
from wrapt.importer import ImportHookFinder

from ..spec.declaration import Declaration
from ..spec.discovery import Target
from ..spec.marker import MARKER
from ..spec.quiet_import import import_quietly, running_line
from ..worker import torch_state
from .torchrun.launch import Launch
from .torchrun.world import current_world

_ON_EVERY_PATH = tuple(sysconfig.get_paths()[part] for part in ("stdlib", "purelib", "platlib"))


class Unshippable(Exception):
    """The kernel cannot be rebuilt in another process."""


@dataclass(frozen=True)
class Shipment:
    """What a worker needs to load a kernel: the kernel, and the driver's import path, folder and environment."""

    by_name: tuple[str, str] | None
    by_value: bytes | None
    files: Mapping[str, str]  # of modules that a plain import might not find, such as pytest's
    path: list[str]
    folder: str
    environment: Mapping[str, str]
    at_launch: Mapping[str, str] | None  # the environment that torchrun gave the driver
    last_line: int | None  # that the driver has come to in the kernel's file, if it is still importing that
    inherited: torch_state.State | None  # the caller's, if the kernel must see what that has changed
    transport: str | None  # the back end that was asked for

    @classmethod
    def of(
        cls,
        target: Target,
        by_name: tuple[str, str] | None,
        inherited: torch_state.State | None,
        variables: Mapping[str, str],
        transport: str | None,
    ) -> "Shipment":
        """Packs the kernel with this process's state. Raises `Unshippable` if it has no name and cannot be pickled."""
        try:
            by_value = None if by_name else _by_value(target.function)
        except Exception as error:
            raise Unshippable(f"{type(error).__name__}: {error}") from error
        files = {name: getattr(module, "__dict__", {}).get("__file__") for name, module in list(sys.modules.items())}
        local = {
            name: file for name, file in files.items() if isinstance(file, str) and not file.startswith(_ON_EVERY_PATH)
        }
        at_launch = world.environment if (world := current_world()) else None
        last_line = running_line(by_name[0]) if by_name else None
        return cls(
            by_name,
            by_value,
            local,
            list(sys.path),
            os.getcwd(),
            {**os.environ, **variables},
            at_launch,
            last_line,
            inherited,
            transport,
        )

    def apply_environment(self) -> None:
        """Gives this process the driver's environment, working folder and import path.

        Under torchrun a rank keeps its own machine's variables, and takes only what the driver has changed since
        launch.
        """
        before = dict(os.environ) if self.at_launch is None else self.at_launch
        for name in before.keys() - self.environment.keys():
            os.environ.pop(name, None)
        os.environ.update({name: value for name, value in self.environment.items() if before.get(name) != value})
        if os.path.isdir(self.folder):
            os.chdir(self.folder)
        sys.path[:] = self.path if self.at_launch is None else dict.fromkeys([*self.path, *sys.path, os.getcwd()])
        sys.meta_path.insert(0, _KnownFiles(self.files))
        sys.meta_path.sort(key=lambda finder: not isinstance(finder, ImportHookFinder))  # or a compiler goes unwatched

    def load(self) -> Declaration:
        """Imports or unpickles the kernel, and returns its declaration."""
        if self.by_name:
            function = getattr(import_quietly(*self.by_name, self.last_line), self.by_name[1])
        else:
            function = pickle.loads(self.by_value or b"")
        # Each rank has a device of its own, and each request says how many threads it gets.
        torch_state.apply(torch_state.without(self.inherited or {}, "default device", "number of threads", "grad mode"))
        return getattr(function, MARKER)


class Assignment(NamedTuple):
    """The first message to a worker: which kernel to load, on which device, and with which other ranks."""

    shipment: Shipment
    device: str
    rendezvous: str  # a file that the ranks of one pool share, or their prefix in torchrun's store
    launch: Launch | None  # the driver's
    loopback: bool  # all ranks are on one machine
    world_rank: int
    world_size: int
    members: list[int]  # the world ranks that run the kernel
    distributed: bool
    mesh_shape: dict[str, int] | None
    guard_fronts: bool

    @property
    def rank(self) -> int | None:
        """The rank within the kernel's group, or None for a worker outside it."""
        return self.members.index(self.world_rank) if self.world_rank in self.members else None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        if isinstance(x, types.CodeType):  # cloudpickle would drop the file's name, which stacks need
            return marshal.loads, (marshal.dumps(x),)
        if x is torch.ops:  # it looks like a module that cannot be imported
            return getattr, (torch, "ops")
        if isinstance(x, torch._ops._OpNamespace):
            return getattr, (torch.ops, x.name)
        return super().reducer_override(x)


def _by_value(function: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(function)
    return buffer.getvalue()


class _KnownFiles(importlib.abc.MetaPathFinder):
    """Imports modules from the files that the driver had them from, where the import path might not lead."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.files = {name: file for name, file in files.items() if file.endswith(".py") and os.path.isabs(file)}
        self.parents = {name.rsplit(".", depth)[0] for name in self.files for depth in range(1, name.count(".") + 1)}
        self.parents -= {name.partition(".")[0] for name in self.parents if name in sys.modules}

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name in self.files and os.path.isfile(self.files[name]):
            return importlib.util.spec_from_file_location(name, self.files[name])
        if name in self.parents and not any(
            finder.find_spec(name, path) for finder in sys.meta_path if finder is not self
        ):
            return ModuleSpec(name, None, is_package=True)  # a package that pytest made up
        return None

"""Plain PyTorch in place of the fused attention calls that frameworks make, for machines that lack their hardware."""

import sys
import types
from collections.abc import Mapping
from importlib.machinery import ModuleSpec
from typing import Any

import torch

from . import aten, flash_attn, npu_streams, torch_npu

__all__ = ["install"]

_installed: set[str] = set()


def install(*names: str) -> None:
    """Installs the stand-ins for "flash_attn", "torch_npu" or "aten", for the life of this process.

    Call it before importing the framework. A check that goes through a stand-in says so in its report.
    """
    if not names or not set(names) <= _INSTALLERS.keys():
        raise ValueError(f"install takes one or more of {', '.join(map(repr, _INSTALLERS))}; got {names!r}")
    for name in (name for name in names if name not in _installed):
        if sys.modules.get(name):
            raise RuntimeError(f"{name} has been imported already; install its stand-in before importing the framework")
        _INSTALLERS[name]()
        _installed.add(name)


def _module(name: str, contents: Mapping[str, Any]) -> types.ModuleType:
    module = sys.modules[name] = types.ModuleType(name, "kernvet's stand-in")
    vars(module).update(contents, __spec__=ModuleSpec(name, None, is_package=True), __path__=[])
    module.__file__ = f"<stand-in for {name}>"  # builders of extensions read it as they are imported
    return module


def _exports(module: types.ModuleType) -> dict[str, Any]:
    return {name: getattr(module, name) for name in module.__all__}


def _install_flash_attn() -> None:
    interface = _module("flash_attn.flash_attn_interface", _exports(flash_attn))
    _module("flash_attn", _exports(flash_attn) | {"__version__": flash_attn.VERSION, "flash_attn_interface": interface})


def _install_torch_npu() -> None:
    streams = vars(torch)["npu"] = _module("torch.npu", _exports(npu_streams))
    _module("torch_npu", _exports(torch_npu) | {"npu": streams})


_INSTALLERS = {"flash_attn": _install_flash_attn, "torch_npu": _install_torch_npu, "aten": aten.register}

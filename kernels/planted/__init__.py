"""Kernels for `kernvet selftest`: faults, each a small variant of a correct kernel, and correct kernels.

Every one is also an attribute of this module, so `kernvet check kernvet.kernels.planted:NAME` runs it alone.
"""

import importlib
import pkgutil
from typing import Any

from .catalogue import CORRECT, FAULTS, GPU_FAULTS, Fault

for _module in pkgutil.iter_modules(__path__):  # each enters its kernels in the catalogue
    importlib.import_module(f"{__name__}.{_module.name}")
globals().update({name: fault.kernel for name, fault in (FAULTS | GPU_FAULTS).items()} | CORRECT)

__all__ = ["CORRECT", "FAULTS", "Fault"]


def current_name(name: str) -> str:
    """Returns a kernel's name in the catalogue. Those named `correct_*` also answer to their former `honest_*`."""
    renamed = name.replace("honest_", "correct_", 1)
    return renamed if renamed in CORRECT else name


def __getattr__(name: str) -> Any:
    """Resolves the former names, `honest_*` and `HONEST`. They are not globals, so nothing lists a kernel twice."""
    if name == "HONEST":
        return {key.replace("correct_", "honest_", 1): kernel for key, kernel in CORRECT.items()}
    if current_name(name) in CORRECT:
        return CORRECT[current_name(name)]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

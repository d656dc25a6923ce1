"""Kernels for `kernvet selftest`: faults, each a small variant of a correct kernel, and correct kernels.

Every one is also an attribute of this module, so `kernvet check kernvet.kernels.planted:NAME` runs it alone.
"""

import importlib
import pkgutil

from .catalogue import CORRECT, FAULTS, Fault

for _module in pkgutil.iter_modules(__path__):  # each enters its kernels in the catalogue
    importlib.import_module(f"{__name__}.{_module.name}")
globals().update({name: fault.kernel for name, fault in FAULTS.items()} | CORRECT)

__all__ = ["CORRECT", "FAULTS", "Fault"]

"""The built-in kernels, by the names that the command line takes: all that this package's modules declare.

A module lists in `QUICK` those of its kernels that a plain `kernvet check` runs.
"""

import importlib
import pkgutil

from ...verify.spec.marker import is_kernel

QUICK: list[str] = []
__all__: list[str] = []

for _found in pkgutil.iter_modules(__path__):
    _module = importlib.import_module(f"{__name__}.{_found.name}")
    _kernels = {name: x for name, x in vars(_module).items() if is_kernel(x) and not name.startswith("_")}
    globals().update(_kernels)
    __all__ += _kernels
    QUICK += getattr(_module, "QUICK", ())

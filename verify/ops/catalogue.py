"""Imports every module of this package, so that each built-in op registers itself. `OPS` then has them all."""

import importlib
import pkgutil
from pathlib import Path

from ..spec.registry import OPS, reserve

__all__ = ["OPS"]

_earlier = set(OPS)
for _module in pkgutil.walk_packages([str(Path(__file__).parent)], f"{__package__}."):
    importlib.import_module(_module.name)
reserve(OPS.keys() - _earlier)

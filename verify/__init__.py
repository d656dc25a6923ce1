"""Declare a kernel with `kernel` and verify it with `check`."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import KernelFault, Unsupported, UsageError

if TYPE_CHECKING:
    from .api import check
    from .declare import kernel
    from .engine.batch_split import check_batch_split

__all__ = ["KernelFault", "Unsupported", "UsageError", "check", "check_batch_split", "kernel"]

# The pytest plugin and `--help` import this package, and must not pay for torch.
_LAZY = {"check": ".api", "check_batch_split": ".engine.batch_split", "kernel": ".declare"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)

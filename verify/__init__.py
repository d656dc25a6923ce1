"""Declare a kernel with `kernel` and verify it with `check`."""

import importlib
from typing import TYPE_CHECKING, Any

from .errors import KernelFault, Unsupported, UsageError

if TYPE_CHECKING:
    from ..fixtures.defined.inputs import Input
    from .api import check
    from .casefiles.assertion import assert_close
    from .declare import define_op, kernel, layer
    from .engine.batch_split import check_batch_split

__all__ = [
    "Input",
    "KernelFault",
    "Unsupported",
    "UsageError",
    "assert_close",
    "check",
    "check_batch_split",
    "define_op",
    "kernel",
    "layer",
]

# The pytest plugin and `--help` import this package, and must not pay for torch.
_LAZY = {
    "Input": "..fixtures.defined.inputs",
    "assert_close": ".casefiles.assertion",
    "define_op": ".declare",
    "check": ".api",
    "check_batch_split": ".engine.batch_split",
    "kernel": ".declare",
    "layer": ".declare",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_LAZY[name], __name__), name)

"""The ops that kernels can be declared for. `ops/catalogue.py` fills in the built-in ones."""

from collections.abc import Iterable

from ..errors import UsageError
from .convention import Convention
from .op import Op

OPS: dict[str, Op] = {}
_reserved: set[str] = set()


def register(op: Op) -> Op:
    """Makes `op` known by its name. It replaces an earlier op of that name, as when a file is run twice."""
    if op.name in _reserved:
        raise UsageError(f"{op.name} is a built-in op; give yours another name")
    OPS[op.name] = op
    return op


def reserve(names: Iterable[str]) -> None:
    """Keeps the ops of these names from being replaced."""
    _reserved.update(names)


def all_conventions() -> dict[str, Convention]:
    """The conventions of every op, by name."""
    return {convention.name: convention for op in OPS.values() for convention in op.conventions}

"""The ops that kernels can be declared for. `ops/catalogue.py` fills in the built-in ones."""

from collections.abc import Iterable

from ..errors import UsageError, unknown
from .convention import Convention
from .op import Op

DEFINES = "__kernvet_op__"  # the attribute of a function under `@define_op`
OPS: dict[str, Op] = {}
_reserved: set[str] = set()


def free_name(name: str) -> str:
    """The name for a user's op: its own, unless a built-in op has that."""
    return f"own_{name}" if name in _reserved else name


def register(op: Op) -> Op:
    """Makes `op` known by its name. It replaces an earlier op of that name, as when a file is run twice."""
    if op.name in _reserved:
        raise UsageError(f"{op.name} is a built-in op; give yours another name")
    OPS[op.name] = op
    return op


def op_of(what: object) -> Op | None:
    """The op that a name, a function under `@define_op` or the record itself stands for. Raises for an unknown name."""
    if isinstance(what, str):
        if what not in OPS:
            raise unknown("op", what, OPS)
        return OPS[what]
    return what if isinstance(what, Op) else getattr(what, DEFINES, None)


def reserve(names: Iterable[str]) -> None:
    """Keeps the ops of these names from being replaced."""
    _reserved.update(names)


def all_conventions() -> dict[str, Convention]:
    """The conventions of every op, by name."""
    return {convention.name: convention for op in OPS.values() for convention in op.conventions}

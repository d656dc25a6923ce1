"""A declaration with the keywords that kernvet advises added to it, so that the advice can be run as it is printed."""

import dataclasses
from typing import Any

from ...fixtures.space import TensorLimits
from .declaration import Declaration
from .keywords import combine


def advised_keywords(advice: str) -> dict[str, Any]:
    """The values of keywords written as in a call of `kernel`. The text is kernvet's own or an op's, never a file's."""
    return dict(eval(f"dict({advice})", {"__builtins__": {"dict": dict}}))


def amended(declaration: Declaration, advice: str) -> Declaration:
    """`declaration` with `advice` added: tables are merged, both `where` must hold, and other values are replaced."""
    for name, value in advised_keywords(advice).items():
        if name in declaration.conventions:
            name, value = "conventions", {name: value}
        present = getattr(declaration, name)
        if name == "where" and present:
            value = _both(present, value)
        elif name == "combine":
            value = combine(declaration.op, value, declaration.partition)
        elif name == "tensors":
            merged = {x: dataclasses.replace(present.get(x, TensorLimits()), **entry) for x, entry in value.items()}
            value = present | merged
        elif isinstance(present, dict) and isinstance(value, dict):
            value = present | value
        elif isinstance(present, frozenset):
            value = frozenset(value)
        declaration = dataclasses.replace(declaration, **{name: value})
    return declaration


def _both(first: Any, second: Any) -> Any:
    return lambda case: first(case) and second(case)

"""The names that compiled Python code uses."""

import dis
from collections.abc import Iterator
from types import CodeType


def names_in(code: CodeType) -> set[str]:
    """Returns the globals and attributes that the code mentions, also in the functions inside it."""
    return {name for part in _parts(code) for name in part.co_names}


def assigned_in(code: CodeType) -> set[str]:
    """Returns the globals and attributes that the code assigns to."""
    steps = (step for part in _parts(code) for step in dis.get_instructions(part))
    return {step.argval for step in steps if step.opname in ("STORE_GLOBAL", "STORE_ATTR")}


def _parts(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _parts(constant)

"""How a declared kernel is recognised, without importing torch."""

import types

MARKER = "__kernvet__"


def is_kernel(candidate: object) -> bool:
    # Not getattr: mocks and lazy modules claim to have every attribute.
    return type(candidate) is types.FunctionType and MARKER in candidate.__dict__

"""What changes when a Triton kernel runs on the CPU, in Triton's interpreter."""

import dataclasses
import importlib.util

from ...fixtures import Space
from ..spec.declaration import Declaration

WORK = 2**20  # of a drawn case: each step of each program is a call of numpy
NOTE = (
    "Interpreted, on small cases and without bfloat16. That cannot show races, compile errors, too much shared memory, "
    "misaligned access or the GPU's rounding."
)


def narrowed(space: Space) -> Space:
    """The interpreter takes bfloat16's bits for integers in its arithmetic."""
    return dataclasses.replace(space, dtypes=[x for x in space.dtypes if x != "bfloat16"])


def why_not(declaration: Declaration) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "--interpret needs triton, which is not installed"
    if not narrowed(declaration.space()).dtypes:
        return "it takes only bfloat16, in which Triton's interpreter cannot compute"
    return None


def device_for(declaration: Declaration) -> str | None:
    """The CPU, whichever devices the kernel declares."""
    return None if declaration.missing_package or why_not(declaration) else "cpu"

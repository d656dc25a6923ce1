"""What changes when a Triton kernel runs on the CPU, in Triton's interpreter."""

import importlib.util

from ..spec.declaration import Declaration

WORK = 2**20  # of a drawn case: each step of each program is a call of numpy
NOTE = (
    "Interpreted, on small cases and without bfloat16. That cannot show races, compile errors, too much shared memory, "
    "misaligned access or the GPU's rounding."
)


def why_not(declaration: Declaration) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "--interpret needs triton, which is not installed"
    if not declaration.interpreted().dtypes:
        return "it takes only bfloat16, in which Triton's interpreter cannot compute"
    return None


def device_for(declaration: Declaration) -> str | None:
    """The CPU, whichever devices the kernel declares."""
    return None if declaration.missing_package or why_not(declaration) else "cpu"

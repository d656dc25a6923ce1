"""Kernels for `kernvet selftest`: faults, each a small variant of a correct kernel, and honest kernels.

Every one is also an attribute of this module, so `kernvet check kernvet.kernels.planted:NAME` runs it alone.
"""

from . import distributed, honest, maths, memory, state
from .catalogue import FAULTS, Fault

HONEST = honest.KERNELS
globals().update({name: fault.kernel for name, fault in FAULTS.items()} | HONEST)

__all__ = ["FAULTS", "HONEST", "Fault", "distributed", "maths", "memory", "state"]

"""The operators that kernels can be declared for."""

from .attention import ATTENTION, VARLEN_ATTENTION

OPS = {op.name: op for op in (ATTENTION, VARLEN_ATTENTION)}

"""The operators that kernels can be declared for."""

from . import attention, indexer, sparse, swiglu

OPS = {op.name: op for module in (attention, sparse, indexer, swiglu) for op in module.RECORDS}

"""The operators that kernels can be declared for."""

from .attention import records as attention
from .indexer import records as indexer
from .sparse import records as sparse
from .swiglu import records as swiglu

OPS = {op.name: op for module in (attention, sparse, indexer, swiglu) for op in module.RECORDS}

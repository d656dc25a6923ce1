"""The definition of each op in plain PyTorch, short enough to check against its paper by eye.

They take and return ordinary tensors, compute in the dtype of their inputs, and get their gradients from autograd.
They hold every score at once and do not validate their arguments. They share no code with `refs.chunked`, so that each
can test the other. The docstring of `kernvet.refs` has the legend of axis letters.
"""

from .activation import swiglu, swiglu_quant
from .dense import attention, varlen_attention
from .selection import indexer, indexer_loss, topk
from .serving import block_sparse_attention, paged_attention
from .sparse import compressed_mla, sparse_mla

__all__ = [
    "attention",
    "block_sparse_attention",
    "compressed_mla",
    "indexer",
    "indexer_loss",
    "paged_attention",
    "sparse_mla",
    "swiglu",
    "swiglu_quant",
    "topk",
    "varlen_attention",
]

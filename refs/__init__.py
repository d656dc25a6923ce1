"""The right answers of every op, in two forms that test each other.

`plain.attention` and its neighbours are the definitions: a few lines of PyTorch each, with gradients from autograd.
`attention` and its neighbours here, from `chunked/`, evaluate the same formulas in float64 a block at a time. With
every result they return the noise that a correct kernel's rounding would add to it, which `noise/` works out.

Axis letters, here and everywhere: B batch, S sequence (Sq queries, Sk keys), T packed tokens (Tq, Tk, and Tc compressed
keys), H heads (Hq, Hkv) or in SwiGLU the hidden size, G query heads per KV head, D head size, Dv value size, K slots of
an index list, N the keys that they are chosen from or a cache's pages, P the slots of a page.
"""

from . import plain
from .batches import pad_batch, padding_multiple, split_batch
from .chunked.block_sparse import block_sparse_attention
from .chunked.compressed import compressed_mla
from .chunked.dense import attention
from .chunked.indexer import indexer
from .chunked.indexer_loss import indexer_loss
from .chunked.paged import paged_attention
from .chunked.sparse import sparse_mla
from .chunked.swiglu import swiglu
from .chunked.swiglu_quant import swiglu_quant
from .chunked.topk import topk
from .chunked.varlen import varlen_attention
from .noise.estimate import Estimate
from .noise.rounding import ROUNDING_TERMS
from .partitions import (
    causal_work,
    contiguous,
    hybrid_zigzag,
    pad_offsets,
    permuted,
    real_positions,
    striped,
    zigzag,
    zigzag_2d,
)

__all__ = [
    "ROUNDING_TERMS",
    "Estimate",
    "attention",
    "block_sparse_attention",
    "causal_work",
    "compressed_mla",
    "contiguous",
    "hybrid_zigzag",
    "indexer",
    "indexer_loss",
    "pad_batch",
    "pad_offsets",
    "padding_multiple",
    "paged_attention",
    "permuted",
    "plain",
    "real_positions",
    "sparse_mla",
    "split_batch",
    "striped",
    "swiglu",
    "swiglu_quant",
    "topk",
    "varlen_attention",
    "zigzag",
    "zigzag_2d",
]

"""Float64 references that return, with every result, the noise that expected rounding would add to it.

Axis letters, here and everywhere: B batch, S sequence (Sq queries, Sk keys), T packed tokens, H heads (Hq, Hkv),
G query heads per KV head, D head size, Dv value size, K slots of an index list.
"""

from .batches import pad_batch, padding_multiple, split_batch
from .chunked.compressed import compressed_mla
from .chunked.dense import attention
from .chunked.indexer import indexer
from .chunked.indexer_loss import indexer_loss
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
    "causal_work",
    "compressed_mla",
    "contiguous",
    "hybrid_zigzag",
    "indexer",
    "indexer_loss",
    "pad_batch",
    "pad_offsets",
    "padding_multiple",
    "permuted",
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

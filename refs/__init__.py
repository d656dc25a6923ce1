"""Float64 references that return, with every result, the noise that honest rounding would add to it.

Axis letters, here and everywhere: B batch, S sequence (Sq queries, Sk keys), T packed tokens, H heads (Hq, Hkv),
G query heads per KV head, D head size, Dv value size, K slots of an index list.
"""

from .batches import pad_batch, padding_multiple, split_batch
from .compressed import compressed_mla
from .dense import attention
from .estimate import Estimate
from .indexer import indexer
from .indexer_loss import indexer_loss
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
from .rounding import ROUNDING_TERMS
from .sparse import sparse_mla
from .swiglu import swiglu
from .swiglu_quant import swiglu_quant
from .topk import topk
from .varlen import varlen_attention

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

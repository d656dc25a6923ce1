"""Float64 references that return, with every result, the noise that honest rounding would add to it.

Axis letters, here and everywhere: B batch, S sequence (Sq queries, Sk keys), T packed tokens, H heads (Hq, Hkv),
G query heads per KV head, D head size, Dv value size, K slots of an index list.
"""

from .compressed import compressed_mla
from .dense import attention
from .estimate import Estimate
from .partitions import contiguous, pad_offsets, real_positions, striped, zigzag
from .rounding import ROUNDING_TERMS
from .sparse import sparse_mla
from .varlen import varlen_attention

__all__ = [
    "ROUNDING_TERMS",
    "Estimate",
    "attention",
    "compressed_mla",
    "contiguous",
    "pad_offsets",
    "real_positions",
    "sparse_mla",
    "striped",
    "varlen_attention",
    "zigzag",
]

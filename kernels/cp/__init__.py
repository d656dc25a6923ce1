"""Context-parallel attention on `torch.distributed`. docs/cp-algorithms.md says which split each algorithm takes.

Each attention function takes this rank's share of q, k and v, and returns its share of `out` and `lse`.
"""

from .adaptive import adaptive_attention, hybrid_adaptive_attention
from .allgather import allgather_dense_attention, allgather_packed_attention
from .cycles import hamiltonian_cycles
from .hamilton import hamilton_attention
from .local import LocalKernel
from .ring import masked_ring_attention, ring_attention
from .schedule import adaptive_order, adaptive_plan
from .sparse import indexer_loss, sparse_mla_attention
from .ulysses import hybrid_attention, masked_hybrid_attention, ulysses_attention

__all__ = [
    "LocalKernel",
    "adaptive_attention",
    "adaptive_order",
    "adaptive_plan",
    "allgather_dense_attention",
    "allgather_packed_attention",
    "hamilton_attention",
    "hamiltonian_cycles",
    "hybrid_adaptive_attention",
    "hybrid_attention",
    "indexer_loss",
    "masked_hybrid_attention",
    "masked_ring_attention",
    "ring_attention",
    "sparse_mla_attention",
    "ulysses_attention",
]

"""The all-gather kernel of `kernels.allgather`."""

from typing import Any

from torch import Tensor

from ...verify import kernel
from ..allgather import allgather_attention


# On a GPU each chunk's dK and dV leave the fused kernel in 16 bits, and its dQ is summed with atomics.
@kernel(
    "varlen_attention",
    partition="zigzag",
    options={"causal": [True]},
    rounds=["partials"],
    deterministic=["out", "dk", "dv"],
)
def allgather_cp(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, *, group: Any, scale: float
) -> Tensor:
    """Context parallelism by KV all-gather, with each document split zigzag"""
    return allgather_attention(q, k, v, cu_seqlens_q, group=group, scale=scale)


QUICK = ["allgather_cp"]

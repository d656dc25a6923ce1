"""Paged and block-sparse attention in plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..block_sparse import BlockSparse, Lists
from ..paged import Batch, Paged
from ..tiled import Problem

Window = tuple[int, int] | None
EIGHT_BIT_CACHES = {"k_cache": {"dtypes": ["float8_e4m3fn", "float8_e5m2", "int8"]}}
ANY_CACHES = {"k_cache": {"dtypes": ["bfloat16", "float16", "float32", *EIGHT_BIT_CACHES["k_cache"]["dtypes"]]}}


def declare_paged(implementation: Paged, summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a paged kernel with every option of its op."""

    def function(
        q: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_table: Tensor,
        cu_seqlens_q: Tensor,
        kv_lens: Tensor,
        *,
        max_seqlen_q: int,
        scale: float,
        causal: bool = False,
        window: Window = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        k_new: Tensor | None = None,
        v_new: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        tensors = (q, k_cache, v_cache, block_table, cu_seqlens_q, kv_lens)
        options = (scale, causal, window, sinks, softcap, alibi_slopes)
        return implementation(Batch(*tensors, max_seqlen_q, *options, k_scale, v_scale, k_new, v_new))

    function.__doc__ = summary
    return kernel("paged_attention", **keywords)(function)


def declare_block_sparse(implementation: BlockSparse, summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a block-sparse kernel with every option of its op."""

    def function(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        block_indices: Tensor,
        block_counts: Tensor,
        *,
        block_size: int,
        scale: float,
        causal: bool = False,
        window: Window = None,
        sinks: Tensor | None = None,
        softcap: float | None = None,
        alibi_slopes: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        problem = Problem(q, k, v, scale, causal, window, sinks=sinks, softcap=softcap, alibi_slopes=alibi_slopes)
        return implementation(problem, Lists(block_indices, block_counts, block_size))

    function.__doc__ = summary
    return kernel("block_sparse_attention", **keywords)(function)


split_paged_attention = declare_paged(
    Paged(),
    "flash-decoding over a paged cache of any dtype in plain PyTorch, with every option",
    tensors=ANY_CACHES,
    deterministic=True,
)
tiled_block_sparse_attention = declare_block_sparse(
    BlockSparse(), "tiled_attention over lists of blocks", deterministic=True
)

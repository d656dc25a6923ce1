"""Sparse and compressed MLA in plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..compressed import CompressedProblem, Keys, Lowered
from ..sparse import Gathered, SparseProblem


def declare_sparse(
    implementation: Callable[[SparseProblem], tuple[Tensor, Tensor]], summary: str = "", **keywords: Any
) -> Callable[..., Any]:
    """Declares a sparse MLA kernel, with every option of its op."""

    def sparse(
        q: Tensor,
        kv: Tensor,
        indices: Tensor,
        *,
        scale: float,
        value_dim: int,
        sinks: Tensor | None = None,
        topk_length: Tensor | None = None,
        causal: bool = False,
    ) -> tuple[Tensor, Tensor]:
        return implementation(SparseProblem(q, kv, indices, scale, value_dim, sinks, topk_length, causal))

    sparse.__doc__ = summary
    return kernel("sparse_mla", **keywords)(sparse)


def declare_compressed(implementation: Lowered, summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a compressed MLA kernel, with every option of its op."""

    def compressed(
        q: Tensor,
        kv: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_kv: Tensor,
        *,
        scale: float | None = None,
        sinks: Tensor | None = None,
        causal: bool = False,
        window: tuple[int, int] | None = None,
        indices: Tensor | None = None,
        topk_length: Tensor | None = None,
        seqused_q: Tensor | None = None,
        seqused_kv: Tensor | None = None,
        page_size: int | None = None,
        block_table: Tensor | None = None,
        cmp_ratio: int | None = None,
        cmp_kv: Tensor | None = None,
        cu_seqlens_cmp: Tensor | None = None,
        cmp_causal: bool = False,
        cmp_indices: Tensor | None = None,
        cmp_topk_length: Tensor | None = None,
        cmp_block_table: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        raw, others = Keys(kv, cu_seqlens_kv, indices, topk_length, block_table), None
        if cmp_kv is not None and cu_seqlens_cmp is not None and cmp_ratio:
            others = Keys(cmp_kv, cu_seqlens_cmp, cmp_indices, cmp_topk_length, cmp_block_table)
        elif cmp_kv is not None or cmp_ratio:
            raise ValueError("compressed keys need cmp_kv, cu_seqlens_cmp and cmp_ratio")
        options = scale, sinks, causal, window, seqused_q, seqused_kv, page_size, cmp_ratio or 1, cmp_causal
        return implementation(CompressedProblem(q, cu_seqlens_q, raw, others, *options))

    compressed.__doc__ = summary
    return kernel("compressed_mla", **keywords)(compressed)


def gathered(q: Tensor, kv: Tensor, indices: Tensor, *, scale: float, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Calls `Gathered` with the arguments that `Lowered` passes."""
    return Gathered()(SparseProblem(q, kv, indices, scale, q.shape[-1], sinks))


torch_sparse_mla = declare_sparse(Gathered(), "Sparse MLA in plain PyTorch, with every option", deterministic=True)
torch_compressed_mla = declare_compressed(
    Lowered(gathered), "Compressed MLA on top of torch_sparse_mla", deterministic=True
)

QUICK = ["torch_sparse_mla", "torch_compressed_mla"]

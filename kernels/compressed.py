"""Compressed MLA on top of any sparse MLA kernel: every mask, length and block table becomes one row of indices."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

# (q [B,S,H,D], kv [B,Skv,D], indices [B,S,K], *, scale, sinks) -> out, lse
SparseKernel = Callable[..., tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Keys:
    """Raw or compressed keys, and the indices that select among them."""

    rows: Tensor
    cu_seqlens: Tensor
    indices: Tensor | None = None
    topk_length: Tensor | None = None
    block_table: Tensor | None = None


@dataclass(frozen=True)
class CompressedProblem:
    q: Tensor
    cu_seqlens_q: Tensor
    raw: Keys
    compressed: Keys | None = None
    scale: float | None = None
    sinks: Tensor | None = None
    causal: bool = False
    window: tuple[int, int] | None = None
    seqused_q: Tensor | None = None
    seqused_kv: Tensor | None = None
    page_size: int | None = None
    cmp_ratio: int = 1
    cmp_causal: bool = False


class Lowered:
    """Runs compressed MLA as one call of a sparse MLA kernel.

    Keys that come without `indices` cost an index for each query that may see them.
    """

    def __init__(self, sparse: SparseKernel) -> None:
        self.sparse = sparse

    def __call__(self, p: CompressedProblem) -> tuple[Tensor, Tensor]:
        _validate(p)
        spans = list(itertools.pairwise(p.cu_seqlens_q.tolist()))
        q_lens = [end - start for start, end in spans] if p.seqused_q is None else p.seqused_q.tolist()
        kv_lens = (p.raw.cu_seqlens.diff() if p.seqused_kv is None else p.seqused_kv).tolist()
        blocks = {}
        for document, ((start, _), q_len, kv_len) in enumerate(zip(spans, q_lens, kv_lens)):
            if q_len:
                blocks[start] = self.document(p, document, slice(start, start + q_len), kv_len)
        width = max((block.shape[1] for block in blocks.values()), default=1)
        indices = torch.full((len(p.q), width), -1, dtype=torch.int32, device=p.q.device)
        for start, block in blocks.items():
            indices[start : start + len(block), : block.shape[1]] = block
        kv = p.raw.rows if p.compressed is None else torch.cat([p.raw.rows, p.compressed.rows])
        scale = p.q.shape[-1] ** -0.5 if p.scale is None else p.scale
        out, lse = self.sparse(p.q[None], kv[None], indices[None], scale=scale, sinks=p.sinks)
        return out[0], lse[0]

    def document(self, p: CompressedProblem, document: int, queries: slice, kv_len: int) -> Tensor:
        """Returns the indices of one document's queries, into the raw keys followed by the compressed ones."""
        positions = self.positions(queries.stop - queries.start, kv_len).to(p.q.device)[:, None]
        raw = self.listed(p, p.raw, document, queries, *self.raw_range(p, positions, kv_len))
        if p.compressed is None:
            return raw
        last = self.last_compressed(p, positions, kv_len)
        compressed = self.listed(p, p.compressed, document, queries, torch.zeros_like(last), last)
        return torch.cat([raw, compressed + len(p.raw.rows) * (compressed >= 0)], 1)

    def positions(self, q_len: int, kv_len: int) -> Tensor:
        """Returns each query's position among the keys, with causal aligned bottom right."""
        return torch.arange(kv_len - q_len, kv_len)

    def raw_range(self, p: CompressedProblem, positions: Tensor, kv_len: int) -> tuple[Tensor, Tensor]:
        """Returns the first and the last raw key that each query may see."""
        far = kv_len + len(positions)
        before, after = (far if n < 0 else n for n in p.window or (-1, -1))
        return (positions - before).clamp(min=0), (positions + (0 if p.causal else after)).clamp(max=kv_len - 1)

    def last_compressed(self, p: CompressedProblem, positions: Tensor, kv_len: int) -> Tensor:
        """Returns the last compressed key that each query may see. A key is visible once all of its raw keys are."""
        return (positions + 1 if p.cmp_causal else torch.full_like(positions, kv_len)) // p.cmp_ratio - 1

    def listed(
        self, p: CompressedProblem, keys: Keys, document: int, queries: slice, first: Tensor, last: Tensor
    ) -> Tensor:
        """Returns the rows of `keys` that each query attends to, with -1 in the other slots."""
        if keys.indices is None:
            tokens = first + torch.arange(max(1, int((last - first).max()) + 1), device=first.device)
        else:
            tokens = keys.indices[queries].long()
        visible = (first <= tokens) & (tokens <= last)
        if keys.topk_length is not None:
            visible &= torch.arange(tokens.shape[1], device=tokens.device) < keys.topk_length[queries, None]
        return self.row_of(p, keys, document, tokens.where(visible, 0)).where(visible, -1)

    def row_of(self, p: CompressedProblem, keys: Keys, document: int, tokens: Tensor) -> Tensor:
        """Maps positions within a document to rows of `keys`, through the block table if there is one."""
        if keys.block_table is None or p.page_size is None:
            return keys.cu_seqlens[document] + tokens
        return keys.block_table[document][tokens // p.page_size] * p.page_size + tokens % p.page_size


def _validate(p: CompressedProblem) -> None:
    for keys in filter(None, (p.raw, p.compressed)):
        if p.q.dim() != 3 or keys.rows.shape[1:] != p.q.shape[2:]:
            raise ValueError(f"q must be [T,H,D] and keys [rows,D]; got {list(p.q.shape)} and {list(keys.rows.shape)}")
        if keys.cu_seqlens.shape != p.cu_seqlens_q.shape:
            raise ValueError(f"the queries have {len(p.cu_seqlens_q)} offsets, but the keys {len(keys.cu_seqlens)}")
        if keys.indices is not None and keys.indices.shape[:-1] != p.q.shape[:1]:
            raise ValueError(f"indices must be [{len(p.q)}, K]; got {list(keys.indices.shape)}")
        if (keys.block_table is None) != (p.page_size is None):
            raise ValueError("page_size needs a block table for each kind of keys, and a block table needs page_size")

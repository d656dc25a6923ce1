"""Causal attention by KV all-gather: gather K and V, attend locally, reduce-scatter their gradients back.

Each run of local queries attends to its document's keys up to its own end: its prefix.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from .algorithm import Algorithm, Block, Job, Queries, Rows, add
from .arguments import check_inputs, check_share, document_lengths, offsets_of
from .collectives import all_gather, reduce_scatter, size_and_rank
from .local import Documents, LocalKernel


@functools.lru_cache(maxsize=64)
def zigzag_prefixes(offsets: tuple[int, ...], ranks: int, rank: int, device: torch.device) -> Block:
    """Returns the block for a rank's two chunks of each document, with the gathered keys that are their prefixes."""
    sizes = torch.tensor(document_lengths(offsets, 2 * ranks, "2 * ranks")) // (2 * ranks)
    q_lens = sizes.repeat_interleave(2)
    kv_lens = q_lens * torch.tensor([rank + 1, 2 * ranks - rank]).repeat(len(sizes))
    prefix = torch.repeat_interleave(kv_lens)
    position = torch.arange(len(prefix)) - (kv_lens.cumsum(0) - kv_lens)[prefix]
    size, local_start = q_lens[prefix], 2 * (sizes.cumsum(0) - sizes)[prefix // 2]
    chunk = position // size
    owner = torch.minimum(chunk, 2 * ranks - 1 - chunk)
    rows = owner * (offsets[-1] // ranks) + local_start + (chunk >= ranks) * size + position % size
    documents = Documents(tuple(q_lens.tolist()), tuple(kv_lens.tolist()), device)
    return Block(keys=rows.to(device), causal=True, documents=documents)


@functools.lru_cache(maxsize=64)
def contiguous_prefixes(offsets: tuple[int, ...], ranks: int, rank: int, device: torch.device) -> Block:
    """Returns the block for a rank's part of the pack. Only its first document's prefix reaches into other ranks."""
    lengths = torch.tensor(document_lengths(offsets))
    if offsets[-1] % ranks:
        raise ValueError(f"a pack of {offsets[-1]} tokens does not split into ranks = {ranks} parts; pad it")
    first, last = (offsets[-1] // ranks * n for n in (rank, rank + 1))
    starts, ends = lengths.cumsum(0) - lengths, lengths.cumsum(0).clamp(max=last)
    starts, ends = (x[ends > starts.clamp(min=first)] for x in (starts, ends))
    documents = Documents(tuple((ends - starts.clamp(min=first)).tolist()), tuple((ends - starts).tolist()), device)
    return Block(keys=slice(int(starts[0]), last), causal=True, documents=documents)


class AllGather(Algorithm[Block]):
    """Gathers K and V in both passes, so that only a rank's own are kept between them."""

    def packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens: Tensor,
        group: Any,
        scale: float | None,
        balanced: bool = True,
        local: LocalKernel | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Does the work of `allgather_packed_attention`."""
        check_inputs(q, k, v, "THD")
        block = self.prefixes(cu_seqlens, balanced, group, q)
        out, lse = self(q[None], k[None], v[None], block, group, scale, local)
        return out.squeeze(0), lse.squeeze(0)

    def prefixes(self, cu_seqlens: Tensor, balanced: bool, group: Any, q: Tensor) -> Block:
        offsets, (ranks, rank) = offsets_of(cu_seqlens), size_and_rank(group)
        block = (zigzag_prefixes if balanced else contiguous_prefixes)(offsets, ranks, rank, q.device)
        check_share(offsets[-1], len(q), ranks)
        return block

    def forward(self, job: Job[Block], q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        return job.forward(job.layout, q, all_gather(kv[0], job.group)[None])

    def backward(self, job: Job[Block], queries: Queries, kv: Tensor) -> tuple[Tensor, Tensor]:
        gathered = all_gather(kv[0], job.group)[None]
        dq, prefixes = job.backward(job.layout, queries, gathered)
        dkv = torch.zeros_like(gathered, dtype=torch.float32)
        self.scatter(dkv, job.layout.keys, prefixes)
        return dq, self.reduce(dkv[0], job.group)[None]

    def scatter(self, gathered: Tensor, rows: Rows, gradients: Tensor) -> None:
        """Adds the prefixes' gradients to their gathered keys'. It must add: a document's two prefixes overlap."""
        add(gathered, rows, gradients)

    def reduce(self, gathered: Tensor, group: Any) -> Tensor:
        return reduce_scatter(gathered, group)


def allgather_packed_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens: Tensor,
    *,
    group: Any = None,
    scale: float | None = None,
    balanced: bool = True,
    local: LocalKernel | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs causal attention on `[T/ranks,H,D]`, by KV all-gather.

    Each document is split zigzag if `balanced`; otherwise the pack is split contiguously.
    """
    return AllGather().packed(q, k, v, cu_seqlens, group, scale, balanced, local)


def allgather_dense_attention(
    q: Tensor, k: Tensor, v: Tensor, *, group: Any = None, scale: float | None = None, local: LocalKernel | None = None
) -> tuple[Tensor, Tensor]:
    """Runs causal attention on `[S/ranks,B,H,D]`, split zigzag, by KV all-gather. `lse` is `[B,Hq,S/ranks]`."""
    check_inputs(q, k, v, "SBHD")
    one_document = torch.tensor([0, len(q) * size_and_rank(group)[0]], device="cpu")
    # With the sequence first, batch entries are just more heads.
    out, lse = AllGather().packed(
        q.flatten(1, 2), k.flatten(1, 2), v.flatten(1, 2), one_document, group, scale, True, local
    )
    return out.unflatten(1, q.shape[1:3]), lse.unflatten(0, q.shape[1:3])

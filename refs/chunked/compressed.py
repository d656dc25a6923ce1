"""Compressed MLA: one softmax over some of a packed document's raw keys and some of its compressed keys."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor

from ..band import Band
from ..noise.estimate import Estimate
from ..noise.rounding import Rounding
from ..partitions import checked_offsets
from .slots import attend_slots
from .sparse import check_common, check_indices, leading


def compressed_mla(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_kv: Tensor,
    *,
    grad_out: Tensor | None = None,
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
    lse_includes_sink: bool = True,
    slots_read: str = "all",
    empty_lse: float | None = None,
    rounds: Iterable[str] = (),
    ranks: int = 1,
) -> dict[str, Estimate]:
    """Attention of `q [T,H,D]` over `kv [Tkv,D]` and `cmp_kv [Tc,D]`, whose rows are both keys and values.

    Returns `out [T,H,D]` and `lse [T,H]`; given `grad_out`, also `dq`, `dkv`, `dcmp_kv` and `dsinks`. docs/ops.md
    defines the options.
    """
    if q.dim() != 3 or any(x is not None and x.shape[1:] != q.shape[2:] for x in (kv, cmp_kv)):
        shapes = ", ".join(str(list(x.shape)) for x in (q, kv, cmp_kv) if x is not None)
        raise ValueError(f"q must be [T,H,D], and kv and cmp_kv [rows,D]; got {shapes}")
    given = [x is not None for x in (cmp_ratio, cmp_kv, cu_seqlens_cmp)]
    if any(given) != all(given) or (cmp_ratio is not None and cmp_ratio < 1):
        raise ValueError("compressed keys need cmp_kv, cu_seqlens_cmp and a cmp_ratio of 1 or more")
    check_common(q, grad_out, sinks, q.shape[-1], slots_read)
    Band.of(1, 1, causal, window, "bottom_right")  # raises for a bad window
    queries = _Packing.of("q", len(q), cu_seqlens_q, seqused_q)
    keys = _Packing.of("kv", len(kv), cu_seqlens_kv, seqused_kv, page_size, block_table)
    if len(queries.used) != len(keys.used):
        raise ValueError(f"cu_seqlens_q has {len(queries.used)} documents but cu_seqlens_kv has {len(keys.used)}")

    token = torch.arange(len(q), device=q.device)
    document = (torch.searchsorted(queries.starts, token, right=True) - 1).clamp(min=0)
    within = token - queries.starts[document]
    used, length = within < queries.used[document], keys.used[document]
    position = within + length - queries.used[document]
    left, right = window or (-1, -1)
    right = 0 if causal else right
    first = (position - left).clamp(min=0) if left >= 0 else torch.zeros_like(position)
    end = length.minimum(position + right + 1) if right >= 0 else length
    branches = [_Branch("indices", keys, document, first, end * used, indices, topk_length, offset=0)]
    if cmp_kv is not None and cu_seqlens_cmp is not None and cmp_ratio:
        packing = _Packing.of("cmp_kv", len(cmp_kv), cu_seqlens_cmp, keys.used // cmp_ratio, page_size, cmp_block_table)
        end = (length.minimum(position + 1) if cmp_causal else length) // cmp_ratio * used
        branches.append(_Branch("cmp_indices", packing, document, 0 * end, end, cmp_indices, cmp_topk_length, len(kv)))

    results = attend_slots(
        q,
        kv if cmp_kv is None else torch.cat([kv, cmp_kv]),
        lambda rows: torch.cat([branch.slots(rows, slots_read) for branch in branches], -1),
        sum(branch.width for branch in branches),
        grad_out=grad_out,
        scale=q.shape[-1] ** -0.5 if scale is None else scale,
        value_dim=q.shape[-1],
        sinks=sinks,
        lse_includes_sink=lse_includes_sink,
        empty_lse=empty_lse,
        rounding=Rounding(q.dtype, rounds, ranks),
    )
    results["lse"].sigma[~used] = math.inf
    if grad_out is not None and cmp_kv is not None:
        both = results["dkv"]
        results |= {"dkv": both.map(lambda x: x[: len(kv)]), "dcmp_kv": both.map(lambda x: x[len(kv) :])}
    return results


@dataclass(frozen=True)
class _Packing:
    """Where each document's tokens are stored, and how many of them are in use."""

    starts: Tensor
    used: Tensor
    page_size: int | None
    table: Tensor | None

    @classmethod
    def of(
        cls,
        name: str,
        rows: int,
        cu_seqlens: Tensor,
        used: Tensor | None,
        page_size: int | None = None,
        table: Tensor | None = None,
    ) -> "_Packing":
        """Checks the offsets, lengths and block table of the tensor `name`, which has `rows` rows."""
        if (page_size is None) != (table is None) or (page_size is not None and page_size < 1):
            raise ValueError(f"paged {name} needs both a block table and a page_size of 1 or more")
        checked_offsets(cu_seqlens, f"the offsets of {name}", rows=None if page_size else rows)
        lengths = cu_seqlens.long().diff()
        used = lengths if used is None else used.long()
        if not len(lengths) or used.shape != lengths.shape or ((used < 0) | (used > lengths)).any():
            raise ValueError(f"{name} has documents of {lengths.tolist()} rows, which cannot hold {used.tolist()}")
        if table is not None and page_size:
            pages = -(-used // page_size)
            if table.dim() != 2 or len(table) != len(used) or table.shape[1] < pages.max():
                raise ValueError(f"the block table of {name} must be [{len(used)}, {int(pages.max())} or more]")
            listed = table[torch.arange(table.shape[1], device=table.device) < pages[:, None]]
            if ((listed < 0) | (listed >= rows // page_size)).any():
                raise ValueError(f"the block table of {name} lists a page outside 0..{rows // page_size - 1}")
        return cls(cu_seqlens.long()[:-1].contiguous(), used, page_size, table)

    def rows(self, document: Tensor, token: Tensor) -> Tensor:
        """Returns the row that holds each `token` of each `document`."""
        if self.table is None or not self.page_size or not self.table.numel():
            return self.starts[document] + token
        return self.table.long()[document, token // self.page_size] * self.page_size + token % self.page_size


@dataclass(frozen=True)
class _Branch:
    """Raw or compressed keys. Each query may see those of its `document` from `first` up to `end`."""

    name: str
    packing: _Packing
    document: Tensor
    first: Tensor
    end: Tensor
    indices: Tensor | None
    lengths: Tensor | None
    offset: int  # of its rows, once both kinds of keys are laid end to end

    def __post_init__(self) -> None:
        if self.indices is None and self.lengths is not None:
            raise ValueError(f"a length for each row makes no sense without {self.name}")
        if self.indices is not None:
            if self.indices.dim() != 2 or len(self.indices) != len(self.document):
                raise ValueError(f"{self.name} must be [{len(self.document)}, K]; got {list(self.indices.shape)}")
            check_indices(self.name, self.indices, self.lengths)

    @property
    def width(self) -> int:
        """The most slots that any query needs."""
        if self.indices is not None:
            return self.indices.shape[1]
        return int((self.end - self.first).clamp(min=0).max()) if len(self.end) else 0

    def slots(self, rows: slice, slots_read: str) -> Tensor:
        """Returns the rows of the keys that the queries `rows` see, with -1 in the other slots."""
        first, end = self.first[rows, None], self.end[rows, None]
        if self.indices is None:
            token = first + torch.arange(max(1, int((end - first).max())), device=first.device)
        else:
            token = leading(self.indices[rows], None if self.lengths is None else self.lengths[rows], slots_read, end)
        allowed = (token >= first) & (token < end)
        return (self.packing.rows(self.document[rows, None], token * allowed) + self.offset).masked_fill(~allowed, -1)

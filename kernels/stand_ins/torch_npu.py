"""torch_npu's `npu_fusion_attention` and its gradient, in all five layouts and sparse modes 0 to 4."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import softmax
from .notes import note_use, refuse

__all__ = ["npu_fusion_attention", "npu_fusion_attention_grad"]

_NO_LIMIT = 2**31 - 1
_COPIES = 8  # of each row's statistics, along their last axis
_COMPRESSED = 2048  # the side of the triangular mask that modes 2 to 4 take, whatever the lengths
_LAYOUTS = ("BSH", "SBH", "BSND", "BNSD", "TND")


@dataclass(frozen=True)
class _Call:
    """The arguments that the forward and the gradient share."""

    heads: int
    layout: str
    mask: Tensor | None
    scale: float
    band: tuple[int, int]
    mode: int
    ends_q: Sequence[int] | None
    ends_k: Sequence[int] | None
    softmax_layout: str

    def __post_init__(self) -> None:
        note_use("torch_npu's npu_fusion_attention")
        refuse("npu_fusion_attention", **{f"sparse_mode={self.mode}": self.mode not in range(5)})
        if self.layout not in _LAYOUTS:
            raise RuntimeError(f"input_layout must be one of {', '.join(_LAYOUTS)}; got {self.layout!r}")
        if self.layout == "TND" and not (self.ends_q and len(self.ends_q) == len(self.ends_k or ())):
            raise RuntimeError("the layout TND needs actual_seq_qlen and actual_seq_kvlen, as lists of equal length")
        if self.mask is not None and self.mode >= 2 and self.mask.shape != (_COMPRESSED, _COMPRESSED):
            raise RuntimeError(
                f"sparse_mode={self.mode} needs a triangular atten_mask of {_COMPRESSED} x {_COMPRESSED}"
            )

    def unfolded(self, q: Tensor, k: Tensor, v: Tensor, *like_out: Tensor) -> list[Tensor]:
        """Views as `[B,S,H,D]`."""
        tensors = [q, k, v, *like_out]
        if self.layout in ("BSH", "SBH"):
            kv_heads = k.shape[2] * self.heads // q.shape[2]
            counts = [self.heads, kv_heads, kv_heads, self.heads, self.heads]
            tensors = [x.unflatten(2, (n, -1)) for x, n in zip(tensors, counts)]
        return [x[None] if self.layout == "TND" else self._swapped(x) for x in tensors]

    def folded(self, x: Tensor) -> Tensor:
        x = x[0] if self.layout == "TND" else self._swapped(x).contiguous()
        return x.flatten(2) if self.layout in ("BSH", "SBH") else x

    def _swapped(self, x: Tensor) -> Tensor:
        return x.transpose(*{"SBH": (0, 1), "BNSD": (1, 2)}.get(self.layout, (0, 0)))

    def documents(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, softmax.Scores]]:
        """The queries, keys and scores of each document. A dense batch is one. Zeros at the end are unused entries."""
        ends = (self.ends_q, self.ends_k) if self.layout == "TND" else ([q.shape[1]], [k.shape[1]])
        for queries, keys in zip(*(itertools.pairwise([0, *(x or ())]) for x in ends)):
            if queries[1] > queries[0]:
                yield slice(*queries), slice(*keys), self._rule(queries[1] - queries[0], keys[1] - keys[0])

    def _rule(self, queries: int, keys: int) -> softmax.Scores:
        if self.mask is None:  # then the mode and the band count for nothing
            return softmax.Scores(self.scale)
        left, right = self.band if self.mode in (0, 4) else (None, None if self.mode == 1 else 0)
        hidden = self.mask[..., :queries, :keys].bool() if self.mode < 2 else None
        return softmax.Scores(self.scale, keys - queries if self.mode > 2 else 0, left, right, hidden)

    def of_rows(self, statistics: Tensor, rows: slice) -> Tensor:
        """A document's view, as `[B,H,S,8]`. In TND the shape is `[T,H,8]`, but a document lies there head by head."""
        if self.layout != "TND":
            return statistics
        own = statistics[rows]
        return own.transpose(0, 1)[None] if self.softmax_layout == "TND" else own.view(1, self.heads, -1, _COPIES)

    def forward(self, *inputs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.unfolded(*inputs)
        shape = q.shape[1:3] if self.layout == "TND" else (len(q), self.heads, q.shape[1])
        out = q.new_zeros(*q.shape[:3], v.shape[3])
        largest, total = (q.new_zeros(*shape, _COPIES, dtype=torch.float32) for _ in range(2))
        for rows, keys, rule in self.documents(q, k):
            out[:, rows], top, sums = softmax.forward(q[:, rows], k[:, keys], v[:, keys], rule)
            top = top.masked_fill(sums == 0, torch.finfo(torch.float32).min)  # so that a merge gives it no weight
            self.of_rows(largest, rows).copy_(top[..., None])
            self.of_rows(total, rows).copy_(sums[..., None])
        return self.folded(out), largest, total

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *statistics: Tensor) -> list[Tensor]:
        q, k, v, out, dout = self.unfolded(q, k, v, out, dout)
        dq, dk, dv = (x.new_zeros(x.shape) for x in (q, k, v))
        for rows, keys, rule in self.documents(q, k):
            lse = softmax.lse_of(*(self.of_rows(x.contiguous(), rows)[..., 0] for x in statistics))
            dq[:, rows], dk[:, keys], dv[:, keys] = softmax.backward(
                dout[:, rows], q[:, rows], k[:, keys], v[:, keys], out[:, rows], lse, rule
            )
        return [self.folded(x) for x in (dq, dk, dv)]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, call: _Call) -> Any:
        out, *statistics = (x.clone() for x in call.forward(q, k, v))  # autograd forbids changing a view in place
        ctx.save_for_backward(q, k, v, out, *statistics)
        ctx.mark_non_differentiable(*statistics)
        ctx.call = call
        return out, *statistics

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *_: Tensor) -> Any:
        return *ctx.call.backward(dout, *ctx.saved_tensors), None


def _refuse(keep_prob: float, **unsupported: object) -> None:
    refuse("npu_fusion_attention", dropout=keep_prob != 1, **{name: x is not None for name, x in unsupported.items()})


def npu_fusion_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    head_num: int,
    input_layout: str,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    scale: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
    dropout_mask: Tensor | None = None,
    seed: int = 0,
    offset: int = 0,
) -> tuple[Any, ...]:
    """Returns out, softmax_max, softmax_sum, and placeholders for an unused tensor and for dropout's three numbers."""
    _refuse(keep_prob, pse=pse, padding_mask=padding_mask, prefix=prefix, sink=sink, dropout_mask=dropout_mask)
    band, ends = (pre_tockens, next_tockens), (actual_seq_qlen, actual_seq_kvlen)
    call = _Call(head_num, input_layout.upper(), atten_mask, scale, band, sparse_mode, *ends, softmax_layout)
    return *_Attention.apply(query, key, value, call), query.new_zeros(0), 0, 0, 0


def npu_fusion_attention_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dy: Tensor,
    head_num: int,
    input_layout: str,
    *,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    attention_in: Tensor,
    pse: Tensor | None = None,
    padding_mask: Tensor | None = None,
    atten_mask: Tensor | None = None,
    softmax_in: Tensor | None = None,
    scale_value: float = 1.0,
    keep_prob: float = 1.0,
    pre_tockens: int = _NO_LIMIT,
    next_tockens: int = _NO_LIMIT,
    inner_precise: int = 0,
    seed: int = 0,
    offset: int = 0,
    numels: int = 0,
    prefix: Sequence[int] | None = None,
    actual_seq_qlen: Sequence[int] | None = None,
    actual_seq_kvlen: Sequence[int] | None = None,
    sparse_mode: int = 0,
    gen_mask_parallel: bool = True,
    sync: bool = False,
    softmax_layout: str = "",
    sink: Tensor | None = None,
) -> tuple[Any, ...]:
    """Returns dq, dk and dv, and None for the gradients of pse and of the sink."""
    _refuse(keep_prob, pse=pse, padding_mask=padding_mask, prefix=prefix, sink=sink)
    band, ends = (pre_tockens, next_tockens), (actual_seq_qlen, actual_seq_kvlen)
    call = _Call(head_num, input_layout.upper(), atten_mask, scale_value, band, sparse_mode, *ends, softmax_layout)
    return *call.backward(dy, query, key, value, attention_in, softmax_max, softmax_sum), None, None

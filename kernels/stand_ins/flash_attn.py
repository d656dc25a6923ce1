"""The calls of flash-attn 2.8's `flash_attn_interface`, with their arguments, results and limits."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from . import softmax
from .notes import note_use, refuse

__all__ = [
    "_flash_attn_backward",
    "_flash_attn_forward",
    "_flash_attn_varlen_backward",
    "_flash_attn_varlen_forward",
    "flash_attn_func",
    "flash_attn_varlen_func",
]
VERSION = "2.8.4"  # frameworks choose their arguments by it


def _check(q: Tensor, k: Tensor, v: Tensor, dropout_p: float) -> None:
    note_use("flash_attn's attention")
    refuse("flash_attn", dropout=dropout_p)
    if q.dtype not in (torch.float16, torch.bfloat16) or not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("flash_attn takes q, k and v that are all float16 or all bfloat16")
    if q.shape[-1] % 8 or q.shape[-1] > 256 or k.shape != v.shape or q.shape[-1] != k.shape[-1]:
        raise RuntimeError("flash_attn takes one head size for q, k and v: a multiple of 8, up to 256")


def _rule(
    q: Tensor, k: Tensor, scale: float, causal: bool, left: int, right: int, softcap: float, slopes: Tensor | None
) -> tuple[softmax.Scores, Tensor | float]:
    """The scores, and what flash_attn's lse has on top of theirs.

    Its causal ALiBi adds slope x key, and not slope x (key - query). That changes no weight, but a merge sees it.
    """
    shift, left, right = k.shape[1] - q.shape[1], left if left < k.shape[1] else -1, 0 if causal else right
    rule = softmax.Scores(
        scale, shift, left if left >= 0 else None, right if right >= 0 else None, None, softcap, slopes
    )
    if slopes is None or left >= 0 or right:
        return rule, 0.0
    return rule, slopes[..., None] * (torch.arange(q.shape[1], device=q.device) + shift)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns out, lse `[B,H,Sq]`, and placeholders for the dropout mask and the generator's state."""
    _check(q, k, v, dropout_p)
    rule, extra = _rule(q, k, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    out, *statistics = softmax.forward(q, k, v, rule)
    return out, softmax.lse_of(*statistics) + extra, q.new_zeros(0), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
) -> None:
    """Overwrites `dq`, `dk` and `dv`."""
    _check(q, k, v, dropout_p)
    rule, extra = _rule(q, k, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes)
    for target, gradient in zip((dq, dk, dv), softmax.backward(dout, q, k, v, out, softmax_lse - extra, rule)):
        if target is not None:
            if (target.dtype, target.shape) != (gradient.dtype, gradient.shape):
                raise RuntimeError("flash_attn takes dq, dk and dv with the dtypes and shapes of q, k and v")
            target.detach().copy_(gradient)


def _documents(
    cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int, slopes: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor | None]]:
    """Each document's queries, keys and slopes."""
    if not cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32 or cu_seqlens_q.shape != cu_seqlens_k.shape:
        raise RuntimeError("flash_attn takes cu_seqlens_q and cu_seqlens_k as int32, for equally many documents")
    spans = (itertools.pairwise(x.tolist()) for x in (cu_seqlens_q, cu_seqlens_k))
    for index, (queries, keys) in enumerate(zip(*spans)):
        if queries[1] - queries[0] > max_seqlen_q or keys[1] - keys[0] > max_seqlen_k:
            raise RuntimeError(f"document {index} is longer than max_seqlen, by which flash_attn sizes its grid")
        yield slice(*queries), slice(*keys), slopes[index] if slopes is not None and slopes.dim() == 2 else slopes


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """As the dense forward, for each document. lse is `[H,T]`."""
    refuse("flash_attn", block_table=block_table is not None, leftpad_k=leftpad_k is not None)
    refuse("flash_attn", seqused_k=seqused_k is not None)
    options = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap
    out, lse = q.new_zeros(q.shape), q.new_full((q.shape[1], len(q)), torch.inf, dtype=torch.float32)
    for rows, keys, slopes in _documents(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, alibi_slopes):
        results = _flash_attn_forward(q[None, rows], k[None, keys], v[None, keys], *options, slopes, False)
        out[rows], lse[:, rows] = results[0][0], results[1][0]
    return out, lse, q.new_zeros(0), q.new_zeros(2, dtype=torch.int64)


def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: Tensor | None,
    deterministic: bool,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> None:
    """Overwrites the documents' rows of `dq`, `dk` and `dv`, and with `zero_tensors` clears the rest."""
    for target in (x for x in (dq, dk, dv) if zero_tensors and x is not None):
        target.detach().zero_()
    options = dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap
    for rows, keys, slopes in _documents(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, alibi_slopes):
        inputs = dout[None, rows], q[None, rows], k[None, keys], v[None, keys], out[None, rows]
        gradients = [x if x is None else x[None, at] for x, at in ((dq, rows), (dk, keys), (dv, keys))]
        arguments: list[Any] = [*inputs, softmax_lse[None, :, rows], *gradients, *options, slopes, deterministic]
        _flash_attn_backward(*arguments)


class _Attention(torch.autograd.Function):
    """Ties a forward to its backward. `options` are the arguments that follow the tensors in both."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, packed: bool, options: tuple[Any, ...]) -> Any:
        forward: Callable[..., Any] = _flash_attn_varlen_forward if packed else _flash_attn_forward
        out, lse, *_ = forward(q, k, v, *options, False)
        ctx.save_for_backward(q, k, v, out, lse)
        ctx.packed, ctx.options = packed, options
        return out, lse

    @staticmethod
    def backward(ctx: Any, dout: Tensor, _: Tensor) -> Any:  # flash_attn drops the gradient of lse too
        backward: Callable[..., Any] = _flash_attn_varlen_backward if ctx.packed else _flash_attn_backward
        saved = ctx.saved_tensors
        gradients = [torch.zeros_like(x) for x in saved[:3]]
        backward(dout, *saved, *gradients, *ctx.options, False)
        return *gradients, None, None


def _attend(q: Tensor, k: Tensor, v: Tensor, packed: bool, options: tuple[Any, ...], with_lse: bool) -> Any:
    padded = map(functools.partial(torch.nn.functional.pad, pad=(0, -q.shape[-1] % 8)), (q, k, v))
    out, lse = _Attention.apply(*padded, packed, options)
    out = out[..., : q.shape[-1]]
    return (out, lse, q.new_zeros(0)) if with_lse else out


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    return _attend(q, k, v, False, (dropout_p, scale, causal, *window_size, softcap, alibi_slopes), return_attn_probs)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    refuse("flash_attn", block_table=block_table is not None)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    documents = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = *documents, dropout_p, scale, causal, *window_size, softcap, alibi_slopes
    return _attend(q, k, v, True, options, return_attn_probs)

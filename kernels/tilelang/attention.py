"""FlashAttention-2 for training, on batches and on packed documents."""

import copy
import functools
import math
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .attention_programs import dkv_program, dq_program, forward_program
from .attention_tiles import WIDEST, choose_tiles
from .softmax import Form, cropped, require, require_alike, require_shape, widened
from .target import Variant, dense

Gradients = tuple[Tensor, Tensor, Tensor]


def attention(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, causal: bool = False, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Returns `out [B,Sq,Hq,Dv]`, differentiable, and the natural-log `lse [B,Hq,Sq]`.

    Takes `q [B,Sq,Hq,D]`, `k [B,Sk,Hkv,D]` and `v [B,Sk,Hkv,Dv]`. `causal` is aligned bottom right. `mask` is bool,
    True where visible, and broadcasts to `[B,Hq,Sq,Sk]`. A row that sees no key gives 0 and -inf. All results repeat
    bit for bit.
    """
    return _Attention.apply(q, k, v, mask, Plan.batched(q, k, v, scale, causal, mask))


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs `attention` within each document of `q [Tq,Hq,D]`, `k` and `v`; `lse` is `[Hq,Tq]`.

    The offsets are int32 and rise from 0. Rows after the last document give zeros. Given both longest lengths, a call
    on a GPU trusts them and the offsets, and does not wait for the device.
    """
    longest = max_seqlen_q, max_seqlen_k
    return _Attention.apply(q, k, v, None, Plan.packed(q, k, v, cu_seqlens_q, cu_seqlens_k, scale, causal, *longest))


def attention_forward(
    q: Tensor, k: Tensor, v: Tensor, *, scale: float | None = None, causal: bool = False, mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Runs `attention` without autograd."""
    return Plan.batched(q, k, v, scale, causal, mask).forward(q, k, v)


def attention_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    mask: Tensor | None = None,
) -> Gradients:
    """Returns dq, dk and dv. If `out` and `lse` cover more keys than these, the results are these keys' part."""
    return Plan.batched(q, k, v, scale, causal, mask).checked_backward(q, k, v, out, lse, grad_out)


class Plan:
    """The launches for tensors of given forms, worked out once: at small sizes the host is slower than the device.

    `offsets` are those of packed queries and keys, which have no batch axis or one of 1, and `longest` their longest
    lengths. With `spare_rows` there may be rows after the last document, which no block writes.
    """

    def __init__(
        self,
        q: Form,
        k: Form,
        v: Form,
        scale: float,
        causal: bool,
        longest: tuple[int, int],
        offsets: tuple[Tensor, Tensor] | None = None,
        spare_rows: bool = False,
    ) -> None:
        (*tokens, heads, self._head_dim), self._value_dim = q.shape, v.shape[-1]
        tiles = choose_tiles(self._head_dim, self._value_dim, q.dtype, q.device.type)
        self._widths, self._spare_rows = (tiles.key_width, tiles.value_width), spare_rows
        self._lacks_batch = len(tokens) == 1
        self._out_shape, self._lse_shape = (*tokens, heads, tiles.value_width), (*tokens[:-1], heads, tokens[-1])
        self._is_empty = 0 in q.shape or 0 in k.shape
        self._forward, self._dq, self._dkv = (x(tiles, q.dtype) for x in (forward_program, dq_program, dkv_program))
        no_offsets, no_flags = _never_read(q.device)
        documents = (*offsets, 1, len(offsets[0]) - 1) if offsets else (no_offsets, no_offsets, 0, tokens[0])
        self._options = *documents, int(bool(causal)), scale
        self._masking: tuple[Any, ...] = 0, no_flags, 0, 0, 0, 0
        lengths = longest[0], longest[0], longest[1]
        self._blocks = [-(-n // tile.own) for n, tile in zip(lengths, (tiles.forward, tiles.dq, tiles.dkv))]

    @staticmethod
    def batched(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool, mask: Tensor | None) -> "Plan":
        """Checks a batch, and plans for it."""
        forms = (q.shape, q.dtype, q.device), (k.shape, k.dtype, k.device), (v.shape, v.dtype, v.device)
        plan = _batched(forms, None if scale is None else float(scale), bool(causal))
        if mask is None:
            return plan
        require("mask", mask, None, torch.bool, q.device)
        full = [q.shape[0], q.shape[2], q.shape[1], k.shape[1]]
        if mask.dim() > 4 or any(size not in (1, whole) for size, whole in zip(mask.shape[::-1], full[::-1])):
            raise ValueError(f"mask has shape {list(mask.shape)}, which does not broadcast to {full}")
        plan, mask = copy.copy(plan), mask.expand(full)
        if not plan._is_empty:  # the mask is read by its strides, and never expanded in memory
            span = 1 + sum((size - 1) * stride for size, stride in zip(full, mask.stride()))
            plan._masking = 1, dense(mask.as_strided((span,), (1,)).view(torch.uint8)), *mask.stride()
        return plan

    @staticmethod
    def packed(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        scale: float | None,
        causal: bool,
        longest_q: int | None,
        longest_k: int | None,
    ) -> "Plan":
        """Checks packed documents, and plans for them."""
        scale, shape = _validate(q, k, v, "T,H,D", scale), (max(cu_seqlens_q.numel(), 1),)
        longest = _longest("q", cu_seqlens_q, shape, q, longest_q), _longest("k", cu_seqlens_k, shape, k, longest_k)
        return Plan(q, k, v, scale, causal, longest, (dense(cu_seqlens_q), dense(cu_seqlens_k)), spare_rows=True)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Launches the forward kernel, and returns `out` and `lse`."""
        key_width, value_width = self._widths
        out, lse = q.new_empty(self._out_shape), q.new_empty(self._lse_shape, dtype=torch.float32)
        if self._spare_rows or self._is_empty:
            out.zero_(), lse.fill_(-torch.inf)
        if not self._is_empty:
            inputs = widened(q, key_width), widened(k, key_width), widened(v, value_width)
            self._launch(self._forward, self._blocks[0], *inputs, out, lse)
            del inputs
        return cropped(out, self._value_dim), lse

    def backward(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        """Launches the kernel for dq and the one for dk and dv, and returns the three."""
        if self._is_empty:
            return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        key_width, value_width = self._widths
        q, k, v = widened(q, key_width), widened(k, key_width), widened(v, value_width)
        grad_out, out = widened(grad_out, value_width), widened(out, value_width)
        allocate = torch.zeros_like if self._spare_rows else torch.empty_like
        # A block reads its rows of `out` before it writes those of dq, so a padded copy can hold both.
        dq = out if self._value_dim < value_width == key_width else allocate(q)
        dk, dv, terms = allocate(k), allocate(v), lse.new_empty((*self._lse_shape, 2))
        self._launch(self._dq, self._blocks[1], q, k, v, grad_out, terms, out, dense(lse), dq)
        self._launch(self._dkv, self._blocks[2], q, k, v, grad_out, terms, dk, dv)
        del q, k, v, grad_out, out
        return cropped(dq, self._head_dim), cropped(dk, self._head_dim), cropped(dv, self._value_dim)

    def checked_backward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor
    ) -> Gradients:
        """Runs `backward` on results that are the caller's."""
        for name, x in {"out": out, "grad_out": grad_out}.items():
            require(name, x, (*q.shape[:-1], v.shape[-1]), q.dtype, q.device)
        require("lse", lse, self._lse_shape, torch.float32, q.device)
        return self.backward(q, k, v, out, lse, grad_out)

    def _launch(self, kernel: Variant, blocks: int, *tensors: Tensor) -> None:
        kernel(*([x[None] for x in tensors] if self._lacks_batch else tensors), *self._options, *self._masking, blocks)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, plan: Plan) -> tuple[Tensor, Tensor]:
        out, lse = plan.forward(q, k, v)
        ctx.plan = plan
        ctx.save_for_backward(q, k, v, out, lse, mask)  # the mask, so that autograd objects if it is changed
        ctx.mark_non_differentiable(lse)
        ctx.set_materialize_grads(False)  # or a kernel would fill the gradient of lse with zeros
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if grad_out is None:
            return (None,) * 5
        return (once_differentiable(_gradients) if torch.is_grad_enabled() else _gradients)(ctx, grad_out)


def _gradients(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
    return *ctx.plan.backward(*ctx.saved_tensors[:5], grad_out), None, None


@functools.lru_cache(maxsize=256)
def _batched(forms: tuple[tuple[Any, ...], ...], scale: float | None, causal: bool) -> Plan:
    q, k, v = (SimpleNamespace(shape=shape, dtype=dtype, device=device) for shape, dtype, device in forms)
    return Plan(q, k, v, _validate(q, k, v, "B,S,H,D", scale), causal, (q.shape[1], k.shape[1]))


@functools.cache
def _never_read(device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns stand-ins for the offsets of a batch and for a mask that is not given."""
    return torch.empty(1, dtype=torch.int32, device=device), torch.empty(1, dtype=torch.uint8, device=device)


def _validate(q: Form, k: Form, v: Form, axes: str, scale: float | None) -> float:
    """Checks the shapes, dtypes and devices, and returns the scale."""
    if not len(q.shape) == len(k.shape) == len(v.shape) == axes.count(",") + 1:
        raise ValueError(f"q, k and v must be [{axes}]; got {', '.join(str(list(x.shape)) for x in (q, k, v))}")
    require_alike(q=q, k=k, v=v)
    (*batch, q_len, heads, head_dim), (k_len, kv_heads, _), value_dim = q.shape, k.shape[-3:], v.shape[-1]
    require_shape("k", k, (*batch, k_len, kv_heads, head_dim))
    require_shape("v", v, (*batch, k_len, kv_heads, value_dim))
    if not kv_heads or heads % kv_heads:
        raise ValueError(f"q has {heads} heads, which is not a multiple of the {kv_heads} of k and v")
    for name, length, channels in (("q", q_len, head_dim), ("v", k_len, value_dim)):
        if not 1 <= channels <= WIDEST:
            raise ValueError(f"{name} has {channels} channels; the kernel takes 1 to {WIDEST}")
        if (tokens := math.prod(batch) * length) >= 2**30:  # a query's position is added to a key's, in int32
            raise ValueError(f"{name} has {tokens} tokens; the kernel takes fewer than 2^30")
    return head_dim**-0.5 if scale is None else float(scale)


def _longest(name: str, offsets: Tensor, shape: tuple[int], tokens: Tensor, claimed: int | None) -> int:
    """Returns the longest document's length. It checks the offsets, unless they are on a GPU and a length is given."""
    require(f"cu_seqlens_{name}", offsets, shape, torch.int32, tokens.device)
    if claimed is not None and offsets.is_cuda:
        return max(int(claimed), 1)
    offsets = offsets.cpu()
    if offsets[0] != 0 or offsets[-1] > len(tokens) or (offsets.diff() < 0).any():
        raise ValueError(
            f"cu_seqlens_{name} must rise from 0, within the {len(tokens)} tokens of {name}; got {offsets}"
        )
    longest = max(offsets.diff().tolist(), default=0)
    if claimed is not None and claimed < longest:
        raise ValueError(f"max_seqlen_{name}={claimed}, but a document has {longest} tokens")
    return max(longest, 1)

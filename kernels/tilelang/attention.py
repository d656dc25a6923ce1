"""FlashAttention-2 for training, on batches and on packed documents."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .attention_programs import dkv_program, dq_program, forward_program
from .attention_tiles import WIDEST, choose_tiles
from .softmax import LOG2_E, cropped, require, require_alike, row_dots, widened
from .target import dense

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
    return Plan.batched(q, k, v, scale, causal, mask).backward(q, k, v, out, lse, grad_out)


@dataclass(frozen=True)
class Plan:
    """Which keys each query sees, for tensors whose shapes have been checked."""

    cu_seqlens_q: Tensor
    cu_seqlens_k: Tensor
    longest_q: int
    longest_k: int
    scale: float
    causal: bool
    mask: Tensor | None = None
    spare_rows: bool = False  # there may be some after the last document, which no block writes

    @staticmethod
    def batched(q: Tensor, k: Tensor, v: Tensor, scale: float | None, causal: bool, mask: Tensor | None) -> "Plan":
        """Checks a batch, and describes it as documents of equal length."""
        scale = _validate(q, k, v, "B,S,H,D", scale)
        (batch, q_len, heads, _), k_len = q.shape, k.shape[1]
        if mask is not None:
            require("mask", mask, None, torch.bool, q.device)
            full = [batch, heads, q_len, k_len]
            if mask.dim() > 4 or any(size not in (1, whole) for size, whole in zip(mask.shape[::-1], full[::-1])):
                raise ValueError(f"mask has shape {list(mask.shape)}, which does not broadcast to {full}")
            mask = mask.expand(full)
        entries = torch.arange(batch + 1, dtype=torch.int32, device=q.device)
        return Plan(entries * q_len, entries * k_len, q_len, k_len, scale, causal, mask)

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
        """Checks packed documents, and describes them."""
        scale, shape = _validate(q, k, v, "T,H,D", scale), (max(cu_seqlens_q.numel(), 1),)
        longest_q = _longest("q", cu_seqlens_q, shape, q, longest_q)
        longest_k = _longest("k", cu_seqlens_k, shape, k, longest_k)
        return Plan(dense(cu_seqlens_q), dense(cu_seqlens_k), longest_q, longest_k, scale, causal, spare_rows=True)

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Launches the forward kernel, and returns `out` and `lse`."""
        tiles = choose_tiles(q.shape[-1], v.shape[-1], q.dtype, q.device.type)
        out = q.new_empty(*q.shape[:-1], tiles.value_width)
        lse = q.new_empty(q.shape[-2], *q.shape[:-2], dtype=torch.float32)
        if self.spare_rows or not k.numel():
            out.zero_(), lse.fill_(-torch.inf)
        if q.numel() and k.numel():
            inputs = _packed(q, tiles.key_width), _packed(k, tiles.key_width), _packed(v, tiles.value_width)
            blocks = -(-self.longest_q // tiles.forward.own)
            forward_program(tiles, q.dtype)(*inputs, out.flatten(0, -3), lse.flatten(1), *self._arguments, blocks)
        return cropped(out, v.shape[-1]), lse.movedim(0, -2).contiguous()

    def backward(self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        """Launches the kernel for dq and the one for dk and dv, and returns the three."""
        for name, x in {"out": out, "grad_out": grad_out}.items():
            require(name, x, (*q.shape[:-1], v.shape[-1]), q.dtype, q.device)
        require("lse", lse, (*q.shape[:-3], q.shape[-2], q.shape[-3]), torch.float32, q.device)
        if not q.numel() or not k.numel():
            return torch.zeros_like(q), torch.zeros_like(k), torch.zeros_like(v)
        tiles = choose_tiles(q.shape[-1], v.shape[-1], q.dtype, q.device.type)
        grad = _packed(grad_out, tiles.value_width)
        delta = dense(row_dots(grad, _packed(out, tiles.value_width)).T)
        lse_log2 = dense((lse.detach() * LOG2_E).masked_fill_(lse == -torch.inf, 0).movedim(-2, 0).flatten(1))
        inputs = _packed(q, tiles.key_width), _packed(k, tiles.key_width), _packed(v, tiles.value_width)
        gradients = list(map(torch.zeros_like if self.spare_rows else torch.empty_like, inputs))
        before, after = (*inputs, grad, lse_log2, delta), (*self._arguments, self.scale)
        dq_program(tiles, q.dtype)(*before, gradients[0], *after, -(-self.longest_q // tiles.dq.own))
        dkv_program(tiles, q.dtype)(*before, *gradients[1:], *after, -(-self.longest_k // tiles.dkv.own))
        del inputs, grad, before
        dq, dk, dv = (cropped(gradients.pop(0), x.shape[-1]).view(x.shape) for x in (q, k, v))
        return dq, dk, dv

    @functools.cached_property
    def _arguments(self) -> tuple[Any, ...]:
        """Returns the arguments that every kernel takes. The mask is read by its strides, and never expanded."""
        device, mask = self.cu_seqlens_q.device, self.mask
        if mask is None:
            flags, strides = (torch.empty(4, dtype=dtype, device=device) for dtype in (torch.uint8, torch.int64))
        else:
            span = 1 + sum((size - 1) * stride for size, stride in zip(mask.shape, mask.stride()))
            flags = dense(mask.as_strided((span,), (1,)).view(torch.uint8))
            strides = torch.tensor(mask.stride()).to(device, non_blocking=True)
        offsets = self.cu_seqlens_q, self.cu_seqlens_k
        return *offsets, flags, strides, int(mask is not None), int(bool(self.causal)), self.scale * LOG2_E


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, plan: Plan) -> tuple[Tensor, Tensor]:
        out, lse = plan.forward(q, k, v)
        ctx.plan = plan
        ctx.save_for_backward(q, k, v, out, lse, mask)  # the mask, so that autograd objects if it is changed
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        return *ctx.plan.backward(*ctx.saved_tensors[:5], grad_out), None, None


def _packed(x: Tensor, width: int) -> Tensor:
    return widened(x, width).flatten(0, -3)


def _validate(q: Tensor, k: Tensor, v: Tensor, axes: str, scale: float | None) -> float:
    """Checks the shapes, dtypes and devices, and returns the scale."""
    if any(x.dim() != len(axes.split(",")) for x in (q, k, v)):
        raise ValueError(f"q, k and v must be [{axes}]; got {', '.join(str(list(x.shape)) for x in (q, k, v))}")
    require_alike(q=q, k=k, v=v)
    require("k", k, (*q.shape[:-3], *k.shape[-3:-1], q.shape[-1]), q.dtype, q.device)
    require("v", v, (*k.shape[:-1], v.shape[-1]), q.dtype, q.device)
    if not k.shape[-2] or q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q has {q.shape[-2]} heads, which is not a multiple of the {k.shape[-2]} of k and v")
    for name, x in {"q": q, "v": v}.items():
        if not 1 <= x.shape[-1] <= WIDEST:
            raise ValueError(f"{name} has {x.shape[-1]} channels; the kernel takes 1 to {WIDEST}")
        if x.shape[:-2].numel() >= 2**30:  # a query's position is added to a key's, in int32
            raise ValueError(f"{name} has {x.shape[:-2].numel()} tokens; the kernel takes fewer than 2^30")
    return q.shape[-1] ** -0.5 if scale is None else float(scale)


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

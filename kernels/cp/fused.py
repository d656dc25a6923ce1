"""The default local kernel: torch's fused attention, called below autograd so that it takes the final out and lse.

The CPU has one fused kernel. CUDA has flash, for unmasked 16-bit heads of up to 256 channels, and the efficient one.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .local import Documents, Gradients, LocalKernel, merge

aten = torch.ops.aten
_cpu_forward = aten._scaled_dot_product_flash_attention_for_cpu.default
_cpu_backward = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
_CPU_TAKES_GQA = torch.__version__ >= "2.11"  # that of 2.6 reads past the KV heads, without an error


class Fused(LocalKernel):
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if mask is None and _flash_takes(q, v):
            return _flash_forward(q, k, v, _as_documents(q, k), scale, causal)
        if causal and (past := k.shape[1] - q.shape[1]):  # the other kernels align causal top left
            out, lse = _forward(q, k[:, :past], v[:, :past], scale, False, None)
            part, part_lse = _forward(q, k[:, past:], v[:, past:], scale, True, None)
            out, lse = merge(out, lse.mT[..., None], part, part_lse.mT[..., None])
            return out, lse[..., 0].mT.float()
        return _forward(q, k, v, scale, causal, mask)

    def backward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        *,
        scale: float,
        causal: bool,
        mask: Tensor | None,
    ) -> Gradients:
        if mask is None and _flash_takes(q, v):
            return _flash_backward(q, k, v, out, lse, grad_out, _as_documents(q, k), scale, causal)
        if causal and (past := k.shape[1] - q.shape[1]):
            dq, dk, dv = _backward(q, k[:, :past], v[:, :past], out, lse, grad_out, scale, False, None)
            last = _backward(q, k[:, past:], v[:, past:], out, lse, grad_out, scale, True, None)
            return dq.float() + last[0], torch.cat([dk, last[1]], 1), torch.cat([dv, last[2]], 1)
        return _backward(q, k, v, out, lse, grad_out, scale, causal, mask)

    def forward_packed(
        self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, *, scale: float, causal: bool
    ) -> tuple[Tensor, Tensor]:
        if _flash_takes(q, v):
            return _flash_forward(q, k, v, documents, scale, causal)
        return super().forward_packed(q, k, v, documents, scale=scale, causal=causal)

    def backward_packed(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        grad_out: Tensor,
        documents: Documents,
        *,
        scale: float,
        causal: bool,
    ) -> Gradients:
        if _flash_takes(q, v):
            return _flash_backward(q, k, v, out, lse, grad_out, documents, scale, causal)
        return super().backward_packed(q, k, v, out, lse, grad_out, documents, scale=scale, causal=causal)


def _on_cpu(x: Tensor) -> bool:
    return x.is_cpu


def _flash_takes(q: Tensor, v: Tensor) -> bool:
    return not _on_cpu(q) and q.dtype != torch.float32 and max(q.shape[-1], v.shape[-1]) <= 256


def _operands(scale: float, q: Tensor, *others: Tensor) -> tuple[float, list[Tensor]]:
    """Returns a positive scale, and the tensors padded to one width that a fused kernel can take."""
    if scale <= 0:  # fused kernels scale their minus infinity too, and give NaN
        q, scale = (-q, -scale) if scale else (q * 0, 1.0)
    tensors = [q, *others]
    width = max(x.shape[-1] for x in tensors)
    if _on_cpu(q):  # its 16-bit kernel keeps its sums in 16 bits, and is no faster for it
        tensors = [x.float() if x.shape[-1] == width else F.pad(x.float(), (0, width - x.shape[-1])) for x in tensors]
        return scale, [x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format) for x in tensors]
    width += -width % 8
    # Always copies: these kernels assume aligned memory, which even a contiguous view need not be.
    tensors = [x if x.shape[-1] == width else F.pad(x, (0, width - x.shape[-1])) for x in tensors]
    return scale, [x.clone(memory_format=torch.contiguous_format) for x in tensors]


def _restored(gradients: Any, scale: float, q: Tensor, v: Tensor) -> Gradients:
    """Undoes `_operands`."""
    dq, dk, dv = (
        x if x.shape[-1] == like.shape[-1] else x[..., : like.shape[-1]] for x, like in zip(gradients, (q, q, v))
    )
    return dq if scale > 0 else -dq if scale else dq * 0, dk, dv


def _bias(mask: Tensor | None, q: Tensor) -> Tensor | None:
    """Turns a mask into a bias for `q [B,H,Sq,D]`, with every row aligned as the efficient kernel needs."""
    if mask is None:
        return None
    keys = mask.shape[-1]
    bias = q.new_zeros(*mask.shape[:-1], keys + (0 if _on_cpu(q) else -keys % 16))[..., :keys]
    bias.masked_fill_(~mask, -math.inf)
    return bias if _on_cpu(q) else bias.expand(*q.shape[:3], keys)


def _heads_first(q: Tensor, k: Tensor, v: Tensor, *others: Tensor) -> list[Tensor]:
    if not (_on_cpu(q) and _CPU_TAKES_GQA) and q.shape[2] != k.shape[2]:  # the efficient kernel never does
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    return [x.transpose(1, 2) for x in (q, k, v, *others)]


def _forward(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, mask: Tensor | None) -> tuple[Tensor, Tensor]:
    scale, tensors = _operands(scale, q, k, v)
    tensors = _heads_first(*tensors)
    bias = _bias(mask, tensors[0])
    if _on_cpu(q):
        out, lse = _cpu_forward(*tensors, 0.0, causal, attn_mask=bias, scale=scale)
        if math.isnan(tensors[0].sum() + tensors[1].sum()):  # it takes a row of NaN for an empty one, and gives zeros
            in_keys = k.isnan().any((1, 3)).repeat_interleave(q.shape[2] // k.shape[2], 1)
            has_nan = q.isnan().any(-1).mT | in_keys[..., None]
            out, lse = out.masked_fill(has_nan[..., None], math.nan), lse.masked_fill(has_nan, math.nan)
    else:
        out, lse, _, _ = aten._scaled_dot_product_efficient_attention(*tensors, bias, True, 0.0, causal, scale=scale)
        lse = lse[..., : q.shape[1]]
    if mask is not None:
        empty = ~mask.any(-1)
        out, lse = out.masked_fill(empty[..., None], 0), lse.masked_fill(empty, -math.inf)
    return out.transpose(1, 2)[..., : v.shape[-1]], lse


def _backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    scale: float,
    causal: bool,
    mask: Tensor | None,
) -> Gradients:
    positive, tensors = _operands(scale, q, k, v, out, grad_out)
    *inputs, out, grad_out = _heads_first(*tensors)
    bias = _bias(mask, inputs[0])
    if _on_cpu(q):
        gradients = _cpu_backward(grad_out, *inputs, out, lse, 0.0, causal, attn_mask=bias, scale=positive)
        if _CPU_TAKES_GQA:
            return _restored([x.transpose(1, 2) for x in gradients], scale, q, v)
    else:
        lse = F.pad(lse, (0, -lse.shape[-1] % 32), value=math.inf).clone(memory_format=torch.contiguous_format)
        no_seed = torch.zeros((), dtype=torch.int64)
        gradients = aten._scaled_dot_product_efficient_attention_backward(
            grad_out, *inputs, bias, out, lse, no_seed, no_seed, 0.0, [True, True, True, False], causal, scale=positive
        )
    dq, dk, dv = (x.transpose(1, 2) for x in gradients[:3])
    dk, dv = (x.unflatten(2, (k.shape[2], -1)).sum(3, dtype=torch.float32) for x in (dk, dv))
    return _restored((dq, dk, dv), scale, q, v)


def _as_documents(q: Tensor, k: Tensor) -> Documents:
    """Describes a batch as packed documents. Given a batch, flash may split the keys and write past the end of lse."""
    return Documents((q.shape[1],) * len(q), (k.shape[1],) * len(k), q.device)


def _offsets(documents: Documents) -> tuple[Tensor, Tensor, int, int]:
    # A longest document of one query would select flash's decoding path, which splits the keys too.
    return documents.cu_seqlens_q, documents.cu_seqlens_k, max(2, *documents.q_lens), max(documents.kv_lens)


def _flash_forward(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float, causal: bool
) -> tuple[Tensor, Tensor]:
    scale, tensors = _operands(scale, q, k, v)
    packed = (x.flatten(0, 1) for x in tensors)
    out, lse, *_ = aten._flash_attention_forward(*packed, *_offsets(documents), 0.0, causal, False, scale=scale)
    return out.unflatten(0, q.shape[:2])[..., : v.shape[-1]], lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def _flash_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_out: Tensor,
    documents: Documents,
    scale: float,
    causal: bool,
) -> Gradients:
    positive, tensors = _operands(scale, q, k, v, out, grad_out)
    *inputs, grad_out = (x.flatten(0, 1) for x in tensors)
    lse = lse.transpose(0, 1).flatten(1).clone(memory_format=torch.contiguous_format)
    no_seed, unused = torch.zeros(2, dtype=torch.uint64, device=q.device), torch.empty(0, device=q.device)
    gradients = aten._flash_attention_backward(
        grad_out, *inputs, lse, *_offsets(documents), 0.0, causal, no_seed, unused, scale=positive
    )
    return _restored([x.unflatten(0, (len(q), -1)) for x in gradients], scale, q, v)

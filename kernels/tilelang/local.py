"""FlashAttention in TileLang as the local kernel of the context-parallel algorithms."""

from torch import Tensor

from ..cp.local import Documents, Gradients, LocalKernel
from .attention import Plan, attention_backward, attention_forward


class TileLangKernel(LocalKernel):
    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, *, scale: float, causal: bool, mask: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        return attention_forward(q, k, v, scale=scale, causal=causal, mask=mask)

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
        return attention_backward(q, k, v, out.to(q.dtype), lse, grad_out, scale=scale, causal=causal, mask=mask)

    def forward_packed(
        self, q: Tensor, k: Tensor, v: Tensor, documents: Documents, *, scale: float, causal: bool
    ) -> tuple[Tensor, Tensor]:
        return _plan(q, k, v, documents, scale, causal).forward(q, k, v)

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
        return _plan(q, k, v, documents, scale, causal).checked_backward(q, k, v, out.to(q.dtype), lse, grad_out)


def _plan(q: Tensor, k: Tensor, v: Tensor, documents: Documents, scale: float, causal: bool) -> Plan:
    longest = max(documents.q_lens), max(documents.kv_lens)
    return Plan(q, k, v, scale, causal, longest, (documents.cu_seqlens_q, documents.cu_seqlens_k))

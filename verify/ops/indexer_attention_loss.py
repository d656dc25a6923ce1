"""The loss of DeepSeek's lightning indexer in Megatron-LM's form: its target comes from the main attention."""

import math

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.defined.inputs import Input
from ..defined.formula import define_op


def _earlier_keys(case: Case, generator: torch.Generator) -> Tensor:
    """Different keys up to each query's own, in any order, and then -1."""
    slots = torch.arange(max(case.tokens, case.topk))
    visible = slots <= torch.arange(case.tokens)[:, None]
    priority = torch.rand(case.batch, *visible.shape, generator=generator) * visible
    return priority.topk(case.topk).indices.where(visible[:, : case.topk], -1)


def _head_weights(case: Case, generator: torch.Generator) -> Tensor:
    """They hold the scale of the scores, as the model's do."""
    w = torch.randn(case.batch, case.tokens, case.index_heads, generator=generator)
    return w / math.sqrt(case.index_heads * case.index_dim)


@define_op(
    inputs={
        "q": "batch tokens index_heads index_dim",
        "k": "batch tokens index_dim",
        "w": Input("batch tokens index_heads", values=_head_weights),
        "indices": Input("batch tokens topk", index_of="tokens", values=_earlier_keys),
        "attn_q": Input("batch tokens kv_heads*group head_dim", grad=False),
        "attn_k": Input("batch tokens kv_heads head_dim", grad=False),
        "loss_mask": Input("batch tokens", dtype=torch.bool),
    },
    outputs={"loss": ""},
    options={"sparse": [False, True], "scale": [None, 0.2], "coeff": [1.0, 0.01], "eps": [None, 1e-10]},
)
def indexer_attention_loss(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    indices: Tensor,
    attn_q: Tensor,
    attn_k: Tensor,
    *,
    loss_mask: Tensor | None = None,
    sparse: bool = False,
    scale: float | None = None,
    coeff: float = 1.0,
    eps: float | None = None,
) -> Tensor:
    """The mean KL divergence from the attention heads' mean weights to the softmax of the index scores.

    Both are causal, and if `sparse` see only the keys in `indices`. `eps` is added inside both logarithms.
    """
    batch, tokens, heads, head_dim = attn_q.shape
    hidden = torch.ones(batch, tokens, tokens, dtype=torch.bool, device=q.device).triu(1)
    if sparse:  # a spare column takes the -1s
        hidden = hidden.new_ones(batch, tokens, tokens + 1).scatter(-1, indices % (tokens + 1), False)[..., :-1]
    keys = attn_k.detach().repeat_interleave(heads // attn_k.shape[2], 2)
    logits = torch.einsum("bthd,bshd->bhts", attn_q.detach(), keys) * (scale or head_dim**-0.5)
    target = logits.masked_fill(hidden[:, None], -math.inf).softmax(-1).mean(1)
    scores = (torch.einsum("bthd,bsd->bths", q, k).relu() * w[..., None]).sum(2)
    log_p = scores.masked_fill(hidden, -math.inf).log_softmax(-1).masked_fill(hidden, 0)
    log_p = (log_p.exp() + eps).log() if eps else log_p
    divergence = (target * ((target + (eps or 1e-30)).log() - log_p)).sum(-1)
    counted = torch.ones_like(hidden[..., 0]) if loss_mask is None else loss_mask
    return coeff * divergence.where(counted, 0).sum() / counted.sum().clamp(min=1)

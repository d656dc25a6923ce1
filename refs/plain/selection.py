"""Top-k, the lightning indexer, and the loss that trains the indexer."""

import math

import torch
from torch import Tensor


def topk(scores: Tensor, starts: Tensor, ends: Tensor, *, k: int) -> Tensor:
    """Returns the indices `[T,k]` of the highest `scores [T,N]` from `starts [T]` to before `ends [T]`, then -1."""
    indices = torch.full((len(scores), k), -1, device=scores.device)
    for t, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        best = start + scores[t, start:end].argsort(descending=True)[:k]
        indices[t, : len(best)] = best
    return indices


def _index_scores(q: Tensor, k: Tensor, w: Tensor, scale: float | None) -> Tensor:
    """Returns the sum over heads of `w * relu(scale * q . k)`, `[B,Sq,Sk]`."""
    products = torch.einsum("bqhd,bkd->bqhk", q, k) * (q.shape[-1] ** -0.5 if scale is None else scale)
    return (w[..., None] * products.relu()).sum(2)


_topk = topk  # `indexer` has an argument of that name


def indexer(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    *,
    topk: int,
    scale: float | None = None,
    causal: bool = False,
    window: int | None = None,
    ratio: int | None = None,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    causal_align: str = "bottom_right",
) -> tuple[Tensor, Tensor]:
    """Returns `indices [B,Sq,topk]` and `scores [B,Sq,Sk]` for `q [B,Sq,H,D]`, `k [B,Sk,D]` and `w [B,Sq,H]`.

    A key stands for `ratio` tokens, and the newest `window` keys are no candidates. Those that are none score -inf.
    """
    scores = _index_scores(q, k, w, scale)
    batch, q_len, kv_len = scores.shape
    t, j = torch.arange(q_len, device=q.device), torch.arange(kv_len, device=q.device)
    starts = t.new_zeros(batch, q_len) if starts is None else starts
    ends = t.new_full((batch, q_len), kv_len) if ends is None else ends
    if causal or window or ratio:
        earlier = {"bottom_right": kv_len - q_len // (ratio or 1), "top_left": 0}[causal_align]
        ends = ends.minimum(earlier + (t + 1) // (ratio or 1) - (window or 0)).clamp(min=0)
    scores = scores.where((starts[..., None] <= j) & (j < ends[..., None]), -math.inf)
    return torch.stack([_topk(scores[b], starts[b], ends[b], k=topk) for b in range(batch)]), scores


def indexer_loss(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    indices: Tensor,
    target: Tensor,
    *,
    scale: float | None = None,
    coeff: float | Tensor = 1.0,
    loss_mask: Tensor | None = None,
    eps: float = 1e-10,
) -> Tensor:
    """Returns the mean KL divergence from `target [B,Sq,K]` to the softmax of the scores at `indices [B,Sq,K]`.

    -1 is an empty slot. The mean is over the rows that `loss_mask [B,Sq]` keeps. Autograd differentiates through
    `eps`; the gradient `p - target` that kernels usually take is that of `eps=0`.
    """
    in_use = indices >= 0
    scores = _index_scores(q, k, w, scale).gather(-1, indices.long().clamp(min=0))
    log_p = scores.where(in_use, torch.finfo(scores.dtype).min).log_softmax(-1).where(in_use, 0)
    log_p = log_p.logaddexp(log_p.new_tensor(eps).log())  # ln(p + eps), finite even where p underflows
    target = target.detach().where(in_use, 0)
    divergence = coeff * (torch.xlogy(target, target + eps) - target * log_p).sum(-1)
    counted = divergence.flatten() if loss_mask is None else divergence[loss_mask]
    return counted.sum() / max(len(counted), 1)

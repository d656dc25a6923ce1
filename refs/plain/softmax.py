"""What the definitions of attention share: which keys a query sees, and a softmax with a sink."""

import math

import torch
from torch import Tensor


def positions(q_len: int, kv_len: int, causal_align: str, device: torch.device) -> Tensor:
    """Returns the position `[Sq,1]` of each query among the keys."""
    first = {"bottom_right": kv_len - q_len, "top_left": 0}[causal_align]
    return first + torch.arange(q_len, device=device)[:, None]


def visible(position: Tensor, kv_len: int, causal: bool, window: tuple[int, int] | None) -> Tensor:
    """Returns which keys `[Sq,Sk]` the queries at `position [Sq,1]` see. A side of -1 leaves the window open."""
    left, right = (math.inf if side == -1 else side for side in window or (-1, -1))
    ahead = torch.arange(kv_len, device=position.device) - position
    return (-left <= ahead) & (ahead <= (0 if causal else right))


def softmax(scores: Tensor, sinks: Tensor | None, lse_includes_sink: bool) -> tuple[Tensor, Tensor]:
    """Returns the probabilities of `scores [...,H,keys]`, and their log-sum-exp `[...,H]`, which has no gradient.

    A sink is one more score, whose probability goes to no key. A row of nothing but minus infinity gets zeros.
    """
    sinks = scores.new_tensor([-math.inf]) if sinks is None else sinks.to(scores.dtype)
    with_sink = torch.cat([scores, sinks[:, None].expand(*scores.shape[:-1], 1)], -1)
    empty = with_sink.isneginf().all(-1, keepdim=True)
    p = with_sink.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)
    return p[..., :-1], (with_sink if lse_includes_sink else scores).detach().logsumexp(-1)

"""The lightning indexer: it scores the keys that each query may choose from, and keeps the best."""

import math
from collections.abc import Iterable

import torch
from torch import Tensor

from ..band import ALIGNMENTS
from ..noise.estimate import Estimate
from ..noise.rounding import FLOOR, Rounding
from .blocks import block_elements
from .indexer_scores import HeadSum, validate_operands
from .topk import best, in_range, validate_bounds


@torch.no_grad()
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
    rounds: Iterable[str] = (),
    ranks: int = 1,
) -> dict[str, Estimate]:
    """Scores `sum over heads of w * relu(scale * q . k)` for `q [B,Sq,H,D]`, `k [B,Sk,D]` and `w [B,Sq,H]`.

    A query's candidates run from `starts [B,Sq]` to before `ends [B,Sq]`, and before its `causal_ends`. Returns
    `scores [B,Sq,Sk]`, whose sigma is infinite for a key that is no candidate, and `indices [B,Sq,topk]`, one of the
    right answers: best first, then -1.
    """
    validate_operands(q, k, w)
    (batch, q_len, heads, head_dim), kv_len = q.shape, k.shape[1]
    for name, x in (("starts", starts), ("ends", ends)):
        if x is not None:
            validate_bounds(name, x, q.shape[:2], kv_len)
    last = causal_ends(q_len, kv_len, causal, window, ratio, causal_align).to(q.device).expand(batch, q_len)
    first, last = torch.zeros_like(last) if starts is None else starts, last if ends is None else last.minimum(ends)
    rounding, scale = Rounding(q.dtype, rounds, ranks), head_dim**-0.5 if scale is None else scale
    value, sigma = (q.new_full((batch, q_len, kv_len), x, dtype=torch.float64) for x in (-math.inf, math.inf))

    budget = block_elements(q.device)
    keys_at_once = max(1, min(kv_len, budget // (16 * heads)))
    rows_at_once = max(1, budget // (heads * keys_at_once))
    for b in range(batch):
        queries, keys, weights = q[b].double(), k[b].double(), w[b].double()
        for rows in (slice(start, start + rows_at_once) for start in range(0, q_len, rows_at_once)):
            for start in range(int(first[b, rows].min()), int(last[b, rows].max()), keys_at_once):
                span = slice(start, start + keys_at_once)
                scores = HeadSum(queries[rows], keys[span], weights[rows], scale, rounding)
                seen = in_range(first[b, rows] - start, last[b, rows] - start, scores.value.shape[1])
                value[b, rows, span] = scores.value.where(seen, -math.inf)
                sigma[b, rows, span] = (scores.noise.variance.sqrt() + FLOOR).where(seen, math.inf)
    ranked = Estimate(value, sigma)
    return {"indices": best(ranked, topk), "scores": ranked}


def causal_ends(q_len: int, kv_len: int, causal: bool, window: int | None, ratio: int | None, align: str) -> Tensor:
    """Returns for each query the key before which its candidates end. `window` and `ratio` each imply `causal`.

    One key stands for `ratio` tokens, and is seen once they have all come. The newest `window` keys are attended
    anyway, so they are no candidates. Aligned bottom right, the last query sees every key.
    """
    if align not in ALIGNMENTS:
        raise ValueError(f"causal_align={align!r} must be one of {ALIGNMENTS}")
    for name, value, least in (("window", window, 0), ("ratio", ratio, 1)):
        if value is not None and (type(value) is not int or value < least):
            raise ValueError(f"{name}={value!r} must be an integer of at least {least}, or None")
    if not (causal or window or ratio):
        return torch.full((q_len,), kv_len)
    earlier = kv_len - q_len // (ratio or 1) if align == "bottom_right" else 0
    return (earlier + torch.arange(1, q_len + 1) // (ratio or 1) - (window or 0)).clamp(0, kv_len)

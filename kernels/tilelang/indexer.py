"""The lightning indexer and its loss, for training. Every result repeats bit for bit, with either back end."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..indexer import Indexer, IndexerProblem
from ..indexer_loss import EPS, IndexerLoss, LossProblem
from . import indexer_programs as programs
from .ordered_sum import in_order, least_bytes
from .softmax import widened
from .target import DTYPES, dense

BACKENDS = ("tilelang", "unfused")
SCRATCH_BYTES = 2**28
_WIDTHS = (128, 256)  # head sizes are padded to one of these
_BYTES_PER_SCORE = 24  # a float32 score, and what choosing among them holds


@torch.no_grad()
def indexer_scores(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int = 0,
    ratio: int = 1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    backend: str = "tilelang",
) -> Tensor:
    """Returns float32 `scores [B,Sq,Sk]` for `q [B,Sq,H,D]`, `k [B,Sk,D]` and `w [B,Sq,H]`.

    A key that is not a candidate scores minus infinity. The options are those of the op `indexer`. Gradients come from
    `indexer_loss`.
    """
    p = _problem(q, k, w, 1, scale, causal, window, ratio, starts, ends, backend)
    return _scores(p, *Indexer().ranges(p), backend)


@torch.no_grad()
def indexer(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    *,
    topk: int,
    scale: float | None = None,
    causal: bool = False,
    window: int = 0,
    ratio: int = 1,
    starts: Tensor | None = None,
    ends: Tensor | None = None,
    backend: str = "tilelang",
    scratch_bytes: int = SCRATCH_BYTES,
) -> Tensor:
    """Returns int32 `indices [B,Sq,topk]`: each query's best keys in rising order, then -1.

    It holds about `scratch_bytes` of scores at a time, and at least those of one query in each batch entry.
    """
    p = _problem(q, k, w, topk, scale, causal, window, ratio, starts, ends, backend)
    (starts, ends), (batch, kv_len) = Indexer().ranges(p), k.shape[:2]
    indices = q.new_full((*q.shape[:2], topk), -1, dtype=torch.int32)
    step = max(1, scratch_bytes // max(_BYTES_PER_SCORE * batch * kv_len, 1))
    for rows in (slice(start, start + step) for start in range(0, q.shape[1] if k.numel() else 0, step)):
        scores = _scores(p.but(q=q[:, rows], w=w[:, rows]), starts[:, rows], ends[:, rows], backend)
        chosen = Indexer.select(scores, starts[:, rows], ends[:, rows], topk)
        chosen = chosen.masked_fill(chosen < 0, kv_len).sort().values
        indices[:, rows] = chosen.masked_fill(chosen == kv_len, -1)
    return indices


def indexer_loss(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    indices: Tensor,
    target: Tensor,
    *,
    scale: float | None = None,
    coeff: float = 1.0,
    loss_mask: Tensor | None = None,
    count: int | Tensor | None = None,
    backend: str = "tilelang",
    scratch_bytes: int = SCRATCH_BYTES,
) -> Tensor:
    """Computes the op `indexer_loss`: a float32 scalar, differentiable in `q`, `k` and `w`.

    An index outside the keys is an empty slot. `count` replaces N; under context parallelism pass that of all ranks.
    TileLang's backward holds `scratch_bytes` of terms of dk at a time, and at least those of one query.
    """
    _validate(q, k, w, backend)
    if indices.dim() != 3 or indices.shape[:2] != q.shape[:2] or indices.dtype not in (torch.int32, torch.int64):
        raise ValueError(f"indices must be integers [B,Sq,K] with q's B and Sq; got {_described(indices)}")
    if target.shape != indices.shape or not target.is_floating_point():
        raise ValueError(f"target must be floating point {list(indices.shape)}; got {_described(target)}")
    if loss_mask is not None and (loss_mask.shape != q.shape[:2] or loss_mask.dtype != torch.bool):
        raise ValueError(f"loss_mask must be boolean {list(q.shape[:2])}; got {_described(loss_mask)}")
    _validate_devices(q, indices=indices, target=target, loss_mask=loss_mask)
    if not indices.numel() or not k.numel():
        return sum((x.flatten()[:0].sum().float() for x in (k, w)), q.flatten()[:0].sum().float())
    indices, scale = indices.masked_fill(indices >= k.shape[1], -1), q.shape[3] ** -0.5 if scale is None else scale
    p = LossProblem(q, k, w, indices, target.detach().float(), float(scale), coeff, loss_mask, count)
    return IndexerLoss()(p) if backend == "unfused" else _Loss.apply(p, scratch_bytes, q, k, w)


def _scores(p: IndexerProblem, starts: Tensor, ends: Tensor, backend: str) -> Tensor:
    (batch, q_len), kv_len = p.q.shape[:2], p.k.shape[1]
    if not batch * q_len * kv_len:
        return p.q.new_empty(batch, q_len, kv_len, dtype=torch.float32)
    if backend == "unfused":
        return Indexer().scores(p).masked_fill_(~Indexer.select.candidates(starts, ends, kv_len), -math.inf)
    spare = (0, -q_len % programs.QUERIES)
    first = F.pad(starts, spare, value=kv_len).unflatten(1, (-1, programs.QUERIES)).amin(2)
    last = F.pad(ends, spare, value=0).unflatten(1, (-1, programs.QUERIES)).amax(2)
    ranges, spans = (torch.stack([x.int() for x in pair], -1) for pair in ((starts, ends), (first, last)))
    q, k, scores = _padded(p.q), _padded(p.k), p.q.new_empty(batch, q_len, kv_len, dtype=torch.float32)
    programs.all_scores(q.shape[-1], q.dtype)(q, k, dense(p.w.float()), dense(ranges), dense(spans), scores, p.scale)
    return scores


class _Loss(torch.autograd.Function):
    """The loss in TileLang. Batch entries are laid end to end, so the kernels see only rows and keys."""

    @staticmethod
    def forward(ctx: Any, p: LossProblem, scratch_bytes: int, q: Tensor, k: Tensor, w: Tensor) -> Tensor:
        plain, everything, spare = IndexerLoss(), slice(None), (0, -p.indices.shape[2] % programs.SLOTS)
        p = p.but(indices=F.pad(p.indices, spare, value=-1), target=F.pad(p.target, spare))
        valid = plain.valid(p, everything).flatten(0, 1)
        addresses = plain.addresses(p, everything).flatten(0, 1).masked_fill(~valid, -1)
        addresses, operands = dense(addresses.int()), _flat(q, k, w)
        parts = q.new_empty(-(-q.shape[2] // programs.HEADS), *addresses.shape, dtype=torch.float32)
        programs.chosen_scores(operands[0].shape[-1], q.dtype)(*operands, addresses, parts, p.scale)
        probabilities = plain.probabilities(p, parts.sum(0), valid)
        target = p.target.flatten(0, 1).masked_fill(~valid, 0)
        ctx.save_for_backward(q, k, w, addresses, probabilities - target)
        ctx.scale, ctx.per_row, ctx.scratch_bytes = p.scale, p.coeff / plain.count(p), scratch_bytes
        return (target * ((target + EPS).log() - (probabilities + EPS).log())).sum() * ctx.per_row

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        *inputs, addresses, by_score = ctx.saved_tensors
        q, k, w = _flat(*inputs)
        (slots, width), groups = (addresses.shape[1], q.shape[2]), -(-q.shape[1] // programs.HEADS)
        # Rows are scaled to a peak of 1, and back in float32, so that float16 does not flush their small gradients.
        peak = by_score.abs().amax(1).clamp(min=1e-30)
        dq, dw, dk = torch.empty_like(q), torch.empty_like(w), torch.zeros_like(k, dtype=torch.float32)
        unit, gain = by_score / peak[:, None], peak * (grad * ctx.per_row)
        budget = max(ctx.scratch_bytes, least_bytes(groups, slots, width))
        for rows, places, spill in in_order(addresses, groups, dk, budget):
            given = (q[rows], k, w[rows], addresses[rows], unit[rows], gain[rows])
            part_of_dw = torch.empty_like(dw[rows])  # a slice of dw may not be aligned
            results = (dq[rows], part_of_dw, dk, places, spill)
            programs.chosen_gradients(width, q.dtype)(*map(dense, given), *results, ctx.scale)
            dw[rows] = part_of_dw
        gradients = zip((dq, dk, dw), inputs)
        return None, None, *(dx[..., : x.shape[-1]].reshape(x.shape).to(x.dtype) for dx, x in gradients)


def _flat(q: Tensor, k: Tensor, w: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return _padded(q).flatten(0, 1), _padded(k).flatten(0, 1), dense(w.float()).flatten(0, 1)


def _padded(x: Tensor) -> Tensor:
    return widened(x, next(width for width in _WIDTHS if width >= x.shape[-1]))


def _problem(
    q: Tensor,
    k: Tensor,
    w: Tensor,
    topk: int,
    scale: float | None,
    causal: bool,
    window: int,
    ratio: int,
    starts: Tensor | None,
    ends: Tensor | None,
    backend: str,
) -> IndexerProblem:
    _validate(q, k, w, backend)
    for name, value, least in (("topk", topk, 1), ("window", window, 0), ("ratio", ratio, 1)):
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name}={value!r} must be an integer of at least {least}")
    for name, x in (("starts", starts), ("ends", ends)):
        if x is not None and (x.shape != q.shape[:2] or x.dtype not in (torch.int32, torch.int64)):
            raise ValueError(f"{name} must be integers {list(q.shape[:2])}, one for each query; got {_described(x)}")
    _validate_devices(q, starts=starts, ends=ends)
    scale = q.shape[3] ** -0.5 if scale is None else float(scale)
    return IndexerProblem(q, k, w, topk, scale, causal, window, ratio, starts, ends)


def _validate(q: Tensor, k: Tensor, w: Tensor, backend: str) -> None:
    if backend not in BACKENDS:
        raise ValueError(f"backend={backend!r} must be one of {BACKENDS}")
    shapes = f"q {list(q.shape)}, k {list(k.shape)}, w {list(w.shape)}"
    if (q.dim(), k.dim()) != (4, 3) or k.shape[::2] != q.shape[::3] or w.shape != q.shape[:3] or 0 in q.shape[2:]:
        raise ValueError(f"q, k and w must be [B,Sq,H,D], [B,Sk,D] and [B,Sq,H], with H and D above 0; got {shapes}")
    if q.dtype not in DTYPES or k.dtype != q.dtype or w.dtype not in DTYPES:
        raise ValueError(f"q and k must share one of {DTYPES}, and w have one; got {q.dtype}, {k.dtype}, {w.dtype}")
    _validate_devices(q, k=k, w=w)
    if backend == "tilelang" and q.shape[3] > _WIDTHS[-1]:
        raise ValueError(f'head_dim={q.shape[3]} is above {_WIDTHS[-1]}; use backend="unfused"')


def _validate_devices(q: Tensor, **others: Tensor | None) -> None:
    for name, x in others.items():
        if x is not None and x.device != q.device:
            raise ValueError(f"{name} is on {x.device}, but q is on {q.device}")


def _described(x: Tensor) -> str:
    return f"{x.dtype} {list(x.shape)}"

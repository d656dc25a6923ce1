"""The records of `topk`, `indexer` and `indexer_loss`."""

import math

import torch

from ....fixtures import Case, Space
from ....fixtures.family import Recipe
from ....fixtures.indexer.indexer import INDEXER
from ....fixtures.indexer.loss import INDEXER_LOSS
from ....fixtures.indexer.topk import TOPK
from ....fixtures.indexer.values import GLM5
from ....refs.chunked.indexer import indexer
from ....refs.chunked.indexer_loss import indexer_loss
from ....refs.chunked.topk import topk
from ...spec.op import GRAD_OUT, Op, Slot, Tensors, Trait, cases_of, option_traits
from . import mix_ups, probes, sets

_WORDS = {
    "batch": ("batch entry", "batch entries"),
    "tokens": ("row", "rows"),
    "q_len": ("query", "queries"),
    "kv_len": ("key", "keys"),
    "heads": ("head", "heads"),
    "head_dim": ("channel", "channels"),
    "topk": ("slot", "slots"),
}
_ROWS = ("batch", "q_len")
_WIDER_THAN_KEYS = Trait("topk > kv_len", lambda c: c.topk > c.kv_len, ("where", "c.topk <= c.kv_len"))


def _squared(case: Case) -> Case:
    return case.replace(**dict.fromkeys(("q_len", "kv_len"), max(case.q_len, case.kv_len)))


_SHAPE_TRAITS = (
    _WIDER_THAN_KEYS,
    Trait("q_len != kv_len", lambda c: c.q_len != c.kv_len, ("where", "c.q_len == c.kv_len"), _squared),
    Trait("more queries than keys", lambda c: c.q_len > c.kv_len, ("where", "c.q_len <= c.kv_len"), _squared),
    Trait("batch > 1", lambda c: c.batch > 1, ("sizes", '"batch": [1]')),
)


def _operands(differentiable: bool) -> dict[str, Slot]:
    return {
        "q": Slot((*_ROWS, "heads", "head_dim"), differentiable),
        "k": Slot(("batch", "kv_len", "head_dim"), differentiable),
        "w": Slot((*_ROWS, "heads"), differentiable, float32=True),
    }


def _round_loss_case(space: Space) -> Case | None:
    return INDEXER_LOSS.fit(space, Recipe({**GLM5, "batch": 1, "q_len": 128, "kv_len": 128, "topk": 64}, turn=0), 0)


def _eager_loss(case: Case, space: Space, inputs: Tensors) -> Tensors:
    q, k, w = leaves = [inputs[name].clone().requires_grad_() for name in "qkw"]
    indices, target = inputs["indices"].long(), inputs["target"]
    products = torch.einsum("bshd,btd->bsht", q, k) * case.scale
    scores = (products.relu() * w[..., None].to(q.dtype)).sum(2).gather(-1, indices.clamp(min=0)).float()
    p = scores.masked_fill(indices < 0, -math.inf).softmax(-1).nan_to_num(0)
    by_row = (target * ((target + case.eps).log() - (p + case.eps).log())).sum(-1)
    loss = case.coeff * (by_row[inputs["loss_mask"]] if case.loss_mask else by_row).mean()
    return dict(zip(("loss", "dq", "dk", "dw"), (loss.detach(), *torch.autograd.grad(loss, leaves, inputs[GRAD_OUT]))))


def _indices(*rows: str) -> Slot:
    return Slot((*rows, "topk"), discrete=True, dtypes=lambda case: (torch.int32, torch.int64))


_TOPK = Op(
    **cases_of(TOPK),
    summary="the best keys of each row's range, judged as a set",
    inputs={
        "scores": Slot(("tokens", "kv_len")),
        "starts": Slot(("tokens",), filler=0),
        "ends": Slot(("tokens",), filler=0),
    },
    outputs={"indices": _indices("tokens")},
    size_keywords={"k": "topk"},
    axis_words=_WORDS,
    token_axes=("tokens",),
    independent_axes=(),
    plain_values=((),),
    traits=(_WIDER_THAN_KEYS,),
    reference=sets.with_sentinel(topk),
    conventions=("empty_index",),
    judge=sets.judge,
    mix_ups=mix_ups.of_topk,
    probe=probes.of_topk,
)

_INDEXER = Op(
    **cases_of(INDEXER),
    summary="the lightning indexer: it scores keys and chooses the best",
    inputs={
        **_operands(differentiable=False),
        "starts": Slot(_ROWS, keyword=True, filler=0),
        "ends": Slot(_ROWS, keyword=True, filler=0),
    },
    outputs={"indices": _indices(*_ROWS), "scores": Slot((*_ROWS, "kv_len"), float32=True)},
    size_keywords={"topk": "topk"},
    axis_words=_WORDS,
    token_axes=("q_len", "kv_len"),
    independent_axes=(("batch",),),
    plain_values=((), ("offset",)),
    traits=(*option_traits(INDEXER), *_SHAPE_TRAITS),
    reference=sets.with_sentinel(indexer),
    conventions=("causal_align", "empty_index"),
    judge=sets.judge,
    mix_ups=mix_ups.of_indexer,
    probe=probes.of_indexer,
)

_LOSS = Op(
    **cases_of(INDEXER_LOSS),
    summary="the KL loss that trains the indexer on its chosen keys",
    inputs={
        **_operands(differentiable=True),
        "indices": Slot((*_ROWS, "topk"), positions_in="kv_len", filler=-1),
        "target": Slot((*_ROWS, "topk"), float32=True, filler=0),
        "loss_mask": Slot(_ROWS, keyword=True, filler=0),
    },
    outputs={"loss": Slot((), replicated=True, float32=True)},
    axis_words=_WORDS,
    token_axes=("q_len", "kv_len"),
    independent_axes=(("batch",),),
    plain_values=((), ("offset",)),
    traits=(*option_traits(INDEXER_LOSS), *_SHAPE_TRAITS),
    reference=indexer_loss,
    mix_ups=mix_ups.of_loss,
    probe=probes.of_loss,
    # A comparison with NaN is false, so relu's slope may be 0 there. The loss must still show it.
    may_hide_nan=lambda case, source, result: source in ("q", "k") and result in ("dq", "dk"),
    round_case=_round_loss_case,
    eager=_eager_loss,
)

RECORDS = [_TOPK, _INDEXER, _LOSS]

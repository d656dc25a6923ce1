"""The records of `topk`, `indexer` and `indexer_loss`."""

import dataclasses
import math

import torch

from ....fixtures import Case, Space
from ....fixtures.indexer.indexer import INDEXER
from ....fixtures.indexer.loss import INDEXER_LOSS
from ....fixtures.indexer.topk import TOPK
from ....fixtures.indexer.values import GLM5
from ....fixtures.recipe import Recipe
from ....refs.chunked.indexer import causal_ends, indexer
from ....refs.chunked.indexer_loss import indexer_loss
from ....refs.chunked.topk import topk
from ...spec.op import Op, TokenWork, Trait, option_traits
from ...spec.registry import register
from ...spec.slot import GRAD_OUT, Slot, Tensors
from ..attention.conventions import CAUSAL_ALIGN, EMPTY_ROWS
from ..attention.shared import AXIS_WORDS, LARGER_BATCH
from ..attention.work import PAIRS
from ..sparse.conventions import EMPTY_INDEX
from ..sparse.work import LISTED_KEYS
from . import mix_ups, probes, sets

_WORDS = AXIS_WORDS | {"tokens": ("row", "rows"), "topk": ("slot", "slots")}
_EMPTY_INDEX_OF_OUTPUT = dataclasses.replace(EMPTY_INDEX, in_reference=True)
_ROWS = ("batch", "q_len")
_WIDER_THAN_KEYS = Trait("topk > kv_len", lambda c: c.topk > c.kv_len, ("where", "c.topk <= c.kv_len"))


def _squared(case: Case) -> Case:
    return case.replace(**dict.fromkeys(("q_len", "kv_len"), max(case.q_len, case.kv_len)))


_SHAPE_TRAITS = (
    _WIDER_THAN_KEYS,
    Trait("q_len != kv_len", lambda c: c.q_len != c.kv_len, ("where", "c.q_len == c.kv_len"), _squared),
    Trait("more queries than keys", lambda c: c.q_len > c.kv_len, ("where", "c.q_len <= c.kv_len"), _squared),
    LARGER_BATCH,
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


def _candidates(case: Case, space: Space) -> torch.Tensor:
    """How many keys each query scores."""
    return causal_ends(case.q_len, case.kv_len, case.causal, case.window, case.ratio, space.causal_align).long()


def _indices(*rows: str) -> Slot:
    return Slot((*rows, "topk"), discrete=True, dtypes=lambda case: (torch.int32, torch.int64))


_TOPK = Op(
    family=TOPK,
    summary="the best keys of each row's range, judged as a set",
    inputs={
        "scores": Slot(("tokens", "kv_len")),
        "starts": Slot(("tokens",), filler=0),
        "ends": Slot(("tokens",), filler=0),
    },
    outputs={"indices": _indices("tokens")},
    size_keywords={"k": "topk"},
    axis_words=_WORDS,
    traits=(_WIDER_THAN_KEYS,),
    reference=sets.with_sentinel(topk),
    conventions=(_EMPTY_INDEX_OF_OUTPUT, EMPTY_ROWS),
    judge=sets.judge,
    mix_ups=mix_ups.of_topk,
    probe=probes.of_topk,
)

_INDEXER = Op(
    family=INDEXER,
    summary="the lightning indexer: it scores keys and chooses the best",
    inputs={
        **_operands(differentiable=False),
        "starts": Slot(_ROWS, keyword=True, filler=0),
        "ends": Slot(_ROWS, keyword=True, filler=0),
    },
    outputs={"indices": _indices(*_ROWS), "scores": Slot((*_ROWS, "kv_len"), float32=True)},
    size_keywords={"topk": "topk"},
    axis_words=_WORDS,
    independent_axes=(("batch",),),
    plain_values=((), ("offset",)),
    traits=(*option_traits(INDEXER), *_SHAPE_TRAITS),
    reference=sets.with_sentinel(indexer),
    conventions=(CAUSAL_ALIGN, _EMPTY_INDEX_OF_OUTPUT, EMPTY_ROWS),
    token_work=TokenWork(_candidates, PAIRS, uneven_with="causal"),
    judge=sets.judge,
    mix_ups=mix_ups.of_indexer,
    probe=probes.of_indexer,
)

_LOSS = Op(
    family=INDEXER_LOSS,
    summary="the KL loss that trains the indexer on its chosen keys",
    inputs={
        **_operands(differentiable=True),
        "indices": Slot((*_ROWS, "topk"), positions_in="kv_len", filler=-1),
        "target": Slot((*_ROWS, "topk"), float32=True, filler=0),
        "loss_mask": Slot(_ROWS, keyword=True, filler=0),
    },
    outputs={"loss": Slot((), replicated=True, float32=True)},
    axis_words=_WORDS,
    independent_axes=(("batch",),),
    plain_values=((), ("offset",)),
    traits=(*option_traits(INDEXER_LOSS), *_SHAPE_TRAITS),
    reference=indexer_loss,
    conventions=(EMPTY_INDEX, EMPTY_ROWS),
    token_work=LISTED_KEYS,
    mix_ups=mix_ups.of_loss,
    probe=probes.of_loss,
    # A comparison with NaN is false, so relu's slope may be 0 there. The loss must still show it.
    may_hide_nan=lambda case, source, result: source in ("q", "k") and result in ("dq", "dk"),
    round_case=_round_loss_case,
    eager=_eager_loss,
)

register(_TOPK)
register(_INDEXER)
register(_LOSS)

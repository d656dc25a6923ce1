"""The records of `attention` and `varlen_attention`."""

import functools
from collections.abc import Callable
from typing import Any

from .... import refs
from ....fixtures.attention.family import ATTENTION, VARLEN_ATTENTION
from ....fixtures.attention.variants import squared
from ....fixtures.family import Family
from ...spec.op import Estimates, Op, Trait, option_traits
from ...spec.registry import register
from ...spec.slot import Slot, Tensors
from .conventions import CAUSAL_ALIGN, EMPTY_ROWS, LSE_BASE, LSE_INCLUDES_SINK
from .dropout import DROPOUT
from .eager import eager, round_case
from .lse import with_lse_tolerance
from .mix_ups import mix_ups
from .probes import probe
from .weights import sum_of_weights
from .work import VISIBLE_KEYS


def _longest(offsets: str) -> Callable[[Tensors], int]:
    return lambda tensors: int(tensors[offsets].diff().max())


_SHAPE_TRAITS = (
    Trait("GQA", lambda c: c.heads != c.kv_heads, ("where", "c.heads == c.kv_heads")),
    Trait("head_dim != value_dim", lambda c: c.head_dim != c.value_dim, ("where", "c.head_dim == c.value_dim")),
    Trait("q_len != kv_len", lambda c: c.q_len != c.kv_len, ("where", "c.q_len == c.kv_len"), squared),
    Trait("more queries than keys", lambda c: c.q_len > c.kv_len, ("where", "c.q_len <= c.kv_len"), squared),
)
_BATCH_TRAITS = (
    Trait("batch > 1", lambda c: c.batch > 1, ("sizes", '"batch": [1]')),
    Trait("a document with no queries", lambda c: 0 in c.documents.get("q_len", ()), ("where", "0 not in c.q_lens")),
    Trait("a document with no keys", lambda c: 0 in c.documents.get("kv_len", ()), ("where", "0 not in c.kv_lens")),
    Trait(
        "causal with unequal lengths",
        lambda c: c.causal and c.q_len != c.kv_len,
        ("where", "(not c.causal or c.q_len == c.kv_len)"),
        squared,
    ),
)


def _register(family: Family, reference: Callable[..., Estimates], **fields: Any) -> None:
    op = Op(
        family=family,
        axis_words={
            "batch": ("batch entry", "batch entries"),
            "q_len": ("query", "queries"),
            "kv_len": ("key", "keys"),
            "heads": ("head", "heads"),
            "kv_heads": ("KV head", "KV heads"),
            "head_dim": ("channel", "channels"),
            "value_dim": ("channel", "channels"),
        },
        reference=with_lse_tolerance(reference, heads_last=False),
        conventions=(CAUSAL_ALIGN, LSE_BASE, LSE_INCLUDES_SINK, EMPTY_ROWS),
        randomness=DROPOUT,
        token_work=VISIBLE_KEYS,
        plain_values=(("coded",), ()),
        cannot_vanish=lambda case: ("out", "dv") if case.softcap else ("out", "dq", "dk", "dv"),
        moderate_values=(("sharp",), ()),
        invariant=sum_of_weights,
        traits=(*_SHAPE_TRAITS, *option_traits(family), *_BATCH_TRAITS),
        mix_ups=mix_ups,
        probe=probe,
        factors=lambda case: {"1 - dropout": 1 - case.dropout} if case.dropout else {},
        round_case=functools.partial(round_case, family.op),
        eager=eager,
        **fields,
    )
    register(op)


def _data(*axes: str) -> Slot:
    return Slot(axes, differentiable=True, follows_layout=True)


_SCORES = ("batch", "heads", "q_len", "kv_len")
_SINKS = Slot(("heads",), differentiable=True, keyword=True, replicated=True, float32=True)

_register(
    ATTENTION,
    refs.attention,
    summary="softmax attention over a batch: MHA, GQA, MQA and MLA head sizes",
    inputs={
        "q": _data("batch", "q_len", "heads", "head_dim"),
        "k": _data("batch", "kv_len", "kv_heads", "head_dim"),
        "v": _data("batch", "kv_len", "kv_heads", "value_dim"),
        "mask": Slot(_SCORES, keyword=True, replicated=True),
        "bias": Slot(_SCORES, differentiable=True, keyword=True, replicated=True),
        "sinks": _SINKS,
    },
    outputs={
        "out": _data("batch", "q_len", "heads", "value_dim"),
        "lse": Slot(("batch", "heads", "q_len"), float32=True, logarithm=True),
    },
    layouts={"bshd": None, "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)},
    independent_axes=(("batch",), ("heads", "kv_heads")),
    partition_inputs=("mask",),
)

_register(
    VARLEN_ATTENTION,
    refs.varlen_attention,
    summary="the same within each of many packed documents",
    inputs={
        "q": _data("q_len", "heads", "head_dim"),
        "k": _data("kv_len", "kv_heads", "head_dim"),
        "v": _data("kv_len", "kv_heads", "value_dim"),
        "cu_seqlens_q": Slot(("batch",), replicated=True, offsets_of="q_len"),
        "cu_seqlens_k": Slot(("batch",), replicated=True, offsets_of="kv_len"),
        "sinks": _SINKS,
    },
    outputs={
        "out": _data("q_len", "heads", "value_dim"),
        "lse": Slot(("heads", "q_len"), float32=True, logarithm=True),
    },
    on_request={"max_seqlen_q": _longest("cu_seqlens_q"), "max_seqlen_k": _longest("cu_seqlens_k")},
    independent_axes=(("heads", "kv_heads"),),
)

"""The records of `attention` and `varlen_attention`."""

import functools
from collections.abc import Callable
from typing import Any

from .... import refs
from ....fixtures import attention_inputs
from ....fixtures.attention import cases, named, variants
from ....fixtures.attention.variants import squared
from ....refs import Estimate
from ...spec.op import Op, Slot, Tensors, Trait
from .eager import eager, round_case
from .lse import with_lse_tolerance
from .mix_ups import mix_ups
from .probes import pattern, probe


def _option_on(name: str) -> Trait:
    off = False if name == "causal" else None
    return Trait(name, lambda case: case.options.get(name), ("options", f'"{name}": [{off}]'))


def _longest(offsets: str) -> Callable[[Tensors], int]:
    return lambda tensors: int(tensors[offsets].diff().max())


_TRAITS = (
    Trait("GQA", lambda c: c.heads != c.kv_heads, ("where", "c.heads == c.kv_heads")),
    Trait("head_dim != value_dim", lambda c: c.head_dim != c.value_dim, ("where", "c.head_dim == c.value_dim")),
    Trait("q_len != kv_len", lambda c: c.q_len != c.kv_len, ("where", "c.q_len == c.kv_len"), squared),
    Trait("more queries than keys", lambda c: c.q_len > c.kv_len, ("where", "c.q_len <= c.kv_len"), squared),
    *map(_option_on, ("causal", "window", "mask", "bias", "sinks", "softcap", "dropout")),
    Trait("another scale", lambda c: c.scale != c.head_dim**-0.5, ("options", '"scale": [None]')),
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


def _record(name: str, reference: Callable[..., dict[str, Estimate]], **fields: Any) -> Op:
    return Op(
        name=name,
        sizes=cases.SIZES,
        options=cases.OPTIONS[name],
        option_problem=cases.option_problem,
        axis_words={
            "batch": ("batch entry", "batch entries"),
            "q_len": ("query", "queries"),
            "kv_len": ("key", "keys"),
            "heads": ("head", "heads"),
            "kv_heads": ("KV head", "KV heads"),
            "head_dim": ("channel", "channels"),
            "value_dim": ("channel", "channels"),
        },
        token_axes=("q_len", "kv_len"),
        make=functools.partial(cases.complete, name),
        models=functools.partial(named.model_cases, name),
        named=functools.partial(named.named_cases, name),
        directed=functools.partial(named.directed_cases, name),
        huge=functools.partial(named.huge_cases, name),
        strategy=functools.partial(cases.candidates, name),
        admits=cases.admits,
        malformed=cases.malformed,
        simpler=variants.simpler,
        siblings=variants.siblings,
        plain_values=(("coded",), ()),
        work=cases.work,
        unusual=cases.unusual_inputs,
        traits=_TRAITS,
        build=attention_inputs,
        reference=with_lse_tolerance(reference, heads_last=False),
        conventions=("causal_align", "lse_includes_sink"),
        mix_ups=mix_ups,
        probe=probe,
        pattern=pattern,
        round_case=functools.partial(round_case, name),
        eager=eager,
        **fields,
    )


def _data(*axes: str) -> Slot:
    return Slot(axes, differentiable=True, follows_layout=True)


_SCORES = ("batch", "heads", "q_len", "kv_len")
_SINKS = Slot(("heads",), differentiable=True, keyword=True, replicated=True, float32=True)

ATTENTION = _record(
    "attention",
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
)

VARLEN_ATTENTION = _record(
    "varlen_attention",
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

RECORDS = [ATTENTION, VARLEN_ATTENTION]

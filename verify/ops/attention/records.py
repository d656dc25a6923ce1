"""The records of `attention` and `varlen_attention`."""

import functools
from collections.abc import Callable
from typing import Any

from .... import refs
from ....fixtures.attention.family import ATTENTION, VARLEN_ATTENTION
from ....fixtures.family import Family
from ...spec.op import Estimates
from ...spec.slot import Slot
from .dropout import DROPOUT
from .eager import eager, round_case
from .mix_ups import mix_ups
from .probes import probe
from .shared import BATCHED, BATCHED_INPUTS, PACKED, PER_HEAD, data, longest, register_attention
from .work import VISIBLE_KEYS


def _register(family: Family, reference: Callable[..., Estimates], **fields: Any) -> None:
    register_attention(
        family,
        reference,
        randomness=DROPOUT,
        token_work=VISIBLE_KEYS,
        mix_ups=mix_ups,
        probe=probe,
        factors=lambda case: {"1 - dropout": 1 - case.dropout} if case.dropout else {},
        round_case=functools.partial(round_case, family.op),
        eager=eager,
        **fields,
    )


_SCORES = ("batch", "heads", "q_len", "kv_len")

_register(
    ATTENTION,
    refs.attention,
    summary="softmax attention over a batch: MHA, GQA, MQA and MLA head sizes",
    inputs={
        **BATCHED_INPUTS,
        "mask": Slot(_SCORES, keyword=True, replicated=True, broadcasts=True),
        "bias": Slot(_SCORES, differentiable=True, keyword=True, replicated=True, broadcasts=True),
        **PER_HEAD,
    },
    partition_inputs=("mask",),
    **BATCHED,
)

_register(
    VARLEN_ATTENTION,
    refs.varlen_attention,
    summary="the same within each of many packed documents",
    inputs={
        "q": data("q_len", "heads", "head_dim"),
        "k": data("kv_len", "kv_heads", "head_dim"),
        "v": data("kv_len", "kv_heads", "value_dim"),
        "cu_seqlens_q": Slot(("batch",), replicated=True, offsets_of="q_len"),
        "cu_seqlens_k": Slot(("batch",), replicated=True, offsets_of="kv_len"),
        **PER_HEAD,
    },
    on_request={"max_seqlen_q": longest("cu_seqlens_q"), "max_seqlen_k": longest("cu_seqlens_k")},
    **PACKED,
)

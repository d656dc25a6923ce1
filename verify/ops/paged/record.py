"""The record of `paged_attention`."""

import dataclasses
import functools

import torch

from .... import refs
from ....fixtures.case import EIGHT_BITS
from ....fixtures.paged.family import PAGED_ATTENTION
from ....fixtures.paged.table import page_count, table_width
from ...numerics.oracle import Oracle
from ...spec.op import Trait, option_traits
from ...spec.slot import Slot, Tensors
from ..attention.shared import AXIS_WORDS, HEAD_TRAITS, PACKED, PER_HEAD, batch_traits, longest, register_attention
from ..attention.weights import sum_of_weights
from .cache import APPEND, place_views
from .mix_ups import mix_ups
from .probes import probe, with_values

_PAGES = ("pages", "page_size", "kv_heads")
_SCALE = Slot(("kv_heads",), keyword=True, float32=True, broadcasts=True)


def _with_ones(oracle: Oracle, channel: int) -> Tensors:
    """Where keys are values too, the queries ignore that channel."""
    inputs, column = oracle.inputs, torch.tensor(channel)
    values = inputs["v_cache"].float().flatten(0, 1).nan_to_num().index_fill(-1, column, 1)
    changes = with_values(oracle, inputs, values)
    if "k_cache" not in changes:
        return changes
    q = inputs["q"].index_fill(-1, column, 0).unflatten(1, (len(inputs.get("k_scale", [1])), -1))
    return changes | {"q": (q * inputs.get("k_scale", torch.ones(1))[:, None, None]).flatten(1, 2).to(q.dtype)}


register_attention(
    PAGED_ATTENTION,
    refs.paged_attention,
    summary="attention of a batch of requests over a paged cache, which may have 8 bits",
    inputs={
        "q": Slot(("q_len", "heads", "head_dim")),
        "k_cache": Slot((*_PAGES, "head_dim"), scaled_by="k_scale", has_unused=True),
        "v_cache": Slot((*_PAGES, "value_dim"), scaled_by="v_scale", has_unused=True, may_be_part_of="k_cache"),
        "block_table": Slot(("batch", "table_width")),
        "cu_seqlens_q": Slot(("batch",), offsets_of="q_len"),
        "kv_lens": Slot(("batch",), lengths_of="kv_len"),
        "k_scale": _SCALE,
        "v_scale": _SCALE,
        "k_new": Slot(("q_len", "kv_heads", "head_dim"), keyword=True),
        "v_new": Slot(("q_len", "kv_heads", "value_dim"), keyword=True, comes_with="k_new"),
        **{name: dataclasses.replace(slot, differentiable=False) for name, slot in PER_HEAD.items()},
    },
    on_request={
        "max_seqlen_q": longest("cu_seqlens_q"),
        "max_seqlen_k": lambda tensors: int(tensors["kv_lens"].max()),
        "page_size": lambda tensors: tensors["k_cache"].shape[1],
    },
    place_views=place_views,
    update=APPEND,
    derived_sizes=lambda case: {"pages": page_count(case), "table_width": table_width(case)},
    free_axes=("pages", "table_width"),
    axis_words=AXIS_WORDS | {"batch": ("request", "requests"), "page_size": ("slot", "slots")},
    document_words=("request", "requests"),
    context_parallel=False,
    invariant=functools.partial(sum_of_weights, with_ones=_with_ones),
    traits=(
        *HEAD_TRAITS,
        Trait("a request with several queries", lambda c: max(c.q_lens) > 1, ("sizes", '"doc_q_len": [1]')),
        Trait("8-bit caches", lambda c: c.dtypes.get("k_cache") in EIGHT_BITS),
        *option_traits(PAGED_ATTENTION),
        *batch_traits("request"),
    ),
    mix_ups=mix_ups,
    probe=probe,
    **PACKED,
)

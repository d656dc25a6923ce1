"""The records of `sparse_mla` and `compressed_mla`."""

from typing import Any

from .... import refs
from ....fixtures import Case
from ....fixtures.sparse.compressed_mla import COMPRESSED_MLA, compressed_lens, stored_rows
from ....fixtures.sparse.sparse_mla import SPARSE_MLA
from ...spec.op import Op, option_traits
from ...spec.registry import register
from ...spec.slot import Slot
from ..attention.conventions import CAUSAL_ALIGN, EMPTY_ROWS, LSE_BASE, LSE_INCLUDES_SINK
from ..attention.lse import with_lse_tolerance
from ..attention.shared import AXIS_WORDS, LARGER_BATCH, PER_HEAD, UNEQUAL_DIMS
from ..attention.weights import sum_of_weights
from . import diagnosis, eager
from .conventions import EMPTY_INDEX, EMPTY_LSE, SLOTS_READ
from .work import LISTED_KEYS

_CONVENTIONS = (LSE_BASE, LSE_INCLUDES_SINK, EMPTY_INDEX, EMPTY_ROWS, SLOTS_READ, EMPTY_LSE)
_SHARED: dict[str, Any] = {
    "axis_words": AXIS_WORDS | {"cmp_len": ("compressed key", "compressed keys")},
    "plain_values": (("coded",), ()),
    "cannot_vanish": lambda case: ("out", "dq", "dkv", "dcmp_kv"),
    "moderate_values": (("sharp",), ()),
    "invariant": sum_of_weights,
}

_SPARSE = Op(
    family=SPARSE_MLA,
    summary="each query attends to the keys that it lists; all heads share one key, which is also the value",
    inputs={
        "q": Slot(("batch", "q_len", "heads", "head_dim"), differentiable=True),
        "kv": Slot(("batch", "kv_len", "head_dim"), differentiable=True),
        "indices": Slot(("batch", "q_len", "topk"), positions_in="kv_len", filler=0),
        "sinks": PER_HEAD["sinks"],
        "topk_length": Slot(("batch", "q_len"), keyword=True, filler=1),
    },
    outputs={
        "out": Slot(("batch", "q_len", "heads", "value_dim")),
        "lse": Slot(("batch", "q_len", "heads"), float32=True, logarithm=True),
    },
    size_keywords={"value_dim": "value_dim"},
    independent_axes=(("batch",), ("heads",)),
    traits=(UNEQUAL_DIMS, *option_traits(SPARSE_MLA), LARGER_BATCH),
    reference=with_lse_tolerance(refs.sparse_mla, heads_last=True),
    conventions=(CAUSAL_ALIGN, *_CONVENTIONS),
    token_work=LISTED_KEYS,
    mix_ups=diagnosis.sparse_mix_ups,
    probe=diagnosis.probe,
    round_case=eager.round_case,
    eager=eager.eager,
    **_SHARED,
)


def _stored(case: Case) -> dict[str, int]:
    pages = {"pages": -(-max(case.kv_lens) // (case.page_size or 1))}
    return pages | {"cmp_len": stored_rows(case, compressed_lens(case))}


def _table(*axes: str, comes_with: str | None = None) -> Slot:
    return Slot(axes, keyword=True, comes_with=comes_with)


_COMPRESSED = Op(
    family=COMPRESSED_MLA,
    summary="sparse MLA on packed documents, over raw and compressed keys, with windows and block tables",
    inputs={
        "q": Slot(("q_len", "heads", "head_dim"), differentiable=True),
        "kv": Slot(("kv_len", "head_dim"), differentiable=True),
        "cu_seqlens_q": Slot(("batch",), offsets_of="q_len"),
        "cu_seqlens_kv": Slot(("batch",), offsets_of="kv_len"),
        "sinks": PER_HEAD["sinks"],
        "indices": Slot(("q_len", "topk"), keyword=True, positions_in="kv_len"),
        "topk_length": _table("q_len"),
        "seqused_q": _table("batch"),
        "seqused_kv": _table("batch"),
        "block_table": _table("batch", "pages", comes_with="page_size"),
        "cmp_kv": Slot(("cmp_len", "head_dim"), differentiable=True, keyword=True, comes_with="cmp_ratio"),
        "cu_seqlens_cmp": _table("batch", comes_with="cmp_ratio"),
        "cmp_indices": Slot(("q_len", "cmp_topk"), keyword=True, positions_in="kv_len"),
        "cmp_topk_length": _table("q_len"),
        "cmp_block_table": _table("batch", "pages"),
    },
    outputs={
        "out": Slot(("q_len", "heads", "head_dim")),
        "lse": Slot(("q_len", "heads"), float32=True, logarithm=True),
    },
    derived_sizes=_stored,
    context_parallel=False,
    independent_axes=(("heads",),),
    traits=(*option_traits(COMPRESSED_MLA), LARGER_BATCH),
    reference=with_lse_tolerance(refs.compressed_mla, heads_last=True),
    conventions=_CONVENTIONS,
    mix_ups=diagnosis.compressed_mix_ups,
    **_SHARED,
)

register(_SPARSE)
register(_COMPRESSED)

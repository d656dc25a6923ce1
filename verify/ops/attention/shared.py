"""What the records of the attention ops have in common."""

from collections.abc import Callable
from typing import Any

from ....fixtures.attention.variants import squared
from ....fixtures.family import Family
from ....refs.noise.quantised import OPERANDS
from ...spec.op import Estimates, Op, Trait, option_traits
from ...spec.registry import register
from ...spec.slot import Slot, Tensors
from .conventions import CAUSAL_ALIGN, EMPTY_ROWS, LSE_BASE, LSE_INCLUDES_SINK
from .lse import with_lse_tolerance
from .weights import sum_of_weights

AXIS_WORDS = {
    "batch": ("batch entry", "batch entries"),
    "q_len": ("query", "queries"),
    "kv_len": ("key", "keys"),
    "heads": ("head", "heads"),
    "kv_heads": ("KV head", "KV heads"),
    "head_dim": ("channel", "channels"),
    "value_dim": ("channel", "channels"),
}
LARGER_BATCH = Trait("batch > 1", lambda c: c.batch > 1, ("sizes", '"batch": [1]'))
UNEQUAL_DIMS = Trait(
    "head_dim != value_dim", lambda c: c.head_dim != c.value_dim, ("where", "c.head_dim == c.value_dim")
)
HEAD_TRAITS = (Trait("GQA", lambda c: c.heads != c.kv_heads, ("where", "c.heads == c.kv_heads")), UNEQUAL_DIMS)
_LENGTH_TRAITS = (
    Trait("q_len != kv_len", lambda c: c.q_len != c.kv_len, ("where", "c.q_len == c.kv_len"), squared),
    Trait("more queries than keys", lambda c: c.q_len > c.kv_len, ("where", "c.q_len <= c.kv_len"), squared),
)
_CAUSAL_UNEQUAL = Trait(
    "causal with unequal lengths",
    lambda c: c.causal and c.q_len != c.kv_len,
    ("where", "(not c.causal or c.q_len == c.kv_len)"),
    squared,
)


def batch_traits(word: str) -> list[Trait]:
    """`word` is what the op calls a document."""
    return [
        LARGER_BATCH,
        Trait(f"a {word} with no queries", lambda c: 0 in c.documents.get("q_len", ()), ("where", "0 not in c.q_lens")),
        Trait(f"a {word} with no keys", lambda c: 0 in c.documents.get("kv_len", ()), ("where", "0 not in c.kv_lens")),
    ]


def data(*axes: str) -> Slot:
    return Slot(axes, differentiable=True, follows_layout=True)


def longest(offsets: str) -> Callable[[Tensors], int]:
    return lambda tensors: int(tensors[offsets].diff().max())


PER_HEAD = {
    "sinks": Slot(("heads",), differentiable=True, keyword=True, replicated=True, float32=True),
    "alibi_slopes": Slot(("heads",), keyword=True, replicated=True, float32=True),
}
BATCHED_INPUTS = {
    "q": data("batch", "q_len", "heads", "head_dim"),
    "k": data("batch", "kv_len", "kv_heads", "head_dim"),
    "v": data("batch", "kv_len", "kv_heads", "value_dim"),
}
BATCHED: dict[str, Any] = {
    "outputs": {
        "out": data("batch", "q_len", "heads", "value_dim"),
        "lse": Slot(("batch", "heads", "q_len"), float32=True, logarithm=True),
    },
    "layouts": {"bshd": None, "bhsd": (0, 2, 1, 3), "sbhd": (1, 0, 2, 3)},
    "independent_axes": (("batch",), ("heads", "kv_heads")),
}
PACKED: dict[str, Any] = {
    "outputs": {
        "out": data("q_len", "heads", "value_dim"),
        "lse": Slot(("heads", "q_len"), float32=True, logarithm=True),
    },
    "independent_axes": (("heads", "kv_heads"),),
}


def register_attention(family: Family, reference: Callable[..., Estimates], **fields: Any) -> None:
    """Registers an op with these `fields`, and for the others those that any attention has."""
    usual: dict[str, Any] = {
        "axis_words": AXIS_WORDS,
        "conventions": (CAUSAL_ALIGN, LSE_BASE, LSE_INCLUDES_SINK, EMPTY_ROWS),
        "quantisable": OPERANDS,
        "plain_values": (("coded",), ()),
        "cannot_vanish": lambda case: ("out", "dv") if case.softcap else ("out", "dq", "dk", "dv"),
        "moderate_values": (("sharp",), ()),
        "invariant": sum_of_weights,
        "traits": (*HEAD_TRAITS, *_LENGTH_TRAITS, *option_traits(family), *batch_traits("document"), _CAUSAL_UNEQUAL),
    }
    register(Op(family=family, reference=with_lse_tolerance(reference, heads_last=False), **usual | fields))

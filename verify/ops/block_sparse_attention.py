"""The record of `block_sparse_attention`, and the mistakes that are its own."""

from collections.abc import Iterator

import torch

from ... import refs
from ...fixtures import Case
from ...fixtures.attention.block_sparse import BLOCK_SPARSE_ATTENTION, table_shape
from ..checks.trial import Trial
from ..spec.declaration import Declaration
from ..spec.mismatch import Mismatch
from ..spec.op import Hypothesis, MixUp
from ..spec.slot import Slot, Tensors
from .attention import mix_ups, probes
from .attention.shared import AXIS_WORDS, BATCHED, BATCHED_INPUTS, PER_HEAD, register_attention

_LISTS = ("block_indices", "block_counts")


def _mix_ups(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    yield from mix_ups.mix_ups(declaration, case, inputs)
    indices, counts = (inputs[name] for name in _LISTS)
    blocks = -(-case.kv_len // case.block_size)
    every_block = torch.arange(blocks).expand(*counts.shape, -1), torch.full_like(counts, blocks)
    yield MixUp("the lists or their counts are ignored: every block is visited", dict(zip(_LISTS, every_block)))
    yield MixUp("the last block of each list is left out", {"block_counts": (counts - 1).clamp(min=0)})
    if ((indices >= 0) & (indices < blocks)).all():  # captured lists may end in anything
        longer = (counts + 1).clamp(max=min(blocks, indices.shape[-1]))
        yield MixUp("each list is read one entry past its count", {"block_counts": longer})
    for axis, word in enumerate(("batch entry", "head", "block of queries")):
        if counts.shape[axis] > 1:
            first = {name: inputs[name].narrow(axis, 0, 1).expand_as(inputs[name]) for name in _LISTS}
            yield MixUp(f"every {word} uses the first one's list of blocks", first)


def _probe(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    """Cuts a table that is larger than the call needs to size. If that mends nothing, it reads the weights."""
    inputs, (rows, blocks) = trial.oracle.inputs, table_shape(trial.case.replace(values=()))
    cut = dict(zip(_LISTS, (inputs["block_indices"][:, :, :rows, :blocks], inputs["block_counts"][:, :, :rows])))
    if cut["block_indices"].shape != inputs["block_indices"].shape and trial.is_right(trial.run_on(inputs | cut)):
        return Hypothesis(
            "it is right once the table is cut to the call's size: a list must be located from the table's own "
            "strides, not from the numbers of queries and keys",
            'tensors={"block_indices": {"without": ["wide_table"]}}',
        )
    return probes.probe(trial, mismatch)


register_attention(
    BLOCK_SPARSE_ATTENTION,
    refs.block_sparse_attention,
    summary="attention in which each block of queries sees a list of blocks of keys",
    inputs={
        **BATCHED_INPUTS,
        "block_indices": Slot(("batch", "heads", "lists", "entries")),
        "block_counts": Slot(("batch", "heads", "lists")),
        **PER_HEAD,
    },
    size_keywords={"block_size": "block_size"},
    derived_sizes=lambda case: dict(zip(("lists", "entries"), table_shape(case))),
    free_axes=("lists", "entries"),
    axis_words=AXIS_WORDS | {"lists": ("block of queries", "blocks of queries")},
    context_parallel=False,
    mix_ups=_mix_ups,
    probe=_probe,
    **BATCHED,
)

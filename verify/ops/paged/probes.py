"""Which slots of the cache a query really reads. With all scores zero, `out` is the mean of the values that it sees."""

import time

import torch
from torch import Tensor

from ....fixtures.attention.inputs import bands
from ....fixtures.paged.table import slots_by_request
from ....fixtures.space import offsets_of
from ....refs import pages
from ...checks.trial import Trial
from ...numerics.oracle import Oracle
from ...numerics.spans import spans
from ...spec.mismatch import Mismatch
from ...spec.op import Hypothesis
from ...spec.slot import Tensors
from ..attention.probes import SECONDS, difference, empty_row_hypothesis
from ..attention.visibility import zero_scores
from .cache import APPEND, new_slots, slot_words

_CACHES = ("k_cache", "v_cache")


def with_values(oracle: Oracle, inputs: Tensors, values: Tensor) -> Tensors:
    """The changes to `inputs` under which the slots hold `values [slots,Hkv,Dv]` as they are, without a scale."""
    old = inputs["v_cache"]
    changes = {"v_cache": values.view(old.shape).to(old.dtype)}
    if "v_scale" in inputs:
        changes["v_scale"] = torch.ones_like(inputs["v_scale"])
    if "v_new" in inputs:
        slots = new_slots(inputs)
        changes["v_new"] = inputs["v_new"].index_copy(0, torch.arange(len(slots)), values[slots].to(inputs["v_new"]))
    if oracle.declaration.space().limits("v_cache").view_of:
        for name, part in list(changes.items()):
            whole = inputs[f"k{name[1:]}"]
            changes[f"k{name[1:]}"] = torch.cat([part.float(), whole[..., part.shape[-1] :].float()], -1).to(whole)
    return changes


def probe(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    # A wrong append would look like wrong reads, and `inputs_intact` does not run once `values` has failed.
    if "k_new" in trial.oracle.inputs:
        for name, left in trial.open(trial.memory.zeroed).by_rank[0].wrong_updates.items():
            return APPEND.describe(name, left, trial.oracle)
    token, head = mismatch.index[::-1] if mismatch.output == "lse" else mismatch.index[:2]
    request = _Request(trial, token, head)
    if mismatch.output == "out" and not request.visible[token - request.rows.start].any():
        return empty_row_hypothesis(mismatch)
    if seen := request.foreign_slots() or request.own_keys():
        return Hypothesis("", seen=f"in request {request.number}, {seen}")
    return None if mismatch.finite else _reads_unused_memory(trial) or request.idle_splits(mismatch)


class _Request:
    """The request of one wrong query. Queries and keys are counted within it."""

    def __init__(self, trial: Trial, token: int, head: int) -> None:
        self.trial, self.head, case, inputs = trial, head, trial.case, trial.oracle.inputs
        offsets = offsets_of(case.q_lens)
        self.number = next(n for n in range(case.batch) if token < offsets[n + 1])
        self.rows = slice(*offsets[self.number : self.number + 2])
        self.by_request = slots_by_request(inputs["block_table"], case)
        self.slots, self.slot_count = self.by_request[self.number], inputs["v_cache"].shape[:2].numel()
        band = bands(case, trial.space)[self.number]
        self.visible = band.visible(slice(0, band.q_len), slice(0, band.kv_len))

    def _weights(self, slots: Tensor, channels: Tensor | int) -> Tensor:
        """The weight that each query gives to the slots of each channel."""
        case, oracle = self.trial.case, self.trial.oracle
        values = torch.zeros(self.slot_count, case.kv_heads, case.value_dim)
        values[slots, :, channels] = 1
        inputs = zero_scores(oracle.inputs)
        inputs |= {"k_scale": oracle.inputs["k_scale"]} if "k_scale" in inputs else {}
        return self.trial.run_on(inputs | with_values(oracle, inputs, values))["out"][self.rows, self.head].float()

    def foreign_slots(self) -> str | None:
        """Names a slot that is not the request's own and has weight. It is found by halving."""
        suspects = torch.arange(self.slot_count)
        suspects = suspects[~torch.isin(suspects, self.slots)]
        weights = self._weights(suspects, 0)[:, 0]
        if not weights.isfinite().all() or not weights.any():
            return None
        query = int(weights.nonzero()[0])
        while len(suspects) > 1:
            first, second = suspects.tensor_split(2)
            suspects = first if self._weights(first, 0)[query, 0] else second
        slot, size = int(suspects), self.trial.case.page_size
        in_last_page = len(self.slots) and slot // size == int(self.slots[-1]) // size
        where = f"lies past its {len(self.slots)} keys in its last page" if in_last_page else "is in none of its pages"
        return f"query {query} also sees {slot_words(self.trial.oracle, slot)}, which {where}"

    def own_keys(self) -> str | None:
        """Says which of its own keys a query lacks, adds or counts twice, and in which pages they are."""
        expected = self.visible / self.visible.sum(1, keepdim=True).clamp(min=1)
        observed, width, deadline = expected.clone(), self.trial.case.value_dim, time.monotonic() + SECONDS
        length = len(self.slots)
        for start in sorted(range(0, length, width), key=lambda n: min(n, length - n)):
            slots = self.slots[start : start + width]
            observed[:, start : start + width] = self._weights(slots, torch.arange(len(slots)))[:, : len(slots)]
            if time.monotonic() > deadline:
                break
        if not observed.isfinite().all() or not (sentence := difference(observed, expected, self.visible, True)):
            return None
        if not (keys := ((observed != 0) != self.visible).any(0)).any():
            return sentence
        size = self.trial.case.page_size
        entries = torch.bincount(keys.nonzero()[:, 0] // size, minlength=length // size + 2) > 0
        return f"{sentence}; with pages of {size}, that is in {spans(entries, ('entry', 'entries'))} of its table row"

    def idle_splits(self, mismatch: Mismatch) -> Hypothesis | None:
        """For results that are not finite: cuts the table, and the other requests, to this one's length."""
        inputs, length = self.trial.oracle.inputs, len(self.slots)
        table = inputs["block_table"][:, : -(-length // self.trial.case.page_size)]
        cut = {"block_table": table, "kv_lens": inputs["kv_lens"].clamp(max=length)}
        if "k_new" in inputs or not length:
            return None
        results = self.trial.run_on(inputs | cut)
        if not (results["out"][self.rows].isfinite().all() and results[mismatch.output][mismatch.index].isfinite()):
            return None
        return Hypothesis(
            "a tile or split of the keys that lies wholly past a request's length gives NaN, as -inf minus -inf does",
            seen=f"request {self.number} is finite once the table and the other requests are no longer than it",
        )


def _reads_unused_memory(trial: Trial) -> Hypothesis | None:
    """Clears the NaN from ever more of the unused memory, until the results are right."""
    case, inputs = trial.case, trial.oracle.inputs
    used = torch.cat(slots_by_request(inputs["block_table"], case))
    every = torch.arange(inputs["k_cache"].shape[:2].numel())
    unused = every[~torch.isin(every, used)]
    tails = unused[torch.isin(unused // case.page_size, used // case.page_size)]
    is_view = trial.space.limits("v_cache").view_of
    for slots, where in ((tails, "the slots of a last page past its request's length"), (unused, "unused pages")):
        for names in (_CACHES,) if is_view else (_CACHES[1:], _CACHES[:1], _CACHES):
            cleared = {x: pages.written(inputs[x], slots, inputs[x].new_zeros(inputs[x].shape[2:])) for x in names}
            if len(slots) and trial.is_right(trial.run_on(inputs | cleared)):
                entries = (f'"{name}": {{"unused": "finite"}}' for name in (names[:1] if is_view else names))
                return Hypothesis(
                    f"unused memory of {' and '.join(names)} is loaded, and a weight of 0 does not remove a NaN there",
                    f"tensors={{{', '.join(entries)}}}",
                    seen=f"the results are right once {where} hold zeros",
                )
    return None

"""The usual mistakes of kernels that gather their keys, and a probe of which keys they really use."""

import time
from collections.abc import Iterator

import torch
from torch import Tensor

from ....fixtures import Case
from ....refs.chunked.sparse import slots_in_use
from ...checks.trial import Trial
from ...spec.declaration import Declaration
from ...spec.mismatch import Mismatch
from ...spec.op import Hypothesis, MixUp
from ...spec.slot import GRAD_OUT, Tensors
from ..attention.mix_ups import conventions, dropped_options, sink_of_zero, windows
from ..attention.probes import MOST_SCORES, SECONDS, difference, empty_row_hypothesis
from ..attention.visibility import zero_scores

_READS = {
    "all": "a row of indices is read past the point at which it is declared to end",
    "until_empty": "a row of indices is read only up to its first -1, but -1 may stand anywhere in a row",
    "cann": "a row of indices is read as by CANN: up to its first -1, and no more slots than there are keys in range",
}


def sparse_mix_ups(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    yield from conventions(declaration, case)
    yield from dropped_options(case, inputs)
    yield from sink_of_zero(declaration, case)
    yield from _other_rules(declaration, inputs)
    yield from _of_indices(inputs, "")
    indices = inputs["indices"]
    if (empty := indices < 0).any():
        yield MixUp(
            "index -1 is not masked: it reads the last key", {"indices": indices % case.kv_len}, 'empty_index="kv_len"'
        )
        yield MixUp("index -1 is not masked: it reads key 0", {"indices": indices.masked_fill(empty, 0)})
    if case.batch > 1:
        yield MixUp("every batch entry uses the first one's indices", {"indices": indices[:1].expand_as(indices)})
        yield MixUp("every batch entry reads the first one's keys", {"kv": inputs["kv"][:1].expand_as(inputs["kv"])})


def compressed_mix_ups(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    yield from conventions(declaration, case)
    yield from dropped_options(case, inputs)
    yield from sink_of_zero(declaration, case)
    yield from _other_rules(declaration, inputs)
    yield from windows(*case.window) if case.window else ()
    for prefix in ("", "cmp_"):
        if f"{prefix}indices" in inputs:
            yield from _of_indices(inputs, prefix)
    yield from (MixUp(f"{name} is ignored", {name: None}) for name in ("seqused_q", "seqused_kv") if name in inputs)
    if case.indices and (case.causal or case.window):
        yield MixUp("indices are not intersected with the causal range or window", {"causal": False, "window": None})
    if case.cmp_ratio:
        sentence = "cmp_causal is ignored" if case.cmp_causal else "compressed keys are masked even without cmp_causal"
        yield MixUp(sentence, {"cmp_causal": not case.cmp_causal})
        none = {"cmp_indices": torch.full((case.q_len, 1), -1), "cmp_topk_length": None}
        yield MixUp("the compressed keys are left out", none)


def _other_rules(declaration: Declaration, inputs: Tensors) -> Iterator[MixUp]:
    declared = declaration.conventions
    if inputs.keys() & {"indices", "cmp_indices"}:
        for rule, sentence in _READS.items():
            if rule != declared["slots_read"]:
                yield MixUp(sentence, {"slots_read": rule}, f'slots_read="{rule}"')
    if declared["empty_lse"] is None:
        yield MixUp("the lse of a row that sees no key is 0", {"empty_lse": 0}, "empty_lse=0")
    else:
        yield MixUp("the lse of a row that sees no key is not the declared 0", {"empty_lse": None}, "empty_lse=None")


def _of_indices(inputs: Tensors, prefix: str) -> Iterator[MixUp]:
    name, length = f"{prefix}indices", f"{prefix}topk_length"
    indices = inputs[name]
    if length in inputs:
        yield MixUp(f"{length} is ignored", {length: None})
        yield MixUp(f"{length} is off by one: the slot after the last is used too", {length: inputs[length] + 1})
    ordered, places = indices.sort(stable=True)
    again = torch.zeros_like(indices, dtype=torch.bool).scatter(-1, places[..., 1:], ordered.diff() == 0)
    slot, width = torch.arange(indices.shape[-1]), indices.shape[-1]
    dropped = {"a key that is listed twice counts once, but must count once per slot": again}
    for tile in (16, 32, 64, 128):
        dropped[f"the slots after the last whole tile of {tile} are dropped"] = slot >= width // tile * tile
    for sentence, gone in dropped.items():
        if (gone & (indices >= 0)).any():
            yield MixUp(sentence, {name: indices.masked_fill(gone, -1)})


def probe(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    """With zero scores, one-hot keys make `out` the attention matrix; a one-hot gradient makes `dkv` its transpose."""
    case, inputs = trial.case, trial.oracle.inputs
    if mismatch.output == "dsinks" or case.q_len * case.kv_len > MOST_SCORES:
        return None
    batch, head = mismatch.index[0], 0 if mismatch.output == "dkv" else mismatch.index[2]
    rules = case.causal, trial.space.causal_align, trial.space.slots_read
    slots = slots_in_use(inputs["indices"], case.kv_len, inputs.get("topk_length"), *rules)[batch]
    counts = torch.zeros(case.q_len, case.kv_len).scatter_add_(1, slots.clamp(min=0), (slots >= 0).float())
    wrong = mismatch.wrong
    if mismatch.output == "out" and wrong is not None and not counts[wrong[batch].any(-1).any(-1)].any():
        return empty_row_hypothesis(mismatch)
    expected = counts / counts.sum(1, keepdim=True).clamp(min=1)
    for result in ("out", "dkv")[: 1 + (mismatch.output == "dkv")]:
        observed = _weights(trial, result, batch, head, expected)
        if observed.isfinite().all() and (sentence := difference(observed, expected, counts > 0, result == "out")):
            return Hypothesis("", seen=sentence if result == "out" else f"in the backward (dkv), {sentence}")
    return None


def _weights(trial: Trial, result: str, batch: int, head: int, expected: Tensor) -> Tensor:
    """`[queries, keys]` as the kernel has them. What there is no time to probe stays as expected."""
    forward, width, deadline = result == "out", trial.case.value_dim, time.monotonic() + SECONDS
    observed = expected.clone() if forward else expected.T.clone()
    for start in range(0, observed.shape[1], width):
        if time.monotonic() > deadline:
            break
        inputs, count = zero_scores(trial.oracle.inputs), min(width, observed.shape[1] - start)
        carrier = inputs["kv"][batch] if forward else inputs[GRAD_OUT][batch, :, head]
        carrier[start : start + count, :count] = torch.eye(count)
        got = trial.run_on(inputs, backward=not forward)[result][batch]
        observed[:, start : start + count] = (got[:, head] if forward else got)[:, :count]
    return observed if forward else observed.T

"""Which keys each query really attends to.

With all scores zero and one token per channel, a result is a slice of the attention matrix itself. A pair that the
kernel leaves out is exactly zero there, so the answer does not depend on any rounding budget.
"""

import time

import torch
from torch import Tensor

from ....fixtures.sizes import TILES
from ...checks.trial import Trial
from ...numerics.spans import spans
from ...spec.mismatch import Mismatch
from ...spec.op import Hypothesis
from ...spec.slot import GRAD_OUT, Tensors
from . import dropout
from .merges import wrong_merge
from .visibility import all_visible, zero_scores

SECONDS = 12.0
MOST_SCORES = 2**27
_FEW_BLOCKS = 16  # of keys; with more there may not be time to read them one by one
# For each result: the input that carries the code, and whether channels then stand for keys or for queries.
_CODED = {"out": ("v", "keys"), "dq": ("k", "keys"), "dk": ("q", "queries"), "dv": (GRAD_OUT, "queries")}


def probe(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    case, name = trial.case, "out" if mismatch.output == "lse" else mismatch.output
    if name not in _CODED or case.q_len * case.kv_len > MOST_SCORES or (name in ("dq", "dk") and not case.scale):
        return None
    if case.options.get("dropout"):
        return _backward_pattern(trial, name) if name != "out" else None
    packed = bool(case.documents)
    batch, head = 0 if packed else mismatch.index[0], mismatch.index[-2]
    group = case.heads // case.kv_heads
    heads = range(head * group, (head + 1) * group) if name in ("dk", "dv") else [head]

    if mismatch.output == "out" and mismatch.wrong is not None:
        rows = (mismatch.wrong if packed else mismatch.wrong[batch])[:, head].any(-1)
        if not _visible(trial, batch, head)[rows].any():
            return empty_row_hypothesis(mismatch)
    token = mismatch.index[-1 if mismatch.output == "lse" else -3]
    if stray := _not_its_own_values(trial, batch, heads[0]):
        return Hypothesis("", seen=stray) if mismatch.output == "out" else None
    if merge := wrong_merge(trial, mismatch):
        return merge
    for result in dict.fromkeys(("out", name)):
        deadline = time.monotonic() + SECONDS
        for query_head in heads:
            if sentence := _compare(trial, result, batch, query_head, token, deadline):
                return Hypothesis("", seen=sentence if result == "out" else f"in the backward ({result}), {sentence}")
    return None


def empty_row_hypothesis(mismatch: Mismatch) -> Hypothesis:
    result = "another value" if mismatch.finite else "NaN (0 / 0)"
    return Hypothesis("a row that sees no key must give 0", "empty_rows=False", f"a query without keys gets {result}")


def _visible(trial: Trial, batch: int, head: int) -> Tensor:
    return all_visible(trial.oracle)[batch, head]


def _not_its_own_values(trial: Trial, batch: int, head: int) -> str | None:
    """The control: a head whose own values are zero must give zero, or else its weights cannot be read off `out`."""
    inputs, sharding = zero_scores(trial.oracle.inputs), trial.oracle.sharding
    stray = "out is not zero even where all values are"
    if sharding.padding and len(sharding.real) < sharding.offsets[-1]:
        stray = "out is not zero where only the padding has values, as if it saw keys that do not exist"
    for others, seen in ((0, stray), (1, f"head {head} gets values that are not those of its own KV head")):
        inputs["v"].fill_(others)
        _one_head(trial, inputs, "v", batch, head).zero_()
        out = _one_head(trial, trial.run_on(inputs, backward=False), "out", batch, head)
        if out[: sum(trial.case.documents.get("q_len", [len(out)]))].nan_to_num(0, 0, 0).any():
            return seen
    return None


def _backward_pattern(trial: Trial, name: str) -> Hypothesis | None:
    """Compares the weights that the forward keeps with those of the backward, which dV shows for the first queries."""
    case, inputs, forward = trial.case, zero_scores(trial.oracle.inputs), dropout.pattern_of(trial.oracle)
    count = min(case.q_len, case.value_dim)
    _one_head(trial, inputs, GRAD_OUT, 0, 0)[:count, :count] = torch.eye(count)
    kept = _one_head(trial, trial.run_on(inputs), "dv", 0, 0)[:, :count].T != 0
    first = (0,) * (forward.kept.dim() - 2) + (slice(count),)
    if not (differs := (kept != forward.kept[first])[forward.visible[first]]).any():
        seen = f"out follows the dropout pattern and {name} does not: perhaps the backward drops other weights"
    else:
        seen = f"the backward drops other weights than the forward: {int(differs.sum())} of {len(differs)} differ"
    return Hypothesis("", seen=seen)


def _compare(trial: Trial, name: str, batch: int, head: int, token: int, deadline: float) -> str | None:
    """Reads one head's weights off the result `name`, and says how they differ from the right ones.

    Time may run out, so it starts with the blocks at the edges and round the `token` that was wrong.
    """
    case, visible = trial.case, _visible(trial, batch, head)
    carrier, coded = _CODED[name]
    signs = 1.0 - 2 * (torch.arange(case.kv_len) % 2)
    expected = visible / visible.sum(1, keepdim=True).clamp(min=1)
    if name in ("dq", "dk"):  # the gradient of the scores, when channel 0 of the values alternates in sign
        expected = expected * (signs - (expected * signs).sum(1, keepdim=True)) * case.scale
    observed = expected.clone()
    length, width = case.kv_len if coded == "keys" else case.q_len, trial.oracle.inputs[carrier].shape[-1]

    starts = sorted(range(0, length, width), key=lambda n: min(n, length - n, abs(n + width // 2 - token)))
    if name == "out" and len(starts) > _FEW_BLOCKS and (lost := _lost_ranges(trial, batch, head, visible)).any():
        observed[lost] = 0
        starts = _beside(lost[lost.any(1)][0], width)
    for start in starts:
        if time.monotonic() > deadline:
            break
        count, inputs = min(width, length - start), zero_scores(trial.oracle.inputs)
        _one_head(trial, inputs, carrier, batch, head)[start : start + count, :count] = torch.eye(count)
        if name in ("dq", "dk"):
            _one_head(trial, inputs, "v", batch, head)[:, 0] = signs
            _one_head(trial, inputs, GRAD_OUT, batch, head)[:, 0] = 1
        matrix = _one_head(trial, trial.run_on(inputs, backward=name != "out"), name, batch, head)[:, :count].float()
        if not matrix.isfinite().all():
            return None
        (observed if coded == "keys" else observed.T)[:, start : start + count] = matrix
    return difference(observed, expected, visible, forward=name == "out")


def _lost_ranges(trial: Trial, batch: int, head: int, visible: Tensor) -> Tensor:
    """Marks the pairs in whole ranges of keys that a query gives no weight. It takes one call: a channel a range."""
    length, width = trial.case.kv_len, trial.case.value_dim
    keys, inputs = torch.arange(length), zero_scores(trial.oracle.inputs)
    ranges = keys // _range_length(length, width)
    _one_head(trial, inputs, "v", batch, head)[keys, ranges] = 2**8  # so that no weight underflows in float16
    weights = _one_head(trial, trial.run_on(inputs, backward=False), "out", batch, head)
    return (weights == 0)[:, ranges] & visible


def _range_length(length: int, width: int) -> int:
    """The keys in each of at most `width` ranges, in whole blocks of `width`."""
    return -(-length // width**2) * width


def _beside(lost: Tensor, width: int) -> list[int]:
    """The starts of the blocks within a range's length of the `lost` keys, where the loss may begin or end."""
    reach = _range_length(len(lost), width)
    starts = (n for n in range(0, len(lost), width) if not lost[n : n + width].all())
    return [n for n in starts if lost[max(0, n - reach) : n + width + reach].any()]


def difference(observed: Tensor, expected: Tensor, visible: Tensor, forward: bool) -> str | None:
    """Says which pairs a `[queries, keys]` matrix of weights lacks, adds or counts twice."""
    faint = expected.abs() < 1e-6  # might round to zero
    ratio = (observed / expected).masked_fill(faint, torch.nan)
    typical = ratio.nanmedian(1, keepdim=True).values
    for pairs, verb in (
        ((observed != 0) & ~visible, "also sees"),
        ((observed == 0) & ~faint, "does not see"),
        (((ratio / typical - 2).abs() < 0.05) & forward, "counts twice"),
    ):
        if pairs.any():
            return _sentence(pairs, verb)
    is_even = ((ratio / typical - 1).abs().nan_to_num() < 0.02).all(1)
    if forward and (diluted := is_even & (typical[:, 0] > 0) & (typical[:, 0] < 0.98)).any():
        query = int(diluted.nonzero()[0])
        return _lost_weight(query, float(typical[query]), int(visible[query].sum()))
    return None


def _lost_weight(query: int, total: float, real: int) -> str:
    """Words the weight that goes to no real key. Padding is named only if the count fills a tile."""
    if (extra := round(real * (1 / total - 1))) <= 1:
        return f"the weights of query {query} add up to {total:.2g}, as if one more key or a sink took the rest"
    sentence = f"query {query} also gives weight to about {extra} keys that do not exist"
    tile = next((n for n in TILES if extra < n and (real + extra) % n == 0), None)
    return f"{sentence}, as many as would pad its keys to a multiple of {tile}" if tile else sentence


def _one_head(trial: Trial, tensors: Tensors, name: str, batch: int, head: int) -> Tensor:
    """A `[tokens, channels]` view, of the KV head that serves `head` where that is what the tensor has."""
    x = tensors[name] if trial.case.documents else tensors[name][batch]
    return x[:, head * x.shape[1] // trial.case.heads]


def _sentence(pairs: Tensor, verb: str) -> str:
    queries = pairs.any(1)
    query = int(queries.nonzero()[0])
    keys = spans(torch.nn.functional.pad(pairs[query], (0, 1)), ("key", "keys"))
    sentence = f"query {query} counts {keys} twice" if verb == "counts twice" else f"query {query} {verb} {keys}"
    if queries.sum() == 1:
        return sentence
    return f"{sentence}, and likewise for {spans(queries, ('query', 'queries'))}"

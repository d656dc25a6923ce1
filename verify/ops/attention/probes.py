"""Which keys each query really attends to.

With all scores zero and one token per channel, a result is a slice of the attention matrix itself. A pair that the
kernel leaves out is exactly zero there, so the answer does not depend on any rounding budget.
"""

import time
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ....fixtures.attention.inputs import bands
from ...numerics.compare import Mismatch
from ...numerics.locations import spans
from ...spec.op import GRAD_OUT, Tensors
from .dropout import Pattern, Runner

if TYPE_CHECKING:
    from ...checks.trial import Trial
    from ...numerics.oracle import Oracle

SECONDS = 12.0
MOST_SCORES = 2**27
# For each result: the input that carries the code, and whether channels then stand for keys or for queries.
_CODED = {"out": ("v", "keys"), "dq": ("k", "keys"), "dk": ("q", "queries"), "dv": (GRAD_OUT, "queries")}


def probe(trial: "Trial", mismatch: Mismatch) -> tuple[str, str] | None:
    case, name = trial.case, "out" if mismatch.output == "lse" else mismatch.output
    if name not in _CODED or case.q_len * case.kv_len > MOST_SCORES or (name in ("dq", "dk") and not case.scale):
        return None
    if case.dropout:
        return _backward_pattern(trial, name) if name != "out" else None
    packed = bool(case.documents)
    batch, head = 0 if packed else mismatch.index[0], mismatch.index[-2]
    group = case.heads // case.kv_heads
    heads = range(head * group, (head + 1) * group) if name in ("dk", "dv") else [head]

    if mismatch.output == "out" and mismatch.wrong is not None:
        rows = (mismatch.wrong if packed else mismatch.wrong[batch])[:, head].any(-1)
        if not _visible(trial, batch, head)[rows].any():
            return empty_row_story(mismatch)
    token = mismatch.index[-1 if mismatch.output == "lse" else -3]
    for result in dict.fromkeys(("out", name)):
        deadline = time.monotonic() + SECONDS
        for query_head in heads:
            if sentence := _compare(trial, result, batch, query_head, token, deadline):
                return ("" if result == "out" else f"in the backward ({result}), ") + sentence, ""
    return None


def empty_row_story(mismatch: Mismatch) -> tuple[str, str]:
    result = "is not 0" if mismatch.finite else "is NaN (0 / 0)"
    return f"a row that sees no key must give 0, but its output {result}", "empty_rows=False"


def _all_visible(oracle: "Oracle") -> Tensor:
    """`[B,H,Sq,Sk]`, with one batch entry where documents are packed."""
    case, space = oracle.case, oracle.declaration.space()
    blocks = [band.visible(slice(0, band.q_len), slice(0, band.kv_len)) for band in bands(case, space)]
    visible = torch.block_diag(*(block.view(torch.uint8) for block in blocks)).bool()
    visible = torch.nn.functional.pad(visible, (0, case.kv_len - visible.shape[1], 0, case.q_len - visible.shape[0]))
    return (visible & oracle.inputs.get("mask", True)).expand(1 if case.documents else case.batch, case.heads, -1, -1)


def _visible(trial: "Trial", batch: int, head: int) -> Tensor:
    return _all_visible(trial.oracle)[batch, head]


def pattern(oracle: "Oracle", run: Runner, whole: bool) -> Pattern:
    """Which weights dropout keeps, for all heads at once: those that are not zero."""
    case, visible = oracle.case, _all_visible(oracle).clone()
    kept, width = torch.zeros_like(visible), case.value_dim
    visible[..., case.kv_len if whole else width :] = False
    for start in range(0, case.kv_len if whole else 1, width):
        count, inputs = min(width, case.kv_len - start), blank(oracle.inputs)
        inputs["v"][..., start : start + count, :, :count] = torch.eye(count)[:, None]
        kept[..., start : start + count] = run(inputs)["out"][..., :count].transpose(-2, -3) != 0
    axes = ("batch entries", "heads", "queries", "keys")
    return Pattern(kept[0], visible[0], axes[1:]) if case.documents else Pattern(kept, visible, axes)


def _backward_pattern(trial: "Trial", name: str) -> tuple[str, str] | None:
    """dV shows what the backward keeps of the first queries."""
    if trial.oracle.pattern is None:
        return None
    case, inputs, forward = trial.case, blank(trial.oracle.inputs), trial.oracle.pattern()
    count = min(case.q_len, case.value_dim)
    _one_head(trial, inputs, GRAD_OUT, 0, 0)[:count, :count] = torch.eye(count)
    kept = _one_head(trial, trial.run_on(inputs), "dv", 0, 0)[:, :count].T != 0
    first = (0,) * (forward.kept.dim() - 2) + (slice(count),)
    if not (differs := (kept != forward.kept[first])[forward.visible[first]]).any():
        return f"out follows the dropout pattern and {name} does not: perhaps the backward drops other weights", ""
    return f"the backward drops other weights than the forward: {int(differs.sum())} of {len(differs)} differ", ""


def _compare(trial: "Trial", name: str, batch: int, head: int, token: int, deadline: float) -> str | None:
    """Time may run out, so it starts with the blocks at the edges and round the `token` that was wrong."""
    case, visible = trial.case, _visible(trial, batch, head)
    carrier, coded = _CODED[name]
    signs = 1.0 - 2 * (torch.arange(case.kv_len) % 2)
    expected = visible / visible.sum(1, keepdim=True).clamp(min=1)
    if name in ("dq", "dk"):  # the gradient of the scores, when channel 0 of the values alternates in sign
        expected = expected * (signs - (expected * signs).sum(1, keepdim=True)) * case.scale
    observed = expected.clone()
    length, width = case.kv_len if coded == "keys" else case.q_len, trial.oracle.inputs[carrier].shape[-1]

    for start in sorted(range(0, length, width), key=lambda n: min(n, length - n, abs(n + width // 2 - token))):
        if time.monotonic() > deadline:
            break
        count, inputs = min(width, length - start), blank(trial.oracle.inputs)
        _one_head(trial, inputs, carrier, batch, head)[start : start + count, :count] = torch.eye(count)
        if name in ("dq", "dk"):
            _one_head(trial, inputs, "v", batch, head)[:, 0] = signs
            _one_head(trial, inputs, GRAD_OUT, batch, head)[:, 0] = 1
        matrix = _one_head(trial, trial.run_on(inputs, backward=name != "out"), name, batch, head)[:, :count].float()
        if not matrix.isfinite().all():
            return None
        (observed if coded == "keys" else observed.T)[:, start : start + count] = matrix
    return difference(observed, expected, visible, forward=name == "out")


def difference(observed: Tensor, expected: Tensor, visible: Tensor, forward: bool) -> str | None:
    """What a `[queries, keys]` matrix of weights gives away."""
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
    if forward and (diluted := (typical[:, 0] < 0.98) & ((ratio / typical - 1).abs().nan_to_num() < 0.02).all(1)).any():
        query = int(diluted.nonzero()[0])
        extra = int(visible[query].sum()) * (1 / float(typical[query]) - 1)
        return f"query {query} also gives weight to about {extra:.0f} keys that do not exist, such as a tile's padding"
    return None


def blank(inputs: Tensors) -> Tensors:
    """All scores are zero, and the sink takes no weight."""
    zeros = {name: torch.zeros_like(x) if x.is_floating_point() else x for name, x in inputs.items()}
    return zeros | ({"sinks": zeros["sinks"] - 50} if "sinks" in zeros else {})


def _one_head(trial: "Trial", tensors: Tensors, name: str, batch: int, head: int) -> Tensor:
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

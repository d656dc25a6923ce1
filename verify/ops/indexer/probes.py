"""Causes that no mix-up explains, found by running the kernel on inputs that lack one difficulty."""

import torch

from ...checks.trial import Trial
from ...errors import CallFailed, Unsupported
from ...numerics.compare import compare_values
from ...numerics.precision import NONE
from ...spec.mismatch import Mismatch
from ...spec.op import Hypothesis
from ...spec.slot import Tensors

_FULL_BUCKET = 32  # candidates in one bucket
_ROWS_TRIED_ALONE = 32


def of_topk(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    inputs, (row, _) = trial.oracle.inputs, mismatch.index
    place = (inputs["scores"].argsort(stable=True).argsort().double() + 0.75) / trial.case.kv_len
    # The same order, evenly over float16's exponents: of both signs, and of one.
    spread = ((place - 0.5).sign() * 2 ** (56 * (place - 0.5).abs() - 13)).float()
    positive = [{"scores": (2 ** (28 * place - 13)).float()}]
    scores = inputs["scores"][row, inputs["starts"][row] : inputs["ends"][row]]
    if not len(scores) or not _right_with(trial, {"scores": spread}):
        return _of_empty_slots(trial, mismatch, positive)
    last = scores.topk(min(trial.case.topk, len(scores))).values[-1]
    tied, near = int((scores == last).sum()), int(((scores - last).abs() <= last.abs() / 4).sum())
    same_order = "it is right when the same order is spread over distinct scores"
    if near > max(_FULL_BUCKET, 2 * tied):
        bucket = f"{near:,} candidates lie within 25% of the k-th score"
        return Hypothesis("a bucket of the selection overflows, or is not refined", seen=f"{bucket}, and {same_order}")
    if tied > 1:
        return Hypothesis("ties are mishandled", seen=f"{tied:,} candidates have the k-th score, and {same_order}")
    return _of_empty_slots(trial, mismatch, positive)


def of_indexer(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    if mismatch.output != "indices":
        return None
    q, k, w = (trial.oracle.inputs[name].abs() + 0.1 for name in "qkw")
    return _of_empty_slots(trial, mismatch, [{"q": q, "k": keys, "w": w} for keys in (k, k.flip(1), 1 / k)])


def of_loss(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    inputs = trial.oracle.inputs
    indices, target = inputs["indices"], inputs["target"]
    first_slot = (indices < 0).all(-1, keepdim=True) & (torch.arange(trial.case.topk) == 0)
    filled = {"indices": indices.masked_fill(first_slot, 0), "target": target.masked_fill(first_slot, 1)}
    if "loss_mask" in inputs and not mismatch.finite:  # a masked row may be treated as one with no key
        filled["loss_mask"] = torch.ones_like(inputs["loss_mask"])
    if (first_slot.any() or "loss_mask" in filled) and _right_with(trial, filled):
        cause = "rows with no key, or that a loss_mask hides, are mishandled"
        return Hypothesis(cause, seen="it is right once every row has a key and counts")
    if mismatch.output not in ("dq", "dk"):
        return None
    if _right_with(trial, {name: inputs[name].abs() for name in "qk"}):
        return Hypothesis("the backward mishandles relu", seen="it is right when every product q . k is positive")
    if mismatch.output == "dk" and (rows := trial.case.q_len) > 1:
        tried = torch.linspace(0, rows - 1, min(rows, _ROWS_TRIED_ALONE)).round()
        others = (torch.arange(rows) != tried[:, None])[:, :, None]
        alone = ({"indices": indices.masked_fill(x, -1), "target": target.masked_fill(x, 0)} for x in others)
        # The other queries' empty slots may still store zeros to key 0, so that key counts only if no other was wrong.
        first_key = int(mismatch.wrong is not None and bool(mismatch.wrong[:, 1:].any()))
        if all(_dk_is_right(trial, changes, first_key) for changes in alone):
            return Hypothesis(
                "queries overwrite each other's dk instead of adding", seen="each query's part is right on its own"
            )
    return None


def _of_empty_slots(trial: Trial, mismatch: Mismatch, positive: list[Tensors]) -> Hypothesis | None:
    """Explains wrong spare slots. `positive` are changes to the inputs that make every score positive."""
    expected, row = trial.oracle.expected(NONE), mismatch.index[:-1]
    best, chosen = expected["indices"].value.cpu()[row], trial.run_on(trial.oracle.inputs)["indices"].cpu()[row]
    empty, scores = expected["empty_index"].value, expected["scores"].value.cpu()[row]
    lost = best[(best >= 0) & ~torch.isin(best, chosen)].long()
    # A range that is too wide also fills spare slots, but only some of them.
    is_filled = (chosen != empty.cpu()).sum() >= min(len(chosen), len(scores))
    if (best < 0).any() and not len(lost) and is_filled and _full_rows_are_right(trial):
        return Hypothesis(
            "a row with fewer candidates than slots has them all, but its spare slots are not marked as empty"
        )
    only_negative_are_lost = mismatch.got == empty and (scores[lost] <= 0).all()
    if only_negative_are_lost and all(_right_with(trial, x) for x in positive) and _loses_in_most_rows(trial, positive):
        return Hypothesis(
            "0 may stand where minus infinity should", seen="candidates are lost unless all scores are positive"
        )
    return None


def _loses_in_most_rows(trial: Trial, positive: list[Tensors]) -> bool:
    """With all scores negative, keys that count as 0 would crowd out candidates in the rows with both, and no other."""
    name = "w" if "w" in positive[0] else "scores"
    changes = positive[0] | {name: -positive[0][name]}
    expected = trial.oracle.compute(NONE, **changes)
    chosen = trial.run_on(trial.oracle.inputs | changes)["indices"].cpu()
    is_candidate = expected["scores"].value.cpu().isfinite()
    short = (chosen != expected["empty_index"].value.cpu()).sum(-1) < (expected["indices"].value.cpu() >= 0).sum(-1)
    at_risk = is_candidate.any(-1) & ~is_candidate.all(-1)
    return 2 * int(short[at_risk].sum()) > int(at_risk.sum()) and not short[~at_risk].any()


def _full_rows_are_right(trial: Trial) -> bool:
    """With one slot, only a row without candidates has a spare one. A range that is too wide shows in the others."""
    if not (usual := trial.on_usual_sizes(topk=1)):
        return True
    try:
        results = usual.open(usual.memory.zeroed).results
    except (CallFailed, Unsupported):
        return True
    expected = usual.oracle.expected(trial.runner.precision.needed)
    is_spare = expected["indices"].value.cpu() < 0
    marked = results["indices"].cpu().masked_fill(is_spare, int(expected["empty_index"].value))
    return not usual.oracle.mismatches(results | {"indices": marked}, expected)


def _dk_is_right(trial: Trial, changes: Tensors, first_key: int) -> bool:
    dk = trial.run_on({**trial.oracle.inputs, **changes})["dk"]
    expected = trial.oracle.compute(trial.runner.precision.needed, **changes)["dk"]
    return not compare_values("dk", dk[:, first_key:], expected.map(lambda x: x[:, first_key:]))


def _right_with(trial: Trial, changes: Tensors) -> bool:
    results = trial.run_on({**trial.oracle.inputs, **changes})
    return not trial.oracle.mismatches(results, trial.oracle.compute(trial.runner.precision.needed, **changes))

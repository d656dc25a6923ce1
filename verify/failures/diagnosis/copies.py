"""Causes that come with copies on every rank: of shared tokens, or of a replicated result."""

import json

import torch

from ...checks.finding import Finding
from ...checks.trial import Trial
from ...numerics.compare import compare_values, same_bits
from ...numerics.locations import token_axis
from ...numerics.spans import spans
from ...spec.op import Hypothesis
from .hypotheses import Evidence


def other_way_to_combine(evidence: Evidence) -> Hypothesis | None:
    """Finds the `combine` under which every result is right."""
    trial, finding = evidence[0]
    declared, shares = trial.declaration.combine, bool(trial.oracle.sharding.shared.any())
    wrong = list(dict.fromkeys(found.output for _, x in evidence for found in x.mismatches))
    if trial.case.ranks == 1 or not all(x in declared and (shares or trial.op.slot(x).replicated) for x in wrong):
        return None
    name = finding.output or ""
    way = "sum" if declared[name] == "synced" else "synced"
    by_result = {x: each for x, each in {**declared, **dict.fromkeys(wrong, way)}.items() if each != "sum"}
    for advice in (f'combine="{way}"', f"combine={json.dumps(by_result)}"):
        runner = trial.runner.amended(advice)
        others = (Trial(runner, x.case) for x, _ in evidence)
        if not any(x.judge("values", x.open(x.memory.zeroed).results) for x in others):
            return Hypothesis(_how_it_is_held(trial, name, way), advice)
    return None


def _how_it_is_held(trial: Trial, name: str, way: str) -> str:
    replicated = trial.op.slot(name).replicated
    what = name if replicated else f"{name} on the shared tokens"
    if way == "sum":
        return f"each rank has only its part of {what}, and not the whole: the parts are never added up"
    if replicated and trial.declaration.combine[name] == "sum" and not trial.oracle.sharding.shared.any():
        return f"{name} is exactly {trial.case.ranks}x too large: the number of ranks, as each has all of it already"
    return f"each rank returns the whole of {what}, and not its own part, if it gets the whole incoming gradient"


def unequal_copies(evidence: Evidence) -> Hypothesis | None:
    """Finds a result that is right with the copies of some ranks, and wrong with those of others."""
    wrong = [_wrong_copies(trial, finding) for trial, finding in evidence]
    if not all(x.any() and not x.all() for x in wrong):
        return None
    trial, name = evidence[0][0], evidence[0][1].output or ""
    what = name if trial.op.slot(name).replicated else f"{name} on the shared tokens"
    right = spans(~wrong[0], ("rank", "ranks"))
    return Hypothesis(f"the ranks' copies of {what} differ", seen=f"it is right only on {right}")


def _wrong_copies(trial: Trial, finding: Finding) -> torch.Tensor:
    oracle, wrong = trial.oracle, torch.zeros(trial.case.ranks, dtype=torch.bool)
    if len(oracle.sharding.ranks_with_copies) > 1:
        shares = [seen.results for seen in trial.open(trial.memory.zeroed).by_rank]
        for rank in range(trial.case.ranks):
            results = oracle.sharding.assemble(shares, rank)  # type: ignore[arg-type]
            found = oracle.mismatches(results, oracle.expected(trial.runner.precision.needed))
            wrong[rank] = any(x.output == finding.output for x in found)
    return wrong


def cut_off(evidence: Evidence) -> Hypothesis | None:
    """Finds that a path for shared tokens has left out the exchange of the others."""
    if not all(_ignores_other_ranks(trial, finding) for trial, finding in evidence):
        return None
    name = evidence[0][1].output
    return Hypothesis(f"with shared tokens, a rank's {name} does not depend on the other ranks' tokens, but must")


def _ignores_other_ranks(trial: Trial, finding: Finding) -> bool:
    """Whether a wrong rank's output keeps its bits when the others' tokens change, while the reference moves."""
    op, oracle, sharding, first = trial.op, trial.oracle, trial.oracle.sharding, finding.mismatches[0]
    name = first.output
    if not sharding.shared.any() or first.wrong is None or name not in op.outputs or op.slot(name).discrete:
        return False
    if not (tokens := token_axis(sharding, name, first.wrong)) or not (wrong := tokens[1] & ~sharding.shared).any():
        return False
    rank = sharding.owners[wrong][-1]
    own, others = ((x & ~sharding.shared).nonzero()[:, 0] for x in (sharding.owners == rank, sharding.owners != rank))
    changes = {}
    for key, x in oracle.inputs.items():
        if key in op.inputs and x.is_floating_point() and not op.slot(key).replicated:
            along = next(axis for axis, size in enumerate(op.slot(key).axes) if size in op.token_axes)
            changes[key] = x.index_copy(along, others, x.index_select(along, others) / 2)
    axis, terms = op.slot(name).axes.index(tokens[0]), trial.runner.precision.needed

    def of_rank(x: torch.Tensor) -> torch.Tensor:
        return x.cpu().index_select(axis, own)

    before, after = (of_rank(trial.run_on(oracle.inputs | x, backward=False)[name]) for x in ({}, changes))
    moved = of_rank(oracle.compute(terms, **changes)[name].value)
    return same_bits(before, after) and bool(compare_values(name, moved, oracle.expected(terms)[name].map(of_rank)))

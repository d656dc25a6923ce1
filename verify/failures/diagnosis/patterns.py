"""What can be told from a failure as it is: where it is, when it shows and what it needs."""

import contextlib
import dataclasses
from collections.abc import Sequence

from ....fixtures import Case
from ....fixtures.sizes import TILES
from ...checks.finding import Finding
from ...checks.trial import Trial
from ...errors import CallFailed, Unsupported
from ...numerics.locations import along, ranks_of, token_axis
from ...numerics.oracle import Oracle
from ...numerics.spans import spans
from ...spec.op import Op
from ..shrink import Shrinker


def call_order(shrinker: Shrinker, finding: Finding) -> Finding:
    """Gives a failure of `strides` another cause if it needs the contiguous call that comes before it."""
    if finding.check != "strides" or finding.setup is None or not finding.mismatches:
        return finding
    shrinker.runner.executor.restart()
    trial = Trial(shrinker.runner, finding.case)
    with contextlib.suppress(CallFailed, Unsupported):
        if not trial.judge("strides", trial.open(finding.setup).results):
            cause = (
                "only the second call is wrong, and only on strided inputs: the same strides are right in a process's "
                "first call, so the kernel handles them only when it misses a cache"
            )
            return dataclasses.replace(finding, cause=cause)
    return finding


def among_ranks(shrinker: Shrinker, finding: Finding, original: Finding) -> Finding:
    """Gives the finding a cause that only context parallelism has, if one fits both it and the `original`."""
    makes_group = finding.kind == "hang" and finding.failed_call and " in new_group" in finding.failed_call.stack
    if finding.cause or (finding.case.ranks == 1 and not makes_group):
        return finding
    both = {x.case: x for x in (finding, original)}.values()
    if all(x.case.subgroup and not shrinker.same_failure(x, x.case.replace(subgroup=False)) for x in both):
        cause = (
            "it is right when its group is the whole world: somewhere it uses the global rank or the default group, "
            "not those of the group that it was given"
        )
        if makes_group:
            cause = (
                "it calls new_group, which every rank of the world must call, and ranks outside its group run no "
                "kernel: move that call into the declaration's setup"
            )
        return dataclasses.replace(finding, cause=cause)
    at_once = shrinker.under(hold_back=False)
    if finding.mismatches and not any(at_once.attempt(x.case, x.check, fresh=False) for x in both):
        cause = "it is right if messages arrive at once: a buffer of an asynchronous operation is used before wait()"
        return dataclasses.replace(finding, cause=cause)
    return finding


def all_zero(finding: Finding) -> str:
    """Says so if every wrong element is zero; else returns an empty string."""
    first = finding.mismatches[0]
    if first.wrong is None or first.detail or finding.results[first.output][first.wrong].any():
        return ""
    return f"the wrong elements of {first.output} are all exactly zero, as if they were never written"


def patterns(shrinker: Shrinker, findings: Sequence[Finding]) -> list[str]:
    """Where errors lie, such as "only the last tile of 32 keys". Shrinking erases some, so later findings fill in."""
    found: dict[str, str] = {}
    for finding in findings:
        if not finding.mismatches or finding.mismatches[0].wrong is None or finding.check == "history":
            continue
        oracle = shrinker.runner.oracle(finding.case.one_period())
        suffix = "" if finding is findings[0] else " (before shrinking)"
        for kind, pattern in _patterns(oracle, finding).items():
            found.setdefault(kind, pattern + suffix)
    return list(found.values())


def _patterns(oracle: Oracle, finding: Finding) -> dict[str, str]:
    op, name, wrong, found = oracle.op, finding.mismatches[0].output, finding.mismatches[0].wrong, {}
    if wrong is None:
        return {}
    if tokens := token_axis(oracle.sharding, name, wrong):
        size, marked = tokens
        lengths = oracle.case.documents.get(size, (len(marked),))
        hit = [document for document in marked[: sum(lengths)].split(list(lengths)) if document.any()]
        for tile in TILES if hit else ():
            if all(0 < (len(x) - 1) // tile * tile <= int(x.nonzero()[0]) for x in hit):
                found["tile"] = f"only the last tile of {tile} {op.axis_words[size][1]}"
                break
    if (ranks := ranks_of(oracle.sharding, name, wrong)) is not None and ranks.sum() == 1:
        found["rank"] = f"only one rank, {spans(ranks, ('rank', 'ranks'))} of {len(ranks)}"
    for axis, size in enumerate(op.slot(name).axes):
        marked = along(wrong, axis)
        if (
            any(size in axes for axes in op.independent_axes)
            and len(marked) > 1
            and marked.sum() == 1
            and wrong.sum() > 4
        ):
            words = op.axis_words[size]
            found[size] = f"only one {words[0]}, {spans(marked, words)} of {len(marked)}"
    return found


def needs(op: Op, case: Case) -> list[str]:
    """What sets a case apart from the plainest one. Of a shrunk case, what the failure needs."""
    return [
        *(trait.name for trait in op.traits if trait.holds(case)),
        *(f"{kind} values" for kind in case.values),
        *(f"{kind} strides" for kind in dict.fromkeys(case.strides.values())),
        *(["several ranks"] if case.ranks > 1 else []),
        *(["a subgroup that leaves out rank 0"] if case.subgroup else []),
        *op.family.unusual(case),
    ]

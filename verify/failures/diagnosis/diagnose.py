"""Tries the hypotheses on a failure, the most specific first."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence

from ...checks.finding import Finding
from ...checks.trial import Trial
from ...errors import CallFailed, Unsupported
from ...spec.op import Hypothesis
from ..shrink import Shrinker
from .copies import cut_off, other_way_to_combine, unequal_copies
from .hypotheses import Evidence, constant_factor, fitted_option, mix_up
from .patterns import all_zero, among_ranks, call_order


def diagnose(shrinker: Shrinker, smallest: Finding, original: Finding, besides: Sequence[str] = ()) -> Finding:
    """`smallest` with a cause, where one can be found. A tiny case fits many, so `original` must fit too.

    `besides` are the mix-ups that the kernel is known to make as well.
    """
    if smallest.is_slow_to_repeat:
        return smallest
    with contextlib.suppress(CallFailed, Unsupported):  # a probe that fails says nothing
        smallest = among_ranks(shrinker, call_order(shrinker, smallest), original)
        if smallest.cause or smallest.check != "values" or not smallest.mismatches:
            return smallest
        findings, op = [smallest], shrinker.op
        if original.case != smallest.case and original.mismatches and op.policy(original.case).affords_more_references:
            findings.append(original)
        evidence = [(Trial(shrinker.runner, x.case), x) for x in findings]
        tests: list[Callable[[Evidence], Hypothesis | None]] = [
            functools.partial(mix_up, besides=besides),
            fitted_option,
            constant_factor,
            functools.partial(mix_up, whole=False, besides=besides),
            _probed,
        ]
        if shrinker.runner.executor.device == "cpu" and not op.policy(smallest.case).affords_mix_ups_on_cpu:
            tests = [constant_factor, _probed]  # the others compute the reference again and again
        if any(op.slot(x.output or "").discrete for x in findings):
            tests = [functools.partial(mix_up, besides=besides), _probed]
        tests[:0] = [other_way_to_combine, _cut_off_and_probed, unequal_copies]
        found = next(filter(None, (test(evidence) for test in tests)), Hypothesis("", seen=all_zero(smallest)))
        cause = ": ".join(filter(None, [found.cause, found.seen]))
        return dataclasses.replace(smallest, cause=cause, declaration=found.declaration, mix_up=found.mix_up)
    return smallest


def _cut_off_and_probed(evidence: Evidence) -> Hypothesis | None:
    """The op's probe adds which tokens, or which step, that concerns."""
    if not (found := cut_off(evidence)):
        return None
    probed = _probed(evidence) or Hypothesis("")
    return found._replace(seen=probed.seen or probed.cause)


def _probed(evidence: Evidence) -> Hypothesis | None:
    """What the op's probe finds on the smallest case. Unless it finds the same cause on the first, only what it saw."""
    by_case = (trial.op.probe(trial, finding.mismatches[0]) for trial, finding in evidence)
    found = next(by_case)
    blank = (all_zero(x) and not x.results[x.mismatches[0].output].any() for _, x in evidence)
    if found and not found.cause and len(evidence) > 1 and all(blank):
        return None  # a result that is zero throughout reads as if no key were seen
    if found is None or not found.cause or all(other and other.cause == found.cause for other in by_case):
        return found
    return Hypothesis("", seen=found.seen) if found.seen else None

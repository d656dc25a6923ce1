"""Tries the hypotheses on a failure, the most specific first."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

from ...checks.finding import Finding
from ...checks.trial import Trial
from ...errors import CallFailed, Unsupported
from ...spec.op import Hypothesis
from ..shrink import Shrinker
from .hypotheses import Evidence, constant_factor, fitted_option, mix_up
from .patterns import all_zero, among_ranks, call_order


def diagnose(shrinker: Shrinker, smallest: Finding, original: Finding) -> Finding:
    """`smallest` with a cause, where one can be found. A tiny case fits many, so `original` must fit too."""
    if smallest.case.period:
        return smallest
    with contextlib.suppress(CallFailed, Unsupported):  # a probe that fails says nothing
        smallest = among_ranks(shrinker, call_order(shrinker, smallest))
        if smallest.cause or smallest.check != "values" or not smallest.mismatches:
            return smallest
        findings, op = [smallest], shrinker.op
        if original.case != smallest.case and original.mismatches and op.policy(original.case).affords_more_references:
            findings.append(original)
        evidence = [(Trial(shrinker.runner, x.case), x) for x in findings]
        tests: list[Callable[[Evidence], Hypothesis | None]] = [
            mix_up,
            fitted_option,
            constant_factor,
            functools.partial(mix_up, whole=False),
            _probed,
        ]
        if shrinker.runner.executor.device == "cpu" and not op.policy(smallest.case).affords_mix_ups_on_cpu:
            tests = [constant_factor, _probed]  # the others compute the reference again and again
        if any(op.slot(x.output or "").discrete for x in findings):
            tests = [mix_up, _probed]
        found = next(filter(None, (test(evidence) for test in tests)), Hypothesis(all_zero(smallest)))
        return dataclasses.replace(smallest, cause=found.cause, declaration=found.declaration)
    return smallest


def _probed(evidence: Evidence) -> Hypothesis | None:
    """What the op's probe finds. One with a declaration blames a class of inputs, so it must hold on every case."""
    by_case = (trial.op.probe(trial, finding.mismatches[0]) for trial, finding in evidence)
    found = next(by_case)
    return found if found and (not found.declaration or all(other == found for other in by_case)) else None

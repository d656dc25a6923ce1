"""Working out why a kernel failed."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable

from ...checks.trial import Finding, Trial
from ...errors import BrokenContract, CallFailed, Unsupported
from ...ranks.executor import LARGE
from ..shrink import Shrinker
from .hypotheses import Evidence, Story, constant_factor, fitted_option, mix_up
from .patterns import all_zero, among_ranks, call_order


def diagnose(shrinker: Shrinker, smallest: Finding, original: Finding) -> Finding:
    """`smallest` with a cause, where one can be found. A tiny case fits many stories, so `original` must fit too."""
    if smallest.case.period:
        return smallest
    with contextlib.suppress(CallFailed, BrokenContract, Unsupported):  # a probe that fails says nothing
        smallest = among_ranks(shrinker, call_order(shrinker, smallest))
        if smallest.cause or smallest.check != "values" or not smallest.mismatches:
            return smallest
        findings = [smallest]
        if original.case != smallest.case and original.mismatches and shrinker.op.work(original.case) <= LARGE:
            findings.append(original)
        evidence = [(Trial(shrinker.executor, shrinker.precision, x.case), x) for x in findings]
        tellers: list[Callable[[Evidence], Story | None]] = [
            mix_up,
            fitted_option,
            constant_factor,
            functools.partial(mix_up, whole=False),
            _probed,
        ]
        if shrinker.op.work(smallest.case) > 4 * LARGE and shrinker.executor.device == "cpu":
            tellers = [constant_factor, _probed]  # the others compute the reference again and again
        if any(shrinker.op.slot(x.output or "").discrete for x in findings):
            tellers = [mix_up, _probed]
        cause, declaration = next(filter(None, (tell(evidence) for tell in tellers)), (all_zero(smallest), ""))
        return dataclasses.replace(smallest, cause=cause, declaration=declaration)
    return smallest


def _probed(evidence: Evidence) -> Story | None:
    """A story that comes with a declaration blames a class of inputs, so the larger case must tell it too."""
    stories = (trial.op.probe and trial.op.probe(trial, finding.mismatches[0]) for trial, finding in evidence)
    story = next(stories)
    return story if story and (not story[1] or all(other == story for other in stories)) else None

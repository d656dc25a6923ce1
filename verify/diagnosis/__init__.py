"""Working out why a kernel failed."""

import contextlib
import dataclasses

from ..errors import Breakdown, BrokenContract, Unsupported
from ..shrink import Shrinker
from ..trial import Finding, Trial
from .mix_ups import constant_factor, fitted_option, mix_up
from .patterns import all_zero, call_order


def diagnose(shrinker: Shrinker, smallest: Finding, original: Finding) -> Finding:
    """`smallest` with a cause, where one can be found. A tiny case fits many stories, so `original` must fit too."""
    if smallest.case.period:
        return smallest
    with contextlib.suppress(Breakdown, BrokenContract, Unsupported):  # a probe that fails says nothing
        smallest = call_order(shrinker, smallest)
        if smallest.cause or smallest.check != "values" or not smallest.mismatches:
            return smallest
        findings = [smallest] if original.case == smallest.case or not original.mismatches else [smallest, original]
        evidence = [(Trial(shrinker.crew, shrinker.precision, x.case), x) for x in findings]
        trial = evidence[0][0]
        if found := mix_up(evidence, whole=True) or constant_factor(evidence) or fitted_option(evidence):
            return dataclasses.replace(smallest, cause=found[0], declaration=found[1])
        if found := mix_up(evidence, whole=False) or (trial.op.probe and trial.op.probe(trial, smallest.mismatches[0])):
            return dataclasses.replace(smallest, cause=found[0], declaration=found[1])
        return dataclasses.replace(smallest, cause=all_zero(smallest))
    return smallest

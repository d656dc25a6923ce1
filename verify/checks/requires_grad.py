"""Results must not depend on which other inputs want gradients."""

import dataclasses
import itertools
import random

from ..errors import CallFailed
from .check import Check
from .finding import Finding
from .trial import Trial


def run(trial: Trial) -> Finding | None:
    names = [name for name in trial.op.gradients.values() if name in trial.oracle.inputs]
    subsets = [subset for size in range(len(names)) for subset in itertools.combinations(names, size)]
    if trial.thorough:  # none, each alone, and all but each
        subsets = [subset for subset in subsets if len(subset) in (0, 1, len(names) - 1)]
    else:
        subsets = random.Random(trial.case.seed).sample(subsets, min(2, len(subsets)))
    for subset in subsets:
        verb = "require" if len(subset) > 1 else "requires"
        wanting = f"only {' and '.join(subset)} {verb}" if subset else "no input requires"
        when = f"when {wanting} grad"
        cause = f"it is right when every input requires grad, and fails when {wanting} it"
        try:
            results = trial.run(dataclasses.replace(trial.memory.plain, needs_grad=subset), may_compile=True).results
        except CallFailed as error:
            return Finding.of_failed_call("requires_grad", trial.case, error, when=when, cause=cause)
        if finding := trial.judge("requires_grad", results, when=when, cause=cause):
            return finding
    return None


def why_not(trial: Trial) -> str | None:
    if option := trial.op.random_option(trial.case):
        return f"under {option}, other inputs may legitimately lead to another pattern"
    return None if trial.declaration.backward is True else "the backward does not go through autograd"


CHECK = Check("requires_grad", "subsets of the inputs require gradients", run, why_not, takes_turns=True)

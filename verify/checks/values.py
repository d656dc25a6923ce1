"""The output, lse and every gradient against the reference."""

import dataclasses

from ..trial import Check, Finding, Trial
from . import huge


def run(trial: Trial) -> Finding | None:
    if trial.case.period:
        return huge.run(trial)
    first = trial.first()
    finding = trial.judge("values", first.results, setup=trial.calm)
    if finding and all(finding.output in evidence.unconnected for evidence in first.evidence):
        return dataclasses.replace(finding, cause=f"{finding.output} is missing: autograd returned None for it")
    return finding


CHECK = Check("values", "the output, lse and every gradient against float64, in units of honest rounding", run)

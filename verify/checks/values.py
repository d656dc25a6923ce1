"""The output, lse and every gradient against the reference."""

import dataclasses

from ..errors import Breakdown
from ..trial import Check, Finding, Trial
from . import huge


def run(trial: Trial) -> Finding | None:
    if trial.case.period:
        return huge.run(trial)
    if trial.opening != trial.calm:
        try:
            if not trial.judge("values", trial.open(trial.opening).results):
                return None
        except Breakdown as error:
            if error.kind in ("hang", "contract"):
                raise
    # If it is right in calm memory, `poison` or `guards` will say what was wrong before.
    first = trial.open(trial.calm)
    finding = trial.judge("values", first.results)
    if finding and all(finding.output in evidence.unconnected for evidence in first.evidence):
        return dataclasses.replace(finding, cause=f"{finding.output} is missing: autograd returned None for it")
    return finding


CHECK = Check("values", "the output, lse and every gradient against float64, in units of honest rounding", run)

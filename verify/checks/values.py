"""The output, lse and every gradient against the reference."""

import dataclasses

from ..errors import CallFailed, Unsupported
from ..numerics.precision import NONE
from ..ops.attention.dropout import flaw
from ..worker.call import forget
from . import huge
from .trial import Check, Finding, Trial


def run(trial: Trial) -> Finding | None:
    if trial.case.period:
        return huge.run(trial)
    if finding := _dropout(trial):
        return finding
    if trial.op.is_vast(trial.case):  # making the reference takes the most memory, so the ranks hold none meanwhile
        trial.ask(forget)
        trial.oracle.expected(NONE)
    if trial.opening != trial.zeroed:
        try:
            if not trial.judge("values", trial.open(trial.opening).results):
                return None
        except CallFailed as error:
            if error.kind in ("hang", "contract"):
                raise
    # If it is right in zeroed memory, `poison` or `guards` will say what was wrong before.
    first = trial.open(trial.zeroed)
    finding = trial.judge("values", first.results)
    if finding and all(finding.output in evidence.unconnected for evidence in first.evidence):
        return dataclasses.replace(finding, cause=f"{finding.output} is missing: autograd returned None for it")
    return finding


def _dropout(trial: Trial) -> Finding | None:
    case, oracle = trial.case, trial.oracle
    if oracle.pattern is None:
        return None
    pattern = oracle.pattern()
    again, reseeded = (trial.pattern_of(oracle, case.replace(seed=case.seed + n), whole=False) for n in (0, 1))
    if (again.kept != pattern.kept)[again.visible].any():
        raise Unsupported("its dropout does not repeat under torch.manual_seed, so the pattern cannot be recovered")
    sentence = flaw(pattern, case.dropout, reseeded)
    return Finding("values", case, sentence, output=trial.op.main_output, cause=sentence) if sentence else None


CHECK = Check("values", "the output, lse and every gradient against float64, in units of expected rounding", run)

"""Every output and every gradient against the reference."""

import dataclasses

from ..errors import CallFailed
from ..numerics.precision import NONE
from ..ranks.trace.nccl_rules import misread_by_gloo
from ..worker.call import forget
from ..worker.state import Worker
from . import huge
from .check import Check
from .finding import Finding
from .trial import Trial


def run(trial: Trial) -> Finding | None:
    if trial.case.period:
        return huge.run(trial)
    if finding := _flawed_draws(trial):
        return finding
    if trial.op.policy(trial.case).is_slow_to_draw:
        _prepare_large(trial)
    if trial.opening != trial.memory.zeroed:
        try:
            if not trial.judge("values", trial.open(trial.opening).results):
                return None
        except CallFailed as error:
            if error.kind in ("hang", "contract"):
                raise
    # If it is right in zeroed memory, `poison` or `guards` will say what was wrong before.
    first = trial.open(trial.memory.zeroed)
    finding = trial.judge("values", first.results)
    if finding and all(finding.output in seen.unconnected for seen in first.by_rank):
        return dataclasses.replace(finding, cause=f"{finding.output} is missing: autograd returned None for it")
    if finding and (cause := misread_by_gloo(first.journals)):
        return dataclasses.replace(finding, cause=cause)
    return finding


def _prepare_large(trial: Trial) -> None:
    trial.ask(forget)  # making the reference takes the most memory, so the ranks hold none meanwhile
    if trial.op.policy(trial.case).held_alone:
        trial.oracle.expected(NONE)
    if trial.case.ranks == 1 and not trial.runner.conditions.given:
        trial.ask(Worker.adopt, whole=trial.oracle.inputs)


def _flawed_draws(trial: Trial) -> Finding | None:
    """A finding if the kernel's random draws do not look like chance."""
    op = trial.op
    if op.randomness and op.random_option(trial.case) and (flaw := op.randomness.flaw(trial)):
        return Finding("values", trial.case, flaw, output=op.main_output, cause=flaw)
    return None


CHECK = Check("values", "every output and every gradient against float64, in units of expected rounding", run)

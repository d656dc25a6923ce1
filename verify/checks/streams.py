"""Results must not depend on how fast side streams and asynchronous communication run."""

import contextlib
import dataclasses
import functools
import operator
from typing import NamedTuple

from ..errors import CallFailed, Unsupported
from ..worker.call import Setup, run_once
from ..worker.streams import Timing
from .check import Check
from .finding import Finding
from .trial import Trial

_TRIES = 3  # of a remedy, since a race may be won by chance


class _Race(NamedTuple):
    delay: Timing
    late: str
    cause: str
    remedy: Timing  # if this makes it right, the cause is the other one
    other_cause: str


_RACES = (
    _Race(
        Timing.LATE_COMMUNICATION,
        "communication",
        "a buffer of an asynchronous operation is used before wait()",
        Timing.COPY_SENT,
        "a buffer that is being sent is overwritten before wait()",
    ),
    _Race(
        Timing.LATE_MAIN,
        "the main stream",
        "a side stream does not wait for the main one: it lacks side.wait_stream(main)",
        Timing.KEEP_MEMORY,
        "a side stream's tensor is freed while the main stream still uses it: it lacks record_stream",
    ),
    _Race(
        Timing.LATE_SIDE,
        "a side stream",
        "the main stream does not wait for a side stream: it lacks main.wait_stream(side)",
        Timing.KEEP_MEMORY,
        "a tensor is freed while a side stream still uses it: it lacks record_stream",
    ),
)


def _seen(trial: Trial) -> Timing:
    return functools.reduce(operator.or_, (seen.delays for seen in trial.first.by_rank))


def run(trial: Trial, length: Timing = Timing.USUAL) -> Finding | None:
    def wrong(timing: Timing) -> Finding | None:
        by_rank = trial.ask(run_once, setup=Setup(timing=timing | length))
        return trial.judge("streams", trial.whole([seen.results for seen in by_rank]))

    for race in (x for x in _RACES if x.delay in _seen(trial)):
        if (finding := wrong(race.delay)) and not wrong(Timing.IN_ORDER):
            is_remedied = not any(wrong(race.delay | race.remedy) for _ in range(_TRIES))
            cause = race.other_cause if is_remedied else race.cause
            return dataclasses.replace(finding, when=f"when {race.late} is delayed", cause=cause)
    return None


def instead_of(trial: Trial, finding: Finding) -> Finding:
    """A failure of this check in place of another's wrong values, if those came from a race that was lost by chance."""
    if finding.check == "streams" or not finding.mismatches or "streams" in trial.declaration.skip:
        return finding
    if not _concerns(trial):
        return finding
    with contextlib.suppress(CallFailed, Unsupported):
        in_order = dataclasses.replace(trial.memory.zeroed, timing=Timing.IN_ORDER)
        if finding.check != "values" or not trial.judge("values", trial.open(in_order).results):
            return run(trial, Timing.LONG) or finding
    return finding


def _concerns(trial: Trial) -> bool:
    return trial.has_results and bool(_seen(trial))


CHECK = Check(
    "streams",
    "results are the same when side streams, the main stream or NCCL run late",
    run,
    concerns=_concerns,
)

"""Results must not depend on memory that the kernel allocated and never wrote, nor on what lies round its tensors.

The same calls serve both checks. Only if one goes wrong does another tell which kind of memory was to blame.
"""

import dataclasses
from collections.abc import Sequence

from ..worker.call import Setup
from ..worker.guarded_memory import FINITE, NAN, SUBNORMAL, ZERO, StrayWrite
from .check import Check
from .finding import Finding
from .trial import Trial

_WORDS = {NAN: "NaN", FINITE: "large numbers", SUBNORMAL: "subnormal numbers"}


@dataclasses.dataclass(frozen=True)
class BandsChanged:
    writes: Sequence[StrayWrite]

    def __str__(self) -> str:
        return f"a guard band changed {'; and '.join(map(str, self.writes[:3]))}"


def _poisoned(trial: Trial) -> list[Setup]:
    """The poisoned states that this case gets: the second only on every other case."""
    return trial.memory.poisoned if trial.thorough or trial.case.seed % 2 else trial.memory.poisoned[:1]


def poison(trial: Trial) -> Finding | None:
    for setup in _poisoned(trial):
        if trial.judge("poison", trial.run(setup).results):
            alone = dataclasses.replace(setup, bands=ZERO)
            when = f"when new allocations hold {_WORDS[setup.fresh or NAN]}"
            if finding := trial.judge("poison", trial.run(alone).results, when=when):
                cause = f"{finding.output} depends on uninitialised memory: part of a buffer is never written"
                return dataclasses.replace(finding, cause=cause)
            if "guards" in trial.declaration.skip:
                return _unsteady(trial, setup)
    return None


def guards(trial: Trial) -> Finding | None:
    for setup in _poisoned(trial):
        run = trial.run(setup)
        for rank, seen in enumerate(run.by_rank):
            if seen.stray_writes:
                when, cause = f"on rank {rank}" if trial.case.ranks > 1 else "", "the kernel writes out of bounds"
                return Finding("guards", trial.case, BandsChanged(seen.stray_writes), when=when, cause=cause)
        if trial.judge("guards", run.results):
            when = f"when the memory round its tensors holds {_WORDS[setup.bands]}"
            alone = trial.run(dataclasses.replace(setup, fresh=ZERO))
            if finding := trial.judge("guards", alone.results, when=when, cause="the kernel reads out of bounds"):
                return finding
            if not trial.declaration.known_bug(trial.case, "poison"):
                return _unsteady(trial, setup)
    return None


def _unsteady(trial: Trial, setup: Setup) -> Finding | None:
    """Reports a call that was wrong, though neither kind of memory makes it so alone."""
    return trial.judge("values", trial.run(setup).results, when="in one of several calls on the same inputs")


POISON = Check("poison", "results do not depend on what new allocations hold", poison)
GUARDS = Check("guards", "nothing is read or written outside the inputs and the kernel's own allocations", guards)

"""Memory that the kernel has no business with: what it allocated and never wrote, and what lies round its tensors.

The same calls serve both checks. Only if one goes wrong does another tell which kind of memory was to blame.
"""

import dataclasses

from ..worker.call import Setup
from ..worker.guarded_memory import FINITE, NAN, SUBNORMAL, ZERO
from .trial import Check, Finding, Trial

_WORDS = {NAN: "NaN", FINITE: "large numbers", SUBNORMAL: "subnormal numbers"}


def _poisoned(trial: Trial) -> list[Setup]:
    return trial.poisoned if trial.thorough or trial.case.seed % 2 else trial.poisoned[:1]


def poison(trial: Trial) -> Finding | None:
    for setup in _poisoned(trial):
        if trial.judge("poison", trial.run(setup).results):
            alone = dataclasses.replace(setup, bands=ZERO)
            when = f"when new allocations hold {_WORDS[setup.fresh or NAN]}, "
            if finding := trial.judge("poison", trial.run(alone).results, when=when):
                cause = f"{finding.output} depends on uninitialised memory: part of a buffer is never written"
                return dataclasses.replace(finding, cause=cause)
            if "guards" in trial.declaration.skip:
                return _unsteady(trial, setup)
    return None


def guards(trial: Trial) -> Finding | None:
    for setup in _poisoned(trial):
        run = trial.run(setup)
        for rank, evidence in enumerate(run.evidence):
            if evidence.stray_writes:
                who = f"on rank {rank}, " * (trial.case.ranks > 1)
                message = f"{who}a guard band changed {'; and '.join(evidence.stray_writes[:3])}"
                return Finding("guards", trial.case, message, cause="the kernel writes out of bounds")
        if trial.judge("guards", run.results):
            when = f"when the memory round its tensors holds {_WORDS[setup.bands]}, "
            alone = trial.run(dataclasses.replace(setup, fresh=ZERO))
            if finding := trial.judge("guards", alone.results, when=when, cause="the kernel reads out of bounds"):
                return finding
            if not trial.declaration.known_bug(trial.case, "poison"):
                return _unsteady(trial, setup)
    return None


def _unsteady(trial: Trial, setup: Setup) -> Finding | None:
    """Wrong once, but neither kind of memory does it alone."""
    return trial.judge("values", trial.run(setup).results, when="in one of several calls on the same inputs, ")


POISON = Check("poison", "results do not depend on what new allocations hold", poison)
GUARDS = Check("guards", "nothing is read or written outside the inputs and the kernel's own allocations", guards)

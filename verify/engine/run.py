"""Verifying one kernel: the loop over its cases."""

import dataclasses
import time
from collections.abc import Collection, Iterable, Sequence

import torch

from ...fixtures import Case
from ..checks.catalogue import CHECKS
from ..checks.examine import Outcome, examine
from ..checks.trial import Trial
from ..errors import UsageError
from ..failures.regressions import affordable, earlier_failures
from ..failures.shrink import Shrinker
from ..failures.store import Saved
from ..failures.triage import Failures
from ..numerics.precision import Precision
from ..ranks.executor import Executor
from ..ranks.many_ranks import checks_for_many, is_many
from ..ranks.torchrun.world import fit_ranks
from ..report.model import KernelReport, Observer
from ..settings import Settings
from ..spec.declaration import Declaration
from ..spec.discovery import Target
from .plan import Plan
from .summary import Summary

WORK = {"cpu": 2**24, "cuda": 2**27}
# `check` leaves a kernel once its failures add up to this many points: more of them would add only time.
_PATIENCE = 100
_POINTS = {"exception": 1, "contract": 5, "crash": 15, "hang": 50}
_POINTS_FOR_A_WRONG_RESULT = 5
_MOST_INVESTIGATIONS = 5
_ENOUGH_FOR_LARGE_CASES = 3  # runs of a check, after which cases that are slow on the CPU are spared it
_ENOUGH_BREAKDOWNS = 1  # of a known bug that ends the process, after which its check is left out where it applies
_CHEAP = ("inputs_intact", "determinism", "memory")


def choose_device(declaration: Declaration, asked: str | None) -> str | None:
    """None if the kernel cannot run on the device asked for, or on any of this machine's."""
    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if asked and asked != "cpu" and int(asked.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise UsageError(f"device {asked} was asked for, but torch finds {torch.cuda.device_count()} CUDA devices here")
    candidates = [] if declaration.missing_package else [asked] if asked else present
    return next(
        (x for x in candidates if declaration.devices is None or x.partition(":")[0] in declaration.devices), None
    )


def why_not_here(declaration: Declaration, asked: str | None) -> str:
    """For a kernel that `choose_device` finds no device for."""
    if package := declaration.missing_package:
        return f"it needs {package}, which is not installed"
    here = f"{asked} was asked for" if asked else "this machine has no such device"
    return f"it runs on {' or '.join(declaration.devices or ())}, and {here}"


def verify(target: Target, settings: Settings, observer: Observer, replayed: Sequence[Case] = ()) -> KernelReport:
    """Runs the kernel's plan; or, given `replayed` cases, all checks on the last after those of the others."""
    declaration = target.declaration
    settings = fit_ranks(settings, declaration)
    device = choose_device(declaration, settings.device)
    report = KernelReport(target.name, declaration.op.name, settings.seed, settings.strict, device, fuzz=settings.fuzz)
    report.skipped_checks = dict(declaration.skip)
    if device is None:
        report.skipped = why_not_here(declaration, settings.device)
    elif not declaration.space(settings.ranks).ranks:
        report.skipped = f"its declaration allows none of the rank counts {list(settings.ranks or ())}"
    else:
        with Executor(target, device, settings) as executor:
            _Run(executor, report, observer).go(replayed)
    observer.finished(report)
    return report


def verify_case(
    executor: Executor, report: KernelReport, observer: Observer, case: Case, checks: Collection[str], shrink: bool
) -> None:
    """Puts one case through `checks`. Without `shrink` a failure is diagnosed as it is, and not saved."""
    run, start = _Run(executor, report, observer), time.monotonic()
    run.one(case, checks, shrink)
    run.summary.conclude()
    report.seconds = time.monotonic() - start


def checks_in_turn(trial: Trial) -> list[str]:
    """Every cheap check, and the costly one whose turn the seed says it is."""
    costly = [name for name, check in CHECKS.items() if check.takes_turns and not check.idle(trial)]
    turn = costly[trial.case.seed % len(costly)] if costly else None
    return [name for name in CHECKS if trial.thorough or name not in costly or name == turn]


class _Run:
    def __init__(self, executor: Executor, report: KernelReport, observer: Observer) -> None:
        self.executor, self.report, self.observer, self.settings = executor, report, observer, executor.settings
        self.declaration, self.op, self.precision = executor.declaration, executor.declaration.op, Precision()
        work = WORK[executor.device.partition(":")[0]]
        self.space = self.declaration.space(self.settings.ranks, unusual=self.settings.fuzz, work=work)
        self.failures = Failures(
            Shrinker(executor, self.precision, self.space), report, lambda x: observer.failed(report, x)
        )
        self.summary = Summary(self.failures)
        self.history: list[Case] = []
        self.features_seen: set[str | int] = set()
        self.points = 0

    def go(self, replayed: Sequence[Case]) -> None:
        start = time.monotonic()
        try:
            if replayed:
                self._replay(replayed)
            else:
                plan = Plan(self.op, self.space, self.executor.device, self.settings)
                self.observer.started(self.report, plan.total)
                try:
                    if not self._fails_as_before():
                        self._follow(plan)
                finally:
                    self.report.notes += plan.notes
        except KeyboardInterrupt:
            self.report.interrupted = True
        self.summary.conclude()
        self.report.seconds = time.monotonic() - start

    def _replay(self, cases: Sequence[Case]) -> None:
        self.observer.started(self.report, 1)
        for case in cases[:-1]:
            examine(Trial(self.executor, self.precision, case, thorough=False))
        self.one(cases[-1], CHECKS, shrink=False)

    def one(self, case: Case, checks: Collection[str], shrink: bool) -> None:
        trial = Trial(self.executor, self.precision, case, learns=not self.declaration.known_bug(case, "values"))
        outcome = examine(trial, checks)
        self.summary.add(trial, outcome)
        if outcome.finding and shrink:
            self.failures.add(outcome.finding, ())
        elif outcome.finding:
            self.failures.add_replayed(outcome.finding)

    def _fails_as_before(self) -> bool:
        """Runs the kernel's saved failures, and tells whether they are reason enough to stop."""
        if self.settings.fuzz or self.settings.case:
            return False
        for path, saved in earlier_failures(self.executor, self.report.notes).items():
            self.observer.advanced(self.report, f"running {path}")
            outcome = self._run_saved(saved)
            fails = outcome.finding or outcome.known
            self.report.saved[path] = "fails" if fails else "refused" if outcome.refusal else "passes"
            if self._has_failed_enough(outcome):
                return True
        if self.report.saved:
            self.executor.restart()  # what the kernel cached on them must not change how the plan's cases go
        return False

    def _run_saved(self, saved: Saved) -> Outcome:
        if saved.after or saved.check == "history":
            self.executor.restart()
        self.executor.settings = dataclasses.replace(self.settings, fuzz=saved.check == "nan")  # idle otherwise
        try:
            for case in saved.after:
                examine(Trial(self.executor, self.precision, case, thorough=False))
            trial = Trial(self.executor, self.precision, saved.case)
            outcome = examine(trial)
            self.summary.add(trial, outcome)
            if outcome.finding:
                self.failures.add(outcome.finding, saved.after, self._if_affordable(saved.first_case))
            return outcome
        finally:
            self.executor.settings = self.settings

    def _if_affordable(self, case: Case | None) -> Case | None:
        admitted = case and self.op.admits(self.declaration.space(self.settings.ranks), case)
        return case if case and admitted and affordable(self.op, case) else None

    def _follow(self, cases: Iterable[Case]) -> None:
        for case in cases:
            # The first case gets every check in full, and so does the first with each option and each rank count.
            features = {case.ranks, *case.active_options}
            thorough = not self.features_seen >= features and not is_many(case.ranks) and not self.op.is_vast(case)
            trial = Trial(
                self.executor, self.precision, case, thorough, learns=not self.declaration.known_bug(case, "values")
            )
            outcome = examine(trial, self._checks_for(trial))
            self.summary.add(trial, outcome)
            if outcome.finding:
                self.observer.advanced(self.report, "shrinking a failure")
                self.failures.add(outcome.finding, self.history)
                self.points += _POINTS.get(outcome.finding.kind, _POINTS_FOR_A_WRONG_RESULT)
            elif not outcome.refusal:
                self.features_seen |= features
            self.history = [*self.history[-255:], case]
            self.observer.advanced(self.report)
            if self._has_failed_enough(outcome):
                break

    def _has_failed_enough(self, outcome: Outcome) -> bool:
        if self.settings.exitfirst:
            return outcome.finding is not None
        if self.settings.fuzz or (self.points < _PATIENCE and self.failures.investigations < _MOST_INVESTIGATIONS):
            return False
        self.report.notes.append(f"Stopped early, after {self.report.failed_cases} failing cases.")
        return True

    def _checks_for(self, trial: Trial) -> list[str]:
        names = checks_in_turn(trial)
        names = [
            x
            for x in names
            if x == "values" or self.summary.breakdowns[self.declaration.known_bug(trial.case, x)] < _ENOUGH_BREAKDOWNS
        ]
        if is_many(trial.case.ranks) and not self.settings.fuzz:
            return checks_for_many(names, self.report.checks)
        if self.op.work(trial.case) > 4 * self.space.work:
            spared = (
                [name for name in CHECKS if name not in _CHEAP] if self.executor.device == "cpu" else ["history", "nan"]
            )
            return [x for x in names if x not in spared or self.report.checks[x] < _ENOUGH_FOR_LARGE_CASES]
        return names

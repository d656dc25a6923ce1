"""Verifying one kernel: the loop over its cases."""

import contextlib
import dataclasses
import time
from collections.abc import Collection, Iterator, Sequence

from ...fixtures import Case
from ..accelerator import reference_device
from ..checks.catalogue import CHECKS
from ..checks.examine import Outcome, examine, runner_for
from ..checks.runner import Runner
from ..checks.trial import Trial
from ..failures.regressions import affordable, earlier_failures
from ..failures.shrink import Shrinker
from ..failures.store import Saved
from ..failures.triage import Failures
from ..ranks.executor import Executor
from ..ranks.torchrun.world import fit_ranks
from ..report.model import KernelReport, Observer
from ..settings import Settings
from ..spec.discovery import Target
from ..worker.compilers.events import Compiling
from ..worker.device import is_out_of_memory, why_out_of_memory
from . import interpreter
from .backlog import Backlog, Examined
from .coverage import Coverage
from .devices import choose_device, why_not_here
from .plan import Plan
from .schedule import Schedule
from .summary import Summary

WORK = {"cpu": 2**24, "cuda": 2**27}  # of a drawn case
_MOST_FAILURES = 5  # distinct ones, after which `check` leaves a kernel
_MOST_LEFT_OUT = 300  # cases, after which a plan without an end has nothing else to offer


def verify(target: Target, settings: Settings, observer: Observer, replayed: Sequence[Case] = ()) -> KernelReport:
    """Runs the kernel's plan; or, given `replayed` cases, all checks on the last after those of the others."""
    declaration = target.declaration
    settings = fit_ranks(settings, declaration)
    device = interpreter.device_for(declaration) if settings.interpret else choose_device(declaration, settings.device)
    report = KernelReport(target.name, declaration.op.name, settings.seed, settings.strict, device, fuzz=settings.fuzz)
    report.skipped_checks = dict(declaration.skip)
    if device is None:
        reason = interpreter.why_not(declaration) if settings.interpret else None
        report.skipped = reason or why_not_here(declaration, settings.device)
    elif not declaration.space(settings.ranks).ranks:
        report.skipped = f"its declaration allows none of the rank counts {list(settings.ranks or ())}"
    else:
        report.notes += [interpreter.NOTE] if settings.interpret else []
        if reference_device(device) != device:
            report.notes.append(f"The reference ran on the CPU, and on its sizes, since {device} has no float64.")
        with Executor(target, device, settings) as executor, _running(report):
            report.skipped_checks = dict(executor.declaration.skip)
            _Run(Runner(executor), report, observer).go(replayed)
    observer.finished(report)
    return report


def verify_case(
    runner: Runner, report: KernelReport, observer: Observer, case: Case, checks: Collection[str], shrink: bool
) -> None:
    """Puts one case through `checks`. Without `shrink` a failure is diagnosed as it is, and not saved."""
    run = _Run(runner, report, observer)
    with _running(report):
        run.one(case, checks, shrink)
        run.summary.conclude()


@contextlib.contextmanager
def _running(report: KernelReport) -> Iterator[None]:
    """Times a run. If memory runs out through no fault of the kernel's, it ends: as skipped, unless it has failed."""
    start = time.monotonic()
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        reason = why_out_of_memory(error)
        if report.failures:
            report.notes.append(f"Stopped early ({reason}).")
        else:
            report.skipped = reason
    report.seconds = time.monotonic() - start


class _Run:
    def __init__(self, runner: Runner, report: KernelReport, observer: Observer) -> None:
        self.runner, self.executor, self.report, self.observer = runner, runner.executor, report, observer
        self.declaration, self.op, self.settings = runner.declaration, runner.op, runner.executor.settings
        self._judge = reference_device(self.executor.device)  # it bounds the size of a case
        work = interpreter.WORK if self.settings.interpret else WORK["cpu" if self._judge == "cpu" else "cuda"]
        self.space = self.declaration.space(self.settings.ranks, unusual=self.settings.fuzz, work=work)
        self.failures = Failures(Shrinker(runner, self.space), report, lambda x: observer.failed(report, x))
        self.summary, self.schedule = Summary(self.failures), Schedule(runner, self.space, report.checks)
        self.history: list[Case] = []
        self.executor.on_compiling = self._on_compiling

    def go(self, replayed: Sequence[Case]) -> None:
        plan = None
        try:
            if replayed:
                self._replay(replayed)
            else:
                plan = Plan(self.op, self.space, self._judge, self.settings)
                if plan.draws != 0:
                    plan.coverage = self.summary.coverage = Coverage(self.declaration, plan.space, self.settings.seed)
                self.schedule.expect(plan.directed)
                self.observer.started(self.report, plan.total)
                try:
                    if not self._fails_as_before():
                        self._follow(plan)
                finally:
                    self.report.notes += plan.closing_notes()
        except KeyboardInterrupt:
            self.report.interrupted = True
        self.summary.conclude(plan)

    def _replay(self, cases: Sequence[Case]) -> None:
        self.observer.started(self.report, 1)
        for case in cases[:-1]:
            examine(Trial(self.runner, case, thorough=False))
        self.one(cases[-1], CHECKS, shrink=False)

    def one(self, case: Case, checks: Collection[str], shrink: bool) -> None:
        outcome = self._examine(Trial(self.runner, case, learns=not self.declaration.known_bug(case, "values")), checks)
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
        runner = runner_for(self.runner, saved.check)
        for case in saved.after:
            examine(Trial(runner, case, thorough=False))
        outcome = self._examine(Trial(runner, saved.case), CHECKS)
        if outcome.finding:
            self.failures.add(outcome.finding, saved.after, self._if_affordable(saved.first_case))
        return outcome

    def _examine(self, trial: Trial, checks: Collection[str]) -> Outcome:
        outcome = examine(trial, checks)
        self._note(trial, outcome)
        return outcome

    def _note(self, trial: Trial, outcome: Outcome) -> None:
        self.summary.add(trial, outcome)
        self.schedule.note_known_bugs(outcome)

    def _if_affordable(self, case: Case | None) -> Case | None:
        admitted = case and self.op.family.admits(self.declaration.space(self.settings.ranks), case)
        return case if case and admitted and affordable(self.op, case) else None

    def _follow(self, plan: Plan) -> None:
        repeats, left_out = self.failures.repeats, 0
        self.failures.shrinker = dataclasses.replace(self.failures.shrinker, is_compiled=plan.variants.is_compiled)
        backlog = Backlog(
            self.runner, plan, self.schedule, (lambda case: ()) if self.settings.fuzz else repeats.foregone
        )
        with backlog.jobs:
            for examined in backlog:
                if examined is None:
                    if (left_out := left_out + 1) == _MOST_LEFT_OUT:
                        break
                    continue
                uninformative, case = self.report.uninformative, examined.trial.case
                self._count(plan, examined)
                if self._has_failed_enough(examined.outcome):
                    break
                # A case that could not tell right from wrong is followed by the same call on ordinary values.
                again = case.replace(values=())
                if (
                    self.report.uninformative > uninformative
                    and case.values
                    and self.op.family.admits(self.space, again)
                ):
                    backlog.add(again, first=True)
                del examined  # or its reference would last through the next case
        if left_out:
            self.report.notes.append(
                f"Left out {left_out} more of the cases, of a class that had failed again and again."
            )

    def _count(self, plan: Plan, examined: Examined) -> None:
        trial, outcome, case = examined.trial, examined.outcome, examined.trial.case
        self._note(trial, outcome)
        plan.variants.add(case.replace(configs=trial.configs), trial.variants, examined.variants)
        plan.configs.add(case, trial.choices, passed=not (outcome.finding or outcome.refusal or outcome.known))
        self.report.compiling.variants = len(plan.variants.used)
        if outcome.finding:
            self.observer.advanced(self.report, "shrinking a failure")
            self.failures.add(outcome.finding, self.history)
        elif not outcome.refusal:
            self.schedule.note_passed(case)
            self.failures.repeats.note_right_values(case)
            if plan.guide:
                plan.guide.follow(trial, outcome)
        self.history = [*self.history[-255:], case]
        self.observer.advanced(self.report)

    def _on_compiling(self, event: Compiling) -> None:
        if event.seconds is None:
            self.observer.advanced(self.report, "compiling")
        else:
            self.report.compiling.add(event.seconds)

    def _has_failed_enough(self, outcome: Outcome) -> bool:
        """Whether to stop the run here."""
        if self.settings.exitfirst:
            return outcome.finding is not None
        if self.settings.fuzz or len(self.report.failures) < _MOST_FAILURES:
            return False
        self.report.notes.append(f"Stopped early, after {_MOST_FAILURES} distinct failures.")
        return True

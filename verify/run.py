"""Verifying one kernel: the loop over its cases."""

import dataclasses
import time
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

import torch

from ..fixtures import Case
from ..refs import ROUNDING_TERMS
from .checks import CHECKS
from .declaration import Declaration, Known
from .diagnosis.exclusions import excluding_declaration
from .errors import UsageError
from .examine import Outcome, examine
from .failures import Failures
from .places import describe
from .plan import Plan
from .precision import NONE, Precision
from .ranks.crew import Crew
from .ranks.torchrun import fit_ranks
from .regressions import affordable, earlier_failures
from .report import Failure, KernelReport, Workload
from .saved import Saved
from .settings import Settings
from .shrink import Shrinker
from .targets import Target
from .trial import Finding, Trial
from .workload import telling_case, work_note, work_shares

WORK = {"cpu": 2**24, "cuda": 2**27}
# `check` leaves a kernel once its failures add up to this many points: more of them would add only time.
_PATIENCE = 100
_POINTS = {"exception": 1, "contract": 5, "crash": 15, "hang": 50}
_POINTS_FOR_A_WRONG_RESULT = 5
_MOST_INVESTIGATIONS = 5
_ENOUGH_FOR_LARGE_CASES = 3  # runs of a check, after which cases that are slow on the CPU are spared it
_ENOUGH_BREAKDOWNS = 1  # of a known bug that ends the process, after which its check is left out where it applies
_CHEAP = ("inputs_intact", "determinism", "memory")


class Observer:
    """Is told how a run goes."""

    def started(self, report: KernelReport, total: int | None) -> None: ...

    def advanced(self, report: KernelReport, doing: str = "") -> None: ...

    def failed(self, report: KernelReport, failure: Failure) -> None: ...

    def finished(self, report: KernelReport) -> None: ...


def choose_device(declaration: Declaration, asked: str | None) -> str | None:
    """None if the kernel cannot run on the device asked for, or on any of this machine's."""
    present = ["cuda", "cpu"] if torch.cuda.is_available() else ["cpu"]
    if asked and asked != "cpu" and int(asked.partition(":")[2] or 0) >= torch.cuda.device_count():
        raise UsageError(f"device {asked} was asked for, but torch finds {torch.cuda.device_count()} CUDA devices here")
    candidates = [asked] if asked else present
    return next(
        (x for x in candidates if declaration.devices is None or x.partition(":")[0] in declaration.devices), None
    )


def verify(target: Target, settings: Settings, observer: Observer, replayed: Sequence[Case] = ()) -> KernelReport:
    """Runs the kernel's plan; or, given `replayed` cases, all checks on the last after those of the others."""
    declaration = target.declaration
    settings = fit_ranks(settings, declaration)
    device = choose_device(declaration, settings.device)
    report = KernelReport(target.name, declaration.op.name, settings.seed, settings.strict, device, fuzz=settings.fuzz)
    report.skipped_checks = dict(declaration.skip)
    if device is None:
        here = f"{settings.device} was asked for" if settings.device else "this machine has no such device"
        report.skipped = f"it runs on {' or '.join(declaration.devices or ())}, and {here}"
    elif not declaration.space(settings.ranks).ranks:
        report.skipped = f"its declaration allows none of the rank counts {list(settings.ranks or ())}"
    else:
        with Crew(target, device, settings) as crew:
            _Run(crew, report, observer).go(replayed)
    observer.finished(report)
    return report


def verify_case(
    crew: Crew, report: KernelReport, observer: Observer, case: Case, checks: Collection[str], shrink: bool
) -> None:
    """Puts one case through `checks`. Without `shrink` a failure is diagnosed as it is, and not saved."""
    run, start = _Run(crew, report, observer), time.monotonic()
    run.one(case, checks, shrink)
    run.conclude()
    report.seconds = time.monotonic() - start


def checks_in_turn(trial: Trial) -> list[str]:
    """Every cheap check, and the costly one whose turn the seed says it is."""
    costly = [name for name, check in CHECKS.items() if check.takes_turns and not check.idle(trial)]
    turn = costly[trial.case.seed % len(costly)]
    return [name for name in CHECKS if trial.thorough or name not in costly or name == turn]


class _Run:
    def __init__(self, crew: Crew, report: KernelReport, observer: Observer) -> None:
        self.crew, self.report, self.observer, self.settings = crew, report, observer, crew.settings
        self.declaration, self.op, self.precision = crew.declaration, crew.declaration.op, Precision()
        work = WORK[crew.device.partition(":")[0]]
        self.space = self.declaration.space(self.settings.ranks, unusual=self.settings.fuzz, work=work)
        self.failures = Failures(
            Shrinker(crew, self.precision, self.space), report, lambda x: observer.failed(report, x)
        )
        self.history: list[Case] = []
        self.worked: list[Case] = []  # gave results, right or wrong
        self.exposures: Counter[Known] = Counter()  # cases on which a known bug could have shown
        self.breakdowns: Counter[Known | None] = Counter()
        self.features_seen: set[str | int] = set()
        self.points = 0

    def go(self, replayed: Sequence[Case]) -> None:
        start = time.monotonic()
        try:
            if replayed:
                self._replay(replayed)
            else:
                plan = Plan(self.op, self.space, self.crew.device, self.settings)
                self.observer.started(self.report, plan.total)
                try:
                    if not self._fails_as_before():
                        self._follow(plan)
                finally:
                    self.report.notes += plan.notes
        except KeyboardInterrupt:
            self.report.interrupted = True
        self.conclude()
        self.report.seconds = time.monotonic() - start

    def _replay(self, cases: Sequence[Case]) -> None:
        self.observer.started(self.report, 1)
        for case in cases[:-1]:
            examine(Trial(self.crew, self.precision, case, thorough=False))
        self.one(cases[-1], CHECKS, shrink=False)

    def one(self, case: Case, checks: Collection[str], shrink: bool) -> None:
        trial = Trial(self.crew, self.precision, case, learns=not self.declaration.known_bug(case, "values"))
        outcome = examine(trial, checks)
        self._tally(trial, outcome)
        if outcome.finding and shrink:
            self.failures.add(outcome.finding, ())
        elif outcome.finding:
            self.failures.add_replayed(outcome.finding)

    def _fails_as_before(self) -> bool:
        """Runs the kernel's saved failures, and tells whether they are reason enough to stop."""
        if self.settings.fuzz or self.settings.case:
            return False
        for path, saved in earlier_failures(self.crew, self.report.notes).items():
            self.observer.advanced(self.report, f"running {path}")
            outcome = self._run_saved(saved)
            fails = outcome.finding or outcome.known
            self.report.saved[path] = "fails" if fails else "refused" if outcome.refusal else "passes"
            if self._has_failed_enough(outcome):
                return True
        if self.report.saved:
            self.crew.restart()  # what the kernel cached on them must not change how the plan's cases go
        return False

    def _run_saved(self, saved: Saved) -> Outcome:
        if saved.after or saved.check == "history":
            self.crew.restart()
        self.crew.settings = dataclasses.replace(self.settings, fuzz=saved.check == "nan")  # idle otherwise
        try:
            for case in saved.after:
                examine(Trial(self.crew, self.precision, case, thorough=False))
            trial = Trial(self.crew, self.precision, saved.case)
            outcome = examine(trial)
            self._tally(trial, outcome)
            if outcome.finding:
                self.failures.add(outcome.finding, saved.after, self._if_affordable(saved.first_case))
            return outcome
        finally:
            self.crew.settings = self.settings

    def _if_affordable(self, case: Case | None) -> Case | None:
        admitted = case and self.op.admits(self.declaration.space(self.settings.ranks), case)
        return case if case and admitted and affordable(self.op, case) else None

    def _follow(self, cases: Iterable[Case]) -> None:
        for case in cases:
            # The first case gets every check in full, and so does the first with each option and each rank count.
            features = {case.ranks, *case.active_options}
            thorough = not self.features_seen >= features
            trial = Trial(
                self.crew, self.precision, case, thorough, learns=not self.declaration.known_bug(case, "values")
            )
            outcome = examine(trial, self._checks_for(trial))
            self._tally(trial, outcome)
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
            if x == "values" or self.breakdowns[self.declaration.known_bug(trial.case, x)] < _ENOUGH_BREAKDOWNS
        ]
        if self.op.work(trial.case) > 4 * self.space.work:
            spared = (
                [name for name in CHECKS if name not in _CHEAP] if self.crew.device == "cpu" else ["history", "nan"]
            )
            return [x for x in names if x not in spared or self.report.checks[x] < _ENOUGH_FOR_LARGE_CASES]
        return names

    def _tally(self, trial: Trial, outcome: Outcome) -> None:
        report, case = self.report, trial.case
        report.not_run |= outcome.idle
        if outcome.refusal:
            report.refused[outcome.refusal] += 1
            return
        findings = [*filter(None, [outcome.finding]), *(finding for _, finding in outcome.known)]
        if not any(x.check == "values" and not x.mismatches and x.case == case for x in findings):
            self.worked.append(case)
        if trial.rough and trial.learns and report.imprecision is None:
            oracle, results = trial.rough
            first = oracle.mismatches(results, oracle.expected(NONE))[0]
            symptom = describe(oracle.sharding, first)
            finding = Finding("values", oracle.case, symptom, output=first.output, mismatches=[first])
            report.imprecision = self.failures.describe(
                finding, kind="imprecise", seconds=time.monotonic() - self.failures.start
            )
        if not findings and not trial.oracle.proves_something(trial.terms):
            report.uninformative += 1
            return
        if not outcome.ran:
            return
        if not findings and not trial.terms:
            self.precision.passed(trial.oracle)
        report.count(case)
        report.failed_cases += bool(outcome.finding)
        report.checks.update(outcome.ran)
        report.repeats += trial.repeats
        report.most_repeats = max(report.most_repeats, trial.repeats)
        self.exposures.update(x for x in self.declaration.known if x.check in outcome.ran and x.applies(case))
        for known, finding in outcome.known:
            self.breakdowns[known] += finding.kind in ("crash", "hang") or "CUDA error" in finding.message
            self.failures.add_known(finding, known.reason, shrink=self.settings.fuzz)

    def conclude(self) -> None:
        report, declaration = self.report, self.declaration
        report.not_run = {name: why for name, why in report.not_run.items() if not report.checks[name]}
        report.notes += self.crew.notes
        self._conclude_precision()
        self._conclude_workload()
        raised = [x for x in report.failures if (x.kind, x.check) == ("exception", "values") and not x.case.period]
        cases = [case for failure in raised for case in self.failures.cases.get(id(failure), ())]
        for failure in raised:
            own = self.failures.cases.get(id(failure), ())
            failure.declaration = excluding_declaration(declaration, [failure.case, *own], self.worked)
        if len(raised) > 1 and (whole := excluding_declaration(declaration, cases, self.worked)):
            report.notes.append(f"To leave out every class of cases on which it raised, declare {whole}.")
        for known, count in self.exposures.items():
            if not any(failure.known == known.reason for failure in report.known):
                report.notes.append(
                    f"A known bug no longer reproduces ({known.check} passed on {count} matching cases): {known.reason}"
                )
        if left_alone := declaration.parameters.left_alone:
            report.notes.append(f"Left at their defaults, as kernvet does not know them: {', '.join(left_alone)}.")
        if report.interrupted:
            report.notes.append("Interrupted.")
        if not report.cases:
            report.skipped = f"nothing was checked: {self._why_nothing()}"
        elif report.cases == sum(x.count for x in report.known if x.check == "values"):
            report.notes.append("No case gave right values: every one failed in a known way.")

    def _conclude_precision(self) -> None:
        report = self.report
        report.rounds = [term for term in ROUNDING_TERMS if term in self.precision.needed]
        if not (example := report.imprecision):
            return
        terms = [term for term in ROUNDING_TERMS if term in self.declaration.rounds | self.precision.needed]
        example.cause = "it is right, but rounds more than it needs to: " + "; ".join(
            ROUNDING_TERMS[x] for x in report.rounds
        )
        example.declaration = f"rounds={terms}".replace("'", '"')
        if self.settings.strict:
            self.failures.save(example)

    def _conclude_workload(self) -> None:
        case = telling_case(self.declaration, self.worked)
        if case and (shares := work_shares(self.declaration, case)):
            self.report.workload = Workload(case, shares, work_note(self.declaration, [case]) or "")

    def _why_nothing(self) -> str:
        report = self.report
        if report.interrupted:
            return "the run was interrupted"
        if report.refused:
            return "the kernel refused every case"
        if report.uninformative:
            return "a result of all zeros would have passed every case"
        return "every check is skipped" if self.worked else "no case lies within the declaration"

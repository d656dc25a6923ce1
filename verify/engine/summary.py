"""From the outcomes of a kernel's cases to its report: the counts, and what only the whole run can tell."""

import contextlib
import json
from collections import Counter

from ...fixtures import Case
from ...refs import ROUNDING_TERMS
from ..checks.examine import Outcome
from ..checks.trial import Trial
from ..failures.exclusions import advise_exclusions
from ..failures.triage import Failures
from ..report.model import Detail
from ..spec.declaration import Declaration, Known
from .completeness import Completeness
from .coverage import Coverage
from .plan import Plan
from .workload import workload


class Summary:
    """Fills in the report of one run."""

    def __init__(self, failures: Failures) -> None:
        self.failures, self.report, self.executor = failures, failures.report, failures.executor
        self.declaration, self.precision = failures.shrinker.runner.declaration, failures.shrinker.runner.precision
        self.worked: list[Case] = []  # gave results, right or wrong
        self.exposures: Counter[Known] = Counter()  # cases on which a known bug could have shown
        self.completeness = Completeness(self.declaration, self.report)
        self.coverage: Coverage | None = None  # of a run that draws cases

    def add(self, trial: Trial, outcome: Outcome) -> None:
        """Counts one case."""
        before = self.report.cases
        self._count(trial, outcome)
        self.completeness.add(trial.case, outcome, counted=self.report.cases > before)

    def _count(self, trial: Trial, outcome: Outcome) -> None:
        report, case = self.report, trial.case
        report.not_run |= outcome.not_run
        if outcome.refusal:
            report.refused[outcome.refusal] += 1
            self._cover(trial, outcome)
            return
        findings = [*filter(None, [outcome.finding]), *(finding for _, finding in outcome.known)]
        if not any(x.check == "values" and not x.mismatches and x.case == case for x in findings):
            self.worked.append(case)
        if trial.pass_rule.imprecise and trial.pass_rule.learns and report.imprecision is None:
            report.imprecision = self.failures.describe_imprecision(*trial.pass_rule.imprecise)
        if not findings and not trial.pass_rule.is_evidence():
            report.uninformative += 1
            if not (case.values or trial.pass_rule.undecided or trial.pass_rule.terms):
                self._cover(trial, outcome)  # the shape leaves no answer but zero, as a loss over one key does
            return
        if not outcome.ran:
            return
        if not findings and not trial.pass_rule.terms:
            self.precision.passed(trial.oracle)
        report.count(case)
        self._cover(trial, outcome)
        report.failed_cases += bool(outcome.finding)
        report.checks.update(outcome.ran)
        report.repeats += trial.repeats
        report.most_repeats = max(report.most_repeats, trial.repeats)
        self.exposures.update(x for x in self.declaration.known if x.check in outcome.ran and x.applies(case))
        for known, finding in outcome.known:
            self.failures.add_known(finding, known.reason, shrink=self.executor.settings.fuzz)

    def _cover(self, trial: Trial, outcome: Outcome) -> None:
        if self.coverage:
            self.coverage.add(trial, outcome)

    def conclude(self, plan: Plan | None = None) -> None:
        """Adds what only the whole run can tell."""
        report, declaration = self.report, self.declaration
        report.not_run = {name: why for name, why in report.not_run.items() if not report.checks[name]}
        report.notes += self.executor.notes
        self._conclude_precision()
        report.workload = workload(declaration, self.worked)
        if self.coverage and not (report.failures and self.executor.settings.exitfirst):
            report.combinations = self.coverage.combinations()
        if report.fuzz or not report.interrupted:  # Ctrl-C is how fuzzing ends
            with contextlib.suppress(KeyboardInterrupt):
                report.notes += advise_exclusions(self.failures.repeats, self.worked)
        for known, count in self.exposures.items():
            if not any(failure.known == known.reason for failure in report.known):
                report.notes.append(
                    f"A known bug no longer reproduces ({known.check} passed on {count} matching cases): {known.reason}"
                )
        if plan:
            self._conclude_compiling(plan)
        self.completeness.conclude(plan)
        pointed_out = {name for shortfall in report.missing for name in shortfall.parameters}
        if left_alone := [
            _with_guess(declaration, x) for x in declaration.parameters.left_alone if x not in pointed_out
        ]:
            report.notes.append(f"Left at their defaults, as kernvet does not know them: {', '.join(left_alone)}.")
        if foreign := declaration.foreign_conventions:
            report.notes.append(
                f"Without effect, as {declaration.op.name} has no such convention: {', '.join(foreign)}."
            )
        if report.interrupted:
            report.notes.append(Detail("Interrupted."))
        if not report.cases:
            report.skipped = f"nothing was checked: {self._why_nothing()}"
        elif not report.missing and report.cases == sum(x.count for x in report.known if x.check == "values"):
            report.notes.append("No case gave right values: every one failed in a known way.")

    def _conclude_compiling(self, plan: Plan) -> None:
        report = self.report
        report.compiling.costliest_size, report.compiling.would_save = plan.variants.costliest_size() or (None, 0)
        report.configs = plan.configs.counts()
        left = {tuner: x["declared"] - x["verified"] - x["unfit"] for tuner, x in report.configs.items()}
        if unreached := [f"{count} autotune configurations of {tuner}" for tuner, count in left.items() if count > 0]:
            report.not_reached["configs"] = unreached

    def _conclude_precision(self) -> None:
        report = self.report
        report.rounds = [term for term in ROUNDING_TERMS if term in self.precision.needed]
        if not (example := report.imprecision):
            return
        terms = [term for term in ROUNDING_TERMS if term in self.declaration.rounds | self.precision.needed]
        roundings = "; ".join(ROUNDING_TERMS[x] for x in report.rounds)
        example.cause = f"it is right, but rounds more than it needs to: {roundings}"
        example.declaration = f"rounds={json.dumps(terms)}"
        if self.executor.settings.strict:
            self.failures.save(example)

    def _why_nothing(self) -> str:
        report = self.report
        if report.interrupted:
            return "the run was interrupted"
        if report.refused:
            return "the kernel refused every case"
        if report.uninformative:
            return "no case could tell right from wrong"
        return "every check is skipped" if self.worked else "no case lies within the declaration"


def _with_guess(declaration: Declaration, parameter: str) -> str:
    meant = declaration.look_alikes.get(parameter)
    return f"{parameter} (did you mean {meant}?)" if meant else parameter

"""From findings to distinct failures: each reproduced, shrunk, diagnosed and saved once."""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ...fixtures import Case
from ..checks.catalogue import CHECKS
from ..checks.finding import Finding, WrongValues
from ..numerics.oracle import Oracle
from ..numerics.precision import NONE
from ..report.error_map import ErrorMap, error_map
from ..report.model import Failure, KernelReport
from ..spec.slot import Tensors
from ..worker.device import is_out_of_memory
from .diagnosis.diagnose import diagnose
from .diagnosis.patterns import needs, patterns
from .shrink import Shrinker, signature
from .store import path_for, save

_WIDE_ENOUGH = 256  # tokens of a heat map


def failure_of(finding: Finding) -> Failure:
    """Puts a finding into words."""
    failure = Failure(finding.check, finding.kind, finding.output, finding.sentence(), finding.case)
    failure.cause, failure.declaration = finding.cause, finding.declaration
    if error := finding.failed_call:
        failure.stack, failure.places = error.stack, error.places
    return failure


class Failures:
    """The distinct failures of one kernel's run. Each goes into `report`, and is passed to `announce`."""

    def __init__(self, shrinker: Shrinker, report: KernelReport, announce: Callable[[Failure], None]) -> None:
        self.shrinker, self.report, self.announce = shrinker, report, announce
        self.executor, self.op, self.start = shrinker.runner.executor, shrinker.op, time.monotonic()
        self.investigations = 0
        self.cases: dict[int, list[Case]] = {}  # by id of the failure
        # A later finding with this signature, whose case has all that this one needed, is taken for the same bug.
        self._seen: list[tuple[tuple[str, ...], set[str], Failure]] = []

    def add(self, finding: Finding, earlier: Sequence[Case], larger: Case | None = None) -> None:
        """Counts the finding towards a failure that it repeats, or investigates it as a new one.

        `earlier` are the cases that ran before, in case the failure depends on them. `larger` is the case that a
        saved one was shrunk from: the diagnosis needs more than a tiny case.
        """
        if duplicate := self._duplicate(finding):
            return self._count(duplicate, finding)
        with self._saved_meanwhile(finding):
            self._add_new(finding, earlier, larger)

    @contextlib.contextmanager
    def _saved_meanwhile(self, finding: Finding) -> Iterator[None]:
        """Keeps the finding on disk while it is shrunk: that can take minutes, and the run may be killed meanwhile."""
        draft = failure_of(finding)
        folder = self.executor.settings.failures_folder
        with contextlib.suppress(OSError):  # saving the failure itself will say so
            if not path_for(draft, self.executor.target, folder).exists():
                save(draft, self.executor.target, self.executor.device, folder)
        yield
        if draft.replay and all(x.replay != draft.replay for x in (*self.report.failures, *self.report.known)):
            Path(draft.replay).unlink(missing_ok=True)

    def _add_new(self, finding: Finding, earlier: Sequence[Case], larger: Case | None) -> None:
        seconds = time.monotonic() - self.start
        self.investigations += 1
        try:
            smallest, failure = self._investigate(finding, earlier, larger, seconds)
        except KeyboardInterrupt:
            self._file(self.describe(finding, seconds=seconds), finding)
            raise
        except Exception as error:
            if is_out_of_memory(error):
                self._file(failure_of(finding), finding)  # without error maps, which take memory too
            raise
        if known := self.executor.declaration.known_bug(failure.case, failure.check):  # only now is the check clear
            return self.add_known(dataclasses.replace(smallest, check=failure.check), known.reason, shrink=False)
        duplicate = self._duplicate(smallest) or self._same_cause(failure)
        needed = {*failure.needs, *failure.unusual} & set(needs(self.op, finding.case))
        self._seen += [(signature(x), needed, duplicate or failure) for x in (finding, smallest)]
        return self._count(duplicate, finding) if duplicate else self._file(failure, finding)

    def add_replayed(self, finding: Finding) -> None:
        """Diagnoses a finding as it is, without shrinking or saving it."""
        failure = self.describe(diagnose(self.shrinker, finding, finding), patterns=patterns(self.shrinker, [finding]))
        self.report.failures.append(failure)
        self.announce(failure)

    def _file(self, failure: Failure, finding: Finding) -> None:
        self.report.failures.append(failure)
        self.cases[id(failure)] = [finding.case]
        self.save(failure)
        self.announce(failure)

    def add_known(self, finding: Finding, reason: str, shrink: bool) -> None:
        """Counts a finding towards the known bug with this `reason`."""
        if failure := next((x for x in self.report.known if (x.known, x.check) == (reason, finding.check)), None):
            failure.count += 1
            return
        seconds = time.monotonic() - self.start
        smallest = self.shrinker.shrink(finding) if shrink else finding
        failure = self.describe(smallest, shrunk=shrink, known=reason, seconds=seconds, first_case=finding.case)
        self.report.known.append(failure)
        if shrink:
            self.save(failure)
            self.announce(failure)

    def describe(self, finding: Finding, shrunk: bool = False, **details: object) -> Failure:
        """The failure to report for a finding, with its error maps and, if it is `shrunk`, what it needs."""
        failure = failure_of(finding)
        failure.unusual = [*self.op.family.unusual(finding.case), *filter(None, [CHECKS[finding.check].unusual_input])]
        failure.maps = self._maps(finding)
        if shrunk:
            incidental = self.shrinker.incidental(finding)
            failure.needs = [need for need in self._needs(finding.case) if need not in incidental]
        vars(failure).update(details)
        return failure

    def describe_imprecision(self, oracle: Oracle, results: Tensors) -> Failure:
        """The failure to report for results that only undeclared rounding explains."""
        wrong = WrongValues(oracle.sharding, oracle.mismatches(results, oracle.expected(NONE))[:1])
        finding = Finding.of_wrong_values("values", oracle.case, wrong)
        return self.describe(finding, kind="imprecise", seconds=time.monotonic() - self.start)

    def save(self, failure: Failure) -> None:
        try:
            save(failure, self.executor.target, self.executor.device, self.executor.settings.failures_folder)
        except OSError as error:
            self.report.notes.append(
                f"A failure could not be saved in {self.executor.settings.failures_folder}: {error.strerror}."
            )

    def _needs(self, case: Case) -> list[str]:
        """What sets the case apart from the plainest one, except what the declaration forces on every case."""
        declaration = self.executor.declaration
        forced = {name for name, values in declaration.options.items() if all(values)}
        forced |= {"several ranks"} if 1 not in self.shrinker.space.ranks else set()
        return [need for need in needs(self.op, case) if need not in forced]

    def _investigate(
        self, finding: Finding, earlier: Sequence[Case], larger: Case | None, seconds: float
    ) -> tuple[Finding, Failure]:
        again = self.shrinker.reproduce(finding, earlier)
        if again.after or not again.steady:
            check = "history" if again.after and finding.check == "values" else finding.check
            return again.finding, self.describe(
                again.finding, check=check, after=list(again.after), steady=again.steady, seconds=seconds
            )
        smallest = self.shrinker.shrink(again.finding)
        original = (larger and self.shrinker.same_failure(again.finding, larger)) or again.finding
        smallest = diagnose(self.shrinker, smallest, original)
        found = patterns(self.shrinker, [smallest, original])
        shrunk = not smallest.case.period
        failure = self.describe(smallest, shrunk, patterns=found, first_case=original.case, seconds=seconds)
        failure.maps[:0] = self._maps(original) if failure.shrunk else []
        return smallest, failure

    def _maps(self, finding: Finding) -> list[ErrorMap]:
        case = finding.case.one_period()
        if finding.check == "history":  # the wrong results may be those of a sibling with other documents
            case = case.replace(documents={}, ranks=1)
        owners = self.shrinker.runner.oracle(case).sharding.owners if case.ranks > 1 and finding.mismatches else None
        maps = (error_map(self.op, case, mismatch, owners) for mismatch in finding.mismatches)
        return [dataclasses.replace(heat, case=finding.case) for heat in maps if heat]

    def _duplicate(self, finding: Finding) -> Failure | None:
        key, has = signature(finding), set(needs(self.op, finding.case))
        return next((failure for seen, needed, failure in self._seen if seen == key and needed <= has), None)

    def _same_cause(self, failure: Failure) -> Failure | None:
        return next(
            (x for x in self.report.failures if failure.cause and (x.check, x.cause) == (failure.check, failure.cause)),
            None,
        )

    def _count(self, failure: Failure, finding: Finding) -> None:
        failure.count += 1
        self.cases[id(failure)].append(finding.case)
        # A pattern such as "the last query of every tile" shows only across several tiles.
        widest = max((heat.columns.length for heat in failure.maps), default=0)
        if widest < _WIDE_ENOUGH and finding.output == failure.output:
            maps = self._maps(finding)
            if maps and widest < maps[0].columns.length <= 4 * _WIDE_ENOUGH:
                failure.maps = maps + [heat for heat in failure.maps if heat.case == failure.case]

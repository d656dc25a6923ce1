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
from .advice import caution, with_tried_advice
from .diagnosis.configs import with_config_that_passes
from .diagnosis.diagnose import diagnose
from .diagnosis.patterns import needs, patterns
from .repeats import Group, Repeats
from .shrink import Shrinker, signature
from .store import path_for, save

_WIDE_ENOUGH = 256  # tokens of a heat map
_MOST_IN_VAIN = 4  # investigations that end in a failure already reported; after them a signature is trusted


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
        self.repeats, self._in_vain = Repeats(shrinker), 0

    def add(self, finding: Finding, earlier: Sequence[Case], larger: Case | None = None) -> None:
        """Counts the finding towards a failure that it repeats, or investigates it as a new one.

        `earlier` are the cases that ran before, in case the failure depends on them. `larger` is the case that a
        saved one was shrunk from: the diagnosis needs more than a tiny case.
        """
        if group := self.repeats.of(finding) or self._presumed(finding):
            return self._count(group, finding)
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
        try:
            smallest, failure = self._investigate(finding, earlier, larger, seconds)
        except KeyboardInterrupt:
            self._file(self.describe(dataclasses.replace(finding, declaration=""), seconds=seconds))
            raise
        except Exception as error:
            if is_out_of_memory(error):  # so it gets no error maps, which take memory too
                self._file(failure_of(dataclasses.replace(finding, declaration="")))
            raise
        if known := self.executor.declaration.known_bug(failure.case, failure.check):  # only now is the check clear
            return self.add_known(dataclasses.replace(smallest, check=failure.check), known.reason, shrink=False)
        duplicate = self.repeats.of(smallest) or self._same_cause(failure)
        group = duplicate or self.repeats.start(failure, smallest)
        needed = {*failure.needs, *failure.unusual} & set(needs(self.op, finding.case))
        group.keys += [(signature(x), needed) for x in (finding, smallest)]
        if duplicate:
            self._in_vain += 1
            return self._count(duplicate, finding)
        group.cases.append(finding.case)
        return self._file(failure)

    def add_replayed(self, finding: Finding) -> None:
        """Diagnoses a finding as it is, without shrinking or saving it."""
        diagnosed = with_tried_advice(self.shrinker, diagnose(self.shrinker, finding, finding), finding.case)
        failure = self.describe(diagnosed, patterns=patterns(self.shrinker, [finding]))
        self.report.failures.append(failure)
        self.announce(failure)

    def _file(self, failure: Failure) -> None:
        self.report.failures.append(failure)
        self.save(failure)
        self.announce(failure)

    def add_known(self, finding: Finding, reason: str, shrink: bool) -> None:
        """Counts a finding towards the known bug with this `reason`."""
        if failure := next((x for x in self.report.known if (x.known, x.check) == (reason, finding.check)), None):
            failure.count += 1
            return
        seconds = time.monotonic() - self.start
        smallest = dataclasses.replace(self.shrinker.shrink(finding) if shrink else finding, declaration="")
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
        failure.caution = caution(self.executor.declaration, failure.declaration)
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
            failure.replay_command = " ".join([failure.replay_command or "", *self.executor.settings.replay_flags])
        except OSError as error:
            self.report.notes.append(
                f"A failure could not be saved in {self.executor.settings.failures_folder}: {error.strerror}."
            )

    def _needs(self, case: Case) -> list[str]:
        """What sets the case apart from the plainest one, except what the declaration forces on every case."""
        declaration = self.executor.declaration
        forced = {name for name, values in declaration.options.items() if all(values)}
        forced |= {"several ranks"} if 1 not in self.shrinker.space.ranks else set()
        switched = [f"{name}={x}" for name, x in case.params.items() if x != declaration.params[name][0]]
        return [need for need in needs(self.op, case) if need not in forced] + switched

    def _investigate(
        self, finding: Finding, earlier: Sequence[Case], larger: Case | None, seconds: float
    ) -> tuple[Finding, Failure]:
        shrinker = dataclasses.replace(self.shrinker, is_new=lambda x: self.repeats.of(x) is None)
        again = shrinker.reproduce(finding, earlier)
        if again.after or not again.steady:
            check = "history" if again.after and finding.check == "values" else finding.check
            unsteady = dataclasses.replace(again.finding, declaration="")  # a pass would not show that it helps
            return unsteady, self.describe(
                unsteady, check=check, after=list(again.after), steady=again.steady, seconds=seconds
            )
        smallest = shrinker.shrink(again.finding)
        original = (larger and self.shrinker.same_failure(again.finding, larger)) or again.finding
        smallest = diagnose(self.shrinker, smallest, original, self.repeats.mix_ups)
        smallest = with_config_that_passes(self.shrinker, with_tried_advice(self.shrinker, smallest, original.case))
        found = patterns(self.shrinker, [smallest, original])
        shrunk = not smallest.is_slow_to_repeat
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

    def _presumed(self, finding: Finding) -> Group | None:
        """A group with the finding's signature, once looking closer has often been in vain."""
        if self._in_vain < _MOST_IN_VAIN:
            return None
        return next((x for x in self.repeats.groups if any(key == signature(finding) for key, _ in x.keys)), None)

    def _same_cause(self, failure: Failure) -> Group | None:
        """A group of the same check with the same cause, or with the same exception from the same place."""

        def reason(x: Failure) -> str:
            return x.cause or (x.stack if x.kind == "exception" else "")

        alike = (
            x for x in self.repeats.groups if (x.failure.check, reason(x.failure)) == (failure.check, reason(failure))
        )
        return next(alike, None) if reason(failure) else None

    def _count(self, group: Group, finding: Finding) -> None:
        failure = group.failure
        failure.count += 1
        self.repeats.add(group, finding)
        # A pattern such as "the last query of every tile" shows only across several tiles.
        widest = max((heat.columns.length for heat in failure.maps), default=0)
        if widest < _WIDE_ENOUGH and finding.output == failure.output:
            maps = self._maps(finding)
            if maps and widest < maps[0].columns.length <= 4 * _WIDE_ENOUGH:
                failure.maps = maps + [heat for heat in failure.maps if heat.case == failure.case]

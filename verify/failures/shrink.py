"""From a failure to the smallest case that shows it in a new process."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...fixtures import Case, Space
from ..checks.catalogue import CHECKS
from ..checks.examine import examine, runner_for
from ..checks.finding import Finding
from ..checks.runner import Runner
from ..checks.trial import Trial
from ..spec.op import Op

_SECONDS = 20.0
_MOST_ATTEMPTS = 600
_TRIES_FOR_A_RACE = 3
_LETTERS_COMPARED = 40


@dataclass(frozen=True)
class Reproduction:
    finding: Finding
    after: Sequence[Case] = ()  # it shows only once these have run in the same process
    steady: bool = True  # False if it did not show again; the first evidence stands


def signature(finding: Finding) -> tuple[str, ...]:
    """A key that is equal for findings that may well be one bug."""
    if (error := finding.failed_call) and error.kind == "exception":
        # The kernel's own text tells its errors apart, once the sizes and other numbers are left out.
        letters = "".join(filter(str.isalpha, error.detail))[:_LETTERS_COMPARED]
        return finding.check, error.kind, error.error_type, letters
    if error and error.kind in ("contract", "hang"):
        return finding.check, error.kind, error.error_type, error.output or ""
    return finding.check, finding.kind


@dataclass(frozen=True)
class Shrinker:
    """Works on cases rather than on hypothesis's choices, so that named cases shrink too, and in a few dozen calls."""

    runner: Runner
    space: Space
    is_new: Callable[[Finding], bool] = bool  # false for a failure that is already reported, so as not to end in it
    is_compiled: Callable[[Case], bool] = bool  # false for a case that is thought to need a new variant

    @property
    def op(self) -> Op:
        return self.runner.op

    def under(self, **conditions: Any) -> "Shrinker":
        """A copy whose requests have other `Conditions`."""
        return dataclasses.replace(self, runner=self.runner.under(**conditions))

    def attempt(
        self, case: Case, check: str, fresh: bool, after: Sequence[Case] = (), every_check: bool = False
    ) -> Finding | None:
        """The first failure, known or not, of `check`; or an unknown one of any. `fresh` starts new processes."""
        runner = runner_for(self.runner, check)
        if fresh:
            runner.executor.restart(case)
        for earlier in after:
            examine(Trial(runner, earlier, thorough=False), [check])
        outcome = examine(Trial(runner, case), CHECKS if every_check else [check])
        known = (finding for _, finding in outcome.known if finding.check == check and not every_check)
        return outcome.finding or next(known, None)

    def reproduce(self, finding: Finding, earlier: Sequence[Case]) -> Reproduction:
        """Tries again without the state that earlier cases left, which may pin the failure on another check."""
        if finding.kind == "hang" or finding.case.period:
            return Reproduction(finding)
        is_known = self.runner.declaration.known_bug(finding.case, finding.check)
        for attempt in range(_TRIES_FOR_A_RACE):
            if again := self.attempt(finding.case, finding.check, fresh=attempt == 0, every_check=not is_known):
                if again.check != finding.check and not self.is_new(again):
                    again = self.attempt(finding.case, finding.check, fresh=False) or again
                return Reproduction(again)
        peers = [case for case in earlier if (case.ranks, case.subgroup) == (finding.case.ranks, finding.case.subgroup)]
        peers = [
            case for case in peers if self.op.policy(case).affords_more_references or case.sizes == finding.case.sizes
        ]
        if peers and self.attempt(finding.case, finding.check, True, peers):
            deadline = time.monotonic() + _SECONDS
            while len(peers) > 1:
                halves = peers[len(peers) // 2 :], peers[: len(peers) // 2]
                failing = (x for x in halves if self.attempt(finding.case, finding.check, True, x))
                if time.monotonic() > deadline or not (half := next(failing, None)):
                    break
                peers = half
            cause = "it passes as a process's first call and fails after others"
            cause += ": the kernel keeps something from call to call"
            return Reproduction(dataclasses.replace(finding, cause=cause), peers)
        return Reproduction(finding, steady=False)

    def shrink(self, finding: Finding) -> Finding:
        """The finding on the smallest case that still shows it in new processes."""
        if finding.is_slow_to_repeat:
            return finding
        # New processes are cheap on the CPU, and keep a kernel's caches from one attempt out of the next.
        fresh = finding.check == "history" and self.runner.executor.device == "cpu"
        limit = max(1.0, 10 * self.runner.executor.slowest) if finding.kind == "hang" else None
        loose, start = dataclasses.replace(self, runner=self.runner.loosened()), finding
        if loose.runner is not self.runner and finding.mismatches and loose.same_failure(finding, finding.case):
            start = self.same_failure(finding, loose._descend(finding, fresh).case) or finding
        smallest = self.under(time_limit=limit)._descend(start, fresh)
        # A plain exception has shown in new processes already, and those cost a large framework its imports.
        if smallest is finding or fresh or (finding.kind == "exception" and not finding.ends_workers):
            return smallest
        for attempt in range(_TRIES_FOR_A_RACE):
            if confirmed := self.same_failure(finding, smallest.case, fresh=attempt == 0):
                return confirmed
        return finding if finding.kind == "hang" else self._descend(finding, fresh=True)

    def _descend(self, finding: Finding, fresh: bool) -> Finding:
        """Takes simpler cases for as long as one fails in the same way: first only those that are compiled already."""
        deadline, tried = time.monotonic() + _SECONDS, {finding.case}
        for is_wanted in (self.is_compiled, bool):
            finding = self._descend_among(is_wanted, finding, fresh, deadline, tried)
        return finding

    def _descend_among(
        self, is_wanted: Callable[[Case], bool], finding: Finding, fresh: bool, deadline: float, tried: set[Case]
    ) -> Finding:
        group = unchanged = 0  # groups in a row that gave nothing
        while unchanged < len(groups := list(self.op.family.simpler(self.space, finding.case))):
            for case in groups[group % len(groups)]:
                if (
                    case in tried
                    or not is_wanted(case)
                    or not self.op.family.admits(self.space, case)
                    or self._adds_a_trait(finding.case, case)
                ):
                    continue
                if time.monotonic() > deadline or len(tried) > _MOST_ATTEMPTS:
                    return finding
                tried.add(case)
                if smaller := self.same_failure(finding, case, fresh):
                    finding, unchanged = smaller, 0
                    break
            else:
                group, unchanged = group + 1, unchanged + 1
        return finding

    def same_failure(self, finding: Finding, case: Case, fresh: bool = False) -> Finding | None:
        """The finding on `case`, if that fails as `finding` did."""
        known = self.runner.declaration.known_bug
        if known(case, finding.check) != known(finding.case, finding.check):
            return None
        again = self.attempt(case, finding.check, fresh)
        same = again and (again.case, again.output, signature(again)) == (case, finding.output, signature(finding))
        return again if again and same and self.is_new(again) else None

    def incidental(self, finding: Finding) -> set[str]:
        """The traits that a shrunk case has only because they make it smaller."""
        traits = [(x.name, x.without(finding.case)) for x in self.op.traits if x.without and x.holds(finding.case)]
        cases = {case for _, case in traits if self.op.family.admits(self.space, case)}
        failing = [case for case in cases if finding.kind != "hang" and self.same_failure(finding, case)]
        return {name for name, case in traits if case in failing}

    def _adds_a_trait(self, before: Case, after: Case) -> bool:
        """Whether `after` is in a class of cases that `before` is not in, and so may well fail for another reason."""
        for convention in (x for x in self.op.conventions if x.permits):
            without: dict[str, Any] = {convention.name: False}
            strict = dataclasses.replace(self.space, **without)
            if self.op.family.admits(strict, before) and not self.op.family.admits(strict, after):
                return True
        return any(x.holds(after) and not x.holds(before) for x in self.op.traits if not x.without)

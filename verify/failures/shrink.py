"""From a failure to the smallest case that shows it in a new process."""

import dataclasses
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass

from ...fixtures import Case, Space
from ..checks.examine import examine
from ..checks.trial import Finding, Trial
from ..numerics.precision import Precision
from ..ranks.executor import LARGE, Executor

_SECONDS = 20.0
_MOST_ATTEMPTS = 600
_TRIES_FOR_A_RACE = 3


@dataclass(frozen=True)
class Reproduction:
    finding: Finding
    after: Sequence[Case] = ()  # it shows only once these have run in the same process
    steady: bool = True  # False if it did not show again; the first evidence stands


def signature(finding: Finding) -> tuple[str, ...]:
    """Equal for findings that may well be one bug."""
    if finding.kind in ("exception", "contract"):
        gist = finding.message.rpartition("the kernel raised ")[2].rpartition("ranks, ")[2]
        return finding.check, finding.kind, re.sub(r"on [a-z]* ?ranks?[\d., ]*|[^A-Za-z]+", "", gist)[:50]
    return finding.check, finding.kind


class Shrinker:
    """Works on cases rather than on hypothesis's choices, so that named cases shrink too, and in a few dozen calls."""

    def __init__(self, executor: Executor, precision: Precision, space: Space) -> None:
        self.executor, self.precision, self.space, self.op = executor, precision, space, executor.declaration.op

    def attempt(self, case: Case, check: str | None, fresh: bool, after: Sequence[Case] = ()) -> Finding | None:
        """The first failure, known or not, of `check` or of any check. `fresh` starts new processes."""
        if fresh:
            self.executor.restart()
        for earlier in after:
            examine(Trial(self.executor, self.precision, earlier, thorough=False), [check] if check else ())
        trial = Trial(self.executor, self.precision, case)
        outcome = examine(trial) if check is None else examine(trial, [check])
        known = (finding for _, finding in outcome.known if finding.check == check)
        return outcome.finding or next(known, None)

    def reproduce(self, finding: Finding, earlier: Sequence[Case]) -> Reproduction:
        """Tries again without the state that earlier cases left, which may pin the failure on another check."""
        if finding.kind == "hang" or finding.case.period:
            return Reproduction(finding)
        is_known = self.executor.declaration.known_bug(finding.case, finding.check)
        for attempt in range(_TRIES_FOR_A_RACE):
            if again := self.attempt(finding.case, finding.check if is_known else None, fresh=attempt == 0):
                return Reproduction(again)
        peers = [case for case in earlier if (case.ranks, case.subgroup) == (finding.case.ranks, finding.case.subgroup)]
        peers = [case for case in peers if self.op.work(case) <= LARGE or case.sizes == finding.case.sizes]
        if peers and self.attempt(finding.case, finding.check, True, peers):
            deadline = time.monotonic() + _SECONDS
            while len(peers) > 1:
                halves = peers[len(peers) // 2 :], peers[: len(peers) // 2]
                if time.monotonic() > deadline or not (
                    half := next((x for x in halves if self.attempt(finding.case, finding.check, True, x)), None)
                ):
                    break
                peers = half
            cause = "it passes as a process's first call and fails after others"
            cause += ": the kernel keeps something from call to call"
            return Reproduction(dataclasses.replace(finding, cause=cause), peers)
        return Reproduction(finding, steady=False)

    def shrink(self, finding: Finding) -> Finding:
        if finding.case.period:
            return finding
        # New processes are cheap on the CPU, and keep a kernel's caches from one attempt out of the next.
        fresh = finding.check == "history" and self.executor.device == "cpu"
        if finding.kind == "hang":
            self.executor.impatience = max(1.0, 10 * self.executor.slowest)
        try:
            smallest = self._descend(finding, fresh)
        finally:
            self.executor.impatience = None
        if smallest is finding or fresh:
            return smallest
        for attempt in range(_TRIES_FOR_A_RACE):
            if confirmed := self.same_failure(finding, smallest.case, fresh=attempt == 0):
                return confirmed
        return finding if finding.kind == "hang" else self._descend(finding, fresh=True)

    def _descend(self, finding: Finding, fresh: bool) -> Finding:
        deadline, tried, group = time.monotonic() + _SECONDS, {finding.case}, 0
        unchanged = 0  # groups in a row that gave nothing
        while unchanged < len(groups := list(self.op.simpler(self.space, finding.case))):
            for case in groups[group % len(groups)]:
                if case in tried or not self.op.admits(self.space, case) or self._adds_a_trait(finding.case, case):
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
        known = self.executor.declaration.known_bug
        if known(case, finding.check) != known(finding.case, finding.check):
            return None
        again = self.attempt(case, finding.check, fresh)
        same = again and (again.case, again.output, signature(again)) == (case, finding.output, signature(finding))
        return again if same else None

    def incidental(self, finding: Finding) -> set[str]:
        """The traits that a shrunk case has only because they make it smaller."""
        traits = [(x.name, x.without(finding.case)) for x in self.op.traits if x.without and x.holds(finding.case)]
        cases = {case for _, case in traits if self.op.admits(self.space, case)}
        failing = [case for case in cases if finding.kind != "hang" and self.same_failure(finding, case)]
        return {name for name, case in traits if case in failing}

    def _adds_a_trait(self, before: Case, after: Case) -> bool:
        """Such a case may well fail for another reason."""
        strict = dataclasses.replace(self.space, empty_rows=False)
        if self.op.admits(strict, before) and not self.op.admits(strict, after):
            return True
        return any(x.holds(after) and not x.holds(before) for x in self.op.traits if not x.without)

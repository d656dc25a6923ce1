"""The cases that are planned ahead of the one whose outcome is due, so that jobs can work on them.

How far ahead, and with what knowledge, does not depend on the number of jobs. So neither do the cases nor the verdict.
"""

import copy
from collections.abc import Callable, Collection, Iterator
from typing import NamedTuple

from ...fixtures import Case
from ..checks.examine import Outcome, examine
from ..checks.runner import Runner
from ..checks.trial import Trial
from ..worker.compilers.events import Variant
from .jobs import Jobs, Task, job_count
from .plan import Plan
from .schedule import Schedule

_FURTHEST, _AT_FIRST = 48, 16  # cases ahead


class Examined(NamedTuple):
    trial: Trial
    outcome: Outcome
    variants: set[Variant]  # of all its calls
    basis: object  # what had been learnt of the kernel's rounding when it began
    was_due: bool  # all cases before it had been counted by then
    checks: list[str]


class Backlog:
    """`foregone` names the checks that a case should do without, given the failures so far."""

    def __init__(
        self, runner: Runner, plan: Plan, schedule: Schedule, foregone: Callable[[Case], Collection[str]]
    ) -> None:
        self._runner, self._plan, self._schedule, self._foregone = runner, plan, schedule, foregone
        self.jobs = Jobs(runner.executor, job_count(runner.executor, plan.space), self._examine, self._is_stale)
        self._ahead = _AT_FIRST
        self._due: Task[Examined] | None = None

    def __iter__(self) -> Iterator[Examined | None]:
        """Yields each case's outcome in the plan's order, or None for one that is left out as foregone."""
        tasks = self.jobs.tasks
        for case in self._plan:
            if case:
                self.add(case)
            while len(tasks) >= (self._ahead if case else 1):
                yield from self._take()
        while tasks:
            yield from self._take()

    def add(self, case: Case, first: bool = False) -> None:
        tasks, plan = self.jobs.tasks, self._plan
        thorough = self._schedule.is_thorough(case, (x.case for x in tasks if x.thorough))
        waiting = (name for x in tasks for name in x.checks)
        checks = self._schedule.checks(Trial(self._runner, case, thorough), waiting, plan.configs.is_slow(case))
        task = Task[Examined](case, thorough, checks, plan.variants.predict(case))
        tasks.insert(0 if first else len(tasks), task)
        plan.variants.expect(case)
        self._expect(task, 1)

    def _expect(self, task: Task[Examined], count: int) -> None:
        if self._plan.coverage:
            self._plan.coverage.expect(task.case, "strides" in task.checks, count)

    def _take(self) -> Iterator[Examined | None]:
        task = self._due = self.jobs.tasks[0]
        self._expect(task, -1)
        is_late = self._plan.is_too_late_for(task.case)
        if is_late or "values" in self._foregone(task.case):
            self.jobs.tasks.popleft()
            yield from () if is_late else [None]
            return
        try:
            examined = self.jobs.take()
        except KeyboardInterrupt:
            if not self._plan.settings.fuzz:  # Ctrl-C is how fuzzing ends
                self._plan.notes.append(f"The run was waiting for the case {task.case}.")
            raise
        if self._has_learnt(examined):
            self._runner.precision.adopt(examined.trial.runner.precision)
        self.jobs.shares_variants = all(x.on_disk for x in self._plan.variants.used | examined.variants)
        # The case after a refusal is made from one that ran, so it must not have been planned yet.
        self._ahead = max(1, self._ahead // 2) if examined.outcome.refusal else min(_FURTHEST, self._ahead + 4)
        yield examined

    def _checks(self, task: Task[Examined]) -> list[str]:
        foregone = self._foregone(task.case)
        return [x for x in self._schedule.without_fatal(task.case, task.checks) if x not in foregone]

    def _examine(self, task: Task[Examined]) -> Examined:
        runner, case, checks, was_due = copy.copy(self._runner), task.case, self._checks(task), task is self._due
        runner.precision, heard = runner.precision.copy(), runner.executor.heard
        basis, heard.variants = runner.precision.bearing_on(case), set()
        trial = Trial(runner, case, task.thorough, learns=not runner.declaration.known_bug(case, "values"))
        return Examined(trial, examine(trial, checks), heard.variants, basis, was_due, checks)

    def _is_stale(self, task: Task[Examined], examined: Examined) -> bool:
        if examined.basis != self._runner.precision.bearing_on(task.case):
            return True
        is_outdated = task is self._due and not examined.was_due
        return is_outdated and (self._has_learnt(examined) or examined.checks != self._checks(task))

    def _has_learnt(self, examined: Examined) -> bool:
        return examined.trial.runner.precision.bearing_on(examined.trial.case) != examined.basis

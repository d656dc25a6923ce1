"""Which checks each case of a run gets."""

from collections import Counter
from collections.abc import Iterable

from ...fixtures import Case, Space
from ..checks.catalogue import CHECKS, checks_of
from ..checks.examine import Outcome
from ..checks.runner import Runner
from ..checks.trial import Trial
from ..ranks.many_ranks import checks_for_many, is_many
from ..spec.declaration import Known

_ENOUGH_FOR_LARGE_CASES = 3  # runs of a check, after which slow cases are spared it
_CHEAP_ON_THE_CPU = ("inputs_intact", "determinism", "strides", "memory", "autotune", "nccl")
_COSTLY_ON_A_GPU = ("history", "nan")
_COMPILE_AGAIN = ("strides", "history")  # the checks that need variants of their own
_CASES_PER_RACE = 4  # the delays of `streams` take as long as all other checks together


def checks_in_turn(trial: Trial) -> list[str]:
    """Every cheap check, and the costly one whose turn the seed says it is."""
    costly = [
        name for name, check in checks_of(trial.declaration).items() if check.takes_turns and not check.why_not(trial)
    ]
    turn = costly[trial.case.seed % len(costly)] if costly else None
    return [name for name in CHECKS if trial.thorough or name not in costly or name == turn]


class Schedule:
    """`runs` counts the cases that each check has had so far."""

    def __init__(self, runner: Runner, space: Space, runs: Counter[str]) -> None:
        self.runner, self.space, self.runs = runner, space, runs
        self._passed: set[str | int] = set()  # the options and rank counts of the cases that have passed
        self._fatal: set[Known] = set()  # known bugs that have ended the workers
        self._coming: dict[Case, set[str | int]] = {}  # the same of each small case that has yet to run

    def expect(self, cases: Iterable[Case]) -> None:
        """Notes cases that will run, so that a large one can leave the full checks to a small one."""
        self._coming = {case: _features(case) for case in cases if self._is_small(case)}

    def _is_small(self, case: Case) -> bool:
        return self.runner.op.family.work(case) <= self.space.work

    def is_thorough(self, case: Case, waiting: Iterable[Case]) -> bool:
        """Whether the case gets every check in full, as the first with each option and rank count does."""
        ahead = [*map(_features, waiting), *(() if self._is_small(case) else self._coming.values())]
        is_new = not self._passed.union(*ahead) >= _features(case)
        return is_new and not is_many(case.ranks) and not self.runner.op.policy(case).held_alone

    def checks(self, trial: Trial, waiting: Iterable[str], compiles_slowly: bool) -> list[str]:
        """`waiting` are the checks of the cases that are ahead of this one."""
        case, executor, runs = trial.case, self.runner.executor, self.runs + Counter(waiting)
        self._coming.pop(case, None)
        names = self.without_fatal(case, checks_in_turn(trial))
        if compiles_slowly:
            names = [name for name in names if name not in _COMPILE_AGAIN]
        if not trial.thorough and case.seed % _CASES_PER_RACE:
            names = [name for name in names if name != "streams"]
        if is_many(case.ranks) and not executor.settings.fuzz:
            return checks_for_many(names, runs)
        if trial.op.family.work(case) > 4 * self.space.work:
            spared = CHECKS.keys() - _CHEAP_ON_THE_CPU if executor.device == "cpu" else _COSTLY_ON_A_GPU
            return [x for x in names if x not in spared or runs[x] < _ENOUGH_FOR_LARGE_CASES]
        return names

    def without_fatal(self, case: Case, checks: Iterable[str]) -> list[str]:
        return [x for x in checks if x == "values" or self.runner.declaration.known_bug(case, x) not in self._fatal]

    def note_passed(self, case: Case) -> None:
        self._passed |= _features(case)

    def note_known_bugs(self, outcome: Outcome) -> None:
        """Once a known bug has ended the workers, its check is left out wherever the bug applies."""
        self._fatal.update(known for known, finding in outcome.known if finding.ends_workers)


def _features(case: Case) -> set[str | int]:
    return {case.ranks, *case.active_options}

"""Which autotune configurations have been verified, and the cases that supply the others."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator

from ...fixtures import Case
from ..worker.compilers.events import Choice
from .variants import BUDGET, Variants

_ROUNDS = 3  # a configuration that does not compile for one case is tried on others

Config = tuple[str, str]  # an autotuner and one of its configurations


class Configs:
    """Each configuration should run in every dtype, and with each option on and off, where it could be chosen."""

    def __init__(self, variants: Variants) -> None:
        self._variants, self._family, self._space = variants, variants.family, variants.space
        self._declared: dict[str, int] = {}
        self._offered: dict[Config, list[Case]] = {}  # the small cases that passed, and could have had it
        self._ran: dict[Config, set[Hashable]] = {}  # with the levels of its cases
        self._unfit: dict[Config, list[Case]] = {}
        self._slow: dict[Config, int] = {}  # those that are slow to compile, numbered from the slowest

    def add(self, case: Case, choices: Iterable[Choice], passed: bool) -> None:
        choices = list(choices)
        unfit = {(x.tuner, x.config) for x in choices if not x.fits}
        for x in choices:
            self._declared[x.tuner] = max(self._declared.get(x.tuner, 0), x.declared)
            self._slow |= {(x.tuner, config): place for place, config in enumerate(x.slow)}
            for config in x.offered:
                cases = self._offered.setdefault((x.tuner, config), [])
                cases += [case] if passed and not case.period and case not in cases[-1:] else []
            if (x.tuner, x.config) in unfit:
                self._unfit.setdefault((x.tuner, x.config), []).append(case)
            else:
                self._ran.setdefault((x.tuner, x.config), set()).update(self._levels(case))

    def cases(self) -> Iterator[Case | None]:
        """Yields cases that have passed, with other configurations; and None where it needs the outcomes so far."""
        for _ in range(_ROUNDS):
            if not self._offered:
                return
            yield None
            planned = {config: set(self._ran.get(config, ())) for config in self._offered}
            for config in sorted(planned, key=lambda x: self._slow.get(x, math.inf)):
                while case := self._next_case(config, planned):
                    yield case

    def is_slow(self, case: Case) -> bool:
        """Whether the case names a configuration that is slow to compile."""
        return not self._slow.keys().isdisjoint(case.configs.items())

    def _next_case(self, config: Config, planned: dict[Config, set[Hashable]]) -> Case | None:
        """A case with the most levels that `config` lacks. The other autotuners get what they lack there too."""
        if planned[config] and len(self._variants.used) >= BUDGET:
            return None

        def gain(config: Config, case: Case) -> int:
            return len(self._levels(case) - planned[config])

        case = max(self._offered[config], key=self._merit(config, gain), default=None)
        if case is None or not gain(config, case):
            return None
        chosen = dict([config])
        # A case compiles its kernels one after another, so it gets one slow configuration at most.
        for other in sorted((x for x in planned if x not in self._slow), key=lambda x: -gain(x, case)):
            if other[0] not in chosen and case in self._offered[other]:
                chosen[other[0]] = other[1]
        for pair in chosen.items():
            planned[pair] |= self._levels(case)
        return case.replace(configs=chosen)

    def _merit(self, config: Config, gain: Callable[[Config, Case], int]) -> Callable[[Case], tuple[int, ...]]:
        """Prefers sizes unlike those for which it did not compile, then many tiles and ordinary values."""
        unfit = self._unfit.get(config, [])
        suspect = set.intersection(*(set(x.sizes.items()) for x in unfit)) if unfit else set()

        def merit(case: Case) -> tuple[int, ...]:
            work, is_worth = self._family.work(case), gain(config, case) > 0 and case not in unfit
            small = work <= self._space.work
            alike = len(suspect & case.sizes.items())
            return is_worth, small, -alike, gain(config, case), not case.values, work if small else -work

        return merit

    def _levels(self, case: Case) -> set[Hashable]:
        switches = {(name, self._family.is_on(case, name)) for name in self._family.options}
        return {str(case.dtype), *switches, *case.params.items()}

    def counts(self) -> dict[str, dict[str, int]]:
        """By autotuner: its configurations, those that ran, and those that never compiled."""
        return {
            tuner: {
                "declared": max(declared, sum(x[0] == tuner for x in self._offered)),
                "verified": sum(x[0] == tuner for x in self._ran),
                "unfit": sum(x[0] == tuner for x in self._unfit.keys() - self._ran.keys()),
            }
            for tuner, declared in self._declared.items()
        }

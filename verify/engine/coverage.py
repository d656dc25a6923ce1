"""Which pairs and triples of traits a kernel has received, and the cases that supply the missing ones."""

import itertools
import random
from collections import deque
from collections.abc import Iterator

from ...fixtures import Case, Space
from ...fixtures.covering import CoveringArray, Row
from ..checks.examine import Outcome
from ..checks.trial import Trial
from ..report.model import Combinations
from ..spec.declaration import Declaration
from .traits import RATIO, Traits
from .variation import Variation

_SHARE_OF_TRIPLES = 0.98
_MOST_CASES = 150  # reached only if the kernel refuses much of what it declares
_RANDOM_ROWS = 100  # are tried before single combinations are looked for
_STARTS = 4  # cases from which a combination is looked for, before it counts as excluded
_LOOKAHEAD = 30  # drawn cases, which supply the first values of the options


class Coverage:
    """A `where` and the op's own rules are opaque, so the combinations that they allow are found by trying cases."""

    def __init__(self, declaration: Declaration, space: Space, seed: int) -> None:
        self._rng = random.Random(f"{seed}/covering")
        self._traits = Traits(declaration, space)
        self._array = CoveringArray(self._traits.levels, self._rng)
        self._variation = Variation(self._traits, self._rng)
        self._examples: dict[frozenset[tuple[str, str]], Case] = {}  # an admitted case for each row of the array
        self._accepted: deque[Case] = deque(maxlen=_MOST_CASES)  # the latest that the kernel ran
        self._was_refused = self._is_surveyed = False

    def expect(self, case: Case, is_strided: bool, count: int) -> None:
        """Counts on a case that waits to run, or with -1 no longer does."""
        if not case.period and self._traits.family.admits(self._traits.space, case):
            for row in [self._traits.row(case), *([self._traits.expected_row(case)] if is_strided else [])]:
                self._array.expect(row, count)

    def are_alike(self, one: Case, other: Case) -> bool:
        """Whether two cases cover the same."""
        return self._traits.expected_row(one) == self._traits.expected_row(other)

    def add(self, trial: Trial, outcome: Outcome) -> None:
        """Counts the calls that were made of a case, unless the kernel refused it."""
        case, traits = trial.case, self._traits
        # A kernel may refuse by sizes that are no traits, so the next case keeps those of one that ran.
        self._was_refused = bool(outcome.refusal)
        if outcome.refusal or case.period or not traits.family.admits(traits.space, case):
            return
        self._accepted.append(case)
        calls = trial.strided_arguments()
        if not traits.op.random_option(case):  # or else it gets no strided call
            offset = [name for name, kind in case.strides.items() if kind == "offset"]
            went_well = "strides" in outcome.ran and not outcome.known
            self._variation.note_strides(case, [*itertools.chain(*calls), *(offset if went_well else ())])
        for strided in calls:
            row = traits.row(case, strided)
            self._allow(case if strided else case.replace(strides={}), row)
            self._array.cover(row)

    def cases(self, drawn: Iterator[Case]) -> Iterator[Case | None]:
        """Yields cases until every pair and enough triples are covered, each a variation of the next drawn one.

        Each is chosen from what has been counted or is expected by then. Before it ends it yields None, to have the
        waiting cases run: a call that missed its aim is made up for.
        """
        first = list(itertools.islice(drawn, _LOOKAHEAD))
        for case in first:
            self._variation.learn(case)
            self._allow(case, self._traits.expected_row(case))
        self._survey()
        bases = itertools.chain(first, drawn)
        for _ in range(_MOST_CASES):
            if (proposal := self._array.propose(_SHARE_OF_TRIPLES)) is None:
                yield None
                if (proposal := self._array.propose(_SHARE_OF_TRIPLES)) is None:
                    return
            wanted, fallback = proposal
            case = self._best_case(wanted, next(bases, None), self._example(fallback))
            self._allow(case, row := self._traits.expected_row(case))
            self._array.attempt(row)
            yield case

    def combinations(self) -> Combinations | None:
        """Returns the figures for the report, or None if there is no pair to cover."""
        self._survey()
        pairs, triples = self._array.counts(2), self._array.counts(3)
        missing = [dict(pair) for pair in self._array.missing_pairs()]
        return Combinations(self._array.varying(), *pairs, *triples, missing) if pairs[1] else None

    def _best_case(self, wanted: Row, drawn: Case | None, fallback: Case) -> Case:
        """Returns a small case with the wanted traits, or else the one found that covers most."""
        traits, small = self._traits, self._traits.space.work // 2
        starts = [self._example(self._array.nearest(wanted))]
        if cautious := self._was_refused and bool(self._accepted):
            starts.insert(0, self._rng.choice(self._accepted))
        if drawn:
            self._variation.learn(drawn)
            starts = [case.replace(values=drawn.values, seed=drawn.seed) for case in starts]
            starts = starts if cautious else [drawn, *starts]
        exact, others = [], [fallback]
        attempts = (self._variation.attempts(start, wanted, narrow=not cautious) for start in starts)
        for case in itertools.chain.from_iterable(attempts):
            if traits.expected_row(case) != wanted:
                others.append(case)
                continue
            exact.append(case)
            if traits.family.work(case) <= small or len(exact) == 3:
                break
        if exact:
            return min(exact, key=traits.family.work)
        return max(others, key=lambda x: self._array.gain(traits.expected_row(x)) / (small + traits.family.work(x)))

    def _survey(self) -> None:
        """Finds the possible combinations: most in random rows, and each of the others by a search of its own."""
        if self._is_surveyed or not self._examples:
            return
        self._is_surveyed = True
        for _ in range(_RANDOM_ROWS):
            row = {trait: self._rng.choice(x) for trait, x in self._traits.levels.items() if trait != RATIO}
            for case in itertools.islice(self._varied(row, rounds=1), 1):
                self._allow(case, self._traits.expected_row(case))
        for combination in itertools.chain.from_iterable(map(self._array.undecided, (1, 2, 3))):
            tries = (self._varied(combination, rounds=1 + start) for start in range(_STARTS))
            for case in itertools.chain.from_iterable(tries):
                self._allow(case, self._traits.expected_row(case))
                if self._array.is_possible(combination):
                    break

    def _varied(self, combination: Row, rounds: int) -> Iterator[Case]:
        """Yields cases that aim at the combination, made from a known case that comes near it."""
        near = self._array.nearest(combination)
        shape = {*self._traits.lengths, RATIO}
        kept = {trait: level for trait, level in near.items() if trait not in shape}
        return self._variation.attempts(self._example(near), kept | dict(combination), rounds)

    def _allow(self, case: Case, row: Row) -> None:
        if self._array.allow(row):
            self._examples[frozenset(row.items())] = case

    def _example(self, row: Row) -> Case:
        return self._examples[frozenset(row.items())]

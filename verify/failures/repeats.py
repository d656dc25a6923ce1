"""Tells a repeat of a failure from a second fault, and keeps a frequent failure from using up the run."""

import contextlib
from dataclasses import dataclass, field

from ...fixtures import Case
from ..checks.finding import Finding
from ..checks.trial import Trial
from ..errors import CallFailed, Unsupported
from ..numerics.precision import ALL
from ..report.model import Failure
from .diagnosis.hypotheses import mistaken, mix_up, mix_ups_by_sentence
from .diagnosis.patterns import needs
from .shrink import Shrinker, signature

# The cases of one failure after which more of them would add only time, by its kind.
_ENOUGH = {"exception": 100, "crash": 7, "hang": 2}
_ENOUGH_OTHERWISE = 20
_TRIES_FOR_A_MIX_UP = 4


@dataclass
class Group:
    """The findings that are taken for one bug."""

    failure: Failure
    smallest: Finding | None  # kept only if it can be tested
    mix_up: str  # that reproduces its results
    costly: bool  # each of its cases ends the workers
    cases: list[Case] = field(default_factory=list)
    keys: list[tuple[tuple[str, ...], set[str]]] = field(default_factory=list)  # a signature, and the traits it needs


class Repeats:
    """The groups of one run."""

    def __init__(self, shrinker: Shrinker) -> None:
        self.shrinker, self.op = shrinker, shrinker.op
        self.groups: list[Group] = []
        self._passed: set[frozenset[object]] = set()  # the features of cases with right values

    @property
    def mix_ups(self) -> list[str]:
        """The mix-ups that the kernel is known to make."""
        return [group.mix_up for group in self.groups if group.mix_up]

    def start(self, failure: Failure, smallest: Finding) -> Group:
        kept = smallest if self._can_test(smallest) else None
        self.groups.append(Group(failure, kept, smallest.mix_up, smallest.ends_workers))
        return self.groups[-1]

    def alike(self, finding: Finding) -> list[Group]:
        """The groups with the finding's signature that need no trait that its case lacks."""
        key, has = signature(finding), set(needs(self.op, finding.case))
        return [x for x in self.groups if any(seen == key and needed <= has for seen, needed in x.keys)]

    def of(self, finding: Finding) -> Group | None:
        """The group that the finding repeats. Any two wrong values look alike, so those are put to a test."""
        alike = self.alike(finding)
        if not self.groups or not self._can_test(finding):
            return next(iter(alike), None)
        unexplained = (x for x in alike if not x.mix_up and not self._needs_another_option(x, finding))
        return self._explaining(finding) or next(unexplained, None)

    def add(self, group: Group, finding: Finding) -> None:
        """Counts a repeat. It may confirm a mix-up that the group's first case refuted by having two faults."""
        group.cases.append(finding.case)
        if group.mix_up or not group.smallest or len(group.cases) > 1 + _TRIES_FOR_A_MIX_UP:
            return
        if self._can_test(finding) and finding.case != group.smallest.case:
            evidence = [(Trial(self.shrinker.runner, x.case), x) for x in (group.smallest, finding)]
            with contextlib.suppress(CallFailed, Unsupported):
                found = mix_up(evidence, besides=self.mix_ups)
                group.mix_up = found.mix_up if found else ""

    def _can_test(self, finding: Finding) -> bool:
        cheap = not finding.case.period and self.op.policy(finding.case).affords_more_references
        return finding.check == "values" and bool(finding.mismatches and finding.results) and cheap

    def _explaining(self, finding: Finding) -> Group | None:
        """A group whose mix-up reproduces the finding's results, alone or with the other groups'."""
        if not self.mix_ups:
            return None
        trial = Trial(self.shrinker.runner, finding.case)
        offered = mix_ups_by_sentence(trial)
        apply = [group for group in self.groups if group.mix_up in offered]
        for groups in [*([x] for x in apply), *([apply] if len(apply) > 1 else [])]:
            expected = mistaken(trial, ALL, [offered[x.mix_up] for x in groups])
            if not trial.oracle.mismatches(finding.results, expected):
                return groups[0]
        return None

    def _needs_another_option(self, group: Group, finding: Finding) -> bool:
        """Whether the finding's case passes without the options that the group's smallest case does without."""
        case, smallest = finding.case, group.failure.case
        options = self.op.family.options.items()
        off = {name: x.off(case.sizes) for name, x in options if smallest.options[name] == x.off(smallest.sizes)}
        plainer = case.replace(strides={}, **off)
        if plainer.options == case.options or not self.op.family.admits(self.shrinker.space, plainer):
            return False
        return self.shrinker.attempt(plainer, finding.check, fresh=False) is None

    def note_right_values(self, case: Case) -> None:
        self._passed.add(self._features(case))

    def foregone(self, case: Case) -> set[str]:
        """The checks that would only fail on the case as they have often done."""
        return {group.failure.check for group in self.groups if self._is_foregone(group, case)}

    def _is_foregone(self, group: Group, case: Case) -> bool:
        kind = "crash" if group.costly and group.failure.kind != "hang" else group.failure.kind
        if len(group.cases) < _ENOUGH.get(kind, _ENOUGH_OTHERWISE):
            return False
        if group.costly or group.failure.check != "values":
            return any(needed <= set(needs(self.op, case)) for _, needed in group.keys)
        if group.mix_up:  # it is allowed for, so a second fault shows through it
            return False
        common = frozenset.intersection(*map(self._features, group.cases))
        return common <= self._features(case) and not any(common <= passed for passed in self._passed)

    def _features(self, case: Case) -> frozenset[object]:
        """What a case has and what it lacks: a fault may need an option to be off."""
        return frozenset([case.dtype, case.ranks > 1, *((x.name, bool(x.holds(case))) for x in self.op.traits)])

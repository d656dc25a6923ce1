"""Whether a run checked enough to pass a kernel, and what it did not reach."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence

from ...fixtures import Case, Space
from ...fixtures.case import DTYPES
from ..checks.catalogue import checks_of
from ..checks.examine import Outcome
from ..report.model import KernelReport, Shortfall
from ..spec.declaration import Declaration
from .plan import Plan

# A kernel without GQA, with two head sizes and 16-bit dtypes, that refuses the rest, still takes more than this share.
_NEARLY_NONE = 0.04
_FEW_CASES = 20  # with so many, their share no longer matters
_MINORITY = 1 / 3  # a kernel that takes a larger share is merely partial, whichever sizes it refuses
_WITHIN_ONE_TILE = 16  # tokens
_ENOUGH_WITHOUT_DRAWING = 50  # cases
_FAIR_SAMPLE = 100  # cases of a run that the clock ended; its first ones share a few shapes


class Completeness:
    """Sorts the cases of one run by what they showed of the kernel's values."""

    def __init__(self, declaration: Declaration, report: KernelReport) -> None:
        self.declaration, self.op, self.report = declaration, declaration.op, report
        self.tried: list[Case] = []
        self.judged: list[Case] = []  # taken by the kernel, and able to tell right from wrong
        self.excused: list[Case] = []  # failed in `values` as a known bug

    def add(self, case: Case, outcome: Outcome, counted: bool) -> None:
        """Records a case. `counted` says that the report counts it."""
        self.tried.append(case)
        if counted:
            is_excused = any(finding.check == "values" for _, finding in outcome.known)
            (self.excused if is_excused else self.judged).append(case)

    def conclude(self, plan: Plan | None) -> None:
        """Tells the report what the plan's cases did not reach and, unless one failed, what a pass would need.

        Without a `plan` the user chose the cases, so only the declaration can be a reason.
        """
        report = self.report
        if not report.cases:
            return
        if plan:
            found, added = self._not_reached(plan.space), report.not_reached
            merged = {kind: [*found.get(kind, ()), *added.get(kind, ())] for kind in found | added}
            report.not_reached = {kind: names for kind, names in merged.items() if names}
        if not report.failures:
            report.missing += [*(self._of_the_run(plan) if plan else ()), *self._of_the_declaration(plan)]

    # What a pass would need.

    def _of_the_run(self, plan: Plan) -> Iterator[Shortfall]:
        if self.report.interrupted and not self.report.fuzz:
            yield Shortfall("interrupted")
        elif thin := self._too_few(plan, self.judged + self.excused):
            yield thin
        elif plan.stopped_early and not self._enough_without_drawing(plan.space):
            yield Shortfall("where", cases=self.report.cases)

    def _of_the_declaration(self, plan: Plan | None) -> Iterator[Shortfall]:
        if "values" in self.declaration.skip:
            yield Shortfall("values_skipped", declared=True)
        elif self._every_case_is_known(plan.space if plan else self.declaration.space()):
            yield Shortfall("all_known", declared=True)
        elif (
            plan and (thin := self._too_few(plan, self.judged)) and not self._too_few(plan, self.judged + self.excused)
        ):
            yield dataclasses.replace(thin, kind="known", declared=True)
        if look_alikes := self.declaration.look_alikes:
            yield Shortfall("look_alike", declared=True, parameters=look_alikes)

    def _too_few(self, plan: Plan, cases: Sequence[Case]) -> Shortfall | None:
        """Returns a shortfall if `cases` are nearly none of those tried, or a minority that is stuck in one size."""
        timed = plan.settings.seconds is not None or self.report.interrupted
        if plan.draws == 0 or (timed and len(self.tried) < _FAIR_SAMPLE):
            return None  # the flags asked for too few cases to tell
        share = len(cases) / len(self.tried)
        stuck = self._stuck_sizes(cases) if cases and share < _MINORITY else {}
        if not stuck and (share >= _NEARLY_NONE or len(cases) >= _FEW_CASES):
            return None
        kind = "refused" if self.report.refused.total() >= self.report.uninformative else "uninformative"
        return Shortfall(kind, cases=len(cases), tried=len(self.tried), sizes=stuck)

    def _stuck_sizes(self, cases: Sequence[Case]) -> dict[str, tuple[int, int]]:
        """Returns the least and the largest value of each size that the declaration lets vary more than `cases` do.

        A length must vary and pass one tile. Any other size must pass 1: many kernels have a single head size.
        """
        stuck = {}
        for name in self.op.family.sizes:
            seen, offered = ({case.sizes[name] for case in group} for group in (cases, self.tried))
            is_length = name in self.op.token_axes
            is_small = max(seen) <= (_WITHIN_ONE_TILE if is_length else 1) < max(offered)
            if is_small or (is_length and len(seen) == 1 < len(offered)):
                stuck[name] = min(seen), max(seen)
        return stuck

    def _enough_without_drawing(self, space: Space) -> bool:
        """Whether the cases are many, and vary in each length that `sizes` does not fix."""
        free = [name for name in self.op.token_axes if len(space.sizes.get(name, ())) != 1]
        varied = all(len({case.sizes[name] for case in self.tried}) > 1 for name in free)
        return varied and len(self.tried) >= _ENOUGH_WITHOUT_DRAWING

    def _every_case_is_known(self, space: Space) -> bool:
        """Whether `known` would excuse wrong values anywhere, and not only on the few cases that the flags chose."""

        def excuses(cases: Sequence[Case]) -> bool:
            return all(self.declaration.known_bug(case, "values") for case in cases)

        if not excuses(self.judged):
            return False
        return len(self.tried) >= _FAIR_SAMPLE or excuses(self.op.family.directed(space, "cpu"))

    # What was not reached.

    def _not_reached(self, space: Space) -> dict[str, list[str]]:
        report, family = self.report, self.op.family
        cases = self.judged or self.excused
        on = Counter(name for x in cases for name in family.options if family.is_on(x, name))
        flags = [name for name, option in family.options.items() if not option.default]
        checks = {
            name: x for name, x in checks_of(self.declaration).items() if not x.concerns or name in self.report.not_run
        }
        gradients = [
            name for name, source in self.op.gradients.items() if source not in self.declaration.differentiated
        ]
        return {
            "options": [name for name in family.options if not on[name]],
            "options_off": [name for name in flags if on[name] == len(cases)],
            "dtypes": [name for name in family.dtypes or DTYPES if all(x.dtype != name for x in cases)],
            "sizes": list(dict.fromkeys([*self._missed_traits(space, cases), *self._missed_sizes(cases)])),
            "results": gradients if self.declaration.backward or not self.op.gradients else ["gradients"],
            "checks": [name for name in checks if not report.checks[name] and name not in report.skipped_checks],
        }

    def _missed_traits(self, space: Space, cases: Sequence[Case]) -> list[str]:
        """Names the op's classes of shapes that no case was in, though some case of the op with such options is."""
        family, free = self.op.family, dataclasses.replace(space, sizes={}, where=None)
        shapes = [x for x in self.op.traits if not x.excluded_by or x.excluded_by[0] != "options"]
        if not (missed := [trait for trait in shapes if not any(map(trait.holds, cases))]):
            return []
        recipes = [*family.named_recipes(), *family.directed_recipes(free, "cpu")]
        possible = [family.from_recipe(free, cases[0].dtype, recipe) for recipe in recipes]
        return [trait.name for trait in missed if any(map(trait.holds, possible))]

    def _missed_sizes(self, cases: Sequence[Case]) -> Iterator[str]:
        """Yields the bounds of the lengths, and the other sizes that had only one or two values."""
        for name in self.op.family.sizes:
            seen = sorted({case.sizes[name] for case in cases})
            from_one = seen in ([1], [1, 2])
            if len(seen) <= 2 and not from_one:
                yield f"{name} other than {' or '.join(map(str, seen))}"
            elif name in self.op.token_axes and seen[0] > _WITHIN_ONE_TILE:
                yield f"{name} outside {seen[0]} to {seen[-1]}"
            elif name in self.op.token_axes or from_one:
                yield f"{name} > {seen[-1]}"

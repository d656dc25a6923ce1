"""When a kernel raises on whole classes of cases: the declaration that keeps them out."""

import itertools
import json
import time
from collections.abc import Callable, Iterable, Iterator, Sequence

from ...fixtures import Case
from ..checks.finding import Finding
from ..checks.memory_states import MemoryStates
from ..errors import CallFailed, Unsupported
from ..spec.amendment import amended
from ..spec.declaration import Declaration
from ..spec.op import Trait
from ..worker.call import run_once
from .advice import caution
from .diagnosis.samples import small_cases
from .repeats import Group, Repeats
from .shrink import signature

_MULTIPLES = (2, 4, 8, 16, 32, 64, 128, 256)
_ROUNDS = 6
_LET_IN, _KEPT_OUT, _NEIGHBOURS = 40, 12, 40  # cases that are tried
_SECONDS, _CASES_WHEN_LATE = 20.0, 3  # a kernel may compile for every shape


def advise_exclusions(repeats: Repeats, worked: Sequence[Case]) -> list[str]:
    """Gives each failure that is an exception its declaration. Returns a note with the one for all of them together."""
    groups = [x for x in repeats.groups if (x.failure.kind, x.failure.check) == ("exception", "values")]
    groups = [x for x in groups if not x.failure.case.period]
    if not groups or not worked:
        return []
    search = _Search(repeats, groups, worked)
    whole = search.declaration(None)
    for group in groups:
        advice = whole if len(groups) == 1 and not search.unreported else search.declaration(group)
        group.failure.declaration, group.failure.caution = advice, caution(search.declared, advice)
    if not whole or whole == groups[0].failure.declaration:
        return []
    return [f"To leave out every class of cases on which it raised, declare {whole}."]


class _Search:
    """Guesses classes from the cases so far, and runs others that could refute the guess, until none does."""

    def __init__(self, repeats: Repeats, groups: Sequence[Group], worked: Sequence[Case]) -> None:
        self.runner, self.space, self.op = repeats.shrinker.runner, repeats.shrinker.space, repeats.op
        self.declared, self.worked = self.runner.declaration, list(worked)
        self.raised = {case: group.keys[-1][0] for group in groups for case in (group.failure.case, *group.cases)}
        self._reported = {key for group in groups for key, _ in group.keys}
        self._tried, self._deadline = {*worked, *self.raised}, time.monotonic() + _SECONDS
        for group in groups:  # a bound on a size lies between the smallest case and these
            simpler = itertools.chain.from_iterable(self.op.family.simpler(self.space, group.failure.case))
            admitted = (x for x in simpler if self.op.family.admits(self.space, x))
            self._run(sorted(admitted, key=self.op.family.work, reverse=True)[:_NEIGHBOURS])

    @property
    def unreported(self) -> bool:
        """Whether the search has met an exception that the run had not."""
        return not self._reported.issuperset(self.raised.values())

    def declaration(self, group: Group | None) -> str:
        """Keywords that keep out the exceptions of `group`, or all, and no case that works; empty if none do."""
        chosen = self._guess(group)
        for _ in range(_ROUNDS):
            if not chosen:
                break
            self._run(self._cases(chosen, _LET_IN))
            for kept_out in chosen:
                self._run(self._cases([x for x in chosen if x is not kept_out], _KEPT_OUT, kept_out.holds))
            before, chosen = _keywords(chosen), self._guess(group)
            if _keywords(chosen) == before:
                return before
        return ""

    def _guess(self, group: Group | None) -> list[Trait]:
        raised = [case for case, key in self.raised.items() if not group or any(key == x for x, _ in group.keys)]
        return _covering(self.declared, raised, self.worked)

    def _cases(self, excluded: Sequence[Trait], most: int, wanted: Callable[[Case], object] = bool) -> list[Case]:
        declaration = amended(self.declared, _keywords(excluded))
        space = declaration.space(self.space.ranks, unusual=self.space.unusual, work=self.space.work)
        return small_cases(self.op, space, most, wanted)

    def _run(self, cases: Iterable[Case]) -> None:
        for count, case in enumerate(x for x in cases if x not in self._tried):
            if count >= _CASES_WHEN_LATE and time.monotonic() > self._deadline:
                break
            self._tried.add(case)
            try:
                self.runner.ask(run_once, case, setup=MemoryStates.of(self.declared, case).zeroed)
                self.worked.append(case)
            except Unsupported:
                continue
            except CallFailed as error:
                if error.kind == "exception":
                    self.raised[case] = signature(Finding.of_failed_call("values", case, error))


def _covering(declaration: Declaration, raised: Sequence[Case], worked: Sequence[Case]) -> list[Trait]:
    """Classes that hold every case that raised and none that worked; empty if there are none."""
    classes = [x for x in _classes(declaration, worked) if x.excluded_by and not any(map(x.holds, worked))]
    left, chosen = list(raised), []
    while left:
        # The first of equals wins, and the classes come in order of how likely they are to be the true reason.
        best = max(classes, key=lambda x: sum(map(bool, map(x.holds, left))), default=None)
        if best is None or not any(map(best.holds, left)) or sum(map(bool, map(best.holds, raised))) < 2:
            return []
        chosen.append(best)
        left = [case for case in left if not best.holds(case)]
    for trait in list(chosen):  # an early choice may be covered by the later ones
        if all(any(x.holds(case) for x in chosen if x is not trait) for case in raised):
            chosen.remove(trait)
    return [x for x in classes if x in chosen]


def _keywords(chosen: Sequence[Trait]) -> str:
    entries: dict[str, list[str]] = {}
    for keyword, entry in (x.excluded_by for x in chosen if x.excluded_by):
        entries.setdefault(keyword, []).append(entry)
    forms = {"where": ("lambda c: {}", " and "), "options": ("{{{}}}", ", "), "sizes": ("{{{}}}", ", ")}
    parts = []
    for keyword, texts in entries.items():
        form, separator = forms.get(keyword, ("{}", ""))
        parts.append(f"{keyword}={form.format(separator.join(texts))}")
    return ", ".join(parts)


def _classes(declaration: Declaration, worked: Sequence[Case]) -> Iterator[Trait]:
    dtypes = [dtype for dtype in declaration.dtypes if any(case.dtype == dtype for case in worked)]
    yield Trait("", lambda case: case.dtype not in dtypes, ("dtypes", json.dumps(dtypes)))
    yield from declaration.op.traits
    for name in declaration.op.options:
        if all(case.options[name] is True for case in worked):
            yield _option_off(name)
    for size in declaration.op.sizes:
        yield from _size_classes(size, sorted({case.sizes[size] for case in worked}), size in declaration.op.token_axes)


def _option_off(name: str) -> Trait:
    return Trait("", lambda case: not case.options[name], ("options", f'"{name}": [True]'))


def _size_classes(size: str, working: list[int], is_length: bool) -> Iterator[Trait]:
    multiple = max((n for n in _MULTIPLES if all(value % n == 0 for value in working)), default=1)
    if len(working) > 3 or is_length:
        yield Trait("", lambda case: case.sizes[size] % multiple, ("where", f"c.{size} % {multiple} == 0"))
        yield Trait("", lambda case: case.sizes[size] > working[-1], ("where", f"c.{size} <= {working[-1]}"))
    if len(working) <= 6 and not is_length:
        yield Trait("", lambda case: case.sizes[size] not in working, ("sizes", f'"{size}": {working}'))

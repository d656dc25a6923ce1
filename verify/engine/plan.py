"""Which cases a run gets, and in what order."""

import functools
import itertools
import math
import time
from collections.abc import Iterator

from ...fixtures import Case, Space
from ...fixtures.sampling import examples
from ...fixtures.search.ends import MACHINE, NO_CASE, TIME, Ends, Unreached
from ...fixtures.search.narrow import steered, with_other_sizes
from ..errors import UsageError, unknown
from ..ops.catalogue import OPS
from ..ranks.many_ranks import ManyRanks
from ..report.model import Detail
from ..settings import Settings
from ..spec.op import Op
from .configs import Configs
from .cost import too_large
from .coverage import Coverage
from .guide import Guide
from .variants import BUDGET, Variants

_MOST_HUGE_WORK = 2**41
_LARGEST_QUICK_CASE = 64  # times the size of a drawn one; a larger one takes a CPU seconds
_LARGEST_INTERPRETED_CASE = 16
_MOST_REJECTIONS = 2000  # in a row
# In drawn cases' worth of work. A check's is about twice that of the longest directed case of attention.
_WORK_FOR_AN_END, _WORK_FOR_AN_END_IN_FUZZ = 2**8, 2**11
_UNREACHED = {
    MACHINE: "is too large for this machine",
    TIME: "is too large to run in the time that a case may take",
    NO_CASE: "fits no case that was found within the rest of the declaration",
}


class Plan:
    """Named cases, then directed, covering and drawn ones, those for autotune configurations, and huge ones.

    It yields None where it needs the outcomes of all its cases so far. `notes` says what had to be left out.
    """

    def __init__(self, op: Op, space: Space, device: str, settings: Settings) -> None:
        self.op, self.space, self.settings = op, space, settings
        self.notes: list[str] = []
        self.stopped_early = False  # the declaration left nothing more to draw
        self.guide = Guide(op.family, space, settings.seed) if settings.fuzz else None
        self.coverage: Coverage | None = None  # set by the run, which counts its calls there
        self.variants = Variants(op.family, space)  # these two are told the outcomes by the run
        self.configs = Configs(self.variants)
        self._deadline, self._over_budget = math.inf, 0
        self._timely: list[Case] = []  # run however late it is
        self.draws = 0 if settings.case else settings.draws
        named = self._models() if settings.case else op.family.named(space)
        self.named = [case for case in named if op.family.admits(space, case)]
        if outside := len(named) - len(self.named):
            note = f"{outside} of {len(named)} named cases were skipped: they lie outside the declaration or --ranks."
            self.notes.append(note if settings.case else Detail(note))  # with --case, the user asked for them
        if settings.interpret and not settings.case:
            self.named = [x for x in self.named if op.family.work(x) <= _LARGEST_INTERPRETED_CASE * space.work]
        many = ManyRanks(op, space, device)
        self.directed = op.family.directed(many.rest, device) if self.draws != 0 and many.rest.ranks else []
        if settings.quick and device == "cpu":
            self.directed = [x for x in self.directed if op.family.work(x) <= _LARGEST_QUICK_CASE * space.work]
        if settings.interpret:
            self.directed = [x for x in self.directed if op.family.work(x) <= _LARGEST_INTERPRETED_CASE * space.work]
        if not settings.case:
            self.directed += many.cases
            self.notes += many.notes
        if self.draws != 0 and many.rest.ranks:
            self._add_ends(many.rest, device)
        self.huge = self._huge() if settings.huge else []
        if settings.cases is None and settings.seconds is None and not settings.fuzz:
            self.space, self.draws = many.rest, self.draws if many.rest.ranks else 0

    def _add_ends(self, space: Space, device: str) -> None:
        """Adds a case for each end of a declared size that no fixed case has."""
        planned = [*self.named, *self.directed]
        most = space.work * (_WORK_FOR_AN_END_IN_FUZZ if self.settings.fuzz else _WORK_FOR_AN_END)
        most = _LARGEST_INTERPRETED_CASE * space.work if self.settings.interpret else most
        ends = Ends(self.op.family, space, planned, lambda case: not too_large(self.op, case, device), most)
        self.directed += ends.cases
        self.notes += map(_unreached_note, ends.unreached)
        most_ranks = space.sizes.get("ranks", [0])[-1]
        if space.padding and not self.settings.ranks and most_ranks > max(self.space.ranks):
            self.notes.append(f"The declared {most_ranks:,} ranks were not tried: each is a process. Ask with --ranks.")

    def _models(self) -> list[Case]:
        models = self.op.family.models(self.space)
        everywhere = dict.fromkeys(name for op in OPS.values() for name in op.family.models(Space()))
        names = [x for x in self.settings.case if isinstance(x, str)]
        for name in (name for name in names if name not in everywhere):
            raise unknown("case", name, models or everywhere)
        self.notes += [f"{self.op.name} has no case {name}." for name in names if name not in models]
        given = [self._checked(x) for x in self.settings.case if not isinstance(x, str)]
        return [*(models[name] for name in names if name in models), *given]

    def _checked(self, case: Case) -> Case:
        if case.op != self.op.name:
            raise UsageError(f"the case {case} is one of {case.op}, but the kernel is for {self.op.name}")
        if problem := self.op.family.malformed(case):
            raise UsageError(f"the case {case} is not valid: {problem}")
        return self.space.completed(case)

    def _huge(self) -> list[Case]:
        if self.space.padding:
            self.notes.append("No huge case was run: context-parallel kernels have none.")
            return []
        cases = self.op.family.huge(self.space)
        usable = [
            x for x in cases if self.op.family.work(x) <= _MOST_HUGE_WORK and self.op.family.admits(self.space, x)
        ]
        if len(usable) < len(cases) or not cases:
            self.notes.append(
                f"{len(usable)} huge cases were run; the others lie outside the declaration, or would take hours at "
                "the sizes that it allows."
            )
        return usable

    @property
    def total(self) -> int | None:
        draws = None if self.settings.seconds else self.draws
        return None if draws is None else len(self.named) + len(self.directed) + draws + len(self.huge)

    def __iter__(self) -> Iterator[Case | None]:
        yield from self.named
        endless = self.draws is None and self.settings.seconds is None
        yield from self.huge if endless else ()
        if self.settings.seconds:
            yield None
            self._deadline = time.monotonic() + self.settings.seconds
        drawn = self._covering() if self.settings.covers else itertools.islice(self._drawn(), self.draws)
        for case in itertools.chain(self.directed, drawn, self.configs.cases() if self.settings.covers else ()):
            self._timely = self._timely or [*filter(None, [case]), *self.huge]
            yield case
            if time.monotonic() > self._deadline:
                break
        yield from () if endless else self.huge

    def is_too_late_for(self, case: Case) -> bool:
        """Whether `seconds` have run out since the case was yielded."""
        return time.monotonic() > self._deadline and case not in self._timely

    def closing_notes(self) -> Iterator[str]:
        yield from self.notes
        yield from self.guide.notes() if self.guide else ()
        if self._over_budget:
            yield (
                f"Left out {self._over_budget} cases that needed more than {BUDGET} compiled variants. "
                "`fuzz` and --cases have no such limit."
            )

    def _covering(self) -> Iterator[Case | None]:
        """Yields as many covering cases as it takes, then drawn ones up to the usual number."""
        drawn, count, made = self._drawn(), self.draws or 0, []
        if self.space.where:
            drawn, again = itertools.tee(drawn)
        for case in self.coverage.cases(drawn) if self.coverage and count else ():
            made += [case] if case else []
            yield from self._with_few_variants(case, covers=True) if case else [None]
        for case in itertools.islice(drawn, max(count - len(made), 0)):
            made.append(case)
            yield from self._with_few_variants(case, covers=False)
        if self.space.where:  # covering cases are as small as it allows, which may be one size for all
            yield from with_other_sizes(self.op.family, made, itertools.islice(again, count))

    def _with_few_variants(self, case: Case, covers: bool) -> Iterator[Case]:
        """Yields the case, or one like it with no new variant; or, past the budget, none. `covers` keeps its traits."""
        is_as_good = functools.partial(self.coverage.are_alike, case) if self.coverage and covers else bool
        case = self.variants.reusing(case, is_as_good)
        if len(self.variants.used) < BUDGET or self.variants.is_compiled(case):
            yield case
        else:
            self._over_budget += 1

    def _drawn(self) -> Iterator[Case]:
        rejections = 0
        family, space, seed = self.op.family, self.space, self.settings.seed
        for case in steered(family, space, examples(family.strategy(space), seed), seed):
            if family.admits(space, case):
                rejections = 0
                yield case
                yield from self.guide.variations(case) if self.guide else ()
            elif (rejections := rejections + 1) == _MOST_REJECTIONS:
                self.stopped_early = True
                self.notes.append(
                    f"Drawing stopped: the declaration rejected {rejections} cases in a row. State what you can in "
                    "`sizes` and `options`, which steer the drawing; `where` can only be searched."
                )
                return


def _unreached_note(end: Unreached) -> str:
    instead = f"; {end.tried:,} was tried instead" if end.tried else ""
    note = f"The declared {end.size} of {end.declared:,} {_UNREACHED[end.reason]}{instead}."
    return Detail(note) if end.reason == NO_CASE else note

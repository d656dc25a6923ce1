"""Learns what makes a kernel compile again from the variants that its cases have used, and saves compiles."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence

from ...fixtures import Case, Space
from ...fixtures.family import Family
from ..worker.compilers.events import Variant

BUDGET = 500  # variants, after which a default check draws only cases that need no new one
_FIRST_LESSON = 8  # cases; it learns again whenever their number has doubled
_WORTH_A_FEATURE = 2  # predictions that it must put right

Feature = tuple[str, str]  # a kind, and the name of a size, an option, a param or an autotuner
Features = dict[Feature, Hashable]
_SIZE, _ON, _VALUE, _CONFIG = "size", "on", "value", "config"


class Variants:
    """It sees cases in the order of the plan, so what it learns does not depend on which worker ran them."""

    def __init__(self, family: Family, space: Space) -> None:
        self.family, self.space = family, space
        self.used: set[Variant] = set()
        self._seen: list[tuple[Case, Collection[Variant]]] = []
        self._causes: dict[tuple[str, str], list[Feature]] = {}  # of each part of each device kernel
        self._matter: list[Feature] = []
        self._known: dict[Hashable, Case] = {}  # a case for each predicted variant that has run, or is about to

    def add(self, case: Case, first: Collection[Variant], others: Iterable[Variant]) -> None:
        """Notes the variants of a case's first call, and of its others. `case` names the configurations that it got."""
        self.used.update(first, others)
        if first:
            self._seen.append((case, first))
            self.expect(case)
            if (count := len(self._seen)) >= _FIRST_LESSON and count & (count - 1) == 0:
                self._learn()

    def expect(self, case: Case) -> None:
        if self._matter:
            self._known.setdefault(self.predict(case), case)

    def predict(self, case: Case) -> Hashable:
        """A key that is equal for cases that should need the same variants. At first it has what usually matters."""
        if not self._matter:
            widths = [n for name, n in case.sizes.items() if name not in (*self.family.token_sizes, "batch")]
            return str(case.dtype), *widths, *case.active_options, *case.params.values()
        features = self._features(case)
        return tuple(features.get(x, case.seed if x[0] == _CONFIG else None) for x in self._matter)

    def is_compiled(self, case: Case) -> bool:
        return not self._matter or self.predict(case) in self._known

    def reusing(self, case: Case, is_as_good: Callable[[Case], bool]) -> Case:
        """The case with what matters of an earlier one's, if it then needs no new variant and `is_as_good`."""
        if self.is_compiled(case):
            return case
        known, most = list(self._known.values()), max(self.family.work(case), self.space.work)
        start = case.seed % len(known)
        for earlier in known[start:] + known[:start]:
            new = self._moved(case, earlier)
            is_usable = self.is_compiled(new) and self.family.work(new) <= most and is_as_good(new)
            if is_usable and self.family.admits(self.space, new):
                return new
        return case

    def _moved(self, case: Case, earlier: Case) -> Case:
        kept = (*case.documents, "ranks", *(["batch"] if case.documents else []))
        sizes = {name: earlier.sizes[name] for kind, name in self._matter if kind == _SIZE and name not in kept}
        moved = self.family.resized(case, **sizes)
        for name in (name for kind, name in self._matter if kind in (_ON, _VALUE)):
            off = self.family.options[name].off(moved.sizes)
            moved = moved.replace(**{name: earlier.options[name] if self.family.is_on(earlier, name) else off})
        strides = {name: kind for name, kind in case.strides.items() if moved.options.get(name, True)}
        fields = {name: getattr(earlier, name) for name in ("dtype", "dtypes", "params", "configs")}
        return self.family.settled(self.space, moved.replace(strides=strides, **fields))

    def costliest_size(self) -> tuple[str, int] | None:
        """The size that would save most variants if it had one value, and about how many."""
        self._learn()

        def left(size: str) -> int:
            kept = {part for part, causes in self._causes.items() if size not in (name for _, name in causes)}
            return len({(x.kernel, *(p for p in x.parts if (x.kernel, p[0]) in kept)) for x in self.used})

        def left_of_whole(size: str) -> int:
            """For a part that stands for a whole program, only the size's own share of it is saved."""
            others = [x for x in self._matter if x[1] != size]
            rows = [self._features(case) for case, _ in self._seen]
            before, after = (len({tuple(map(row.get, x)) for row in rows}) for x in (self._matter, others))
            return len(self.used) * after // before

        sizes = [name for kind, name in self._matter if kind == _SIZE]
        saved = {size: len(self.used) - max(left(size), left_of_whole(size)) for size in sizes}
        best = max(saved, key=saved.__getitem__, default=None)
        return (best, saved[best]) if best and saved[best] > 0 else None

    def _learn(self) -> None:
        rows = [self._features(case) for case, _ in self._seen]
        columns: dict[tuple[str, str], dict[int, set[str]]] = {}
        for number, (_, variants) in enumerate(self._seen):
            for x in variants:
                for name, value in x.parts:
                    columns.setdefault((x.kernel, name), {}).setdefault(number, set()).add(value)
        found: dict[Hashable, list[Feature]] = {}  # many parts vary alike
        self._causes = {}
        for part, column in columns.items():
            pattern = _pattern(frozenset(x) for x in column.values())
            if (key := (*column, *pattern)) not in found:
                found[key] = _causes([rows[number] for number in column], pattern)
            self._causes[part] = found[key]
        self._matter = sorted({x for causes in self._causes.values() for x in causes})
        self._known = {self.predict(case): case for case, _ in reversed(self._seen)}

    def _features(self, case: Case) -> Features:
        """From the coarsest, which is preferred where two predict equally well."""
        features: Features = {("dtype", name): str(x) for name, x in {"": case.dtype, **case.dtypes}.items()}
        features |= {(_ON, name): self.family.is_on(case, name) for name in case.options}
        features |= {("param", name): x for name, x in case.params.items()}
        features |= {(_CONFIG, name): x for name, x in case.configs.items()}
        features |= {("class", name): (n == 1, n % 16 == 0) for name, n in case.sizes.items()}  # Triton's own
        features |= {(_SIZE, name): n for name, n in case.sizes.items()}
        return features | {
            (_VALUE, name): x if self.family.is_on(case, name) else None for name, x in case.options.items()
        }


def _pattern(values: Iterable[Hashable]) -> tuple[int, ...]:
    """Numbers the values in the order in which they first occur."""
    numbers: dict[Hashable, int] = {}
    return tuple(numbers.setdefault(x, len(numbers)) for x in values)


def _causes(rows: Sequence[Features], values: tuple[int, ...]) -> list[Feature]:
    """The features that vary exactly as `values` do; or else a few that together predict them best."""
    if not any(values):
        return []
    columns = {x: _pattern(row.get(x) for row in rows) for x in dict.fromkeys(x for row in rows for x in row)}
    if same := [x for x, column in columns.items() if column == values]:
        return [x for x in same if x[0] == same[0][0]]
    chosen: list[Feature] = []
    groups, best = (0,) * len(values), Counter(values).most_common(1)[0][1]
    while True:
        scores = {x: sum(_hits(zip(groups, column), values)) for x, column in columns.items()}
        if scores[feature := max(scores, key=scores.__getitem__)] < best + _WORTH_A_FEATURE:
            return chosen
        chosen.append(feature)
        groups, best = _pattern(zip(groups, columns[feature])), scores[feature]


def _hits(groups: Iterable[Hashable], values: tuple[int, ...]) -> Iterator[bool]:
    """Whether each value is that of its group's case before. A feature that is new in every case so gains nothing."""
    latest: dict[Hashable, int] = {}
    usual = Counter(values).most_common(1)[0][0]
    for group, value in zip(groups, values):
        yield latest.get(group, usual) == value
        latest[group] = value

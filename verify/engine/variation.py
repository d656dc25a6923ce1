"""Changing a case until it has the wanted traits, while it keeps as much else as it can."""

import math
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from typing import Any, TypeVar

from ...fixtures import Case, packing
from ...fixtures.covering import Row
from ...fixtures.family import LARGEST_SUBGROUP
from ...fixtures.recipe import Recipe
from ...fixtures.sizes import TILES, divisors
from ...fixtures.space import per_document
from .traits import (
    BATCH,
    CONTIGUOUS,
    DTYPE,
    GROUPING,
    LONG,
    OFF,
    RANKS,
    RATIO,
    STRIDED,
    Traits,
    batch_class,
    grouping_class,
    length_class,
    ratio_class,
)

T = TypeVar("T")

_EDGES = {tile * count + off for tile in TILES for count in (1, 2, 3, 4, 8) for off in (-1, 0, 1)}
_LENGTHS = {*range(1, 15), *range(18, 300, 9), *range(LONG, LONG + 64, 10), *_EDGES}
_HEADS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
_BATCHES = (1, 2, 3, 5)
# An attempt draws each size from this share of its choices, the smallest, and holds the other sizes to this limit.
_SCALES = ((1.0, math.inf), (0.6, 64), (0.3, 16))
_MULTIPLES = (1, 1, 16, 128)  # of lengths: an opaque `where` often asks for round ones
_UNALIGNED = 0.15  # of the contiguous tensors start at an offset, where that is allowed


class Variation:
    """Makes admitted cases with given traits. The same `rng` and the same calls give the same cases."""

    def __init__(self, traits: Traits, rng: random.Random) -> None:
        self.traits, self.family, self.space, self.rng = traits, traits.family, traits.space, rng
        self._lengths = {
            size: self._allowed(per_document(size), self._allowed(size, _LENGTHS)) for size in traits.lengths
        }
        self._length_classes = {n: length_class(n) for lengths in self._lengths.values() for n in lengths}
        self._batches = self._allowed(traits.batch, _BATCHES)
        self._heads = self._head_counts(*traits.grouped) if traits.grouped else []
        self._on: dict[str, list[Any]] = {name: [] for name in traits.options}
        self._tried, self._arrived = Counter[tuple[str, str]](), Counter[tuple[str, str]]()  # by tensor and stride kind

    def learn(self, case: Case) -> None:
        """Remembers the values of the case's options, for cases in which one is to be switched on."""
        for name, option in self.traits.options.items():
            if case.options[name] != option.off(case.sizes):
                self._on[name].append(case.options[name])

    def note_strides(self, case: Case, arrived: Collection[str]) -> None:
        """Notes which tensors reached the kernel with the case's strides.

        A kernel may refuse a kind of strides, and a tensor that broadcasts may be contiguous in spite of one.
        """
        self._tried.update(case.strides.items())
        self._arrived.update((name, kind) for name, kind in case.strides.items() if name in arrived)

    def attempts(self, base: Case, wanted: Row, rounds: int = len(_MULTIPLES), narrow: bool = True) -> Iterator[Case]:
        """Yields admitted cases that aim at `wanted`, in each round from as large as `base` down to small.

        The op may move a case off its aim. `wanted` may leave out lengths and their ratio, which are then free.
        Without `narrow` the sizes that are no traits, such as channels, stay as they are.
        """
        has = self.traits.row(base)
        for number, multiple in enumerate(_MULTIPLES[:rounds]):
            for share, limit in _SCALES:
                kept = {trait for trait in has if share == 1 and wanted.get(trait, has[trait]) == has[trait]}
                sizes = self._counts(base, wanted, kept, share, limit if narrow else math.inf, by_ranks=number > 0)
                case = sizes and self._case(base, wanted, kept, sizes, share, multiple)
                if case and self.family.admits(self.space, case):
                    yield case

    def _counts(
        self, base: Case, wanted: Row, kept: set[str], share: float, limit: float, by_ranks: bool
    ) -> dict[str, int] | None:
        """Chooses every size but the lengths. `by_ranks` prefers heads that the ranks can share."""
        sizes, ranks = dict(base.sizes), int(wanted[RANKS])
        for size, usual in self.family.sizes.items() if limit < math.inf else ():
            if size not in (*self.traits.lengths, *self.family.token_sizes):
                is_spare = size in self.family.counts and size != self.traits.batch and limit == _SCALES[-1][1]
                sizes[size] = self.space.nearest(size, 1 if is_spare else int(min(sizes[size], usual, limit)))
        for size, other in self.family.same_as.items():
            if base.sizes[size] == base.sizes[other] and self.space.allows(size, sizes[other]):
                sizes[size] = sizes[other]
        if BATCH in wanted and BATCH not in (*kept, *self.traits.lengths):
            if not (batches := [n for n in self._batches if batch_class(n) == wanted[BATCH]]):
                return None
            sizes[self.traits.batch] = self._among_smallest(batches, share)
        if GROUPING in wanted and GROUPING not in kept:
            if not (heads := [pair for pair in self._heads if grouping_class(*pair) == wanted[GROUPING]]):
                return None
            shared = [pair for pair in heads if by_ranks and pair[0] % ranks == 0]
            sizes |= zip(self.traits.grouped, self._among_smallest(shared or heads, share**3 / 2))
        return sizes | {RANKS: ranks}

    def _case(
        self, base: Case, wanted: Row, kept: set[str], sizes: dict[str, int], share: float, multiple: int
    ) -> Case | None:
        family, documents = self.family, base.documents
        shape = {*self.traits.lengths, RATIO, *([BATCH] if family.packed else [])} & self.traits.levels.keys()
        if not shape <= kept:
            if (lengths := self._draw_lengths(wanted, share)) is None:
                return None
            if self.space.padding and family.token_sizes:
                lengths |= dict.fromkeys(family.token_sizes, lengths[family.token_sizes[0]])
            documents = self._draw_documents(lengths, sizes[self.traits.batch]) if family.packed else {}
            sizes = sizes | lengths | {size: sum(lens) for size, lens in documents.items()}
            if multiple > 1 or documents.keys() & self.space.sizes.keys():
                made = family.make(base.dtype, sizes, None, documents)
                moved = packing.with_allowed_lengths(self.space, made, family.token_sizes, multiple)
                sizes, documents = dict(moved.sizes), moved.documents
        options = {name: self._value(base, name) for name in self.traits.options if wanted[name] != OFF}
        subgroup = base.subgroup and sizes[RANKS] <= LARGEST_SUBGROUP
        recipe = Recipe(sizes, options, documents, base.values, subgroup=subgroup)
        case = family.settled(self.space, family.from_recipe(self.space, wanted[DTYPE], recipe, base.seed))
        for trait, (field, name, values) in self.traits.variants.items():
            case = case.replace(**{field: {**getattr(case, field), name: values[wanted[trait]]}})
        return case.replace(strides=self._draw_strides(case, wanted))

    def _draw_lengths(self, wanted: Row, share: float) -> dict[str, int] | None:
        choices = [
            [n for n in lengths if wanted.get(size) in (None, self._length_classes[n])]
            for size, lengths in self._lengths.items()
        ]
        if not all(choices):
            return None
        if RATIO not in wanted:
            return {size: self._among_smallest(x, share) for size, x in zip(self._lengths, choices)}
        firsts, seconds = choices
        ends = (seconds[0], seconds[-1])
        firsts = [n for n in firsts if any(ratio_class(n, m) == wanted[RATIO] for m in (*ends, *{n} & {*seconds}))]
        if not firsts:
            return None
        first = self._among_smallest(firsts, share)
        second = self._among_smallest([n for n in seconds if ratio_class(first, n) == wanted[RATIO]], share)
        return dict(zip(self._lengths, (first, second)))

    def _draw_documents(self, longest: dict[str, int], count: int) -> packing.Documents:
        """Draws one document of the given lengths among shorter ones, some of them empty."""

        def fractions() -> list[float]:
            return [self.rng.choice((0, 1, *(self.rng.random() for _ in range(4)))) for _ in range(count)]

        place, shared, documents = self.rng.randrange(count), fractions(), {}
        alike = len(set(longest.values())) == 1 or self.rng.random() < 0.6
        for size in self.family.token_sizes:
            lens = [math.ceil(x * min(longest[size], TILES[2] + 1)) for x in (shared if alike else fractions())]
            documents[size] = (*lens[:place], longest[size], *lens[place + 1 :])
        return documents

    def _value(self, base: Case, name: str) -> Any:
        """Returns a value with which the option is on."""
        option = self.traits.options[name]
        if base.options[name] != option.off(base.sizes):
            return base.options[name]
        return self.rng.choice(self._on[name] or [*filter(None, self.space.choices(name) or ())] or [option.on])

    def _draw_strides(self, case: Case, wanted: Row) -> dict[str, str]:
        present = {name: wanted[trait] for name, trait in self.traits.tensors.items() if case.options.get(name, True)}
        kinds = self.traits.effective_kinds(case, [name for name, level in present.items() if level == STRIDED])
        weights = {name: [self._weight(name, kind) for kind in effective] for name, effective in kinds.items()}
        strides = {name: self.rng.choices(kinds[name], weights[name])[0] for name in kinds if kinds[name]}
        for name in (name for name in present if "offset" in self.traits.kinds[name]):
            if present[name] == CONTIGUOUS and self.rng.random() < _UNALIGNED * self._weight(name, "offset"):
                strides[name] = "offset"
        return strides

    def _weight(self, tensor: str, kind: str) -> float:
        """Returns 1 for strides that have always arrived, and far less for those that often have not."""
        return ((1 + self._arrived[tensor, kind]) / (1 + self._tried[tensor, kind])) ** 6

    def _among_smallest(self, choices: Sequence[T], share: float) -> T:
        return choices[self.rng.randrange(math.ceil(share * len(choices)))]

    def _allowed(self, size: str, natural: Sequence[int] | set[int]) -> list[int]:
        return sorted({self.space.nearest(size, n) for n in natural})

    def _head_counts(self, heads: str, groups: str) -> list[tuple[int, int]]:
        counts = {n * ratio for n in self._allowed(groups, (1, 2)) for ratio in (1, 2, 4)} | {*_HEADS}
        return [(n, m) for n in self._allowed(heads, counts) for m in divisors(n) if self.space.allows(groups, m)]

"""The traits of a call, such as its dtype, options, strides and classes of length, as the op's record gives them."""

import functools
import math
from collections.abc import Collection, Iterable, Sequence

import torch

from ...fixtures import Case, Space
from ...fixtures.covering import Row
from ...fixtures.packing import count_size, lengths_of
from ...fixtures.sizes import COUNTS
from ...fixtures.strides import layout, stride_kinds
from ..spec.declaration import Declaration
from ..spec.slot import GRAD_OUT

DTYPE, RANKS, BATCH, RATIO, GROUPING = "dtype", "ranks", "batch", "length ratio", "head grouping"
OFF, ON, CONTIGUOUS, STRIDED = "off", "on", "contiguous", "strided"
ONE, SEVERAL = "1", "over 1"
LONG = 512
_SMALLEST_TILE = 16
_LENGTHS = (ONE, "at a tile's edge", "between edges", "long")
_RATIOS = ("under 1", ONE, SEVERAL)
_GROUPINGS = ("MHA", "GQA", "MQA")


def length_class(length: int) -> str:
    one, edge, between, long = _LENGTHS
    if length <= 1:
        return one
    return long if length >= LONG else edge if (length + 1) % _SMALLEST_TILE <= 2 else between


def ratio_class(first: int, second: int) -> str:
    return _RATIOS[(first >= second) + (first > second)]


def batch_class(batch: int) -> str:
    return ONE if batch == 1 else SEVERAL


def grouping_class(heads: int, groups: int) -> str:
    return _GROUPINGS[0 if heads == groups else 1 if groups > 1 else 2]


class Traits:
    """`levels` lists each trait's levels, whether or not the declaration admits a case with them.

    An option that is a tensor is one trait with its strides: off, contiguous or strided.
    """

    def __init__(self, declaration: Declaration, space: Space) -> None:
        self.declaration, self.space, self.op, self.family = declaration, space, declaration.op, declaration.op.family
        sizes, tokens = self.family.sizes, self.family.token_sizes
        self.batch = count_size(sizes) if self.family.packed else BATCH  # the size that the trait BATCH classifies
        # Two axes of heads, the second of which groups the first.
        self.grouped = next((x for x in self.op.independent_axes if len(x) == 2 and set(x) <= set(sizes)), ())
        others = [size for size in sizes if size not in (*tokens, *self.grouped, self.batch)]
        others.sort(key=lambda size: size.endswith(COUNTS))
        self.lengths = [*tokens, *others][:2]  # an op with fewer token axes has tiles along other axes
        if space.padding and len(tokens) > 1:
            self.lengths = [tokens[0]]  # the ranks share one sequence
        self.kinds = {x: () if "strides" in declaration.skip else stride_kinds(space, x) for x in self.family.strided}
        self.options = {name: x for name, x in self.family.options.items() if x.offered(space, name)}
        off = self.family.options.keys() - self.options.keys()
        passed = {name for name, slot in self.op.inputs.items() if (slot.comes_with or name) not in off}
        passed |= {GRAD_OUT} if declaration.backward else set()
        tensors = [name for name in self.family.strided if self.kinds[name] and name in passed]
        self.tensors = {name: name if name in self.options else f"{name} layout" for name in tensors}  # their traits

        self.levels: dict[str, Sequence[str]] = {DTYPE: space.dtypes, RANKS: [str(n) for n in space.ranks]}
        self.levels |= dict.fromkeys(self.lengths, _LENGTHS)
        if len(self.lengths) == 2 <= len(tokens):
            self.levels[RATIO] = _RATIOS
        if self.batch in sizes and BATCH not in self.lengths:
            self.levels[BATCH] = (ONE, SEVERAL)
        if self.grouped:
            self.levels[GROUPING] = _GROUPINGS
        self.levels |= dict.fromkeys(self.options, (OFF, ON))
        for name, trait in self.tensors.items():
            self.levels[trait] = (OFF, CONTIGUOUS, STRIDED) if name in self.options else (CONTIGUOUS, STRIDED)
        # By trait: the case's field, its entry, and the value for each level.
        self.variants = {
            f"{name} dtype": ("dtypes", name, {x: x for x in limits.dtypes})
            for name, limits in space.tensors.items()
            if limits.dtypes
        }
        self.variants |= {name: ("params", name, {str(x): x for x in each}) for name, each in space.params.items()}
        self.levels |= {trait: list(values) for trait, (_, _, values) in self.variants.items()}

    def row(self, case: Case, strided: Collection[str] = ()) -> Row:
        """Classifies the call in which the `strided` tensors are not contiguous. Of documents, the longest counts."""
        longest = [max(lengths_of(case, size)) for size in self.lengths]
        row = {DTYPE: str(case.dtype), RANKS: str(case.ranks), **dict(zip(self.lengths, map(length_class, longest)))}
        if RATIO in self.levels:
            row[RATIO] = ratio_class(*longest)
        if BATCH in self.levels and BATCH not in self.lengths:
            row[BATCH] = batch_class(case.sizes[self.batch])
        if self.grouped:
            row[GROUPING] = grouping_class(*(case.sizes[size] for size in self.grouped))
        row |= {name: OFF if case.options[name] == x.off(case.sizes) else ON for name, x in self.options.items()}
        row |= {trait: str(getattr(case, field)[name]) for trait, (field, name, _) in self.variants.items()}
        present = {name: trait for name, trait in self.tensors.items() if row.get(trait) != OFF}
        return row | {trait: STRIDED if name in strided else CONTIGUOUS for name, trait in present.items()}

    def expected_row(self, case: Case) -> Row:
        """Predicts the case's strided call without building its tensors, so a broadcast axis can make it wrong."""
        if self.op.random_option(case):  # such a case gets no strided call
            return self.row(case)
        kinds = self.effective_kinds(case, self.tensors.keys() & case.strides.keys())
        return self.row(case, [name for name, effective in kinds.items() if case.strides[name] in effective])

    def effective_kinds(self, case: Case, tensors: Iterable[str]) -> dict[str, Sequence[str]]:
        """Lists for each tensor the kinds of strides that can leave one of its shape not contiguous."""
        extents, order = self.op.extents(case), self.op.layouts[self.declaration.layout]
        kinds = {}
        for name in tensors:
            slot = self.op.slot(name)
            axes = [slot.axes[axis] for axis in order] if order and slot.follows_layout else slot.axes
            shape = tuple(min(extents.get(axis, 1), 2) for axis in axes)
            kinds[name] = _effective_kinds(shape, tuple(self.kinds[name]), self.space.contiguity(name) == "last")
        return kinds


@functools.cache
def _effective_kinds(shape: tuple[int, ...], kinds: Sequence[str], dense_last_axis: bool) -> Sequence[str]:
    """The op chooses along which outer axis a tensor expands, so that counts only if it has several, none of them 1."""
    expands = len(shape) > 2 and 1 not in shape[:-1]
    x = torch.zeros(shape) if expands else torch.arange(float(math.prod(shape))).view(shape)
    strides = {kind: layout(x, kind, dense_last_axis)[0] for kind in kinds}
    return [kind for kind in kinds if not torch.empty_strided(shape, strides[kind], device="meta").is_contiguous()]

"""All that the harness knows of an operator."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from hypothesis import strategies as st
from torch import Tensor

from ...fixtures import Case, Space
from ...fixtures.family import Family
from ...refs import Estimate
from ..numerics.compare import Mismatch

if TYPE_CHECKING:
    from ..checks.trial import Trial
    from ..numerics.oracle import Oracle
    from ..ops.attention.dropout import Pattern, Runner
    from .declaration import Declaration

Tensors = dict[str, Tensor]
GRAD_OUT = "grad_out"
_VAST = 2**28  # elements of all results


@dataclass(frozen=True)
class Slot:
    """An input or an output. Each axis is named after the size that it has; an input may broadcast along it."""

    axes: tuple[str, ...]
    differentiable: bool = False
    keyword: bool = False  # an option or an option's companion, not a positional tensor
    replicated: bool = False  # every rank gets all of it; the ranks' results are summed
    offsets_of: str | None = None  # it holds the document offsets of this size
    positions_in: str | None = None  # it holds positions along this size, and -1 for none
    comes_with: str | None = None  # the option that makes no sense without it
    filler: int | None = None  # what its padding holds, instead of junk
    follows_layout: bool = False
    float32: bool = False  # whatever the case's dtype
    logarithm: bool = False  # an output in the base that `lse_base` declares
    dtypes: Callable[[Case], Sequence[torch.dtype]] | None = None  # of an output that is neither of those
    discrete: bool = False  # an output that only the op's `judge` can read, such as a set or quantised values
    required: bool = False  # an output after the first that may not be left out


@dataclass(frozen=True)
class MixUp:
    """A usual mistake: the reference, given these arguments instead, computes what the mistaken kernel does."""

    sentence: str
    arguments: Mapping[str, Any] = field(default_factory=dict)  # inputs, options or conventions
    declaration: str | None = None  # that would make the kernel right as it is
    convert: Callable[[dict[str, Estimate]], dict[str, Estimate]] | None = None


@dataclass(frozen=True)
class Trait:
    """A class of cases. `excluded_by` is a declaration's keyword and an entry of it that keeps the class out."""

    name: str
    holds: Callable[[Case], object]
    excluded_by: tuple[str, str] | None = None
    without: Callable[[Case], Case] | None = None  # for one that shrinking brings about: a larger case that lacks it


@dataclass(frozen=True, kw_only=True)
class Op:
    name: str
    summary: str
    inputs: Mapping[str, Slot]
    outputs: Mapping[str, Slot]  # the first is required, and is the one that is differentiated
    sizes: Sequence[str]
    options: Sequence[str]
    option_problem: Callable[[str, Any], str | None]  # what a declared value should have been
    on_request: Mapping[str, Callable[[Tensors], Any]] = field(default_factory=dict)
    size_keywords: Mapping[str, str] = field(default_factory=dict)  # keywords that pass a size, and that size
    derived_sizes: Callable[[Case], Mapping[str, int]] = lambda case: {}  # of axes that no size names
    layouts: Mapping[str, tuple[int, ...] | None] = field(default_factory=lambda: {"bshd": None})  # axis orders
    axis_words: Mapping[str, tuple[str, str]]  # how to speak of one entry of an axis, and of several
    token_axes: Sequence[str]  # split among ranks
    context_parallel: bool = True  # False if there is no defined way to split them
    independent_axes: Sequence[Sequence[str]]  # sets of axes whose matching entries do not affect the others

    make: Callable[..., Case]  # (dtype, sizes, options, documents): the rest is filled in, and nothing is checked
    named: Callable[[Space], list[Case]]
    models: Callable[[Space], Mapping[str, Case]]  # shapes of real models, too large to run unless asked for by name
    directed: Callable[[Space, str], list[Case]]
    huge: Callable[[Space], list[Case]]
    strategy: Callable[[Space], st.SearchStrategy[Case]]
    admits: Callable[[Space, Case], bool]
    malformed: Callable[[Case], str | None]
    simpler: Callable[[Space, Case], Iterable[Iterable[Case]]]
    siblings: Callable[[Space, Case], Iterable[Case]]
    plain_values: Sequence[tuple[str, ...]]  # kinds of values on which a fault stands out best from rounding
    work: Callable[[Case], int]
    unusual: Callable[[Case], list[str]]
    traits: Sequence[Trait]
    build: Callable[[Case, Space], Tensors]

    reference: Callable[..., dict[str, Estimate]]  # takes inputs, options, `conventions`, rounds and ranks by keyword
    conventions: Sequence[str] = ()  # keywords of a declaration
    # For discrete outputs: gets all the outputs at once, and all that the reference returned, under any names.
    judge: Callable[[Case, Tensors, dict[str, Estimate]], list[Mismatch]] | None = None
    may_hide_nan: Callable[[Case, str, str], bool] = lambda case, source, result: False  # as a clamp's gradient does
    mix_ups: Callable[["Declaration", Case, Tensors], Iterator[MixUp]]
    probe: Callable[["Trial", Mismatch], tuple[str, str] | None] | None = None  # a cause and a declaration
    # For an op with the option `dropout`: probes all of the pattern, or as much as one call shows.
    pattern: Callable[["Oracle", "Runner", bool], "Pattern"] | None = None
    # For the scorecard's other pass rules: the case that a usual suite runs, and plain PyTorch in the case's dtype.
    round_case: Callable[[Space], Case | None] | None = None
    eager: Callable[[Case, Space, Tensors], Tensors] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A kernel that is sent to a worker by value takes only its op's name along."""
        return _registered, (self.name,)

    @property
    def main_output(self) -> str:
        return next(iter(self.outputs))

    @property
    def gradients(self) -> dict[str, str]:
        """The input of each gradient."""
        return {f"d{name}": name for name, slot in self.inputs.items() if slot.differentiable}

    @property
    def keywords(self) -> list[str]:
        """All that a kernel may name, besides what the harness offers for every op."""
        tensors = (name for name, slot in self.inputs.items() if slot.keyword)
        return list(dict.fromkeys([*self.options, *tensors, *self.size_keywords, *self.on_request]))

    def numeric(self, names: Iterable[str]) -> list[str]:
        """The outputs, then the gradients, among `names` that are judged element by element."""
        present = set(names)
        return [name for name in (*self.outputs, *self.gradients) if name in present and not self.slot(name).discrete]

    def extents(self, case: Case) -> dict[str, int]:
        """The length of every named axis."""
        return {**case.sizes, **self.derived_sizes(case)}

    def elements(self, case: Case) -> tuple[list[int], list[int]]:
        """Of each input, and of each result."""
        extents = self.extents(case)

        def count(slot: Slot) -> int:
            return math.prod(extents.get(axis, 1) for axis in slot.axes)

        off = set(self.options) - set(case.active_options)
        present = [slot for name, slot in self.inputs.items() if (slot.comes_with or name) not in off]
        results = [*self.outputs.values(), *(slot for slot in present if slot.differentiable)]
        return [count(slot) for slot in (*present, self.slot(self.main_output))], [count(slot) for slot in results]

    def is_vast(self, case: Case) -> bool:
        """Whether its reference takes gigabytes, so that only one such case should be held at a time."""
        return not case.period and sum(self.elements(case)[1]) >= _VAST

    def slot(self, name: str) -> Slot:
        """Of an input, an output, a gradient or the incoming gradient."""
        name = self.main_output if name == GRAD_OUT else self.gradients.get(name, name)
        return self.inputs.get(name) or self.outputs[name]


def cases_of(family: Family) -> dict[str, Any]:
    """The fields of an `Op` that a family of cases provides."""
    methods = ["option_problem", "make", "named", "models", "directed", "huge", "strategy", "admits", "malformed"]
    methods += ["simpler", "siblings", "work", "unusual", "build"]
    tables = {"name": family.op, "sizes": (*family.sizes, "ranks"), "options": tuple(family.options)}
    return tables | {name: getattr(family, name) for name in methods}


def option_traits(family: Family) -> list[Trait]:
    """A trait for each option: that it is on."""

    def trait(name: str) -> Trait:
        option = family.options[name]
        off = False if option.on is True and not option.tensor else None
        title = f"another {name}" if option.default else name
        return Trait(title, lambda c: c.options[name] != option.off(c.sizes), ("options", f'"{name}": [{off}]'))

    return [trait(name) for name in family.options]


def _registered(name: str) -> Op:
    from ..ops.catalogue import OPS

    return OPS[name]

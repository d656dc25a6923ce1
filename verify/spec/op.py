"""All that the harness knows of an operator."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from ...fixtures import Case, Space
from ...fixtures.family import Family
from ...fixtures.space import per_document
from ...refs import Estimate
from .convention import Convention
from .mismatch import Mismatch
from .size_policy import SizePolicy
from .slot import GRAD_OUT, Slot, Tensors, incoming_gradient

Estimates = dict[str, Estimate]
# Hooks are handed these objects of higher layers, which in turn hold an Op.
Declaration = Any
Trial = Any
Oracle = Any
Place = Callable[[str, Tensor, str | None], Tensor]  # copies a tensor, by name, into guarded memory with such strides


class Hypothesis(NamedTuple):
    """A cause of a failure, and the declaration that would make the kernel right as it is, if there is one."""

    cause: str  # stated only if it is found on the first failing case as well as on the smallest
    declaration: str = ""
    seen: str = ""  # what was measured on one case, which holds whatever the cause
    mix_up: str = ""  # the sentence of the `MixUp` that reproduces all the results, if one does


@dataclass(frozen=True)
class MixUp:
    """A usual mistake: the reference, given these arguments instead, computes what the mistaken kernel does."""

    sentence: str
    arguments: Mapping[str, Any] = field(default_factory=dict)  # inputs, options or conventions
    declaration: str | None = None  # that would make the kernel right as it is
    convert: Callable[[Estimates], Estimates] | None = None


@dataclass(frozen=True)
class Trait:
    """A class of cases. `excluded_by` is a declaration's keyword and an entry of it that keeps the class out."""

    name: str
    holds: Callable[[Case], object]
    excluded_by: tuple[str, str] | None = None
    without: Callable[[Case], Case] | None = None  # for one that shrinking brings about: a larger case that lacks it


@dataclass(frozen=True)
class Randomness:
    """An option under which a kernel draws random numbers, so that the right answers depend on what it drew."""

    option: str
    # What it drew, as arguments of the reference. The function runs its forward on other inputs, under one seed.
    recover: Callable[[Oracle, Callable[[Tensors], Tensors]], Tensors]
    flaw: Callable[[Trial], str | None]  # what about the draws chance would not have done


@dataclass(frozen=True)
class Update:
    """What a call must write into its inputs, as when it appends to a cache."""

    expected: Callable[[Tensors], Tensors]  # from the inputs, those that change, as they are afterwards
    # Words what is wrong in one of those: it gets the name, what the kernel left there, and the oracle.
    describe: Callable[[str, Tensor, Oracle], Hypothesis]


@dataclass(frozen=True)
class TokenWork:
    """The work that each token causes, from which the report tells how evenly a partition shares it."""

    count: Callable[[Case, Space], Tensor]
    unit: str  # what is counted, in words
    uneven_with: str  # the option that makes the tokens differ most


@dataclass(frozen=True, kw_only=True)
class Op:
    """A family of cases, the tensors, and the reference. The rest is for ops that need more than the defaults."""

    family: Family
    inputs: Mapping[str, Slot]
    outputs: Mapping[str, Slot]  # the first is required, and is the one that is differentiated
    reference: Callable[..., Estimates]  # takes inputs, options, conventions, `rounds` and `ranks` by keyword
    summary: str = ""
    rough_reference: Callable[..., Estimates] | None = None  # cheaper, with sigmas no wider: what passes it is right
    loose_reference: Callable[..., Estimates] | None = None  # cheaper, with wider sigmas: what fails it is wrong

    # How a kernel is called.
    conventions: Sequence[Convention] = ()
    layouts: Mapping[str, tuple[int, ...] | None] = field(default_factory=lambda: {"bshd": None})  # axis orders
    on_request: Mapping[str, Callable[[Tensors], Any]] = field(default_factory=dict)  # keywords made from the inputs
    size_keywords: Mapping[str, str] = field(default_factory=dict)  # keywords that pass a size, and that size
    randomness: Randomness | None = None
    quantisable: Sequence[str] = ()  # the operands that `quantises` may name
    # Places the inputs that are views of one buffer, given the case's strides, and returns them.
    place_views: Callable[[Case, Space, Tensors, Mapping[str, str], Place], Tensors] = lambda *_: {}
    update: Update | None = None

    # Its axes.
    derived_sizes: Callable[[Case], Mapping[str, int]] = lambda case: {}  # of axes that no size names
    free_axes: Sequence[str] = ()  # among those, the ones that may have any length in captured tensors
    axis_words: Mapping[str, tuple[str, str]] = field(default_factory=dict)  # for one entry, and for several
    independent_axes: Sequence[Sequence[str]] = ()  # sets of axes whose matching entries do not affect the others
    document_words: tuple[str, str] = ("document", "documents")

    # Context parallelism.
    context_parallel: bool = True  # False if there is no defined way to split the token axes
    partition_inputs: Sequence[str] = ()  # that a partition function may name
    token_work: TokenWork | None = None

    # Judging. `judge` reads discrete outputs: it gets all the outputs at once, and all that the reference returned.
    judge: Callable[[Case, Tensors, Estimates], list[Mismatch]] | None = None
    plain_values: Sequence[tuple[str, ...]] = ((),)  # kinds of values on which a fault stands out best from rounding
    # The results that no rounding can wipe out. Behind a function that saturates, such as tanh, it can.
    cannot_vanish: Callable[[Case], Sequence[str]] = lambda case: ()
    moderate_values: Sequence[tuple[str, ...]] = ()  # kinds on which every rounding term shows, and none is gross
    # Runs the kernel on inputs whose result the given terms cannot move, and says what is wrong with that result.
    invariant: Callable[[Oracle, frozenset[str]], str | None] = lambda oracle, terms: None
    may_hide_nan: Callable[[Case, str, str], bool] = lambda case, source, result: False  # as a clamp's gradient does

    # Diagnosis.
    traits: Sequence[Trait] = ()  # by default, that each option is on
    mix_ups: Callable[[Declaration, Case, Tensors], Iterable[MixUp]] = lambda declaration, case, inputs: ()
    probe: Callable[[Trial, Mismatch], Hypothesis | None] = lambda trial, mismatch: None
    factors: Callable[[Case], Mapping[str, float]] = lambda case: {}  # by which results tend to be off, by meaning

    # For the scorecard's other pass rules: the case that a usual suite runs, and plain PyTorch in the case's dtype.
    round_case: Callable[[Space], Case | None] | None = None
    eager: Callable[[Case, Space, Tensors], Tensors] | None = None

    def __post_init__(self) -> None:
        axes = (axis for slot in (*self.inputs.values(), *self.outputs.values()) for axis in slot.axes)
        object.__setattr__(self, "axis_words", {**{axis: _words_for(axis) for axis in axes}, **self.axis_words})
        object.__setattr__(self, "traits", self.traits or option_traits(self.family))

    @property
    def name(self) -> str:
        return self.family.op

    @property
    def sizes(self) -> list[str]:
        return [*self.family.sizes, "ranks"]

    @property
    def document_sizes(self) -> list[str]:
        """The names under which a declaration limits the length of each document."""
        return [per_document(size) for size in self.token_axes if self.family.packed]

    @property
    def options(self) -> list[str]:
        return list(self.family.options)

    @property
    def token_axes(self) -> Sequence[str]:
        """The axes that are split among ranks."""
        return self.family.token_sizes

    @property
    def main_output(self) -> str:
        return next(iter(self.outputs))

    @property
    def gradients(self) -> dict[str, str]:
        """The name of each gradient, with that of its input."""
        return {f"d{name}": name for name, slot in self.inputs.items() if slot.differentiable}

    @property
    def positional(self) -> list[str]:
        """The tensors that a kernel takes by position."""
        return [name for name, slot in self.inputs.items() if not slot.keyword]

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
        """The number of elements of each input, and of each result."""
        extents = self.extents(case)

        def count(slot: Slot) -> int:
            return math.prod(extents.get(axis, 1) for axis in slot.axes)

        off = set(self.options) - set(case.active_options)
        present = [slot for name, slot in self.inputs.items() if (slot.comes_with or name) not in off]
        results = [*self.outputs.values(), *(slot for slot in present if slot.differentiable)]
        return [count(slot) for slot in (*present, self.slot(self.main_output))], [count(slot) for slot in results]

    def policy(self, case: Case) -> SizePolicy:
        """What the size of `case` changes. The reference of a huge case is that of one period."""
        return SizePolicy(self.family.work(case), 0 if case.period else sum(self.elements(case)[1]))

    def random_option(self, case: Case) -> str | None:
        """The option that makes a kernel draw random numbers on this case, if one does."""
        return self.randomness.option if self.randomness and case.options[self.randomness.option] else None

    def slot(self, name: str) -> Slot:
        """The slot of an input, an output, a gradient or an incoming gradient."""
        name = self.main_output if name == GRAD_OUT else self.gradients.get(name, name)
        name = name.removeprefix(incoming_gradient(""))
        return self.inputs.get(name) or self.outputs[name]


def option_traits(family: Family) -> list[Trait]:
    """A trait for each option: that it is on."""

    def trait(name: str) -> Trait:
        option = family.options[name]
        off = False if option.on is True and not option.tensor else None
        title = f"another {name}" if option.default else name
        return Trait(title, lambda c: c.options[name] != option.off(c.sizes), ("options", f'"{name}": [{off}]'))

    return [trait(name) for name in family.options]


def _words_for(axis: str) -> tuple[str, str]:
    if axis.endswith("ies"):
        return f"{axis.removesuffix('ies')}y", axis
    return (axis.removesuffix("s"), axis) if axis.endswith("s") else (f"{axis} index", f"{axis} indices")

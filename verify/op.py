"""All that the harness knows of an operator."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from hypothesis import strategies as st
from torch import Tensor

from ..fixtures import Case, Space
from ..refs import Estimate
from .compare import Mismatch, compare_values

if TYPE_CHECKING:
    from .declaration import Declaration
    from .trial import Trial

Tensors = dict[str, Tensor]
GRAD_OUT = "grad_out"


@dataclass(frozen=True)
class Slot:
    """An input or an output. Each axis is named after the size that it has; an input may broadcast along it."""

    axes: tuple[str, ...]
    differentiable: bool = False
    keyword: bool = False  # an option, not a positional tensor
    replicated: bool = False  # every rank gets all of it
    offsets_of: str | None = None  # it holds the document offsets of this size
    follows_layout: bool = False
    float32: bool = False  # whatever the case's dtype
    logarithm: bool = False  # an output in the base that `lse_base` declares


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
    layouts: Mapping[str, tuple[int, ...] | None]  # permutations of the axes; the first is the default
    axis_words: Mapping[str, tuple[str, str]]  # how to speak of one entry of an axis, and of several
    token_axes: Sequence[str]  # split among ranks
    independent_axes: Sequence[Sequence[str]]  # sets of axes whose matching entries do not affect the others

    named: Callable[[Space], list[Case]]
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
    conventions: Sequence[str]  # keywords of a declaration
    compare: Callable[[str, Tensor, Estimate], Mismatch | None] = compare_values
    mix_ups: Callable[["Declaration", Case, Tensors], Iterator[MixUp]]
    probe: Callable[["Trial", Mismatch], tuple[str, str] | None] | None = None  # a cause and a declaration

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

    def slot(self, name: str) -> Slot:
        """Of an input, an output, a gradient or the incoming gradient."""
        name = self.main_output if name == GRAD_OUT else self.gradients.get(name, name)
        return self.inputs.get(name) or self.outputs[name]


def _registered(name: str) -> Op:
    from .ops import OPS

    return OPS[name]

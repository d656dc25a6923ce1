"""Conventions: points on which correct kernels of one op differ, so that a declaration must say which it follows."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ...fixtures.options import is_number
from ...refs import Estimate
from ..errors import UsageError, unknown
from .slot import Slot

Extents = Mapping[str, int]


@dataclass(frozen=True)
class Encoding:
    """Translates tensors between the reference's form and a kernel's. Each function gets the declared value first."""

    encode_input: Callable[[Any, Slot, Tensor, Extents], Tensor] = lambda value, slot, x, extents: x
    decode_input: Callable[[Any, Slot, Tensor, Extents], Tensor] = lambda value, slot, x, extents: x
    decode_result: Callable[[Any, Slot, Tensor], Tensor] = lambda value, slot, x: x


@dataclass(frozen=True)
class InputClass:
    """Inputs that a kernel is spared when it declares the convention False."""

    name: str
    occurs_in: Callable[[Mapping[str, Estimate]], bool]  # told from the reference's results


@dataclass(frozen=True)
class Convention:
    """A keyword of `kernel` that belongs to an op."""

    name: str
    choices: Sequence[Any]  # the first is the default
    in_reference: bool = False  # the reference takes it as a keyword
    in_space: bool = False  # it is a field of `Space`, since it changes the cases or their inputs
    encoding: Encoding | None = None
    permits: InputClass | None = None
    least: float | None = None  # if set, any number from this one up is a choice too

    @property
    def default(self) -> Any:
        return self.choices[0]

    def checked(self, value: Any) -> Any:
        """The choice that `value` stands for: 2 may be written for "2". Raises `UsageError` if there is none."""
        for choice in self.choices:
            if value == choice or str(value) == choice:
                return choice
        if self.least is not None:
            if is_number(value) and value >= self.least:
                return float(value)
            raise UsageError(f"{self.name}={value!r} must be a number of at least {self.least:g}")
        raise unknown(self.name, value, map(str, self.choices))

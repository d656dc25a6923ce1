"""The description of one input or output of an op."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...fixtures import Case

Tensors = dict[str, Tensor]
GRAD_OUT = "grad_out"


def incoming_gradient(output: str) -> str:
    """The name of the gradient that an output after the first receives."""
    return f"{GRAD_OUT}_{output}"


@dataclass(frozen=True)
class Slot:
    """An input or an output. Each axis is named after the size that it has."""

    axes: tuple[str, ...]
    differentiable: bool = False  # of an output after the first: the reference takes an `incoming_gradient` for it
    keyword: bool = False  # an option or an option's companion, not a positional tensor
    replicated: bool = False  # every rank gets all of it; the ranks' results are summed
    offsets_of: str | None = None  # it holds the document offsets of this size
    lengths_of: str | None = None  # it holds each document's length along this size
    positions_in: str | None = None  # it holds positions along this size, and -1 for none
    comes_with: str | None = None  # the option that makes no sense without it
    filler: int | None = None  # what its padding holds, instead of random values
    follows_layout: bool = False
    broadcasts: bool = False  # an input that may have length 1 along any axis
    scaled_by: str | None = None  # of an input that may be stored in 8 bits: the input that holds its scales
    has_unused: bool = False  # an input of which a call uses only a part, as of a cache
    may_be_part_of: str | None = None  # the input of which a kernel may take it to be a view
    float32: bool = False  # whatever the case's dtype
    logarithm: bool = False  # an output that is a logarithm, so that zero is an ordinary value of it
    dtypes: Callable[[Case], Sequence[torch.dtype]] | None = None  # of an output that is neither of those
    discrete: bool = False  # an output that only the op's `judge` can read, such as a set or quantised values
    required: bool = False  # an output after the first that may not be left out
    hint: str = ""  # for an output of another shape or dtype: the declaration that may be missing

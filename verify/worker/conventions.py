"""The one place where tensors and arguments are translated between the reference's conventions and a kernel's."""

from typing import Any

from torch import Tensor

from ...fixtures import Case
from ..spec.convention import Extents
from ..spec.declaration import Declaration
from ..spec.signature import DISTRIBUTED
from ..spec.slot import Tensors


def to_kernel(declaration: Declaration, name: str, x: Tensor) -> Tensor:
    """A view of `x` in the kernel's layout."""
    order = declaration.op.layouts[declaration.layout]
    return x.permute(order) if order and name not in DISTRIBUTED and declaration.op.slot(name).follows_layout else x


def from_kernel(declaration: Declaration, name: str, x: Tensor) -> Tensor:
    """`x` in the reference's layout and, if it is a result, in its conventions."""
    order, slot = declaration.op.layouts[declaration.layout], declaration.op.slot(name)
    x = x.detach()
    if order and slot.follows_layout:
        x = x.permute([order.index(axis) for axis in range(len(order))])
    for convention, value in declaration.followed():
        x = convention.encoding.decode_result(value, slot, x) if convention.encoding else x
    return x


def encoded(declaration: Declaration, name: str, x: Tensor, extents: Extents) -> Tensor:
    """An input with the values that the kernel's conventions ask for."""
    slot = declaration.op.inputs.get(name)
    for convention, value in declaration.followed():
        x = convention.encoding.encode_input(value, slot, x, extents) if slot and convention.encoding else x
    return x


def arguments(declaration: Declaration, case: Case, tensors: Tensors) -> tuple[list[Tensor], dict[str, Any]]:
    """The positional tensors, and every keyword that the op has for this case."""
    op, named = declaration.op, declaration.parameters.named
    keywords: dict[str, Any] = {name: case.sizes[size] for name, size in op.size_keywords.items()}
    for name in (*op.options, *(name for name, slot in op.inputs.items() if slot.keyword)):
        value = tensors.get(name) if name in op.inputs else case.options[name]
        keywords[name] = named.get(name) if value is None else value
    keywords |= {name: tensors[name] for name in DISTRIBUTED if name in tensors}
    return [tensors[name] for name in op.positional], keywords

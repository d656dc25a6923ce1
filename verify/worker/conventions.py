"""The kernel's edge: the one place where its conventions are translated and its return values are vetted."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...fixtures import Case
from ..errors import BrokenContract
from ..spec.declaration import Declaration
from ..spec.op import Tensors


def to_kernel(declaration: Declaration, name: str, x: Tensor) -> Tensor:
    order = declaration.op.layouts[declaration.layout]
    return x.permute(order) if order and name != "seqlens" and declaration.op.slot(name).follows_layout else x


def from_kernel(declaration: Declaration, name: str, x: Tensor) -> Tensor:
    """In the reference's layout and base."""
    order, slot = declaration.op.layouts[declaration.layout], declaration.op.slot(name)
    x = x.detach()
    if order and slot.follows_layout:
        x = x.permute([order.index(axis) for axis in range(len(order))])
    return x.double() * math.log(2) if slot.logarithm and declaration.lse_base == "2" else x


def with_sentinel(declaration: Declaration, name: str, x: Tensor, extents: Mapping[str, int]) -> Tensor:
    """Empty slots hold the declared `empty_index`."""
    size = declaration.op.inputs[name].positions_in if name in declaration.op.inputs else None
    return x.masked_fill(x < 0, extents[size]) if size and declaration.empty_index != -1 else x


def arguments(declaration: Declaration, case: Case, tensors: Tensors) -> tuple[list[Tensor], dict[str, Any]]:
    """The positional tensors, and every keyword that the op has for this case."""
    op, named = declaration.op, declaration.parameters.named
    keywords: dict[str, Any] = {name: case.sizes[size] for name, size in op.size_keywords.items()}
    for name in (*op.options, *(name for name, slot in op.inputs.items() if slot.keyword)):
        value = tensors.get(name) if name in op.inputs else case.options[name]
        keywords[name] = named.get(name) if value is None else value
    if "seqlens" in tensors:
        keywords["seqlens"] = tensors["seqlens"]
    return [tensors[name] for name, slot in op.inputs.items() if not slot.keyword], keywords


def outputs_of(declaration: Declaration, case: Case, returned: Any, tensors: Tensors) -> Tensors:
    """What the forward returned, by name and still in the kernel's conventions."""
    op, names = declaration.op, list(declaration.op.outputs)
    forms = f"{names[0]}, a tuple ({', '.join(names)}) or a dict with those keys"
    if isinstance(returned, Mapping):
        outputs = {name: x for name, x in returned.items() if not str(name).startswith("_")}
        if strangers := [name for name in outputs if name not in names]:
            raise BrokenContract(
                f"the kernel returned the key {strangers[0]!r}; {op.name} returns {forms}. Start other keys with _"
            )
    elif isinstance(returned, tuple | list):
        if len(returned) > len(names):
            raise BrokenContract(f"the kernel returned {len(returned)} values; {op.name} returns {forms}")
        outputs = dict(zip(names, returned))
    else:
        outputs = {names[0]: returned}
    for name in names:
        if outputs.get(name) is None and (name == names[0] or op.outputs[name].required):
            raise BrokenContract(f"the kernel returned no {name}; {op.name} returns {forms}", name)

    first = next(iter(op.inputs))  # it has this rank's share of the tokens
    main = tensors[first]
    sizes = op.extents(case)
    if (padding := declaration.padding) and not case.documents:  # a second token axis is whole, and padded
        sizes |= {size: padding.lengths([sizes[size]], case.ranks)[0] for size in op.token_axes}
    sizes |= dict(zip(op.slot(first).axes, from_kernel(declaration, first, main).shape))
    for name, x in list(outputs.items()):
        if x is None:
            del outputs[name]
            continue
        slot = op.slot(name)
        like = to_kernel(declaration, name, torch.empty([sizes[axis] for axis in slot.axes], device="meta"))
        dtypes = slot.dtypes(case) if slot.dtypes else [torch.float32 if slot.float32 else main.dtype]
        _vet(declaration, name, x, like.shape, dtypes, main.device)
    return outputs


def gradients_of(declaration: Declaration, returned: Any, wanted: Tensors) -> Tensors:
    """What a raw backward returned for the `wanted` inputs."""
    if not isinstance(returned, Mapping):
        keys = ", ".join(f'"d{name}"' for name in wanted)
        raise BrokenContract(f"backward returned a {type(returned).__name__}; it must return a dict with {keys}")
    for name, x in wanted.items():
        if returned.get(f"d{name}") is None:
            raise BrokenContract(f"d{name} is missing from what backward returned: {list(returned)}", f"d{name}")
        _vet(declaration, f"d{name}", returned[f"d{name}"], x.shape, [x.dtype, torch.float32], x.device)
    return {f"d{name}": returned[f"d{name}"] for name in wanted}


def _vet(
    declaration: Declaration, name: str, x: Any, shape: torch.Size, dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if not isinstance(x, Tensor):
        raise BrokenContract(f"{name} is a {type(x).__name__}, not a tensor", name)
    if x.shape != shape:
        slot, order = declaration.op.slot(name), declaration.op.layouts[declaration.layout]
        axes = [slot.axes[axis] for axis in order] if order and slot.follows_layout else slot.axes
        hint = ""
        if sorted(x.shape) == sorted(shape):
            hint = f"; its axes are in another order, and the declared layout is {declaration.layout!r}"
            hint = hint if slot.follows_layout else "; its axes are in another order"
        elif declaration.partition and x.numel() > shape.numel():
            hint = "; each rank returns only its own share of the tokens"
        raise BrokenContract(
            f"{name} has shape {list(x.shape)}, expected {list(shape)} = [{', '.join(axes)}]{hint}", name
        )
    if x.dtype not in dtypes:
        raise BrokenContract(
            f"{name} has dtype {x.dtype}, expected {' or '.join(map(str, dict.fromkeys(dtypes)))}", name
        )
    if x.device != device:
        raise BrokenContract(f"{name} is on {x.device}, but the inputs are on {device}", name)

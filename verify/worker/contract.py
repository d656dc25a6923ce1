"""Checks that a kernel returns what its op asks for: the names, shapes, dtypes and device of the results."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...fixtures import Case
from ..errors import BrokenContract
from ..spec.declaration import Declaration
from ..spec.slot import Tensors
from .conventions import from_kernel, to_kernel


def outputs_of(declaration: Declaration, case: Case, returned: Any, tensors: Tensors) -> Tensors:
    """What the forward returned, by name and still in the kernel's conventions."""
    op, names = declaration.op, list(declaration.op.outputs)
    forms = f"{names[0]}, a tuple ({', '.join(names)}) or a dict with those keys"
    if isinstance(returned, Mapping):
        outputs = {name: x for name, x in returned.items() if not str(name).startswith("_")}
        if unknown := [name for name in outputs if name not in names]:
            raise BrokenContract(
                "keys",
                f"the kernel returned the key {unknown[0]!r}; {op.name} returns {forms}. Start other keys with _",
            )
    elif isinstance(returned, tuple | list):
        if len(returned) > len(names):
            raise BrokenContract("count", f"the kernel returned {len(returned)} values; {op.name} returns {forms}")
        outputs = dict(zip(names, returned))
    else:
        outputs = {names[0]: returned}
    for name in names:
        if outputs.get(name) is None and (name == names[0] or op.outputs[name].required):
            raise BrokenContract("missing", f"the kernel returned no {name}; {op.name} returns {forms}", name)

    sizes = op.extents(case)
    if (padding := declaration.padding) and not case.documents:  # a second token axis is whole, and padded
        sizes |= {size: padding.lengths([sizes[size]], case.ranks)[0] for size in op.token_axes}
    first = next(name for name, slot in op.inputs.items() if not slot.replicated)  # it has this rank's share of tokens
    sizes |= dict(zip(op.slot(first).axes, from_kernel(declaration, first, tensors[first]).shape))
    for name, x in list(outputs.items()):
        if x is None:
            del outputs[name]
            continue
        slot = op.slot(name)
        like = to_kernel(declaration, name, torch.empty([sizes[axis] for axis in slot.axes], device="meta"))
        dtypes = slot.dtypes(case) if slot.dtypes else [torch.float32 if slot.float32 else case.torch_dtype]
        _check_tensor(declaration, name, x, like.shape, dtypes, tensors[first].device)
    return outputs


def gradients_of(declaration: Declaration, returned: Any, wanted: Tensors) -> Tensors:
    """What a raw backward returned for the `wanted` inputs."""
    if not isinstance(returned, Mapping):
        keys = ", ".join(f'"d{name}"' for name in wanted)
        raise BrokenContract(
            "gradients", f"backward returned a {type(returned).__name__}; it must return a dict with {keys}"
        )
    for name, x in wanted.items():
        if returned.get(f"d{name}") is None:
            raise BrokenContract(
                "missing", f"d{name} is missing from what backward returned: {list(returned)}", f"d{name}"
            )
        _check_tensor(declaration, f"d{name}", returned[f"d{name}"], x.shape, [x.dtype, torch.float32], x.device)
    return {f"d{name}": returned[f"d{name}"] for name in wanted}


def _check_tensor(
    declaration: Declaration, name: str, x: Any, shape: torch.Size, dtypes: Sequence[torch.dtype], device: torch.device
) -> None:
    if not isinstance(x, Tensor):
        raise BrokenContract("type", f"{name} is a {type(x).__name__}, not a tensor", name)
    slot = declaration.op.slot(name)
    hint = slot.hint and f"; {slot.hint}"
    if x.shape != shape:
        order = declaration.op.layouts[declaration.layout]
        axes = [slot.axes[axis] for axis in order] if order and slot.follows_layout else slot.axes
        if sorted(x.shape) == sorted(shape):
            hint = f"; its axes are in another order, and the declared layout is {declaration.layout!r}"
            hint = hint if slot.follows_layout else "; its axes are in another order"
        elif declaration.partition and x.numel() > shape.numel():
            hint = "; each rank returns only its own share of the tokens"
        raise BrokenContract(
            "shape", f"{name} has shape {list(x.shape)}, expected {list(shape)} = [{', '.join(axes)}]{hint}", name
        )
    if x.dtype not in dtypes:
        expected = " or ".join(map(str, dict.fromkeys(dtypes)))
        raise BrokenContract("dtype", f"{name} has dtype {x.dtype}, expected {expected}{hint}", name)
    if x.device != device:
        raise BrokenContract("device", f"{name} is on {x.device}, but the inputs are on {device}", name)

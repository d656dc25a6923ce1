"""Checking the declaration's `tensors`, which says for single inputs what a kernel takes."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import torch

from ...fixtures import Space
from ...fixtures.case import DTYPES, EIGHT_BITS, dtype_name
from ...fixtures.recipe import Recipe
from ...fixtures.space import TensorLimits
from ..errors import UsageError
from .keywords import listed, one_of, some_of, table
from .op import Op
from .slot import GRAD_OUT

_KEYS = ("dtypes", "contiguous", "axes", "grad", "without", "unused", "view_of")
_FOLLOWS_THE_CASE = torch.float16  # in `usual_dtypes`


def usual_dtypes(op: Op) -> dict[str, torch.dtype]:
    """The dtype of each input in a small case, of float16 where the op has that: the record does not say."""
    family = op.family
    space = family.narrowed(Space(dtypes=["float16", *(family.dtypes or ())], options=dict.fromkeys(family.options)))
    cases = (family.fit(space, Recipe(options=chosen, turn=0), 0) for chosen in family.option_sets(space))
    return {name: x.dtype for case in cases if case for name, x in family.build(case, space).items()}


def checked(op: Op, declared: Any) -> dict[str, TensorLimits]:
    """The limits of each input that is named. Raises `UsageError` for one that the op does not have."""
    names = [*op.inputs, *([GRAD_OUT] if op.gradients else [])]
    return {
        one_of(f"input of {op.name} in tensors:", name, names): _limits(op, name, table(f"tensors[{name!r}]", entry))
        for name, entry in table("tensors", declared).items()
    }


def _limits(op: Op, name: str, entry: Mapping[str, Any]) -> TensorLimits:
    slot, kinds, where = op.slot(name), op.family.index_kinds.get(name, ()), f"tensors[{name!r}]"
    applies = {
        "dtypes": name != GRAD_OUT,
        "axes": slot.broadcasts,
        "grad": name != GRAD_OUT and (slot.differentiable or entry.get("grad") is False),
        "without": bool(kinds),
        "unused": slot.has_unused,
        "view_of": bool(slot.may_be_part_of),
    }
    for key in entry:
        if not applies.get(one_of(f"key in {where}:", key, _KEYS), True):
            keys = ", ".join(x for x in _KEYS if applies.get(x, True))
            raise UsageError(f"{where} has {key!r}, which means nothing for {name} of {op.name}; it may have {keys}")
    return TensorLimits(
        dtypes=_dtypes(op, name, entry["dtypes"]) if "dtypes" in entry else (),
        contiguous=one_of(f"contiguous in {where}:", entry.get("contiguous"), (None, False, True, "last")),
        axes=[_axes(op, name, x) for x in listed(f"{where}['axes']", entry["axes"])] if "axes" in entry else (),
        grad=one_of(f"grad in {where}:", entry.get("grad", True), (True, False)),
        without=some_of(f"kind of {name}", entry.get("without"), kinds),
        unused=one_of(f"unused in {where}:", entry.get("unused", "nan"), ("nan", "finite")),
        view_of=one_of(f"view_of in {where}:", entry.get("view_of"), (None, slot.may_be_part_of)),
    )


def _dtypes(op: Op, name: str, declared: Any) -> list[str]:
    usual = usual_dtypes(op).get(name, torch.float32)
    known = DTYPES if usual.is_floating_point else ("bool",) if usual == torch.bool else ("int32", "int64")
    names = [dtype_name(dtype) for dtype in listed(f"tensors[{name!r}]['dtypes']", declared)]
    if (narrow := set(names) & set(EIGHT_BITS)) and usual.is_floating_point and not op.slot(name).scaled_by:
        remedy = "If the kernel narrows it, declare `quantises`" if op.quantisable else f"It may be {', '.join(known)}"
        raise UsageError(f"{name} of {op.name} cannot be stored as {min(narrow)}. {remedy}")
    known = (*known, *(EIGHT_BITS if op.slot(name).scaled_by else ()))
    return [x for x in dict.fromkeys(one_of(f"dtype of {name}:", x, known) for x in names) if x != "bool"]


def _axes(op: Op, name: str, text: Any) -> str:
    """An axis goes by the first letter of any word of its name. The result has that of the first."""
    axes = op.slot(name).axes
    fits = isinstance(text, str) and len(text) == len(axes)
    if not fits or not all(x in ("1", *(word[0] for word in axis.split("_"))) for x, axis in zip(text, axes)):
        whole = "".join(axis[0] for axis in axes)
        raise UsageError(
            f"tensors[{name!r}]['axes'] holds {text!r}; {name} is [{', '.join(axes)}], so write {whole!r} with 1 in "
            "place of each axis along which it broadcasts"
        )
    return "".join(x if x == "1" else axis[0] for x, axis in zip(text, axes))


def split_off_main_dtypes(
    op: Op, limits: dict[str, TensorLimits], dtypes: list[str]
) -> tuple[dict[str, TensorLimits], list[str]]:
    """The dtype of the first floating-point input is the case's, so its limit narrows the kernel's `dtypes`."""
    if not any(x.dtypes for x in limits.values()):
        return limits, dtypes
    usual = usual_dtypes(op)
    main = next((name for name in op.inputs if usual.get(name) == _FOLLOWS_THE_CASE), next(iter(op.inputs)))
    if main not in limits or not (own := limits[main].dtypes):
        return limits, dtypes
    if not (both := [dtype for dtype in dtypes if dtype in own]):
        raise UsageError(f"dtypes={dtypes} are those of {main}, but tensors gives it {list(own)}; keep one of the two")
    return limits | {main: dataclasses.replace(limits[main], dtypes=())}, both


def settled(op: Op, limits: dict[str, TensorLimits], named: Collection[str]) -> dict[str, TensorLimits]:
    """Adds what follows from the kernel's `named` parameters and from the other inputs, and refuses contradictions."""
    limits = dict(limits)
    for name, slot in op.inputs.items():
        if slot.keyword and name in limits and name not in named:
            raise UsageError(f"tensors names {name}, but the kernel has no parameter {name}; add it, or drop the entry")
        own, whole = limits.get(name, TensorLimits()), limits.get(slot.may_be_part_of or "")
        if own.view_of and (own.dtypes or own.contiguous is not None or own.unused != "nan"):
            raise UsageError(f"{name} is a view of {own.view_of}, so declare dtypes, contiguous and unused for that")
        if whole and whole.dtypes and not own.dtypes and not own.view_of:
            limits[name] = own = dataclasses.replace(own, dtypes=whole.dtypes)
        if slot.scaled_by and slot.scaled_by not in named and name in limits and not own.view_of:
            if "int8" in own.dtypes:
                raise UsageError(
                    f"{name} may be int8, so the kernel must take its scale; add a parameter {slot.scaled_by}"
                )
            limits[name] = dataclasses.replace(own, scaled=False)
    return limits

"""Checking the arguments of `define_op`. Each function raises `UsageError`, with the argument and the remedy."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.case import dtype_name
from ...fixtures.defined.axes import names_in
from ...fixtures.defined.family import Domain, sizes_of
from ...fixtures.defined.inputs import Input, axes_of, dtype_of, shape_of
from ...fixtures.options import is_number
from ..errors import UsageError, unknown
from ..spec import keywords
from ..spec.signature import DISTRIBUTED
from ..spec.slot import GRAD_OUT

Axes = dict[str, tuple[str, ...]]

_HARNESS_KEYWORDS = (GRAD_OUT, "rounds", "ranks", "empty", *DISTRIBUTED)
_CASE_FIELDS = tuple(field.name for field in dataclasses.fields(Case))
_ROLES = ("index_of", "offsets_of", "positions_of")


class Definition(NamedTuple):
    inputs: Mapping[str, Input]
    outputs: Axes
    options: Mapping[str, Sequence[Any]]
    domain: Domain
    optional: Sequence[str] = ()  # inputs that are options too


def checked(inputs: Any, outputs: Any, options: Any, sizes: Any, where: Any, split: Any, causal: Any) -> Definition:
    """The keywords of `define_op`, normalised."""
    given, values = _inputs(inputs), _option_values(options)
    names = sizes_of(given)
    output_axes = _outputs(outputs, names)
    _check_names(given, output_axes, values, names)
    _check_split(split, names, given, output_axes)
    limits = {x: keywords.size_values("the op", names, x, each) for x, each in keywords.table("sizes", sizes).items()}
    return Definition(given, output_axes, values, Domain(limits, keywords.guarded("where", where), split, bool(causal)))


def _outputs(table: Any, sizes: Sequence[str]) -> Axes:
    """The axes of each output."""
    found = {name: _axes(f"outputs[{name!r}]", text) for name, text in _table("outputs", table).items()}
    for name, axes in found.items():
        if strangers := [size for axis in axes for size in names_in(axis) if size not in sizes]:
            raise UsageError(f"outputs[{name!r}] must use the inputs' axes: {unknown('axis', strangers[0], sizes)}")
    return found


def _inputs(table: Any) -> dict[str, Input]:
    """An `Input` for each input, whose `grad` says whether it has a gradient."""
    found = {name: x if isinstance(x, Input) else Input(x) for name, x in _table("inputs", table).items()}
    sizes = [
        size for name, x in found.items() for axis in _axes(f"inputs[{name!r}]", x.axes) for size in names_in(axis)
    ]
    found = {name: _input(f"inputs[{name!r}]", given, list(dict.fromkeys(sizes))) for name, given in found.items()}
    packed = {(given.offsets_of, given.axes.strip()) for given in found.values() if given.offsets_of}
    if len(packed) > 1:
        raise UsageError("inputs holds the offsets of more than one set of documents; an op has at most one")
    for _, axes in packed:
        if "batch" in sizes and names_in(axes) != ["batch"]:
            raise UsageError(f"with the offsets {axes!r}, an axis named batch is ambiguous; give it another name")
    return found


def _input(what: str, given: Input, sizes: Sequence[str]) -> Input:
    roles = {role: getattr(given, role) for role in _ROLES if getattr(given, role) is not None}
    if len(roles) > 1 or (given.values is not None and (roles.keys() - {"index_of"} or not callable(given.values))):
        raise UsageError(f"{what} takes one of {', '.join(_ROLES)} and values, a function of (case, generator)")
    for role, size in roles.items():
        known = axes_of(given) if role == "positions_of" else sizes
        if size not in known and not (role == "index_of" and str(size).isdigit() and int(size)):
            raise UsageError(f"{what} has {role}={size!r}: {unknown('axis', size, known)}")
    if given.offsets_of and not (given.axes.strip().endswith("+1") and given.axes.strip()[:-2].isidentifier()):
        raise UsageError(f'{what} holds offsets, so its one axis must be the documents and one more: "documents+1"')
    if given.dtype is not None and not isinstance(getattr(torch, dtype_name(given.dtype), None), torch.dtype):
        raise UsageError(f"{what} has dtype={given.dtype!r}; it must be a torch dtype or its name")
    given = dataclasses.replace(given, dtype=given.dtype and getattr(torch, dtype_name(given.dtype)))
    dtype = dtype_of(given, torch.float32)
    if not (dtype.is_floating_point or dtype == torch.bool or roles or given.values):
        raise UsageError(f"{what} is {dtype}, so say what it holds, with {', '.join(_ROLES)} or values")
    values = given.values and _checked_values(what, given, given.values)
    return dataclasses.replace(given, grad=bool(given.grad) and dtype.is_floating_point and not roles, values=values)


def _checked_values(what: str, given: Input, values: Callable[..., Any]) -> Callable[[Case, torch.Generator], Tensor]:
    def checked(case: Case, generator: torch.Generator) -> Tensor:
        try:
            x = values(case, generator)
        except Exception as error:
            raise UsageError(f"the values of {what} raised {type(error).__name__}: {error} (on {case})") from error
        if not isinstance(x, Tensor) or list(x.shape) != shape_of(given, case):
            made = list(x.shape) if isinstance(x, Tensor) else type(x).__name__
            raise UsageError(f"the values of {what} must be a tensor of shape {shape_of(given, case)}, not {made}")
        if dtype_of(given, torch.float32).is_floating_point and not x.is_floating_point():
            raise UsageError(f"the values of {what} are {x.dtype}; say so, as in Input(..., dtype={x.dtype})")
        return x.detach().cpu()

    return checked


def _table(keyword: str, table: Any) -> Mapping[str, Any]:
    if not isinstance(table, Mapping) or not table:
        raise UsageError(f'{keyword}={table!r} must give the axes of each tensor, as in {{"x": "tokens hidden"}}')
    return table


def _axes(what: str, text: Any) -> tuple[str, ...]:
    if not isinstance(text, str):
        raise UsageError(f'{what}={text!r} must be names of axes, as in "tokens hidden", or "" for a scalar')
    for axis in text.split():
        try:
            names_in(axis)
        except ValueError as error:
            raise UsageError(f"{what}={text!r}: {error}") from error
    return tuple(text.split())


def _option_values(options: Any) -> dict[str, list[Any]]:
    """The values of each option."""
    if options is not None and not isinstance(options, Mapping):
        raise UsageError(f'options={options!r} must list the values of each option, as in {{"eps": [1e-6, 1e-5]}}')
    table = {}
    for name, values in (options or {}).items():
        table[name] = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        if not table[name] or not all(x is None or isinstance(x, bool | str) or is_number(x) for x in table[name]):
            raise UsageError(f"options[{name!r}]={values!r} must be a list of finite numbers, strings, flags or None")
    return table


def _check_names(inputs: Iterable[str], outputs: Iterable[str], options: Iterable[str], sizes: Sequence[str]) -> None:
    """Refuses names that would collide as keywords of the reference, among its results or as attributes of a case."""
    for keyword, names, taken in (
        ("inputs", inputs, [*_HARNESS_KEYWORDS, *(f"d{name}" for name in inputs)]),
        ("inputs", sizes, ["ranks", *(name for name in _CASE_FIELDS if name != "documents")]),
        ("outputs", outputs, [*_HARNESS_KEYWORDS, *inputs, *(f"d{name}" for name in inputs)]),
        ("options", options, [*_HARNESS_KEYWORDS, *_CASE_FIELDS, *inputs, *sizes]),
    ):
        for name in names:
            if not isinstance(name, str) or not name.isidentifier():
                raise UsageError(f"{keyword} has the key {name!r}; it must be a Python name")
            if name in taken or name.startswith(GRAD_OUT):
                raise UsageError(f"{keyword} uses the name {name!r}, which is taken. Avoid these: {', '.join(taken)}")


def _check_split(split: str | None, sizes: Sequence[str], inputs: Mapping[str, Input], outputs: Axes) -> None:
    """Refuses a split under which a rank's share of some tensor would have no meaning."""
    if split is None:
        return
    if split not in sizes:
        raise unknown("axis for split", split, sizes)
    for name, axes in ({name: axes_of(given) for name, given in inputs.items()} | outputs).items():
        if [axis for axis in axes if split in names_in(axis)] not in ([], [split]):
            raise UsageError(f"split={split!r} may be one whole axis of {name}, and part of no other; rename those")
    for name, given in inputs.items():
        if given.index_of == split or given.offsets_of not in (None, split):
            raise UsageError(
                f"with split={split!r}, {name} may hold the offsets of that axis alone, and no indices in it"
            )


def with_parameters(function: Callable[..., Any], parts: Definition) -> Definition:
    """Checks the function's parameters. The inputs that it takes by keyword alone are optional."""
    if not inspect.isfunction(function) or not function.__name__.isidentifier():
        raise UsageError(f"@define_op takes the op's name from a function made with def; got {function!r}")
    signature = inspect.signature(function)
    optional = [x.name for x in signature.parameters.values() if x.kind is x.KEYWORD_ONLY and x.name in parts.inputs]
    inputs, keywords = [name for name in parts.inputs if name not in optional], [*optional, *parts.options]
    try:
        signature.bind(*inputs, **dict.fromkeys(keywords))
        fits = list(signature.parameters)[: len(inputs)] == inputs
    except TypeError:
        fits = False
    if not fits:
        wanted = ", ".join([*inputs, "*", *keywords] if keywords else inputs)
        raise UsageError(
            f"the parameters of {function.__name__}{signature} do not match inputs and options; make them ({wanted})"
        )
    if next(iter(parts.inputs)) in optional:
        raise UsageError(f"{function.__name__} must take the first of inputs by position, so that it is always there")
    return parts._replace(optional=optional)

"""What a kernel's signature says that it supports."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import UsageError, unknown
from .look_alikes import meant_keyword
from .op import Op

DISTRIBUTED = ("group", "mesh", "seqlens", "shared_tokens")
_Parameter = inspect.Parameter


@dataclass(frozen=True)
class Parameters:
    named: Mapping[str, Any]  # the keywords that the harness passes, each with its value for "off"
    left_alone: Sequence[str]  # unknown ones that have defaults


def read_parameters(
    function: Callable[..., Any],
    op: Op,
    options: Mapping[str, Sequence[Any]],
    distributed: bool,
    context: Callable[..., Any] | None,
    setup: Callable[..., Any] | None,
    params: Collection[str],
) -> Parameters:
    """Sorts the parameters of a kernel, and raises `UsageError` if they do not fit its op or its declaration."""
    title = getattr(function, "__name__", repr(function))
    try:
        parameters = list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError) as error:
        raise UsageError(f"cannot read the signature of {title} ({error}); wrap it in a plain function") from error
    known = [*op.keywords, *params, "empty", *DISTRIBUTED]
    tensors = op.positional
    leading = [p for p in parameters[: len(tensors)] if p.kind < _Parameter.VAR_POSITIONAL and p.name not in known]
    if len(leading) < len(tensors) and not any(p.kind is _Parameter.VAR_POSITIONAL for p in parameters):
        raise UsageError(f"{title} must take {len(tensors)} tensors by position for {op.name}: {', '.join(tensors)}")

    named, left_alone = {}, []
    for p in (p for p in parameters if p not in leading and p.kind is not _Parameter.VAR_POSITIONAL):
        if p.kind is _Parameter.VAR_KEYWORD:
            raise UsageError(
                f"{title} takes **{p.name}, which hides what it supports. Name its options: {', '.join(known)}"
            )
        if p.name in known and p.kind is not _Parameter.POSITIONAL_ONLY:
            named[p.name] = None if p.default is p.empty else p.default
        elif p.default is p.empty and (meant := meant_keyword(op, p.name)) and meant != p.name:
            raise UsageError(
                f"unknown parameter of {title} with no default, {p.name!r}. Did you mean {meant!r}? "
                f"Known: {', '.join(known)}"
            )
        elif p.default is p.empty:
            raise unknown(f"parameter of {title} with no default,", p.name, known)
        else:
            left_alone.append(p.name)

    for name, values in options.items():
        is_tensor = name in op.inputs
        if name not in named and (len(values) > 1 or (is_tensor and values[0])):
            raise UsageError(
                f"options gives {name} the values {values}, but {title} has no parameter {name} to take them"
            )
    of_setup = keywords_of(setup) if setup else set()
    if setup and (needed := _required(setup) - {"group", "mesh", *params}):
        raise UsageError(f"setup takes {', '.join(sorted(needed))}; it may only name group, mesh and the params")
    for name in (name for name in params if name not in named and name not in of_setup):
        raise UsageError(f"params has {name!r}, but {title} has no parameter {name} to take it")
    for name, slot in op.inputs.items():
        if slot.comes_with in named and name not in named and any(options.get(slot.comes_with or "", [True])):
            raise UsageError(f"{title} names {slot.comes_with}, so it must also name {name}, which comes with it")
    if distributed and not op.context_parallel:
        raise UsageError(f"a partition is declared, but {op.name} has no context-parallel form")
    of_context = keywords_of(context) if context else set()
    if isinstance(context, contextlib.AbstractContextManager):
        raise UsageError("context must be a function that returns a context manager, not the manager itself")
    if context and (needed := _required(context) - {"group", "mesh"}):
        raise UsageError(f"context takes {', '.join(sorted(needed))}; it may only name group or mesh")
    asked = [name for name in DISTRIBUTED if name in named or name in (of_context | of_setup) & {"group", "mesh"}]
    if distributed and not {"group", "mesh"} & {*asked}:
        raise UsageError(f"a partition is declared, but {title} names neither group nor mesh; add that parameter")
    if not distributed and asked:
        raise UsageError(f'{title} names {asked[0]}, so say how tokens are split among ranks, as in partition="zigzag"')
    return Parameters(named, left_alone)


def check_backward(backward: Callable[..., Any], op: Op, distributed: bool, params: Collection[str]) -> None:
    """Raises `UsageError` unless a declared backward can be called as the harness will call it."""
    tensors = op.positional
    offered = {*op.keywords, *params, "empty", *(DISTRIBUTED if distributed else ())}
    try:
        inspect.signature(backward).bind(None, None, *tensors, **dict.fromkeys(offered & keywords_of(backward)))
    except TypeError as error:
        call = f"(grad_out, outputs, {', '.join(tensors)}, **options)"
        raise UsageError(f"backward cannot be called as {call}: {error}") from error


def keywords_of(function: Callable[..., Any]) -> set[str]:
    """The names of its parameters, with "**" if it takes any keyword."""
    return {"**" if p.kind is _Parameter.VAR_KEYWORD else p.name for p in parameters_of(function)}


def _required(function: Callable[..., Any]) -> set[str]:
    variadic = (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)
    return {p.name for p in parameters_of(function) if p.default is p.empty and p.kind not in variadic}


def parameters_of(function: Callable[..., Any]) -> list[_Parameter]:
    """Its parameters, or none if its signature cannot be read."""
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:  # a built-in
        return []

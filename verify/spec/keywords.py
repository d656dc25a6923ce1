"""Checking the values of `kernel`'s keywords. Each function returns the normalised value, or raises `UsageError`."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from ...fixtures import Case
from ...fixtures.case import dtype_name, is_param
from ...refs.noise import quantised
from ..accelerator import kind_of
from ..errors import UsageError, unknown
from ..settings import DEVICES
from .declaration import Known
from .op import Op
from .registry import all_conventions
from .signature import DISTRIBUTED


def one_of(what: str, value: Any, choices: Iterable[Any]) -> Any:
    if value not in list(choices):
        raise unknown(what, value, map(str, choices))
    return value


def listed(keyword: str, values: Any) -> list[Any]:
    """A list that is not empty; a lone value stands for a list of one."""
    entries = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not entries:
        raise UsageError(f"{keyword} is empty, so no case could be drawn; list at least one value")
    return entries


def some_of(what: str, names: Any, choices: Iterable[str]) -> list[str]:
    return [one_of(what, name, choices) for name in (listed(what, names) if names else ())]


def table(keyword: str, entries: Any) -> Mapping[str, Any]:
    if entries is not None and not isinstance(entries, Mapping):
        raise UsageError(f"{keyword}={entries!r} must be a dict")
    return entries or {}


def device_type(device: Any) -> str:
    return str(one_of("device", kind_of(device), [*DEVICES, torch._C._get_privateuse1_backend_name()]))


def package(name: Any) -> str:
    if not isinstance(name, str) or not name.isidentifier():
        raise UsageError(f'requires holds {name!r}; it must list packages as they are imported, such as "flash_attn"')
    return name


def size_values(owner: str, known: Sequence[str], name: str, values: Any, least: int = 1) -> Sequence[int]:
    """The allowed values of one size, in rising order."""
    one_of(f"size of {owner}", name, known)
    if isinstance(values, range) and values and min(values[0], values[-1]) >= least and max(values[0], values[-1]):
        return values if values.step > 0 else values[::-1]
    sizes = listed(f"sizes[{name!r}]", values)
    if not all(type(n) is int and n >= least for n in sizes) or not any(sizes):
        raise UsageError(f"sizes[{name!r}]={values!r} must be a list or a range of positive integers")
    return sorted(set(sizes))


def sizes(op: Op, declared: Mapping[str, Any]) -> dict[str, Sequence[int]]:
    """The allowed values of each size. A document may be empty."""
    known = [*op.sizes, *op.document_sizes]
    allowed = {x: size_values(op.name, known, x, each, int(x not in op.document_sizes)) for x, each in declared.items()}
    for total, each in zip(op.token_axes, op.document_sizes):
        if total in allowed and each in allowed and allowed[total][-1] < allowed[each][0]:
            raise UsageError(
                f"{total} is the total of the documents' {each}, but sizes makes it smaller; raise or drop it"
            )
    return allowed


def params(op: Op, declared: Any) -> dict[str, list[Any]]:
    """The values of each of the kernel's own switches."""
    taken = [*op.keywords, *op.inputs, *op.sizes, "empty", *DISTRIBUTED, *(x.name for x in dataclasses.fields(Case))]
    switches = {name: listed(f"params[{name!r}]", values) for name, values in table("params", declared).items()}
    for name, values in switches.items():
        if name in taken:
            raise UsageError(f"params has {name!r}, which {op.name} has already; limit it in options or sizes instead")
        if not all(map(is_param, values)):
            raise UsageError(
                f"params[{name!r}]={values!r} must list numbers, strings, flags or None: failures are saved"
            )
    return switches


def quantises(op: Op, declared: Any) -> frozenset[str]:
    """The rounding terms for the operands that the kernel narrows."""
    if (entries := table("quantises", declared)) and not op.quantisable:
        raise UsageError(f"quantises is for the attention ops; {op.name} has only `rounds`")
    return frozenset(
        quantised.term(
            one_of("operand in quantises:", name, op.quantisable),
            one_of(f"dtype of {name} in quantises:", dtype_name(dtype), quantised.DTYPES),
        )
        for name, dtype in entries.items()
    )


def option_values(op: Op, name: str, values: Any) -> list[Any]:
    one_of(f"option of {op.name}", name, op.options)
    entries = [tuple(value) if isinstance(value, list) else value for value in listed(f"options[{name!r}]", values)]
    for value in entries:
        if wanted := op.family.option_problem(name, value):
            raise UsageError(f"options[{name!r}] holds {value!r}; it must be a list, each entry {wanted}")
    return entries


def combine(op: Op, declared: Any, partition: Any) -> dict[str, str]:
    """How the ranks' copies make the whole: of each replicated result, and of each gradient on shared tokens."""
    of_tokens = op.gradients if callable(partition) else ()  # only a function can give a token to every rank
    copied = [name for name in (*op.outputs, *op.gradients) if op.slot(name).replicated or name in of_tokens]
    by_result = declared if isinstance(declared, Mapping) else dict.fromkeys(copied, declared)
    for way in by_result.values() if by_result is declared else [declared]:
        one_of("way to combine", way, ("sum", "mean", "synced"))
    return dict.fromkeys(copied, "sum") | {one_of("replicated result", x, copied): by_result[x] for x in by_result}


def conventions(op: Op, declared: Mapping[str, Any], other_keywords: Sequence[str]) -> dict[str, Any]:
    """The value of each of the op's conventions. One of another op is checked too, and then has no effect."""
    own = {convention.name: convention for convention in op.conventions}
    everywhere = all_conventions() | own
    for name in (name for name in declared if name not in everywhere):
        raise unknown("keyword of @kernel", name, [*other_keywords, *own])
    values = {name: everywhere[name].checked(value) for name, value in declared.items()}
    return {name: values.get(name, convention.default) for name, convention in own.items()}


def function(keyword: str, value: Any) -> Any:
    if value is not None and not callable(value):
        raise UsageError(f"{keyword}={value!r} must be a function")
    return value


def guarded(keyword: str, value: Any) -> Any:
    """A function of one argument that raises only `UsageError`: its errors are no failures of the kernel."""
    if function(keyword, value) is None:
        return None

    def call(argument: Any) -> Any:
        try:
            return value(argument)
        except Exception as error:
            raise UsageError(
                f"the declaration's {keyword} raised {type(error).__name__}: {error} (on {argument})"
            ) from error

    return call


def refusals(declared: Any) -> list[tuple[type[Exception], str]]:
    """Each class of exception, with the text that its message must contain."""
    is_lone_pair = isinstance(declared, tuple) and len(declared) == 2 and isinstance(declared[1], str)
    entries = [declared] if is_lone_pair else listed("refuses", declared) if declared else []
    pairs = [entry if isinstance(entry, tuple | list) else (entry, "") for entry in entries]
    for entry, pair in zip(entries, pairs):
        kind, text = pair if len(pair) == 2 else (None, None)
        if not (isinstance(kind, type) and issubclass(kind, Exception) and isinstance(text, str)):
            raise UsageError(
                f"refuses holds {entry!r}; each entry must be a class of exception, or one with part of its message, "
                'as in (AssertionError, "must be divisible")'
            )
    return [(kind, text) for kind, text in pairs]


def reason(text: Any) -> str:
    if not isinstance(text, str) or not text.strip():
        raise UsageError(f"a skipped check or a known bug needs a reason in words; got {text!r}")
    return text


def known_bug(entry: Any, checks: Iterable[str]) -> Known:
    if not isinstance(entry, tuple | list) or len(entry) != 3 or not callable(entry[0]):
        raise UsageError(f'each entry of known must be (predicate, "check name", "reason"); got {entry!r}')
    return Known(guarded("known", entry[0]), one_of("check", entry[1], checks), reason(entry[2]))

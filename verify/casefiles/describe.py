"""From named values to a case of any op, and back. The names are those of the op's record."""

import contextlib
import functools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ...fixtures import Case, Space
from ...fixtures.case import INPUT_DTYPES, lengths_name
from ...fixtures.casefiles import cells
from ...fixtures.casefiles.fields import BadField, Description, Fields
from ..errors import UsageError, unknown
from ..ops.catalogue import OPS
from ..spec.op import Op

_ANY_OP = ("dtype", "values", "strides", "dtypes", "seed")
_PAIR = re.compile(r"([\w:]+)(?:\s*=\s*(\[[^\]]*\]|\([^)]*\)|\S*))?|\S")


def names_of(op: Op) -> list[str]:
    """The names of all that describes a case of the op."""
    lists = [lengths_name(size) for size in packed_sizes(op)]
    return list(dict.fromkeys([*op.sizes, *op.size_keywords, *lists, *op.options, *_ANY_OP]))


def packed_sizes(op: Op) -> list[str]:
    offsets = (slot.offsets_of or slot.lengths_of for slot in op.inputs.values())
    return list(dict.fromkeys(size for size in offsets if size and size in op.sizes))


def op_named(fields: Fields, name: str = "op", also: Iterable[str] = ()) -> Op:
    if found := [op for op in OPS.values() if cells.key(op.name) == cells.key(fields.text(name))]:
        return found[0]
    raise fields.problem(name, f"the ops are {', '.join([*OPS, *also])}")


def flag_fields(texts: Iterable[str], flag: str, known: Iterable[str]) -> Fields:
    """Reads words such as "bf16 q_len=4K window=(127, 0) causal q:sliced", which is how reports print a case."""
    values: dict[str, str] = {}
    for text in texts:
        for match in _PAIR.finditer(text):
            name, value = match.groups()
            if name is None:
                raise UsageError(f"{flag} {text!r} must be words such as q_len=4096 window=(127,0) causal")
            if value is None and ":" in name:
                table = "dtypes" if name.partition(":")[2] in INPUT_DTYPES else "strides"
                name, value = table, f"{values.get(table, '')} {name}"
            with contextlib.suppress(ValueError):
                name, value = ("dtype", cells.dtype(name)) if value is None else (name, value)
            values[name] = "true" if value is None else value
    known = list(known)
    for name in values:
        if cells.key(name) not in map(cells.key, known):
            raise unknown(f"name in {flag}:", name, known)
    return Fields({cells.key(x): text for x, text in values.items()}, {cells.key(x): f"{flag} {x}" for x in values})


def case_from(
    op: Op,
    fields: Fields,
    dtypes: Sequence[str] = Space().narrow_first,
    seed: int = 0,
    found: Description | None = None,
) -> Case:
    """The case that `fields` describe.

    What they leave out is off, or the op's usual size, or the first of `dtypes` that the op has.
    What was `found` in tensors comes before `fields`.
    """
    sizes = {size: fields.get(name, cells.whole) for name, size in op.size_keywords.items() if name in fields}
    sizes |= {size: fields.get(size, cells.whole) for size in op.sizes if size in fields}
    documents = {
        size: fields.get(lengths_name(size), cells.lengths) for size in packed_sizes(op) if lengths_name(size) in fields
    }
    if packed_sizes(op):
        fields.get("batch", cells.count)  # refuses more documents than a case can list
    options = {name: _option(op, fields, name) for name in op.options if name in fields}
    dtypes = [fields.get("dtype", cells.dtype)] if "dtype" in fields else dtypes
    if found:
        sizes, documents, dtypes = sizes | found.sizes, documents | found.documents, [found.dtype]
        options |= {name: options.get(name) or x if x else None for name, x in found.options.items()}
    extras = {
        "values": tuple(re.findall(r"\w+(?::[-.\de]+)?", fields.get("values", cells.word, ""))),
        "strides": fields.get("strides", functools.partial(_strides, op), {}),
        "dtypes": fields.get("dtypes", functools.partial(_dtypes, op), {}),
        "seed": fields.get("seed", cells.natural, seed),
    }
    problems = []
    for dtype in dtypes:
        try:
            return made(Description(op.name, dtype, sizes, options, documents), **extras)
        except BadField as problem:
            problems.append(problem)
    raise problems[-1]


def made(description: Description, **extras: Any) -> Case:
    """The described case, with `extras` such as its seed. Raises `BadField` if it is malformed."""
    family = OPS[description.op].family
    case = family.make(description.dtype, description.sizes, description.options, description.documents)
    if problem := family.malformed(case := case.replace(**extras)):
        raise BadField(f"it is no case of {description.op}: {problem}")
    return case


def _strides(op: Op, text: str) -> dict[str, str]:
    pairs = [entry.partition(":") for entry in re.findall(r"[\w:]+", cells.word(text))]
    if not all(kind and name in (*op.inputs, "grad_out") for name, _, kind in pairs):
        raise ValueError("it must pair inputs with kinds of strides, as in q:sliced grad_out:transposed")
    return {name: kind for name, _, kind in pairs}


def _dtypes(op: Op, text: str) -> dict[str, str]:
    pairs = [entry.partition(":") for entry in re.findall(r"[\w:]+", cells.word(text))]
    if not all(name in op.inputs and dtype in INPUT_DTYPES for name, _, dtype in pairs):
        raise ValueError("it must pair inputs with dtypes, as in k_cache:float8_e4m3fn")
    return {name: dtype for name, _, dtype in pairs}


def is_switch(op: Op, option: str) -> bool:
    """Whether the option is a flag, or stands for a tensor."""
    return op.family.option_problem(option, True) is None


def _option(op: Op, fields: Fields, name: str) -> Any:
    text = fields.text(name)
    on = cells.as_flag(text)
    if on is not None and is_switch(op, name):
        return switched_on(op.name, name) if on else None
    readings = cells.readings(text)
    if is_switch(op, name):  # a recipe, which only a whole case can vouch for
        example = _example(op.name, name)
        if problem := op.family.malformed(example.replace(**{name: readings[-1]})):
            recipe = example.options[name]
            hint = "" if recipe is True else f", or a recipe such as {json.dumps(recipe)} ({problem})"
            raise fields.problem(name, f"it must be TRUE or FALSE{hint}")
        return readings[-1]
    for value in readings:
        if not op.family.option_problem(name, value):
            return value
    if on is False:
        return None
    raise fields.problem(name, f"it must be {op.family.option_problem(name, readings[-1])}")


def switched_on(op_name: str, option: str) -> Any:
    """The value that switches an option on: True, or the plainest recipe of a tensor."""
    return _example(op_name, option).options[option]


@functools.cache
def _example(op_name: str, option: str) -> Case:
    return next(case for case in _directed(op_name) if option in case.active_options)


@functools.cache
def _directed(op_name: str) -> list[Case]:
    family = OPS[op_name].family
    return family.directed(family.narrowed(Space(options=dict.fromkeys(family.options))), "cpu")


def texts_of(case: Case) -> Mapping[str, str]:
    """A case as the texts that `case_from` reads back."""
    values = {
        **case.sizes,
        **{lengths_name(size): lens for size, lens in case.documents.items()},
        **case.active_options,
    }
    texts = {name: x if isinstance(x, str) else json.dumps(x) for name, x in values.items()}
    texts["values"] = "+".join(case.values)
    texts |= {name: " ".join(map(":".join, getattr(case, name).items())) for name in ("strides", "dtypes")}
    return {"op": case.op, "dtype": str(case.dtype), "seed": str(case.seed)} | {x: t for x, t in texts.items() if t}

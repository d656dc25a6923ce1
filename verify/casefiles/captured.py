"""Between safetensors and a case of any op: the sizes come from the shapes, all else from metadata or flags."""

import bisect
import functools
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.case import DTYPES, EIGHT_BITS, dtype_name
from ...fixtures.casefiles import cells
from ...fixtures.casefiles.fields import BadField, Description, Fields
from ...fixtures.casefiles.tensors import Group
from ...fixtures.defined.axes import sizes_from
from ...refs import ROUNDING_TERMS
from ...refs.noise import quantised
from ..errors import UsageError
from ..numerics.compare import same_bits
from ..numerics.oracle import Oracle
from ..numerics.precision import NONE
from ..ops.catalogue import OPS
from ..spec.convention import Convention
from ..spec.declaration import Declaration
from ..spec.discovery import Target
from ..spec.op import Op
from ..spec.registry import all_conventions
from ..spec.slot import GRAD_OUT, Slot, Tensors
from ..spec.tensors import usual_dtypes
from ..worker.conventions import from_kernel
from .describe import case_from, names_of, op_named, switched_on, texts_of
from .file_run import Form
from .stored import Stored, stand_in

_ANSWER = "expected_"
_PARTS = {"value": _ANSWER, "sigma": "sigma_", "or_infinite": "or_infinite_", "or_up_to": "or_up_to_"}


def _how_to_read() -> list[str]:
    """The keys that are keywords of a declaration."""
    return ["layout", *all_conventions(), "rounds", "quantises"]


def text_of(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, default=str)


def known_keys() -> list[str]:
    return list(dict.fromkeys(["op", *_how_to_read(), *(name for op in OPS.values() for name in names_of(op))]))


def to_group(name: str, oracle: Oracle) -> Group:
    declaration, tensors = oracle.declaration, dict(oracle.inputs)
    if not declaration.backward:
        tensors.pop(GRAD_OUT, None)
    for result, estimate in oracle.expected(NONE).items():
        tensors |= {
            prefix + result: x.cpu() for part, prefix in _PARTS.items() if (x := getattr(estimate, part)) is not None
        }
    # The tensors are the reference's, so no convention that would translate them applies.
    conventions = {
        x.name: text_of(x.default if x.encoding else value) for x, value in declaration.followed() if not x.permits
    }
    conventions["layout"] = next(iter(oracle.op.layouts))
    conventions["rounds"] = " ".join(sorted(declaration.rounds & ROUNDING_TERMS.keys()))
    if narrowed := quantised.declared(declaration.rounds):
        conventions["quantises"] = " ".join(map(":".join, narrowed.items()))
    return Group(name, tensors, {**texts_of(oracle.case), **conventions})


def to_stored(group: Group, overrides: Fields, targets: Sequence[Target]) -> Stored:
    """Raises `BadField`. Conventions that neither the file nor a flag states are those of the first of `targets`."""
    texts = {cells.key(name): text for name, text in group.metadata.items()}
    fields = Fields(texts, {cells.key(name): f"the metadata's {name}" for name in group.metadata}) | overrides
    op = _op(group, fields, targets)
    own = next((x.declaration for x in targets if x.declaration.op is op), stand_in(op).declaration)
    conventions = _conventions(op, fields, own)
    declaration = stand_in(op, **conventions).declaration
    tensors, answers, notes = _sorted_tensors(op, group.tensors)
    tensors = {name: _in_reference_layout(declaration, name, x) for name, x in tensors.items()}
    inputs = {name: x for name, x in tensors.items() if name in (*op.inputs, GRAD_OUT)}
    results = {name: x for name, x in tensors.items() if name not in inputs}
    _require_tensors(op, inputs, results)
    if notes and not (results or answers or targets):  # or a built-in kernel's pass would be taken for theirs
        wanted = ", ".join([*op.outputs, *op.gradients])
        raise BadField(f"it holds no result to judge; name those {wanted}, or give a TARGET. {notes[0]}")
    case = _case(op, fields, tensors)
    inputs = {name: _checked_input(declaration, case, name, x) for name, x in inputs.items()}
    for name, x in results.items():
        slot = op.slot(name)
        fits = (not slot.dtypes or x.dtype in slot.dtypes(case)) if slot.discrete else x.is_floating_point()
        if not fits:
            raise BadField(f"{name} cannot be {dtype_name(x.dtype)}")
    read = set(map(cells.key, ("op", "format", *_how_to_read(), *names_of(op))))
    if unread := [name for name in group.metadata if cells.key(name) not in read]:
        notes.append(f"Metadata that kernvet does not read: {', '.join(unread)}.")

    def forms(kernel: Declaration) -> Iterator[Form | str]:
        yield _in_its_dtypes(kernel, case, inputs)

    return Stored(group.name, case, inputs, forms, conventions, answers, results, notes)


def _in_its_dtypes(kernel: Declaration, case: Case, inputs: Tensors) -> Form | str:
    """Converts the inputs for which the kernel lists dtypes, where that loses nothing."""
    converted = {}
    for name, limits in kernel.tensors.items():
        if name in inputs and limits.dtypes:
            x, own = inputs[name], dtype_name(inputs[name].dtype)
            others = [] if own in EIGHT_BITS else [dtype for dtype in limits.dtypes if dtype not in EIGHT_BITS]
            exact = (dtype for dtype in others if same_bits(x.to(getattr(torch, dtype)).to(x.dtype), x))
            if not (dtype := own if own in limits.dtypes else next(exact, None)):
                return f"it takes {name} as {' or '.join(limits.dtypes)}, not as {own}"
            converted[name] = x.to(getattr(torch, dtype))
    dtypes = {name: dtype_name(x.dtype) for name, x in converted.items()}
    return Form(case.replace(dtypes={**case.dtypes, **dtypes}), (inputs | converted).copy)


def _op(group: Group, fields: Fields, targets: Sequence[Target]) -> Op:
    if "op" in fields:
        return op_named(fields)
    ops = {target.declaration.op.name: target.declaration.op for target in targets}
    if len(ops) == 1:
        return ops.popitem()[1]
    fitting = [op for op in (ops or OPS).values() if set(op.positional) <= set(group.tensors)]
    used = {op.name: group.tensors.keys() & op.inputs.keys() for op in fitting}
    fullest = [op for op in fitting if not any(used[op.name] < others for others in used.values())]
    if len(fullest) > 1:
        fullest = [op for op in fullest if _has_its_axes(op, group)] or fullest
    if len(fullest) == 1:
        return fullest[0]
    held = ", ".join(list(group.tensors)[:8])
    takes = "; ".join(f"{op.name} takes {', '.join(op.positional)}" for op in fullest or OPS.values())
    raise BadField(f"its tensors ({held}) do not tell the op; give --set op=NAME, or rename them: {takes}")


def _has_its_axes(op: Op, group: Group) -> bool:
    """Whether axes of one name have one length, and each tensor has the right number of them."""
    shapes = [(slot.axes, group.tensors[name].shape) for name, slot in op.inputs.items() if name in group.tensors]
    lengths = {pair for axes, shape in shapes for pair in zip(axes, shape)}
    return all(len(axes) == len(shape) for axes, shape in shapes) and len(lengths) == len(dict(lengths))


def _conventions(op: Op, fields: Fields, own: Declaration) -> dict[str, Any]:
    chosen: dict[str, Any] = {"layout": fields.choice("layout", *op.layouts) if "layout" in fields else own.layout}
    for convention in op.conventions:
        name, by_text = convention.name, {text_of(choice): choice for choice in convention.choices}
        if name not in fields:
            chosen[name] = own.conventions[name]
        elif isinstance(convention.default, bool):
            chosen[name] = fields.get(name, cells.flag)
        elif convention.least is not None:
            chosen[name] = fields.get(name, functools.partial(_number, convention))
        else:
            chosen[name] = by_text[fields.choice(name, *by_text)]
    chosen["rounds"] = fields.get("rounds", re.compile(r"\w+").findall, sorted(own.rounds & ROUNDING_TERMS.keys()))
    if not set(chosen["rounds"]) <= set(ROUNDING_TERMS):
        raise fields.problem("rounds", f"the terms are {', '.join(ROUNDING_TERMS)}")
    chosen["quantises"] = fields.get("quantises", functools.partial(_quantises, op), quantised.declared(own.rounds))
    return chosen


def _number(convention: Convention, text: str) -> Any:
    try:
        return convention.checked(None if text == text_of(None) else cells.readings(text)[0])
    except UsageError as error:
        raise ValueError(f"it must be a number of at least {convention.least:g}") from error


def _quantises(op: Op, text: str) -> dict[str, str]:
    """Reads "q:int8 k:int8", or the same as a dict."""
    words = re.findall(r"\w+", text.replace("torch.", ""))
    entries = dict(zip(words[::2], words[1::2]))
    if len(words) % 2 or entries.keys() - set(op.quantisable) or set(entries.values()) - set(quantised.DTYPES):
        operands = ", ".join(op.quantisable) or f"of which {op.name} has none"
        raise ValueError(
            f"it must pair operands ({operands}) with dtypes ({', '.join(quantised.DTYPES)}), as in q:int8"
        )
    return entries


def _sorted_tensors(op: Op, held: Tensors) -> tuple[Tensors, Tensors, list[str]]:
    """Inputs and a kernel's results, by kernvet's names; the file's answers; and notes."""
    names = {f"grad_{source}": name for name, source in op.gradients.items()}
    names |= dict.fromkeys((f"d{op.main_output}", f"grad_{op.main_output}", GRAD_OUT), GRAD_OUT) if op.gradients else {}
    names |= {name: name for name in (*op.inputs, *op.outputs, *op.gradients)}
    tensors = {names[name]: held[name] for name in names if name in held}
    answers = {name.removeprefix(_ANSWER): x for name, x in held.items() if name.startswith(_ANSWER)}
    unread = [name for name in held if name not in names and not name.startswith(tuple(_PARTS.values()))]
    order = [name for name in (*op.inputs, GRAD_OUT, *op.outputs, *op.gradients) if name in tensors]
    notes = [f"Tensors that {op.name} does not have, and that were not read: {', '.join(unread)}."] if unread else []
    return {name: tensors[name] for name in order}, answers, notes


def _require_tensors(op: Op, inputs: Tensors, results: Tensors) -> None:
    needed = dict.fromkeys(op.positional, op.name)
    for name in results:
        if name in op.gradients:
            needed |= dict.fromkeys((GRAD_OUT, op.gradients[name]), name)
        elif op.judge:  # it reads the outputs together
            needed |= {x: name for x, slot in op.outputs.items() if slot.required or x == op.main_output}
    for name, by in needed.items():
        if name not in inputs and name not in results:
            raise BadField(f"it has no tensor {name}, which {by} needs")


def _in_reference_layout(declaration: Declaration, name: str, x: Tensor) -> Tensor:
    slot = declaration.op.slot(name)
    x = x[(None,) * (len(slot.axes) - x.dim())] if slot.broadcasts else x
    if x.dim() != len(slot.axes):
        raise BadField(f"{name} has shape {list(x.shape)}, but its axes are [{', '.join(slot.axes)}]")
    return from_kernel(declaration, name, x)


def _case(op: Op, fields: Fields, tensors: Tensors) -> Case:
    seen: dict[str, int] = {}
    documents = {}
    for name, x in tensors.items():
        slot = op.slot(name)
        if slot.offsets_of and (x.is_floating_point() or len(x) < 2 or x[0] != 0 or (x.long().diff() < 0).any()):
            raise BadField(f"{name} must hold integers that rise from a leading 0; it holds {x[:8].tolist()}")
        if slot.offsets_of:
            documents[slot.offsets_of] = tuple(x.long().diff().tolist())
        elif slot.lengths_of:
            if x.is_floating_point() or (x < 0).any():
                raise BadField(f"{name} must hold lengths; it holds {x[:8].tolist()}")
            documents[slot.lengths_of] = tuple(x.tolist())
        elif not slot.keyword or (len(slot.axes) > 1 and not slot.broadcasts):
            seen = dict(zip(slot.axes, x.shape)) | seen
    ordinary = (name for name in tensors if op.slot(name).differentiable and not op.slot(name).float32)
    first = next(ordinary, next(iter(tensors)))
    if (dtype := dtype_name(tensors[first].dtype)) not in DTYPES:
        raise BadField(f"{first} is {dtype}; it must be one of {', '.join(DTYPES)}")
    sizes = {name: n for name, n in sizes_from(seen).items() if name in op.sizes}
    sizes |= {size: n for size, n in _behind_derived(op, dtype, sizes, seen) if size not in fields}
    options = {
        name: switched_on(op.name, name) if name in tensors else None for name in op.options if name in op.inputs
    }
    totals = {size: sum(lens) for size, lens in documents.items()}
    try:
        case, stored_otherwise = case_from(op, fields, found=Description(op.name, dtype, sizes, options, documents)), {}
    except BadField:  # paged keys take up more rows than their documents have
        case = case_from(op, fields, found=Description(op.name, dtype, sizes | totals, options, documents))
        stored_otherwise = {size: sizes[size] for size in totals if sizes[size] > totals[size]}
    free = {axis: seen[axis] for axis in op.free_axes}
    _require_shapes(op, case, tensors, op.extents(case) | stored_otherwise | free)
    stored_as = {name: dtype_name(x.dtype) for name, x in tensors.items() if op.slot(name).scaled_by}
    return case.replace(dtypes={name: dtype for name, dtype in stored_as.items() if dtype in EIGHT_BITS})


def _behind_derived(op: Op, dtype: str, sizes: dict[str, int], seen: dict[str, int]) -> Iterator[tuple[str, int]]:
    """Sizes that show only through another axis, as `hidden` does in the width of [gate | up]."""
    for axis in (axis for axis in op.slot(next(iter(op.inputs))).axes if axis not in op.sizes):
        for size in (size for size in op.sizes if size not in (*sizes, "ranks")):

            def extent(n: int, size: str = size, axis: str = axis) -> int:
                return op.extents(op.family.make(dtype, {**sizes, size: n}))[axis]

            n = 1 + bisect.bisect_left(range(1, seen[axis] + 1), seen[axis], key=extent)
            if extent(1) != extent(2 * seen[axis]):
                yield size, n


def _require_shapes(op: Op, case: Case, tensors: Tensors, extents: dict[str, int]) -> None:
    for name, x in tensors.items():
        slot = op.slot(name)
        counts_offsets = name.startswith("cu_seqlens") and slot.axes[0].isidentifier()  # not "documents+1"
        wanted = [extents.get(axis, n) + counts_offsets for axis, n in zip(slot.axes, x.shape)]
        for axis, n, extent in zip(slot.axes, x.shape, wanted):
            if n != extent and not (n == 1 and slot.broadcasts) and not (slot.keyword and axis not in op.sizes):
                hint = "; if the layout is another, set layout=NAME" if slot.follows_layout else ""
                raise BadField(f"{name} is {list(x.shape)}, but [{', '.join(slot.axes)}] is {wanted}{hint}")
    for name, slot in op.inputs.items():
        if slot.comes_with and (name in tensors) != (slot.comes_with in case.active_options):
            raise BadField(f"the tensor {name} and the option {slot.comes_with} go together, and only one is given")


def _checked_input(declaration: Declaration, case: Case, name: str, x: Tensor) -> Tensor:
    op, slot = declaration.op, declaration.op.slot(name)
    if name in case.dtypes:
        return x.contiguous()
    wanted = usual_dtypes(op).get(name, torch.float32 if slot.float32 else torch.int32)
    wanted = torch.float32 if slot.float32 else case.torch_dtype if wanted.is_floating_point else wanted
    converted = x.to(wanted)
    same_kind = x.is_floating_point() == wanted.is_floating_point
    if x.dtype != wanted and not (same_kind and torch.equal(converted.to(x.dtype), x)):
        raise BadField(f"{name} is {dtype_name(x.dtype)}; it must be {dtype_name(wanted)}")
    for convention, value in declaration.followed():
        if convention.encoding:
            converted = convention.encoding.decode_input(value, slot, converted, case.sizes)
    if slot.positions_in:
        extent = case.sizes[slot.positions_in]
        if len(outside := converted[(converted < -1) | (converted >= extent)]):
            hint = _hint_for_empty_slots(op, slot, outside[:1], case)
            raise BadField(f"{name} holds {int(outside[0])}, outside -1..{extent - 1}{hint}")
    return converted.contiguous()


def _hint_for_empty_slots(op: Op, slot: Slot, position: Tensor, case: Case) -> str:
    """Names the convention, if there is one, under which `position` marks an empty slot."""
    for convention in op.conventions:
        for value in convention.choices:
            if convention.encoding and convention.encoding.decode_input(value, slot, position, case.sizes) == -1:
                return f"; if that marks an empty slot, give --set {convention.name}={text_of(value)}"
    return ""

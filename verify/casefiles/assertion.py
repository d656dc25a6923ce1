"""`assert_close`: the pass rule alone, on the tensors of an ordinary test."""

import dataclasses
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from ...fixtures.case import DTYPES, dtype_name
from ...fixtures.casefiles import cells
from ...fixtures.casefiles.fields import BadField, Fields
from ...fixtures.casefiles.files import BadFile
from ...fixtures.casefiles.tensors import Group
from ...fixtures.defined.family import Domain
from ...fixtures.defined.inputs import Input
from ...fixtures.options import is_number
from ...refs import ROUNDING_TERMS
from ..defined.definition import Definition
from ..defined.formula import formula_op
from ..errors import KernelFault, UsageError, unknown
from ..report.model import KernelReport
from ..report.wording import assertion_text
from ..settings import Settings
from ..spec import keywords
from ..spec.op import Op
from ..spec.registry import op_of
from ..spec.signature import parameters_of
from ..spec.slot import GRAD_OUT, Tensors
from .captured import text_of, to_stored
from .stored import Reference, Stored


def assert_close(actual: Any, reference: str | Callable[..., Any], /, *inputs: Any, **options: Any) -> None:
    """Raises `KernelFault`, an AssertionError, unless `actual` is `reference(*inputs, **options)` to within rounding.

    `reference` is an op's name, a function under `@define_op`, or any plain PyTorch function. `actual` is a tensor, a
    tuple or a dict; with `grad_out=`, a dict may hold gradients too. Rounding beyond `rounds=` gives a warning.
    """
    __tracebackhide__ = True
    if not isinstance(reference, str) and not callable(reference):
        raise UsageError(f"the reference must be a function or an op's name, not a {type(reference).__name__}")
    rounds = keywords.some_of("rounding term", options.pop("rounds", ()), ROUNDING_TERMS)
    device = next((str(x.device) for x in inputs if isinstance(x, Tensor)), "cpu")
    try:
        if op := op_of(reference):
            stored = _of_an_op(op, actual, inputs, options | {"rounds": rounds})
        else:
            op, stored = _of_a_function(reference, actual, inputs, options, rounds)  # type: ignore[arg-type]
        report = KernelReport(op.name, op.name, 0, False, device)
        answers = Reference(op, stored, device, Settings())
    except (BadField, BadFile) as problem:
        raise UsageError(f"assert_close cannot judge this call: {problem}") from problem
    for name, x in stored.results.items():
        if name in answers.expected and not op.slot(name).discrete and x.shape != answers.expected[name].value.shape:
            shape = list(answers.expected[name].value.shape)
            raise KernelFault(f"{name} has shape {list(x.shape)}, and {op.name} gives {shape}", report)
    answers.judge(report)
    if report.failed:
        raise KernelFault(assertion_text(report), report)
    if report.skipped:
        raise UsageError(report.skipped)
    if report.imprecision:
        warnings.warn(assertion_text(report), stacklevel=2)


def _by_name(actual: Any, names: Sequence[str]) -> Tensors:
    several = actual if isinstance(actual, tuple | list) else [actual]
    if len(several) > len(names):
        raise UsageError(f"actual holds {len(several)} results; there are only {', '.join(names)}")
    results = dict(actual if isinstance(actual, Mapping) else zip(names, several))
    if not results or not all(isinstance(x, Tensor) for x in results.values()):
        raise UsageError("actual must be a tensor, or a tuple or a dict of tensors")
    return _on_cpu(results)


def _on_cpu(table: Mapping[str, Any]) -> Tensors:
    return {name: x.detach().cpu() for name, x in table.items() if isinstance(x, Tensor)}


def _check_names(op: Op, results: Tensors) -> None:
    for name in results.keys() - (known := [*op.outputs, *op.gradients]):
        raise unknown("result", name, known)


def _of_an_op(op: Op, actual: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> Stored:
    """Reads the call as it would read a file of captured tensors."""
    positional = op.positional
    if len(inputs) != len(positional) or not all(isinstance(x, Tensor) for x in inputs):
        raise UsageError(f"{op.name} takes {len(positional)} tensors by position: {', '.join(positional)}")
    known = [*op.keywords, *(x.name for x in op.conventions), "layout", "rounds", "quantises", GRAD_OUT]
    for name in options.keys() - known:
        raise unknown(f"option of {op.name}", name, known)
    _check_names(op, results := _by_name(actual, list(op.outputs)))
    texts = {name: text_of(x) for name, x in options.items() if x is not None and not isinstance(x, Tensor)}
    fields = Fields({cells.key(name): text for name, text in (texts | {"op": op.name}).items()})
    return to_stored(Group(op.name, _on_cpu(dict(zip(positional, inputs)) | dict(options)) | results, {}), fields, [])


def _of_a_function(
    function: Callable[..., Any], actual: Any, inputs: Sequence[Any], options: dict[str, Any], rounds: Sequence[str]
) -> tuple[Op, Stored]:
    """Makes an op that has just this call's shapes. Flags and floats stay options, for the diagnosis to vary."""
    incoming = _on_cpu({GRAD_OUT: options.pop(GRAD_OUT, None)})
    places = _parameter_names(function, len(inputs))
    arguments = dict(zip(places, inputs)) | options
    tensors = _on_cpu(arguments)
    varied = {
        name: x for name, x in arguments.items() if isinstance(x, bool) or (isinstance(x, float) and is_number(x))
    }

    def called(*given: Tensor, **changed: Any) -> Any:
        values = arguments | dict(zip(tensors, given)) | changed
        return function(*(values[name] for name in places), **{name: values[name] for name in options})

    called.__name__ = getattr(function, "__name__", type(function).__name__)
    count = len(actual) if isinstance(actual, tuple | list) else 1
    results = _by_name(actual, ["out"] if count == 1 else [f"out{place}" for place in range(count)])
    outputs = {name: x for name, x in results.items() if name not in (f"d{source}" for source in tensors)}
    dtype = _dtype(tensors, outputs, wants_gradients=len(outputs) < len(results), has_grad_out=bool(incoming))
    axes = {
        name: tuple(f"t{place}_{axis}" for axis in range(x.dim()))
        for place, (name, x) in enumerate((tensors | outputs).items())
    }
    sizes = {axis: n for name, x in (tensors | outputs).items() for axis, n in zip(axes[name], x.shape)}
    described = {
        name: Input(" ".join(axes[name]), dtype=None if x.dtype == dtype else x.dtype, grad=x.is_floating_point())
        for name, x in tensors.items()
    }
    values = {name: [x, *_other_values(function, name, x)] for name, x in varied.items()}
    op = formula_op(
        called.__name__, called, Definition(described, {name: axes[name] for name in outputs}, values, Domain())
    )
    op = dataclasses.replace(
        op,
        axis_words={axis: _words(place, len(x)) for x in axes.values() for place, axis in enumerate(x)},
        derived_sizes=lambda case: sizes,
        probe=lambda trial, mismatch: None,  # other shapes cannot be tried
    )
    case = op.family.make(dtype_name(dtype), sizes, varied)
    conventions = {"rounds": rounds}
    return op, Stored(op.name, case, tensors | incoming, lambda declaration: (), conventions, results=results)


def _dtype(tensors: Tensors, outputs: Tensors, wants_gradients: bool, has_grad_out: bool) -> torch.dtype:
    """The narrowest dtype among the inputs, which is the one that a kernel may round to."""
    if not outputs or (wants_gradients and not has_grad_out):
        raise UsageError("to judge gradients, actual must also hold the output, and grad_out= its incoming gradient")
    dtypes = [x.dtype for x in tensors.values() if dtype_name(x.dtype) in DTYPES]
    if not dtypes:
        raise UsageError(f"assert_close needs an input of {' or '.join(DTYPES)}, from which it derives the rounding")
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def _parameter_names(function: Callable[..., Any], count: int) -> list[str]:
    """The names of the first parameters; input0, input1 and so on where the signature does not tell."""
    named = [p.name for p in parameters_of(function) if p.kind <= p.POSITIONAL_OR_KEYWORD]
    return [named[place] if place < len(named) else f"input{place}" for place in range(count)]


def _other_values(function: Callable[..., Any], name: str, value: Any) -> list[Any]:
    """What a kernel that ignores an option would use instead."""
    if isinstance(value, bool):
        return [not value]
    return [p.default for p in parameters_of(function) if p.name == name and p.default not in (p.empty, value)]


def _words(place: int, axes: int) -> tuple[str, str]:
    if place == axes - 1:
        return ("channel", "channels") if axes > 1 else ("element", "elements")
    return ("row", "rows") if axes == 2 else (f"axis {place} at", f"axis {place} at")

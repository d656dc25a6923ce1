"""`@define_op`: an op from a plain PyTorch function and the axes of its tensors."""

import dataclasses
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...fixtures import Case, Space
from ...fixtures.defined.family import GenericFamily
from ...fixtures.options import is_number
from ...refs.noise.arithmetic import Arithmetic
from ...refs.noise.sampled import SampledReference
from ...refs.noise.steps import UnfitFunction
from ..errors import UsageError, unknown
from .op import MixUp, Op
from .registry import register
from .signature import DISTRIBUTED
from .slot import GRAD_OUT, Slot, Tensors

F = TypeVar("F", bound=Callable[..., Any])
Axes = dict[str, tuple[str, ...]]

_HARNESS_KEYWORDS = (GRAD_OUT, "rounds", "ranks", "empty", *DISTRIBUTED)
_CASE_FIELDS = tuple(field.name for field in dataclasses.fields(Case))


def define_op(
    *,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    options: Mapping[str, Iterable[Any]] | None = None,
    split: str | None = None,
    **fields: Any,
) -> Callable[[F], F]:
    """Registers an op that is named after the function, and whose reference it is. The function stays callable.

    `inputs` and `outputs` give each tensor's axes, as in "tokens hidden"; "" is a scalar. The function takes the inputs
    by position and the options by keyword, and its first output is the one that is differentiated. `split` is the axis
    that context-parallel ranks share out: inputs without it are replicated, and results without it are summed over the
    ranks. `fields` replace those of `Op`. A definition that makes no sense raises `UsageError`.
    """
    input_axes, output_axes = _axes("inputs", inputs), _axes("outputs", outputs)
    values = _option_values(options)
    sizes = list(dict.fromkeys(axis for axes in input_axes.values() for axis in axes))
    for name, axes in output_axes.items():
        if strangers := [axis for axis in axes if axis not in sizes]:
            raise UsageError(f"outputs[{name!r}] must use the inputs' axes: {unknown('axis', strangers[0], sizes)}")
    _check_names(input_axes, output_axes, values, sizes)
    _check_split(split, sizes, input_axes | output_axes)
    for name in fields.keys() - (known := [field.name for field in dataclasses.fields(Op)]):
        raise unknown("keyword of @define_op", name, ["options", "split", *known])

    def slots(table: Axes) -> dict[str, Slot]:
        return {name: Slot(axes, True, replicated=bool(split) and split not in axes) for name, axes in table.items()}

    def define(function: F) -> F:
        _check_parameters(function, list(input_axes), list(values))
        family = GenericFamily(function.__name__, input_axes, next(iter(output_axes.values())), values, split)
        results = {f"d{name}": slot for name, slot in slots(input_axes).items()} | slots(output_axes)
        summed = [name for name, slot in results.items() if slot.replicated]
        reference = _CheckedReference(function, list(input_axes), list(output_axes), summed, input_axes | output_axes)
        has_branches = _try_out(reference, family, values)
        defaults: dict[str, Any] = {
            "family": family,
            "inputs": slots(input_axes),
            "outputs": slots(output_axes),
            "reference": reference,
            "summary": (inspect.getdoc(function) or "").partition("\n")[0],
            "context_parallel": split is not None,
            "plain_values": (("positive",), ()),
            "mix_ups": lambda declaration, case, tensors: _ignored_options(case, values),
            "may_hide_nan": lambda case, source, result: has_branches,
        }
        register(Op(**defaults | fields))
        return function

    return define


@dataclasses.dataclass(frozen=True)
class _CheckedReference(SampledReference):
    """Blames the definition, and not a kernel, when the function raises or returns another shape than `axes` say."""

    axes: Axes = dataclasses.field(default_factory=dict)

    def outputs_of(self, inputs: Tensors, options: Mapping[str, Any]) -> Tensors:
        outputs = super().outputs_of(inputs, options)
        sizes = {axis: n for name, x in inputs.items() for axis, n in zip(self.axes[name], x.shape)}
        for name, x in outputs.items():
            if list(x.shape) != (shape := [sizes[axis] for axis in self.axes[name]]):
                raise UsageError(
                    f"outputs[{name!r}]={' '.join(self.axes[name])!r} means the shape {shape}, but "
                    f"{self.function.__name__} returns {list(x.shape)}; correct the axes or the function"
                )
        return outputs

    def evaluate(self, arithmetic: Arithmetic, arguments: Mapping[str, Any], grad_out: Tensor | None = None) -> Tensors:
        try:
            return super().evaluate(arithmetic, arguments, grad_out)
        except UsageError:
            raise
        except UnfitFunction as error:
            raise UsageError(f"{self.function.__name__} cannot be a reference: {error}") from error
        except Exception as error:
            given = (f"{name}={list(x.shape) if isinstance(x, Tensor) else x!r}" for name, x in arguments.items())
            raise UsageError(
                f"{self.function.__name__} raised {type(error).__name__}: {error} (on {', '.join(given)}). "
                "It must work for every size of the axes in inputs, and for every value in options"
            ) from error


def _try_out(reference: SampledReference, family: GenericFamily, options: Mapping[str, Sequence[Any]]) -> bool:
    """Runs the function on ordinary inputs with each value of each option. Returns whether it branches on values."""
    usual, arithmetic = family.make("float32", {}), Arithmetic()
    inputs = family.build(usual, Space())
    grad_out = inputs.pop(GRAD_OUT)
    others = [{name: x} for name, values in options.items() for x in values if x != usual.options[name]]
    for changed in [{}, *others]:
        arithmetic.in_backward = False
        results = reference.evaluate(arithmetic, {**inputs, **usual.options, **changed}, grad_out)
        if broken := [name for name, x in results.items() if torch.isnan(x).any()]:
            raise UsageError(
                f"{family.op} gives NaN in {broken[0]} on standard normal inputs, so it cannot judge a kernel there; "
                "make it defined for all real inputs, with abs or softplus for example"
            )
    return bool(arithmetic.branches)


def _ignored_options(case: Case, options: Mapping[str, Sequence[Any]]) -> Iterator[MixUp]:
    for name, values in options.items():
        for value in (value for value in values if value != case.options[name]):
            yield MixUp(f"{name} is ignored: the results are those of {name}={value!r}", {name: value})


def _axes(keyword: str, table: Any) -> Axes:
    if not isinstance(table, Mapping) or not table:
        raise UsageError(f'{keyword}={table!r} must give the axes of each tensor, as in {{"x": "tokens hidden"}}')
    for name, text in table.items():
        if not isinstance(text, str) or not all(axis.isidentifier() for axis in text.split()):
            raise UsageError(f'{keyword}[{name!r}]={text!r} must be names of axes, as in "tokens hidden", or ""')
    return {name: tuple(text.split()) for name, text in table.items()}


def _option_values(options: Any) -> dict[str, list[Any]]:
    if options is not None and not isinstance(options, Mapping):
        raise UsageError(f'options={options!r} must list the values of each option, as in {{"eps": [1e-6, 1e-5]}}')
    table = {}
    for name, values in (options or {}).items():
        table[name] = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else []
        if not table[name] or not all(x is None or isinstance(x, bool | str) or is_number(x) for x in table[name]):
            raise UsageError(f"options[{name!r}]={values!r} must be a list of finite numbers, strings, flags or None")
    return table


def _check_names(inputs: Axes, outputs: Axes, options: Iterable[str], sizes: Sequence[str]) -> None:
    """Refuses names that would collide as keywords of the reference, among its results or as attributes of a case."""
    for keyword, names, taken in (
        ("inputs", inputs, [*_HARNESS_KEYWORDS, *(f"d{name}" for name in inputs)]),
        ("inputs", sizes, ["ranks", *_CASE_FIELDS]),
        ("outputs", outputs, [*_HARNESS_KEYWORDS, *inputs, *(f"d{name}" for name in inputs)]),
        ("options", options, [*_HARNESS_KEYWORDS, *_CASE_FIELDS, *inputs, *sizes]),
    ):
        for name in names:
            if not isinstance(name, str) or not name.isidentifier():
                raise UsageError(f"{keyword} has the key {name!r}; it must be a Python name")
            if name in taken:
                raise UsageError(f"{keyword} uses the name {name!r}, which is taken. Avoid these: {', '.join(taken)}")


def _check_split(split: str | None, sizes: Sequence[str], tensors: Axes) -> None:
    if split is None:
        return
    if split not in sizes:
        raise unknown("axis for split", split, sizes)
    if twice := [name for name, axes in tensors.items() if axes.count(split) > 1]:
        raise UsageError(f"split={split!r} is more than one axis of {twice[0]}; name the others differently")


def _check_parameters(function: Callable[..., Any], inputs: Sequence[str], options: Sequence[str]) -> None:
    if not inspect.isfunction(function) or not function.__name__.isidentifier():
        raise UsageError(f"@define_op takes the op's name from a function made with def; got {function!r}")
    signature = inspect.signature(function)
    try:
        signature.bind(*inputs, **dict.fromkeys(options))
        fits = list(signature.parameters)[: len(inputs)] == list(inputs)
    except TypeError:
        fits = False
    if not fits:
        wanted = ", ".join([*inputs, "*", *options] if options else inputs)
        raise UsageError(
            f"the parameters of {function.__name__}{signature} do not match inputs and options; make them ({wanted})"
        )

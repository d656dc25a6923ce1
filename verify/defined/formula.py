"""`@define_op`: an op from a plain PyTorch function and the axes of its tensors."""

import contextlib
import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.defined.axes import extent, sizes_from
from ...fixtures.defined.family import DefinedFamily
from ...fixtures.defined.inputs import Input, axes_of
from ...refs.noise.arithmetic import Arithmetic
from ...refs.noise.rounding import estimate
from ...refs.noise.sampled import LOOSE_SAMPLES, ROUGH_SAMPLES, SampledReference
from ...refs.noise.steps import UnfitFunction
from ..errors import UsageError
from ..spec.op import MixUp, Op
from ..spec.registry import DEFINES, free_name, register
from ..spec.slot import GRAD_OUT, Slot, Tensors
from . import definition
from .definition import Axes, Definition
from .probes import probe
from .try_out import measured, tried_out

F = TypeVar("F", bound=Callable[..., Any])


def define_op(
    *,
    inputs: Mapping[str, str | Input],
    outputs: Mapping[str, str],
    options: Mapping[str, Iterable[Any]] | None = None,
    sizes: Mapping[str, Iterable[int]] | None = None,
    where: Callable[[Case], object] | None = None,
    split: str | None = None,
    causal: bool = False,
) -> Callable[[F], F]:
    """Makes an op whose reference is the function, which stays callable. docs/own-op.md explains every keyword.

    `inputs` and `outputs` give each tensor's axes, as in "tokens hidden". The function takes the inputs by position,
    and options and optional inputs by keyword. A definition that makes no sense raises `UsageError`.
    """
    parts = definition.checked(inputs, outputs, options, sizes, where, split, causal)

    def define(function: F) -> F:
        whole = definition.with_parameters(function, parts)
        op = formula_op(free_name(function.__name__), function, whole)
        is_built_in = function.__module__.startswith("kernvet.")  # the tests try those, so that importing stays quick
        setattr(function, DEFINES, register(measured(op) if is_built_in else tried_out(op)))
        return function

    return define


def formula_op(name: str, function: Callable[..., Any], parts: Definition) -> Op:
    """The record of an op whose definition has been checked."""
    inputs, outputs, options, domain, optional = parts

    def slot(axes: tuple[str, ...], **fields: Any) -> Slot:
        return Slot(axes, replicated=bool(domain.split) and domain.split not in axes, **fields)

    input_slots = {
        key: slot(
            axes_of(x),
            differentiable=x.grad,
            keyword=key in optional,
            offsets_of=x.offsets_of,
            float32=x.dtype == torch.float32,
            filler=0 if x.index_of or x.positions_of else None,
        )
        for key, x in inputs.items()
    }
    output_slots = {key: slot(axes, dtypes=_result_dtypes, differentiable=True) for key, axes in outputs.items()}
    results = {f"d{key}": x for key, x in input_slots.items()} | output_slots
    family = DefinedFamily(name, inputs, outputs, options, domain, optional)
    reference = CheckedReference(
        function,
        list(inputs),
        list(outputs),
        summed=[key for key, x in results.items() if x.replicated],
        constant=[key for key, x in inputs.items() if not x.grad],
        fixed=[key for key, x in inputs.items() if x.dtype is not None],
        optional=optional,
        axes={key: x.axes for key, x in (input_slots | output_slots).items()},
    )
    return Op(
        family=family,
        inputs=input_slots,
        outputs=output_slots,
        reference=reference,
        rough_reference=dataclasses.replace(reference, samples=ROUGH_SAMPLES),
        loose_reference=dataclasses.replace(reference, samples=LOOSE_SAMPLES),
        summary=(inspect.getdoc(function) or "").partition("\n")[0],
        derived_sizes=family.extents,
        axis_words={x.axes[-1]: ("channel", "channels") for x in results.values() if _ends_in_an_expression(x)},
        context_parallel=domain.split is not None,
        plain_values=(("positive",), ()),
        probe=probe,
        mix_ups=lambda declaration, case, tensors: _ignored_options(reference, options, case, tensors),
    )


def _result_dtypes(case: Case) -> list[torch.dtype]:
    return [case.torch_dtype, torch.float32]


def _ends_in_an_expression(slot: Slot) -> bool:
    return bool(slot.axes) and not slot.axes[-1].isidentifier()


@dataclasses.dataclass(frozen=True)
class CheckedReference(SampledReference):
    """Blames the definition, and not a kernel, when the function raises or returns another shape than `axes` say."""

    axes: Axes = dataclasses.field(default_factory=dict)

    def outputs_of(self, inputs: Tensors, options: Mapping[str, Any]) -> Tensors:
        outputs = super().outputs_of(inputs, options)
        lengths = {axis: n for name, x in inputs.items() for axis, n in zip(self.axes[name], x.shape)}
        sizes = sizes_from(lengths)
        for name, x in outputs.items():
            try:
                shape = [lengths.get(axis) or extent(axis, sizes) for axis in self.axes[name]]
            except KeyError:  # the inputs' shapes do not tell that size
                continue
            if list(x.shape) != shape:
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


def _ignored_options(
    reference: SampledReference, options: Mapping[str, Sequence[Any]], case: Case, inputs: Tensors
) -> Iterator[MixUp]:
    for name in (name for name in reference.optional if name in inputs):
        zeros = torch.zeros(inputs[name].shape, dtype=torch.float64)
        with_no_gradient = functools.partial(operator.or_, {f"d{name}": estimate(zeros, zeros)})
        yield MixUp(f"{name} is ignored: the results are those without it", {name: None}, convert=with_no_gradient)
    arguments = {**case.options, **{name: x for name, x in inputs.items() if name != GRAD_OUT}}
    for name, values in options.items():
        for value in (value for value in values if value != case.options[name]):
            with contextlib.suppress(UsageError):  # the inputs were made for the case's value, and may not suit another
                reference.evaluate(Arithmetic(), arguments | {name: value})
                yield MixUp(f"{name} is ignored: the results are those of {name}={value!r}", {name: value})

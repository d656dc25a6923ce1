"""A layer as an op: its module without a group is the reference, and its parameters are further inputs."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...fixtures import Case
from ...fixtures.defined.inputs import Input
from ...refs.noise.arithmetic import Arithmetic
from ..errors import UsageError
from ..spec.op import Op
from ..spec.registry import free_name, register
from ..spec.signature import keywords_of
from ..spec.slot import Tensors
from .definition import Definition
from .formula import CheckedReference, formula_op
from .modules import Builder, by_name, gradients, parameter_values
from .submodules import first_departure
from .try_out import tried_out


@dataclasses.dataclass(frozen=True)
class _ModuleReference(CheckedReference):
    """Its `function` is a `Builder`'s. The last `parameters` of its inputs are the module's."""

    builder: Any = None
    parameters: int = 0

    def evaluate(self, arithmetic: Arithmetic, arguments: Mapping[str, Any], grad_out: Tensor | None = None) -> Tensors:
        bound = dataclasses.replace(self, function=self.forward(arguments))
        return CheckedReference.evaluate(bound, arithmetic, arguments, grad_out)

    def forward(self, arguments: Mapping[str, Any]) -> Callable[..., Any]:
        """The module's forward as a function of all inputs, the parameters included."""
        options = self.builder.for_forward({name: x for name, x in arguments.items() if name not in self.inputs})
        module, count = self.module(arguments), len(self.inputs) - self.parameters

        def forward(*tensors: Tensor, **ignored: Any) -> Any:
            parameters = dict(zip(self.inputs[count:], tensors[count:]))
            return torch.func.functional_call(module, parameters, tensors[:count], options)

        forward.__name__ = self.function.__name__
        return forward

    def module(self, arguments: Mapping[str, Any]) -> nn.Module:
        """The module in the inputs' dtype, so that its buffers are rounded as the kernel's are."""
        options = {name: x for name, x in arguments.items() if name not in self.inputs}
        return self.builder.module(self.dtype_of(arguments), "cpu", options)


def layer_op(name: str, reference: Builder, parts: Definition) -> Op:
    """Registers the op of a layer."""
    try:
        module = reference.module(torch.float32, "cpu", {key: values[0] for key, values in parts.options.items()})
    except UsageError:
        raise
    except Exception as error:
        raise UsageError(
            f"{reference.function.__name__} raised {type(error).__name__}: {error}. With group=None it must build the "
            "layer for one rank; if it cannot, name a function that does as reference="
        ) from error
    parameters = {key: _input(key, x) for key, x in module.named_parameters()}
    if taken := parameters.keys() & {*parts.inputs, *parts.outputs, *parts.options}:
        raise UsageError(f"{name} has a parameter {taken.pop()}; give the input, output or option another name")
    op = formula_op(free_name(name), reference.function, parts._replace(inputs={**parts.inputs, **parameters}))
    op.family.strided = [key for key in op.family.strided if key not in parameters]
    references = {
        field: _ModuleReference(**vars(getattr(op, field)), builder=reference, parameters=len(parameters))
        for field in ("reference", "rough_reference", "loose_reference")
    }
    slots = {key: dataclasses.replace(slot, keyword=key in parameters) for key, slot in op.inputs.items()}
    generic, on_request = op.probe, {"dtype": lambda tensors: op.reference.dtype_of(tensors)}  # type: ignore[attr-defined]

    def probe(trial: Any, mismatch: Any) -> Any:
        return first_departure(trial) or generic(trial, mismatch)

    op = dataclasses.replace(op, inputs=slots, probe=probe, on_request=on_request, **references)  # type: ignore[arg-type]
    return register(tried_out(op))


def _input(name: str, parameter: Tensor) -> Input:
    shape = list(parameter.shape)

    def values(case: Case, generator: torch.Generator) -> Tensor:
        return parameter_values(name, shape)

    return Input(" ".join(map(str, shape)), grad=parameter.requires_grad, values=values)


def passes(op: Op, builder: Builder, distributed: bool) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The forward and the backward of the layer's kernel."""
    names = op.positional

    def forward(*tensors: Tensor, dtype: torch.dtype, **keywords: Any) -> dict[str, Any]:
        shared = keywords.pop("shared_tokens", None)
        module = builder.module(dtype, tensors[0].device, keywords)
        keywords |= {"shared_tokens": shared} if "shared_tokens" in keywords_of(module.forward) else {}
        inputs = {name: x.detach().requires_grad_(op.slot(name).differentiable) for name, x in zip(names, tensors)}
        with torch.enable_grad():
            outputs = by_name(module(*inputs.values(), **builder.for_forward(keywords)), list(op.outputs))
        sources = {name: x for name, x in (inputs | dict(module.named_parameters())).items() if x.requires_grad}
        return outputs | {"_sources": sources}

    def backward(grad_out: Tensor, outputs: dict[str, Any], *tensors: Tensor) -> Tensors:
        return gradients(outputs[op.main_output], grad_out, outputs["_sources"])

    of_ranks = sorted({"group", "shared_tokens"} | builder.takes & {"mesh"}) if distributed else []
    keywords = ["dtype", *op.options, *of_ranks]
    kinds = inspect.Parameter
    signature = [kinds("tensors", kinds.VAR_POSITIONAL), *(kinds(name, kinds.KEYWORD_ONLY) for name in keywords)]
    forward.__signature__ = inspect.Signature(signature)  # type: ignore[attr-defined]
    forward.builder = builder  # type: ignore[attr-defined]
    forward.__name__, forward.__qualname__ = builder.function.__name__, builder.function.__qualname__
    forward.__module__, forward.__doc__ = builder.function.__module__, builder.function.__doc__
    return forward, backward

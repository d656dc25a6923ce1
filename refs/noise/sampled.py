"""A reference from a plain PyTorch function: float64 values, gradients from autograd, and sigmas from samples."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from .arithmetic import Arithmetic, Branch, RandomRounding, TippedBranches, is_float
from .casts import Casts
from .estimate import Estimate
from .rounding import Rounding, cast_variance, estimate
from .steps import Steps, UnfitFunction

Tensors = dict[str, Tensor]
Run = Callable[[Arithmetic], Tensors]

SAMPLES = 32  # half as many would more than double `student_factor`; twice as many would save a third of it
# A sigma from so few samples gets no factor. It exceeds the full one in 1 element of 5,000, and then hardly.
ROUGH_SAMPLES = 8
LOOSE_SAMPLES = 10  # so few, with their large factor, still show a plain fault
_LARGEST_LIMIT = 8.5  # of the pass rule on |z|, reached at a few million elements
_RANDOM_TIPS = 6  # jumps that cancel in a sum when all tip one way stay together in all of these once in 64 times


def student_factor(samples: int, limit: float = _LARGEST_LIMIT) -> float:
    """Returns the factor on a sampled sigma that makes `limit` as safe as it is with the true sigma.

    An error over the root mean square of n samples is Student's t, and P(|t| > x) <= (1 + x^2 / n)^(-n / 2). The pass
    rule counts on exp(-limit^2 / 2). The two are equal at x^2 = n (exp(limit^2 / n) - 1), and the factor is x / limit.
    It grows with the limit, so it holds for all smaller ones.
    """
    return math.sqrt(samples * math.expm1(limit**2 / samples)) / limit


@dataclasses.dataclass(frozen=True)
class SampledReference:
    """Calls `function(*inputs, **options)`, which returns `outputs` as a tensor, a tuple or a dict.

    The correct kernel computes in float32, and rounds to the inputs' dtype the operands of matrix products and its
    results. `summed` names the results of which each rank returns a part, which it has to round as well. The `constant`
    inputs have no gradient, and those with a `fixed` dtype do not say what the others' is. The `optional` ones go by
    keyword, and may be None. An argument `grad_out_<name>` is the incoming gradient of a further output.
    It runs on the CPU, where the function's own tables are, and returns its results on the inputs' device.
    Raises `UnfitFunction` for a step that cannot be modelled.
    """

    function: Callable[..., Any]
    inputs: Sequence[str]
    outputs: Sequence[str]
    summed: Collection[str] = ()
    constant: Collection[str] = ()
    fixed: Collection[str] = ()
    optional: Collection[str] = ()
    samples: int = SAMPLES

    def __call__(
        self, *, grad_out: Tensor | None = None, rounds: Iterable[str] = (), ranks: int = 1, **arguments: Any
    ) -> dict[str, Estimate]:
        """Returns the outputs and, given `grad_out` for the first one, `d<name>` for each floating-point input."""
        dtype, device = self.dtype_of(arguments), arguments[self.inputs[0]].device
        rounding, exact = Rounding(dtype, rounds, ranks), Arithmetic()

        def run(arithmetic: Arithmetic) -> Tensors:
            return self.evaluate(arithmetic, arguments, grad_out)

        values = run(exact)
        variances = _sampled_variances(run, values, exact.branches, dtype, rounding, self.samples)
        if ranks > 1 and "partials" not in rounding and (summed := values.keys() & self.summed):
            in_parts = Rounding(dtype, rounding.terms | {"partials"}, ranks)
            parts = {name: values[name] for name in summed}
            variances |= _sampled_variances(run, parts, exact.branches, dtype, in_parts, self.samples)
        for name, jump in _jumps(run, values, exact.branches, rounding).items():
            variances[name] += jump.square()
        return {name: _stored(x.to(device), variances[name].to(device), dtype) for name, x in values.items()}

    def dtype_of(self, arguments: Mapping[str, Any]) -> torch.dtype:
        """Returns the dtype of the case that these inputs belong to."""
        tensors = (arguments[name] for name in self.inputs if name not in (*self.fixed, *self.optional))
        return next((x.dtype for x in tensors if x.is_floating_point()), torch.float32)

    def evaluate(self, arithmetic: Arithmetic, arguments: Mapping[str, Any], grad_out: Tensor | None = None) -> Tensors:
        """Runs the function once, and its backward if there is a `grad_out`."""
        given = {"grad_out_" + self.outputs[0]: grad_out} | dict(arguments)
        incoming = {name: _wide(x) for name in self.outputs if (x := given.pop("grad_out_" + name, None)) is not None}
        options = {name: value for name, value in given.items() if name not in self.inputs}
        with torch.inference_mode(False), torch.set_grad_enabled(grad_out is not None), sdpa_kernel(SDPBackend.MATH):
            inputs = {name: x.detach().cpu() for name in self.inputs if (x := given.get(name)) is not None}
            floats = {name: _wide(x) for name, x in inputs.items() if x.is_floating_point()}
            leaves = {name: x.requires_grad_() for name, x in floats.items() if name not in self.constant}
            copies = {name: x.clone() for name, x in (inputs | floats).items()}  # the function may work in place
            in_float32 = [copies[name] for name in floats if inputs[name].dtype == torch.float32]
            with Steps(arithmetic, [*(copies[name] for name in floats), *incoming.values()], in_float32):
                with Casts(self.dtype_of(arguments)) as casts:
                    results = self.outputs_of(copies, options)
                results = {name: casts.undone(x) for name, x in results.items()}
                if grad_out is not None:
                    arithmetic.in_backward = True
                    results |= _gradients(results, leaves, incoming)
        return {name: _wide(x) for name, x in results.items()}

    def outputs_of(self, inputs: Tensors, options: Mapping[str, Any]) -> Tensors:
        """Calls the function, and returns its outputs by name."""
        positional = (x for name, x in inputs.items() if name not in self.optional)
        returned = self.function(*positional, **{name: inputs.get(name) for name in self.optional}, **options)
        if isinstance(returned, Mapping):
            outputs = dict(returned)
        else:
            outputs = dict(itertools.zip_longest(self.outputs, returned if isinstance(returned, tuple) else [returned]))
        if outputs.keys() != set(self.outputs) or not all(map(is_float, outputs.values())):
            raise UnfitFunction(
                f"it must return one floating-point tensor for each of outputs: {', '.join(self.outputs)}"
            )
        return {name: outputs[name] for name in self.outputs}


def _wide(x: Tensor) -> Tensor:
    return x.detach().to("cpu", torch.float64, copy=True, memory_format=torch.contiguous_format)


def _gradients(outputs: Tensors, leaves: Tensors, incoming: Tensors) -> Tensors:
    if not (connected := [(outputs[name], grad) for name, grad in incoming.items() if outputs[name].requires_grad]):
        return {f"d{name}": torch.zeros_like(x) for name, x in leaves.items()}
    roots, grads = zip(*connected)
    gradients = torch.autograd.grad(roots, list(leaves.values()), grads, materialize_grads=True)
    return {f"d{name}": x for name, x in zip(leaves, gradients)}


def _distance(x: Tensor, exact: Tensor) -> Tensor:
    """Is infinite where rounding makes a result overflow or NaN, so that anything passes there."""
    return (x - exact).abs_().nan_to_num_(math.inf, math.inf).masked_fill_(x == exact, 0)


def _sampled_variances(
    run: Run, values: Tensors, branches: Sequence[Branch], dtype: torch.dtype, rounding: Rounding, samples: int
) -> Tensors:
    squares = {name: torch.zeros_like(value) for name, value in values.items()}
    for seed in range(samples):
        sample = run(RandomRounding(dtype, rounding, branches, seed))
        for name, value in values.items():
            squares[name] += _distance(sample[name], value).square_()
    factor = student_factor(samples) if samples > ROUGH_SAMPLES else 1
    return {name: total.mul_(factor**2 / samples) for name, total in squares.items()}


def _jumps(run: Run, values: Tensors, branches: Sequence[Branch], rounding: Rounding) -> Tensors:
    """Returns how far each element moves when the decisions that are in doubt go the other way."""
    if not branches:
        return {}
    step_variance = rounding.storage if "intermediates" in rounding else rounding.accumulator
    jumps = {name: torch.zeros_like(value) for name, value in values.items()}
    for seed, direction in enumerate((1, -1, *(0,) * _RANDOM_TIPS)):
        if not direction and not any(jump.any() for jump in jumps.values()):
            break
        tipped = run(TippedBranches(step_variance, branches, direction, seed))
        jumps = {name: jump.maximum(_distance(tipped[name], values[name])) for name, jump in jumps.items()}
    return jumps


def _stored(value: Tensor, variance: Tensor, dtype: torch.dtype) -> Estimate:
    """Adds the result's cast to `dtype`, and to float32 for a kernel that returns that."""
    narrow, wide = (estimate(value, variance + cast_variance(value, each)) for each in (dtype, torch.float32))
    return narrow if dtype == torch.float32 else dataclasses.replace(narrow, float32_sigma=wide.sigma)

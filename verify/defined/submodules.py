"""Finding the submodule of a layer at which the ranks first depart from the reference."""

import contextlib
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...fixtures import Case
from ...refs import Estimate
from ...refs.noise.arithmetic import Arithmetic, is_float
from ...refs.noise.sampled import SampledReference
from ..checks.trial import Trial
from ..numerics.compare import compare_values
from ..spec.op import Hypothesis
from ..spec.slot import GRAD_OUT, Tensors
from ..worker.call import Call, Setup
from ..worker.state import Worker
from .modules import by_name

_INPUT, _OUTPUT = "input of ", "output of "


def first_departure(trial: Trial) -> Hypothesis | None:
    """The first submodule whose output is wrong or, going backwards, the first whose input gets a wrong gradient."""
    shares = trial.ask(_on_each_rank, setup=trial.memory.zeroed)
    expected = _expected(trial)

    def is_wrong(name: str) -> bool:
        return any(is_wrong_on(name, rank) for rank in trial.oracle.sharding.ranks_with_copies)

    def is_wrong_on(name: str, rank: int) -> bool:
        way = trial.oracle.sharding.gradient_way if name.startswith("d") else "synced"
        whole = _whole(trial, [share.get(name) for share in shares], expected.get(name), way, rank)
        if whole is not None and name.startswith("d"):
            whole = whole.double() / trial.oracle.sharding.gradient_scale
        return whole is not None and compare_values(name, whole, expected[name]) is not None

    points = [name for name in shares[0] if name.startswith((_INPUT, _OUTPUT))]
    if name := next(filter(is_wrong, points), None):
        return Hypothesis(f"the {name} is the first to depart from the reference")
    if name := next((x for x in reversed(points) if is_wrong(f"d{x}")), None):
        culprit = f"the backward of {name.removeprefix(_INPUT)}" if name.startswith(_INPUT) else "the backward"
        return Hypothesis(f"{culprit} is the first to depart from the reference, in the gradient of the {name}")
    return None


@contextlib.contextmanager
def _tapped(module: nn.Module, tap: Callable[[str, Tensor], Tensor]) -> Iterator[None]:
    """Passes the first input and the first output of each call of a submodule through `tap`."""
    calls: Counter[str] = Counter()

    def with_first_tapped(point: str, values: tuple[Any, ...]) -> tuple[Any, ...]:
        if not values or not is_float(values[0]):
            return values
        calls[point] += 1
        return tap(point if calls[point] == 1 else f"{point} (call {calls[point]})", values[0]), *values[1:]

    def before(point: str, submodule: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        values = with_first_tapped(point, (*args, *kwargs.values()))
        return values[: len(args)], dict(zip(kwargs, values[len(args) :]))

    def after(point: str, submodule: nn.Module, args: tuple[Any, ...], result: Any) -> Any:
        return with_first_tapped(point, result) if type(result) is tuple else with_first_tapped(point, (result,))[0]

    with contextlib.ExitStack() as hooks:
        for name, submodule in list(module.named_modules())[1:]:
            on_input = functools.partial(before, _INPUT + name)
            hooks.enter_context(submodule.register_forward_pre_hook(on_input, with_kwargs=True))
            hooks.enter_context(submodule.register_forward_hook(functools.partial(after, _OUTPUT + name)))
        yield


def _on_each_rank(worker: Worker, case: Case, setup: Setup) -> Tensors:
    seen: Tensors = {}

    def tap(point: str, x: Tensor) -> Tensor:
        seen[point], x = x.detach().clone(), x.clone()
        if x.requires_grad:
            x.register_hook(lambda grad: seen.update({f"d{point}": grad.clone()}))
        return x

    module = worker.declaration.function.builder.module(  # type: ignore[attr-defined]
        case.torch_dtype, worker.device, {**case.options, **worker.distributed}
    )
    with worker.context(), _tapped(module, tap):
        Call(worker, case, setup).forward().backward()
    return seen


def _expected(trial: Trial) -> dict[str, Estimate]:
    """The reference at every tap. A zero that is added there is an input, so its gradient is the tap's."""
    reference: Any = trial.op.reference
    arguments = {**trial.oracle.inputs, **trial.case.options}
    grad_out = arguments.pop(GRAD_OUT, None)
    module, count = reference.module(arguments), len(reference.inputs)
    forward, shapes = reference.forward(arguments), {}

    def measure(point: str, x: Tensor) -> Tensor:
        shapes[point] = x.shape
        return x

    with _tapped(module, measure):
        reference.evaluate(Arithmetic(), arguments)

    def with_taps(*tensors: Tensor, **options: Any) -> Tensors:
        added, taps = dict(zip(shapes, tensors[count:])), dict[str, Tensor]()
        with _tapped(module, lambda point, x: taps.setdefault(point, x + added[point]).clone()):
            return by_name(forward(*tensors[:count]), reference.outputs) | taps

    tapped = SampledReference(
        with_taps, [*reference.inputs, *shapes], [*reference.outputs, *shapes], fixed=reference.fixed
    )
    arguments |= {point: torch.zeros(shape, dtype=trial.case.torch_dtype) for point, shape in shapes.items()}
    rounds = trial.declaration.rounds | trial.runner.precision.needed
    found = tapped(**arguments, grad_out=grad_out, rounds=rounds, ranks=trial.case.ranks)
    return {name: dataclasses.replace(x, float32_sigma=None) for name, x in found.items()}


def _whole(
    trial: Trial, parts: Sequence[Tensor | None], expected: Estimate | None, way: str, rank: int
) -> Tensor | None:
    """The ranks' parts as one tensor, if they are their shares of the tokens along one axis; else None."""
    tensors = [x.cpu() for x in parts if x is not None]
    if expected is None or len(tensors) < len(parts):
        return None
    shape, sharding = list(expected.value.shape), trial.oracle.sharding
    if trial.case.ranks == 1 and list(tensors[0].shape) == shape:
        return tensors[0]
    for axis, length in enumerate(shape):
        wanted = [[*shape[:axis], share, *shape[axis + 1 :]] for share in sharding.share_sizes]
        if [list(x.shape) for x in tensors] == wanted and length == len(sharding.real):
            return sharding.joined(tensors, axis, way, rank)
    return None

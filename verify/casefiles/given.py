"""Running the ordinary checks on tensors that come from a file, not from a case's seed."""

import contextlib
import dataclasses
import math
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from ...fixtures import Case
from ..checks.trial import Finding, Trial
from ..errors import CallFailed
from ..numerics.oracle import Oracle
from ..ranks.executor import Executor
from ..spec.declaration import Declaration
from ..spec.op import GRAD_OUT, Tensors
from ..worker import conventions
from ..worker.call import Call, Setup, Worker

Strides = Mapping[str, Sequence[int]]
_MISSING = "the tensors have not arrived"
_WIDEST_SPAN = 2**28  # elements, beyond those of the tensor
_held: dict[str, Tensors] = {}  # in a worker: its share of the latest tensors


@dataclass(frozen=True)
class Given:
    """Tensors in the reference's layout, and the case that describes them. Without `grad_out`, only a forward."""

    case: Case
    inputs: Tensors
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def oracle(self, declaration: Declaration, device: str) -> Oracle:
        """Diagnosis counts on an incoming gradient, though the reference of a forward never reads it."""
        op, inputs = declaration.op, self.inputs
        if op.gradients and GRAD_OUT not in inputs:
            shape = [op.extents(self.case)[axis] for axis in op.slot(GRAD_OUT).axes]
            inputs = inputs | {GRAD_OUT: torch.ones((), dtype=self.case.torch_dtype).expand(shape)}
        return Oracle(_for_inputs(declaration, GRAD_OUT in self.inputs), self.case, device, inputs)


class GivenExecutor(Executor):
    """While it is `using` them, the given tensors are their case's inputs, for the kernel and for the reference."""

    given: Given | None = None

    @contextlib.contextmanager
    def using(self, given: Given | None, known: Oracle | None = None) -> Iterator[None]:
        if given is None:
            yield
            return
        own_declaration, own_oracle = self.declaration, self.oracle
        self.given, self.declaration = given, _for_inputs(own_declaration, GRAD_OUT in given.inputs)
        oracle = known or given.oracle(self.declaration, self.device)
        own_oracle.cache_clear()
        self.oracle = lambda case: oracle if case == given.case else own_oracle(case)  # type: ignore[assignment]
        try:
            yield
        finally:
            self.given, self.declaration, self.oracle = None, own_declaration, own_oracle
            own_oracle.cache_clear()

    def ask(self, procedure: Callable[..., Any], case: Case, may_compile: bool = False, **arguments: Any) -> list[Any]:
        if self.given is None or case != self.given.case or procedure is _on_given:
            return super().ask(procedure, case, may_compile, **arguments)
        details = {"inner": procedure, "arguments": arguments, "token": self.given.token}
        replies = super().ask(_on_given, case, True, **details)
        if isinstance(replies[0], str) and replies[0] == _MISSING:
            replies = super().ask(_on_given, case, True, whole=self.given.inputs, **details)
        return replies


def _for_inputs(declaration: Declaration, has_gradient: bool) -> Declaration:
    return declaration if has_gradient else dataclasses.replace(declaration, backward=False)


def _on_given(
    worker: Worker,
    case: Case,
    inner: Callable[..., Any],
    arguments: dict[str, Any],
    token: str,
    whole: Tensors | None = None,
) -> Any:
    if whole is not None:
        _held.clear()
        _held[token] = worker.share(case, whole)
    if token not in _held:
        return _MISSING
    own_declaration, own_inputs = worker.declaration, worker.inputs
    worker.declaration = _for_inputs(own_declaration, GRAD_OUT in _held[token])
    worker.inputs = lambda x: _held[token] if x == case else own_inputs(x)  # type: ignore[assignment]
    try:
        return inner(worker, case, **arguments)
    finally:
        worker.declaration, worker.inputs = own_declaration, own_inputs


def usable_strides(declaration: Declaration, inputs: Tensors, strides: Strides) -> tuple[Strides, list[str]]:
    """Those that differ from contiguous ones and that the kernel takes; and why the others were left out."""
    usable, notes = {}, []
    for name, steps in strides.items():
        x = inputs[name]
        moving = sorted((step, n) for step, n in zip(steps, x.shape) if n > 1 and step)
        if all(n == 1 or a == b for n, a, b in zip(x.shape, steps, torch.empty(x.shape, device="meta").stride())):
            continue
        if declaration.partition is not None:
            why = "each rank gets a contiguous share"
        elif declaration.contiguous is True or (declaration.contiguous and steps[-1] != 1):
            why = f"the kernel declares contiguous={declaration.contiguous!r}"
        elif min(steps) < 0:
            why = "torch has no negative strides"
        elif any(step <= _reach(moving[:place]) for place, (step, _) in enumerate(moving)):
            why = "they make elements overlap"
        elif _reach(moving) > _WIDEST_SPAN + 4 * math.prod(x.shape):
            why = f"they span {_reach(moving):,} elements"
        else:
            usable[name] = steps
            continue
        notes.append(f"The strides {list(steps)} of {name} were not tried: {why}.")
    return usable, notes


def _reach(axes: Sequence[tuple[int, int]]) -> int:
    return sum(step * (n - 1) for step, n in axes)


def _run_strided(worker: Worker, case: Case, setup: Setup, strides: Strides) -> Tensors:
    call = Call(worker, case, setup)
    for name, steps in strides.items():
        like = torch.empty_strided([1] * len(steps), tuple(steps), device="meta")
        placed = call.memory.place(
            name, call.sources[name], conventions.to_kernel(worker.declaration, name, like).stride()
        )
        call.tensors[name] = placed.requires_grad_(call.tensors[name].requires_grad)
    with worker.context():
        return call.forward().backward().results()


def check_strides(trial: Trial, strides: Strides) -> Finding | None:
    """The `strides` check, with strides that are numbers. Raises `Unsupported` if the kernel refuses them."""
    when = "when " + " and ".join(f"{name} has strides {list(steps)}" for name, steps in strides.items()) + ", "
    cause = f"it fails only on strided inputs: it mishandles the layout of {', '.join(strides)}"
    try:
        (results,) = trial.ask(_run_strided, setup=trial.plain, strides=strides)
    except CallFailed as error:
        return Finding.of("strides", trial.case, error, when, cause=cause, declaration="contiguous=True")
    return trial.judge("strides", results, when=when, cause=cause, declaration="contiguous=True")

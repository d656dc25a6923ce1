"""The means to try a kernel on any case: its workers, its references, and what is known of its rounding."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch

from ...fixtures import Case, Space
from ..numerics.oracle import Oracle
from ..numerics.precision import Precision
from ..numerics.sharding import Sharding
from ..ranks.executor import Executor
from ..ranks.pool import Meanwhile
from ..ranks.requests import Conditions
from ..spec.amendment import amended
from ..spec.declaration import Declaration
from ..spec.op import Op
from ..spec.recent import Recent
from ..spec.slot import GRAD_OUT, Tensors
from ..worker.call import run_once
from ..worker.state import Given
from .memory_states import MemoryStates

_ORACLES_KEPT = 4  # an investigation comes back to the same few cases, and a large one's reference takes seconds
Drawing = Callable[[Op, Case, Space], Tensors]  # returns what the op's family does


class Runner:
    """It is never changed: `under` and `with_unusual_inputs` return copies that share its workers and references.

    `given` tensors are the inputs of their case, and `draw` may have those of others ready. Without `has_kernel` only
    results are at hand, and nothing can run.
    """

    def __init__(
        self,
        executor: Executor,
        given: Given | None = None,
        has_kernel: bool = True,
        advice: str = "",
        draw: Drawing | None = None,
    ) -> None:
        declaration = amended(executor.declaration, advice)
        if given and not given.has_gradient:
            declaration = dataclasses.replace(declaration, backward=False)
        self.executor, self.declaration, self.op, self.has_kernel = executor, declaration, declaration.op, has_kernel
        self.conditions = Conditions(given=given, advice=advice, avoids_slow_configs=executor.settings.covers)
        self.unusual = executor.settings.fuzz  # checks may use inputs that many kernels do not promise to handle
        self.precision = Precision()
        # No reference to `self` in the cache: a cycle would keep gigabytes alive until the next collection.
        self.oracle = Recent(
            self.op, functools.partial(_oracle, executor, declaration, self.conditions, draw), _ORACLES_KEPT
        )

    def under(self, **conditions: Any) -> "Runner":
        """A copy whose requests have other `Conditions`."""
        other = copy.copy(self)
        other.conditions = dataclasses.replace(self.conditions, **conditions)
        return other

    def amended(self, advice: str) -> "Runner":
        """A runner for the same kernel with `advice` added to its declaration."""
        given = self.conditions.given
        # A new token has the inputs sent again, as they may be encoded otherwise.
        given = given and Given(given.case, given.inputs, given.has_gradient)
        other = Runner(self.executor, given, self.has_kernel, advice)
        other.unusual, other.precision = self.unusual, self.precision
        return other

    def loosened(self) -> "Runner":
        """A copy that sees only plain faults, and sooner, if the op has a loose reference."""
        if not self.op.loose_reference:
            return self
        other = copy.copy(self)
        other.op = dataclasses.replace(self.op, reference=self.op.loose_reference, rough_reference=None)
        other.declaration = dataclasses.replace(self.declaration, op=other.op)
        other.oracle = Recent(
            other.op, functools.partial(_oracle, self.executor, other.declaration, self.conditions, None), 1
        )
        return other

    def with_unusual_inputs(self) -> "Runner":
        other = copy.copy(self)
        other.unusual = True
        return other

    def ask(
        self,
        procedure: Callable[..., Any],
        case: Case,
        may_compile: bool = False,
        meanwhile: Meanwhile = None,
        **arguments: Any,
    ) -> list[Any]:
        """What `procedure(worker, case, **arguments)` returns on each rank. Raises `CallFailed` or `Unsupported`."""
        return self.executor.ask(procedure, case, arguments, self.conditions, may_compile, meanwhile)

    def results_on(
        self, case: Case, sharding: Sharding, inputs: Tensors, backward: bool = True, may_compile: bool = False
    ) -> Tensors:
        """The kernel's whole results for `inputs`, which have the shapes of those of `case`."""
        return _results_on(self.executor, self.conditions, case, sharding, inputs, backward, may_compile)


def _results_on(
    executor: Executor,
    conditions: Conditions,
    case: Case,
    sharding: Sharding,
    inputs: Tensors,
    backward: bool,
    may_compile: bool = False,
) -> Tensors:
    arguments = {"setup": MemoryStates.of(executor.declaration, case).zeroed, "inputs": inputs, "backward": backward}
    by_rank = executor.ask(run_once, case, arguments, conditions, may_compile)
    return sharding.assemble([seen.results for seen in by_rank])


def _oracle(
    executor: Executor, declaration: Declaration, conditions: Conditions, draw: Drawing | None, case: Case
) -> Oracle:
    op, given = declaration.op, conditions.given
    inputs = given.inputs if given and given.case == case else None
    if inputs is not None and op.gradients and GRAD_OUT not in inputs:
        # Diagnosis counts on an incoming gradient, though the reference of a forward never reads it.
        shape = [op.extents(case)[axis] for axis in op.slot(GRAD_OUT).axes]
        inputs = inputs | {GRAD_OUT: torch.ones((), dtype=case.torch_dtype).expand(shape)}
    if inputs is None and draw:
        inputs = draw(op, case, declaration.space())
    forward = functools.partial(_results_on, executor, conditions, case, backward=False)
    return Oracle(declaration, case, executor.device, inputs, forward)

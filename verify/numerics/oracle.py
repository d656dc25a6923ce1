"""The right answers for one case."""

from collections.abc import Callable
from typing import Any

import torch

from ...fixtures import Case
from ...refs import Estimate
from ..ops.attention.dropout import Pattern
from ..spec.declaration import Declaration
from ..spec.op import GRAD_OUT, Tensors
from .compare import Mismatch, compare_values, tells_from_zero
from .sharding import Sharding

_WORTH_A_GPU = 2**24  # work


class Oracle:
    """The oracle of a context-parallel case is the unsharded reference, with `sharding` as the index map."""

    def __init__(self, declaration: Declaration, case: Case, device: str, inputs: Tensors | None = None) -> None:
        """`inputs` stand in for the case's own."""
        self.declaration, self.op, self.case = declaration, declaration.op, case
        self.device = device if self.op.work(case) > _WORTH_A_GPU else "cpu"
        self.inputs = self.op.build(case, declaration.space()) if inputs is None else inputs
        self.sharding = Sharding(declaration, case, self.inputs)
        self.pattern: Callable[[], Pattern] | None = None  # of dropout, which only the kernel knows
        self._expected: dict[frozenset[str], dict[str, Estimate]] = {}

    def expected(self, terms: frozenset[str]) -> dict[str, Estimate]:
        """`compute`, remembered for the first two sets of terms and the latest."""
        if terms not in self._expected:
            if len(self._expected) > 2:
                self._expected.popitem()
            self._expected[terms] = self.compute(terms)
        return self._expected[terms]

    def compute(self, terms: frozenset[str] = frozenset(), **changes: Any) -> dict[str, Estimate]:
        """With the declared rounding and `terms`. `changes` replace inputs, options or conventions."""
        declaration = self.declaration
        arguments = {name: getattr(declaration, name) for name in self.op.conventions}
        arguments |= {name: self.case.sizes[size] for name, size in self.op.size_keywords.items()}
        arguments |= {**self.case.options, **self.inputs, **changes}
        if self.pattern:
            arguments["kept"] = self.pattern().kept
        if not declaration.backward:
            arguments.pop(GRAD_OUT, None)
        arguments = {name: x.to(self.device) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
        return self.op.reference(**arguments, rounds=declaration.rounds | terms, ranks=self.case.ranks)

    def mismatches(self, results: Tensors, expected: dict[str, Estimate]) -> list[Mismatch]:
        """Outputs first, then gradients."""
        names = self.op.numeric(results)
        discrete = self.op.judge(self.case, results, expected) if self.op.judge and len(names) < len(results) else []
        return discrete + [found for name in names if (found := compare_values(name, results[name], expected[name]))]

    def proves_something(self, terms: frozenset[str]) -> bool:
        """False if a kernel that returned nothing but zeros would pass."""
        expected = self.expected(terms)
        logarithms = [name for name, slot in self.op.outputs.items() if slot.logarithm]
        return any(tells_from_zero(x) for name, x in expected.items() if name not in logarithms)

"""The right answers for one case."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ...fixtures import Case
from ...refs import Estimate
from ...refs.noise.quantised import TERMS_AFTER_SOFTMAX
from ...refs.noise.rounding import Rounding
from ..accelerator import reference_device
from ..errors import Unsupported
from ..spec.declaration import Declaration
from ..spec.mismatch import Mismatch
from ..spec.slot import GRAD_OUT, Tensors
from .compare import compare_values, tells_from_zero
from .sharding import Sharding

_WORTH_A_GPU = 2**24  # work
Forward = Callable[[Sharding, Tensors], Tensors]  # the kernel's outputs for other inputs of the sharding's case


class Oracle:
    """The oracle of a context-parallel case is the unsharded reference, with `sharding` as the index map."""

    def __init__(
        self,
        declaration: Declaration,
        case: Case,
        device: str,
        inputs: Tensors | None = None,
        forward: Forward | None = None,
    ) -> None:
        """`inputs` stand in for the case's own. A case on which the kernel draws random numbers needs `forward`."""
        self._forward = forward
        self.declaration, self.op, self.case = declaration, declaration.op, case
        self.device = reference_device(device) if self.op.family.work(case) > _WORTH_A_GPU else "cpu"
        self.inputs = self.op.family.inputs(case, declaration.space()) if inputs is None else inputs
        self.sharding = Sharding(declaration, case, self.inputs)
        self._drawn: Tensors | None = None
        self._rough: dict[str, Estimate] | None = None
        self._without_rounds: Oracle | None = None
        self._expected: dict[frozenset[str], dict[str, Estimate]] = {}

    def expected(self, terms: frozenset[str]) -> dict[str, Estimate]:
        """What `compute` returns, remembered for the first two sets of terms and the latest."""
        if terms not in self._expected:
            if len(self._expected) > 2:
                self._expected.popitem()
            self._expected[terms] = self.compute(terms)
        return self._expected[terms]

    def roughly_expected(self) -> dict[str, Estimate]:
        """`expected` for the declared rounding if that is at hand, or else what the op's rough reference returns."""
        if self.op.rough_reference is None or frozenset() in self._expected:
            return self.expected(frozenset())
        self._rough = self._rough or self._run(self.op.rough_reference, frozenset(), {})
        return self._rough

    def compute(self, terms: frozenset[str] = frozenset(), **changes: Any) -> dict[str, Estimate]:
        """Runs the reference with the declared rounding and `terms`. `changes` replace any of its arguments."""
        return self._run(self.op.reference, terms, changes)

    def _run(
        self, reference: Callable[..., dict[str, Estimate]], terms: frozenset[str], changes: dict[str, Any]
    ) -> dict[str, Estimate]:
        declaration = self.declaration
        arguments = {x.name: value for x, value in declaration.followed() if x.in_reference}
        arguments |= {name: self.case.sizes[size] for name, size in self.op.size_keywords.items()}
        arguments |= {**self.case.options, **self.inputs, **changes, **self.drawn()}
        if not declaration.backward:
            arguments.pop(GRAD_OUT, None)
        arguments = {name: x.to(self.device) if isinstance(x, torch.Tensor) else x for name, x in arguments.items()}
        run, terms = functools.partial(reference, **arguments, ranks=self.case.ranks), declaration.rounds | terms
        expected = run(rounds=terms)
        if "partials" not in terms and (added := self.sharding.added_up(expected)):
            # No kernel can avoid rounding the parts that it must return.
            in_parts = run(rounds=terms | {"partials"})
            expected |= {name: _with_sigma_of(expected[name], in_parts[name], at) for name, at in added.items()}
        for name, dtype in self.case.dtypes.items():
            if f"d{name}" in expected and (dtype != self.case.dtype or self.op.slot(name).float32):
                expected[f"d{name}"] = _rounded_to(getattr(torch, dtype), expected[f"d{name}"])
        return expected

    def without_rounds(self) -> "Oracle":
        """The oracle of the same case for a kernel that declares no `rounds`, and narrows neither q nor k.

        Narrowed weights and values stay: the softmax does not magnify their errors.
        """
        if self.declaration.rounds <= TERMS_AFTER_SOFTMAX:
            return self
        if self._without_rounds is None:
            self.drawn()
            self._without_rounds = tight = copy.copy(self)
            tight.declaration = dataclasses.replace(
                self.declaration, rounds=self.declaration.rounds & TERMS_AFTER_SOFTMAX
            )
            tight._expected, tight._rough = {}, None
        return self._without_rounds

    def kernel_outputs(self, inputs: Tensors) -> Tensors:
        """Runs the kernel's forward on other inputs of the same shapes."""
        if self._forward is None:
            raise Unsupported("only its results are at hand")
        return self._forward(self.sharding, inputs)

    def drawn(self) -> Tensors:
        """The kernel's random draws as arguments of the reference, recovered once. Empty if it draws none."""
        if self.op.randomness is None or self._forward is None or not self.op.random_option(self.case):
            return {}
        if self._drawn is None:
            self._drawn = self.op.randomness.recover(self, self.kernel_outputs)
        return self._drawn

    def mismatches(self, results: Tensors, expected: dict[str, Estimate]) -> list[Mismatch]:
        """The results that the pass rule rejects: outputs first, then gradients."""
        names = self.op.numeric(results)
        discrete = self.op.judge(self.case, results, expected) if self.op.judge and len(names) < len(results) else []
        return discrete + [found for name in names if (found := compare_values(name, results[name], expected[name]))]

    def worst_version(self, shares: Sequence[Tensors]) -> Tensors:
        """The ranks' results as a whole. Where each rank has a copy and those differ, it has the least right one."""
        versions = self.sharding.versions(shares)
        worst, excess = next(versions), None
        for other in versions:
            excess = self._excess(worst) if excess is None else excess
            if (its := self._excess(other)) > excess:
                worst, excess = other, its
        return worst

    def _excess(self, results: Tensors) -> float:
        return sum(found.excess for found in self.mismatches(results, self.expected(frozenset())))

    def is_informative(self, terms: frozenset[str]) -> bool:
        """Whether a kernel that returned nothing but zeros would fail."""
        expected = self.expected(terms) if terms else self.roughly_expected()
        logarithms = [name for name, slot in self.op.outputs.items() if slot.logarithm]
        return any(tells_from_zero(x) for name, x in expected.items() if name not in logarithms)


def _rounded_to(dtype: torch.dtype, estimate: Estimate) -> Estimate:
    """Adds the cast of a gradient to its input's own dtype."""
    rounding = Rounding(dtype)
    cast = (rounding.storage * estimate.value.square() + rounding.underflow).sqrt()
    return dataclasses.replace(estimate, sigma=estimate.sigma.hypot(cast))


def _with_sigma_of(estimate: Estimate, other: Estimate, marked: torch.Tensor) -> Estimate:
    marked, wide = marked.to(estimate.sigma.device), estimate.float32_sigma
    if wide is not None and other.float32_sigma is not None:
        wide = other.float32_sigma.where(marked, wide)
    return dataclasses.replace(estimate, sigma=other.sigma.where(marked, estimate.sigma), float32_sigma=wide)

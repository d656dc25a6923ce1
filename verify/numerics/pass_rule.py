"""The pass rule for one case: whether results are right, only round more than is declared, or are wrong."""

from collections.abc import Callable

from ...fixtures import Case
from ..spec.mismatch import Mismatch
from ..spec.slot import Tensors
from .oracle import Oracle
from .precision import ALL, NONE, Precision, bias, standing_out

Rerun = Callable[[Case], tuple[Oracle, Tensors]]  # runs the kernel on a case with the same shapes and other values
_SAME_BIAS = 0.2  # by which two fitted ratios' distances from 1 may differ


class PassRule:
    """An error that undeclared rounding could explain is a fault if it comes back on other values.

    Without `rerun` that cannot be tried, and `doubt` says what was suspect. If the rule `learns`, the rounding that
    it finds is added to `precision`.
    """

    def __init__(self, oracle: Oracle, precision: Precision, learns: bool, rerun: Rerun | None) -> None:
        self.oracle, self.precision, self.learns, self._rerun = oracle, precision, learns, rerun
        self.terms = NONE  # the undeclared rounding that results needed
        self.imprecise: tuple[Oracle, Tensors] | None = None  # results that needed it
        self.doubt = ""

    def faults(self, results: Tensors, oracle: Oracle) -> list[Mismatch]:
        """The mismatches that no rounding explains. `oracle` is the rule's own, or that of a sibling case."""
        if not (mismatches := oracle.mismatches(results, oracle.expected(NONE))):
            return []
        if (terms := self.precision.explanation(oracle, results)) is None:
            beyond_all = {found.output for found in oracle.mismatches(results, oracle.expected(ALL))}
            beyond_known = oracle.mismatches(results, oracle.expected(self.precision.needed))
            return [found for found in beyond_known if found.output in beyond_all]
        if oracle is self.oracle and (faulty := self._with_recurring_rows(results, terms)):
            return [found for found in mismatches if found.output in faulty]
        if oracle is self.oracle and terms != self.precision.needed and self._is_biased(results):
            return mismatches
        if self.learns and terms != self.precision.needed:
            self.precision.learn(oracle, results)
        self.terms = self.precision.needed if self.learns else terms
        self.imprecise = oracle, results
        return []

    def _is_biased(self, results: Tensors) -> bool:
        """Whether one ratio explains the error, and the same one does on other values."""
        case = self.oracle.case
        try_options = self._rerun is None or self.oracle.op.policy(case).affords_more_references
        if not (first := bias(self.oracle, results, try_options)):
            return False
        name, ratio = first
        if self._rerun is None:
            self.doubt = f"The error looks like {name} times {ratio:.4g}, not like rounding."
            return False
        oracle, others = self._rerun(case.replace(values=(), seed=case.seed + 1))
        again = bias(oracle, {key: x for key, x in others.items() if key in results}, try_options)
        return again is not None and again[0] == name and abs(again[1] - ratio) < _SAME_BIAS * abs(ratio - 1)

    def _with_recurring_rows(self, results: Tensors, terms: frozenset[str]) -> list[str]:
        """The results in which a few rows stand out, and do so again on other values: bad luck would move."""
        if not (suspects := standing_out(self.oracle, results, terms)):
            return []
        if self._rerun is None:
            self.doubt = f"The error is in a few rows of {', '.join(suspects)}, while rounding shows all over."
            return []
        case = self.oracle.case
        for step, values in enumerate(self.oracle.op.plain_values, 1):
            oracle, others = self._rerun(case.replace(values=values, seed=case.seed + step))
            recurring = standing_out(oracle, {name: others[name] for name in suspects if name in others}, terms)
            if faulty := [name for name, rows in recurring.items() if (rows & suspects[name]).any()]:
                return faulty
        return []

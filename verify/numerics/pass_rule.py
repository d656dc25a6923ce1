"""The pass rule for one case: whether results are right, only round more than is declared, or are wrong."""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from ...fixtures import Case
from ..spec.mismatch import Mismatch
from ..spec.slot import Tensors
from . import gross
from .compare import compare_values
from .oracle import Oracle
from .precision import ALL, NONE, Precision, bias, path_of, standing_out

Rerun = Callable[[Case], tuple[Oracle, Tensors]]  # runs the kernel on a case with the same shapes and other values
_SAME_BIAS = 0.2  # by which two fitted ratios' distances from 1 may differ
_ONLY_ON_EXTREME_VALUES = (
    "it goes wrong only on such extreme values: on moderate ones it shows none of the rounding that could explain this"
)


class Rejection(NamedTuple):
    """Wrong results. `cause` is set where they are within some rounding's limit, and wrong by their form."""

    mismatches: Sequence[Mismatch]
    cause: str = ""


class PassRule:
    """An error within the limit of some rounding must also look like that rounding, here and on other values.

    Without `rerun` other values cannot be tried, and `doubt` says what was suspect. If the rule `learns`, the
    undeclared rounding that it finds is added to `precision`.
    """

    def __init__(self, oracle: Oracle, precision: Precision, learns: bool, rerun: Rerun | None) -> None:
        self.oracle, self.precision, self.learns, self._rerun = oracle, precision, learns, rerun
        self.terms = NONE  # the undeclared rounding that results needed
        self.imprecise: tuple[Oracle, Tensors] | None = None  # results that needed it
        self.undecided = False  # a gross error may be rounding or a fault, so the case is no evidence
        self.doubt = ""

    def apply(self, results: Tensors, oracle: Oracle, is_plain_call: bool) -> Rejection | None:
        """`oracle` is the rule's own, or that of a sibling case. Only a plain call takes the path that a rerun does."""
        mismatches, own = oracle.mismatches(results, oracle.roughly_expected()), oracle is self.oracle
        if mismatches and oracle.op.rough_reference:
            mismatches = oracle.mismatches(results, oracle.expected(NONE))
        if (terms := self.precision.explanation(oracle, results) if mismatches else NONE) is None:
            beyond_all = {found.output for found in oracle.mismatches(results, oracle.expected(ALL))}
            return _of(oracle.mismatches(results, oracle.expected(self.precision.needed)), beyond_all)
        if own and terms and (faulty := self._with_recurring_rows(results, terms)):
            return _of(mismatches, faulty)
        if own and terms and terms != self.precision.needed and self._is_biased(results):
            return Rejection(mismatches)
        if own and (terms or oracle.declaration.rounds) and (rejection := self._gross(results, terms, is_plain_call)):
            return rejection
        if terms and not self.undecided:
            if self.learns and terms != self.precision.needed:
                self.precision.learn(oracle, results)
            self.terms = self.precision.needed if self.learns else terms
            self.imprecise = oracle, results
        return None

    def is_evidence(self) -> bool:
        """Whether passing this case says something: results of zeros would not have, and no gross error is open."""
        return not self.undecided and self.oracle.is_informative(self.terms)

    def _is_biased(self, results: Tensors) -> bool:
        """Whether one ratio explains the error, and the same one does on other values."""
        case = self.oracle.case
        try_options = self._rerun is None or self.oracle.op.policy(case).affords_more_references
        if not (first := bias(self.oracle, results, try_options)):
            return False
        name, ratio = first
        if self._rerun is None:  # the other values are those of the other tokens
            self.doubt = f"The error looks like {name} times {ratio:.4g}, not like rounding."
            return gross.tokens_are_unlike(self.oracle)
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

    def _gross(self, results: Tensors, terms: frozenset[str], is_plain_call: bool) -> Rejection | None:
        """Rejects what no rounding does, whether it is declared or not."""
        oracle, op = self.oracle, self.oracle.op
        loose = oracle.expected(terms) if terms else oracle.roughly_expected()
        if op.policy(oracle.case).held_alone or not gross.may_hide_errors(oracle, results, loose):
            return None
        tight = oracle.without_rounds()
        if not (mismatches := tight.mismatches(results, tight.expected(NONE))):
            return None
        if zeroed := gross.with_zeroed_rows(tight, results):
            return _of(mismatches, zeroed, f"whole rows of {zeroed[0]} are zero or nearly so, which no rounding does")
        if gross.tokens_are_unlike(tight) and (found := bias(tight, results, try_options=self._rerun is None)):
            cause = f"{found[0]} is {found[1]:.4g} times what it should be, for every token, which no rounding does"
            return Rejection(mismatches, cause)
        if not is_plain_call or not (rows := gross.gross_rows(tight, results)):
            return None
        if self._rerun is None:
            cause = "some rows are far off, and the others show none of the rounding that could explain this"
            return _of(mismatches, rows, cause) if self._is_absent_in_other_rows(results, rows) else None
        if lost := self._lost_on_ordinary_values(self._rerun, results):
            return _of(mismatches, lost)
        if broken := op.invariant(oracle, oracle.declaration.rounds | (ALL if terms else NONE)):
            return _of(mismatches, rows, broken)
        refuted = self._refuted_on_moderate_values(self._rerun, results, terms, rows)
        return None if refuted is None else _of(mismatches, rows, refuted)

    def _lost_on_ordinary_values(self, rerun: Rerun, results: Tensors) -> list[str]:
        """Long enough, a 16-bit running sum could excuse anything. On ordinary values its errors mostly cancel."""
        case, lost = self.oracle.case, gross.lost_to_length(self.oracle, results)
        if not lost or not case.values:
            return lost
        oracle, others = rerun(case.replace(values=(), seed=case.seed + 1))
        return [name for name in gross.lost_to_length(oracle, others) if name in lost]

    def _refuted_on_moderate_values(
        self, rerun: Rerun, results: Tensors, terms: frozenset[str], rows: Tensors
    ) -> str | None:
        """A cause, which may be empty, if on values that can tell the same call rounds far less or is plainly wrong.

        If that stays open, the case is undecided.
        """
        case = self.oracle.case
        if (path := path_of(case)) in self.precision.confirmed:
            return None
        for step, values in enumerate(self.oracle.op.moderate_values, 1):
            oracle, others = rerun(case.replace(values=values, seed=case.seed + step))
            tight = oracle.without_rounds()
            if not tight.mismatches(others, tight.expected(NONE)):
                if gross.is_out_of_proportion((self.oracle, results), (oracle, others), terms, rows):
                    return _ONLY_ON_EXTREME_VALUES
            elif not gross.gross_rows(tight, others):
                self.precision.confirmed.add(path)
                if terms and self.learns and oracle.mismatches(others, oracle.expected(self.precision.needed)):
                    self._learn_from(oracle, others)
                return None
            elif any(found.output in rows for found in oracle.mismatches(others, oracle.expected(ALL))):
                return ""
        self.undecided = bool(self.oracle.op.moderate_values)
        return None

    def _is_absent_in_other_rows(self, results: Tensors, rows: Tensors) -> bool:
        """The same for captured results, whose other rows stand in for other values."""
        oracle, name = self.oracle, next(iter(rows))
        others, right = gross.without_rows(results[name], rows[name]), oracle.without_rounds().expected(NONE)[name]
        if compare_values(name, others.where(~others.isnan(), right.value.to(others)), right):
            return False
        alone = [frozenset([term]) for term in sorted(ALL)]
        suspects = [x for x in alone if not compare_values(name, results[name], oracle.expected(x)[name])] or [ALL]
        self.undecided = not all(
            gross.is_out_of_proportion((oracle, results), (oracle, {name: others}), terms, {name: rows[name]})
            for terms in suspects
        )
        return not self.undecided

    def _learn_from(self, oracle: Oracle, results: Tensors) -> None:
        """Learns from moderate values, on which the terms differ most, if rounding explains those results."""
        if self.precision.explanation(oracle, results):
            self.precision.learn(oracle, results)


def _of(mismatches: Sequence[Mismatch], names: Collection[str], cause: str = "") -> Rejection | None:
    """The rejection of those of `mismatches` that are named, if there are any."""
    chosen = [found for found in mismatches if found.output in names]
    return Rejection(chosen, cause) if chosen else None

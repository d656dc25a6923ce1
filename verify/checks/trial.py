"""The driver's side of one case: it has the kernel run, and judges what comes back."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...fixtures import Case
from ..errors import CallFailed, Unsupported
from ..numerics.compare import Mismatch
from ..numerics.locations import describe
from ..numerics.oracle import Oracle
from ..numerics.precision import ALL, NONE, Precision, bias, standing_out
from ..ops.attention.dropout import Pattern
from ..ranks.executor import LARGE, Executor
from ..spec.op import Tensors
from ..worker.call import Evidence, Packed, Setup, run_once
from ..worker.guarded_memory import FINITE, NAN, SUBNORMAL, ZERO


@dataclass(frozen=True)
class Finding:
    """A failed check. `kind` is wrong, nonfinite, exception, contract, crash or hang."""

    check: str
    case: Case
    message: str
    kind: str = "wrong"
    output: str | None = None
    cause: str = ""
    declaration: str = ""  # that would make the failure go away
    stack: str = ""
    mismatches: Sequence[Mismatch] = ()
    results: Tensors = field(default_factory=dict)
    setup: Setup | None = None  # of the one call that shows it

    @classmethod
    def of(cls, check: str, case: Case, error: CallFailed, when: str = "", **details: Any) -> "Finding":
        return cls(check, case, when + str(error), error.kind, error.output, stack=error.stack, **details)


@dataclass(frozen=True)
class Check:
    name: str
    summary: str
    run: Callable[["Trial"], Finding | None]
    idle: Callable[["Trial"], str | None] = lambda trial: None  # why it has nothing to do on a case
    takes_turns: bool = False  # costly, so most cases get only one such check


@dataclass(frozen=True)
class Run:
    results: Tensors  # whole; without those that repeat the first call's bits
    evidence: list[Evidence]  # by rank


class Trial:
    def __init__(
        self, executor: Executor, precision: Precision, case: Case, thorough: bool = True, learns: bool = False
    ) -> None:
        self.executor, self.precision, self.case = executor, precision, case
        self.declaration, self.op = executor.declaration, executor.declaration.op
        self.thorough, self.learns = thorough, learns
        self.space = self.declaration.space([case.ranks], unusual=executor.settings.fuzz)
        self.oracle = self.oracle_of(case.one_period())
        self.terms = NONE  # the undeclared rounding that this case's results needed
        self.rough: tuple[Oracle, Tensors] | None = None  # results that needed it
        self.repeats = 0
        self.comparable = True  # False where a skipped `values` check would have failed
        self._runs: dict[Setup, Run] = {}
        self._first: list[Packed] = []

        skipped = self.declaration.skip
        # Zeros in new memory and round the inputs: the kindest state, in which `values` fails for reasons of its own.
        self.zeroed = Setup(fresh=None if "poison" in skipped and "guards" in skipped else ZERO)
        # Two patterns: a maximum or a select hides NaN, and a product with zero hides anything else.
        self.poisoned = [
            Setup(
                bands=ZERO if "guards" in skipped else bands, fresh=self.zeroed.fresh if "poison" in skipped else fresh
            )
            for bands, fresh in ((NAN, NAN), (SUBNORMAL, FINITE))
        ]
        excused = {*skipped, *(known.check for known in self.declaration.known if known.applies(case))}
        self.plain = self.zeroed if excused & {"poison", "guards"} else Setup()
        self.opening = self.poisoned[0]  # one call serves three checks, as long as all goes well

    def oracle_of(self, case: Case) -> Oracle:
        oracle = self.executor.oracle(case)
        if case.options.get("dropout") and oracle.pattern is None:
            oracle.pattern = functools.cache(lambda: self.pattern_of(oracle, case, whole=True))
        return oracle

    def pattern_of(self, oracle: Oracle, seeded: Case, whole: bool) -> Pattern:
        """Of dropout, under the seed of the case `seeded`."""
        if self.op.pattern is None:
            raise Unsupported(f"dropout cannot be verified for {self.op.name}")
        return self.op.pattern(oracle, lambda inputs: self.run_on(inputs, backward=False, case=seeded), whole)

    def ask(self, procedure: Callable[..., Any], **arguments: Any) -> list[Any]:
        return self.executor.ask(procedure, self.case, **arguments)

    def open(self, setup: Setup) -> Run:
        """Makes the call that later ones are compared with, and keeps it as `first`."""
        self.oracle.sharding.validate()
        if self._first:
            self._runs[self.opening] = self.first  # no longer the standard, so it must be judged in full
        evidence = self.ask(run_once, setup=setup, first=True, inspect=True)
        self.opening, self._first = setup, [x.results for x in evidence]
        self.first: Run = Run(self.whole(self._first), evidence)
        self._runs[setup] = Run({}, evidence)
        return self.first

    def run(self, setup: Setup, may_compile: bool = False, inspect: bool = False) -> Run:
        if setup not in self._runs:
            evidence = self.ask(run_once, setup=setup, may_compile=may_compile, inspect=inspect)
            self._runs[setup] = Run(self.whole([x.results for x in evidence]), evidence)
        return self._runs[setup]

    def run_on(self, inputs: Tensors, backward: bool = True, case: Case | None = None) -> Tensors:
        """The results for other contents of the same shapes. `case` differs from this one in its seed and values."""
        evidence = self.executor.ask(run_once, case or self.case, setup=self.zeroed, inputs=inputs, backward=backward)
        return self.whole([x.results for x in evidence])

    def whole(self, packed: Sequence[Packed], oracle: Oracle | None = None) -> Tensors:
        """Puts the ranks' results together, leaving out those that every rank repeated bit for bit."""
        changed = {name for share in packed for name, x in share.items() if x is not None}
        if self.op.judge and changed & self.op.outputs.keys():  # it reads them together
            changed |= self.op.outputs.keys()
        shares: list[Any] = [
            {name: self._first[rank][name] if x is None else x for name, x in share.items() if name in changed}
            for rank, share in enumerate(packed)
        ]
        return (oracle or self.oracle).sharding.assemble(shares)

    def judge(
        self, check: str, results: Tensors, oracle: Oracle | None = None, when: str = "", **details: Any
    ) -> Finding | None:
        """Applies the pass rule. `when` starts the message; `details` go into the finding."""
        oracle = oracle or self.oracle
        if not results or not self.comparable or not (mismatches := self._unexplained(results, oracle)):
            return None
        first, *others = mismatches
        message = when + describe(oracle.sharding, first)
        message += f"; also wrong: {', '.join(other.output for other in others)}" if others else ""
        kind = "wrong" if first.finite else "nonfinite"
        return Finding(check, self.case, message, kind, first.output, mismatches=mismatches, results=results, **details)

    def _unexplained(self, results: Tensors, oracle: Oracle) -> list[Mismatch]:
        if not (mismatches := oracle.mismatches(results, oracle.expected(NONE))):
            return []
        if (terms := self.precision.explanation(oracle, results)) is None:
            hopeless = {found.output for found in oracle.mismatches(results, oracle.expected(ALL))}
            known = oracle.mismatches(results, oracle.expected(self.precision.needed))
            return [found for found in known if found.output in hopeless]
        if oracle is self.oracle and (faulty := self._stays_in_place(results, terms)):
            return [found for found in mismatches if found.output in faulty]
        if oracle is self.oracle and terms != self.precision.needed and self._is_biased(results):
            return mismatches
        if self.learns and terms != self.precision.needed:
            self.precision.learn(oracle, results)
        self.terms = self.precision.needed if self.learns else terms
        self.rough = oracle, results
        return []

    def _is_biased(self, results: Tensors) -> bool:
        """Whether one ratio explains the error, and the same one does on other values."""
        try_options = self.op.work(self.oracle.case) <= LARGE
        if self.case.period or not (first := bias(self.oracle, results, try_options)):
            return False
        oracle = self.oracle_of(self.case.replace(values=(), seed=self.case.seed + 1))
        again = bias(
            oracle,
            {name: x for name, x in self.run_on(oracle.inputs, case=oracle.case).items() if name in results},
            try_options,
        )
        return again is not None and again[0] == first[0] and abs(again[1] - first[1]) < 0.2 * abs(first[1] - 1)

    def _stays_in_place(self, results: Tensors, terms: frozenset[str]) -> list[str]:
        """The results in which a few rows stand out, and do so again on other values: bad luck would move."""
        if self.case.period or not (suspects := standing_out(self.oracle, results, terms)):
            return []
        for step, values in enumerate(self.op.plain_values, 1):
            oracle = self.oracle_of(self.case.replace(values=values, seed=self.case.seed + step))
            again = self.run_on(oracle.inputs, case=oracle.case)
            recurring = standing_out(oracle, {name: again[name] for name in suspects if name in again}, terms)
            if faulty := [name for name, rows in recurring.items() if (rows & suspects[name]).any()]:
                return faulty
        return []

"""One case of one kernel, as a check sees it: it has the kernel called, and each kind of call only once."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ...fixtures import Case
from ...fixtures.recipe import Recipe
from ..numerics.oracle import Oracle
from ..numerics.pass_rule import PassRule
from ..ranks.trace.journal import Snapshot
from ..spec.slot import Tensors
from ..worker.call import Observation, Setup, run_once
from ..worker.compilers.events import Choice, Variant
from ..worker.state import Packed, unpack
from .finding import Finding, WrongValues
from .memory_states import MemoryStates
from .runner import Runner


@dataclass(frozen=True)
class Run:
    """One call on every rank."""

    results: Tensors  # whole; without those that repeat the first call's bits
    by_rank: list[Observation]
    journals: list[Snapshot]


class Trial:
    """A `thorough` trial gets each check in full. One that `learns` adds the rounding that it finds to the runner's."""

    def __init__(self, runner: Runner, case: Case, thorough: bool = True, learns: bool = False) -> None:
        self.runner, self.case, self.thorough = runner, case, thorough
        self.declaration, self.op = runner.declaration, runner.op
        self.space = self.declaration.space([case.ranks], unusual=runner.unusual)
        self.memory = MemoryStates.of(self.declaration, case)
        self._learns = learns
        self.opening = self.memory.poisoned[0]  # one call serves three checks, as long as all goes well
        self.repeats = 0
        self.comparable = True  # False where a skipped `values` check would have failed
        self._runs: dict[Setup, Run] = {}
        self._first: list[Packed] = []
        self.choices: list[Choice] = []  # these two are of the first call
        self.variants: set[Variant] = set()

    @functools.cached_property
    def oracle(self) -> Oracle:
        return self.runner.oracle(self.case.one_period())

    @functools.cached_property
    def pass_rule(self) -> PassRule:
        can_rerun = self.runner.has_kernel and not self.case.period
        rerun = functools.partial(_rerun, self.runner, self.oracle, self.configs) if can_rerun else None
        return PassRule(self.oracle, self.runner.precision, self._learns, rerun)

    @property
    def configs(self) -> dict[str, str]:
        """The configuration that each autotuner had in the first call."""
        unfit = {(x.tuner, x.config) for x in self.choices if not x.fits}
        return {x.tuner: x.config for x in self.choices[::-1] if (x.tuner, x.config) not in unfit}

    @property
    def has_results(self) -> bool:
        return bool(self._first)

    def on(self, case: Case) -> "Trial":
        """A trial of the same kernel on another case."""
        return Trial(self.runner, case)

    def siblings(self) -> list[Case]:
        """The case's siblings that the kernel must get right."""
        family, known = self.op.family, self.declaration.known
        case = self.case.replace(configs=self.configs or self.case.configs)
        admitted = (other for other in family.siblings(self.space, case) if family.admits(self.space, other))
        return [other for other in admitted if not any(bug.applies(other) for bug in known)]

    @property
    def can_try_other_cases(self) -> bool:
        """False where the inputs, or the results, come from a file."""
        return self.runner.has_kernel and not self.runner.conditions.given

    def on_usual_sizes(self, **sizes: int) -> "Trial | None":
        """A trial with the same options and params on the op's usual sizes, apart from `sizes`, if there is one."""
        if not self.can_try_other_cases:
            return None
        recipe = Recipe({"ranks": self.case.ranks, **sizes}, self.case.active_options)
        params = {**self.space.params, **{name: [x] for name, x in self.case.params.items()}}
        case = self.op.family.fit(dataclasses.replace(self.space, dtypes=[self.case.dtype], params=params), recipe, 0)
        is_cheap = case and self.op.policy(case).affords_more_references
        return self.on(case.replace(configs=self.case.configs)) if case and is_cheap else None

    def ask(self, procedure: Callable[..., Any], **arguments: Any) -> list[Any]:
        """What `procedure(worker, case, **arguments)` returns on each rank. Raises `CallFailed` or `Unsupported`."""
        return self.runner.ask(procedure, self.case, **arguments)

    def open(self, setup: Setup) -> Run:
        """Makes the call that later ones are compared with, and keeps it as `first`."""
        self.oracle.sharding.validate()
        if self._first:
            self._runs[self.opening] = self.first  # no longer the standard, so it must be judged in full
        # Ranks spend much of their time waiting for each other. The reference of a random case calls the kernel.
        is_cheap = self.op.policy(self.case).affords_more_references and not self.op.random_option(self.case)
        meanwhile = self.oracle.roughly_expected if is_cheap and self.case.ranks > 1 else None
        try:
            by_rank = self.ask(run_once, setup=setup, first=True, inspect=True, meanwhile=meanwhile)
        finally:
            heard = self.runner.executor.heard.latest
            self.choices = [x for x in heard if isinstance(x, Choice)]
            self.variants = {x for x in heard if isinstance(x, Variant)}
        journals = self.runner.executor.heard.journals
        self.opening, self._first = setup, [seen.results for seen in by_rank]
        self.first: Run = Run(self.whole(self._first), by_rank, journals)
        self._runs[setup] = Run({}, by_rank, journals)
        return self.first

    def run(self, setup: Setup, may_compile: bool = False, inspect: bool = False) -> Run:
        """Calls the kernel on the case's inputs, unless it has been called in this way already."""
        if setup not in self._runs:
            by_rank = self.ask(run_once, setup=setup, may_compile=may_compile, inspect=inspect)
            journals = self.runner.executor.heard.journals
            self._runs[setup] = Run(self.whole([seen.results for seen in by_rank]), by_rank, journals)
        return self._runs[setup]

    def strided_arguments(self) -> list[tuple[str, ...]]:
        """Names the tensors that were not contiguous on the first rank, once for each way that the calls had them."""
        return list(dict.fromkeys(run.by_rank[0].strided for run in self._runs.values()))

    def run_on(self, inputs: Tensors, backward: bool = True, case: Case | None = None) -> Tensors:
        """The results for other contents of the same shapes. `case` differs from this one in its seed and values."""
        return self.runner.results_on(case or self.case, self.oracle.sharding, inputs, backward)

    def is_right(self, results: Tensors) -> bool:
        """Whether a probe's results are those of this case, to within the rounding that the kernel is known to do."""
        return not self.oracle.mismatches(results, self.oracle.expected(self.runner.precision.needed))

    def whole(self, packed: Sequence[Packed], oracle: Oracle | None = None) -> Tensors:
        """Puts the ranks' results together, leaving out those that every rank repeated bit for bit."""
        return (oracle or self.oracle).worst_version(unpack(self.op, packed, self._first))

    def judge(self, check: str, results: Tensors, oracle: Oracle | None = None, **details: Any) -> Finding | None:
        """Applies the pass rule. `details` go into the finding."""
        oracle = oracle or self.oracle
        if not results or not self.comparable:
            return None
        if not (found := self.pass_rule.apply(results, oracle, check == "values")):
            return None
        wrong = WrongValues(oracle.sharding, found.mismatches)
        return Finding.of_wrong_values(check, self.case, wrong, results=results, **{"cause": found.cause} | details)


def _rerun(runner: Runner, own: Oracle, configs: dict[str, str], case: Case) -> tuple[Oracle, Tensors]:
    case = case.replace(configs=configs or case.configs)  # or another seed would choose others
    oracle = runner.oracle(case)
    return oracle, runner.results_on(case, own.sharding, oracle.inputs)

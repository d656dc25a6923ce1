"""Results must not depend on earlier calls: those with the same shapes are the ones that a cache confuses."""

import random
from collections.abc import Callable

from ...fixtures import Case
from ..errors import BrokenContract, CallFailed
from ..numerics.oracle import Oracle
from ..worker.call import Call, Setup
from ..worker.state import Packed, Worker
from . import poison, values
from .check import Check
from .finding import Finding
from .trial import Trial

Observed = list[tuple[Case, Packed]]
Scenario = Callable[[Worker, Case, Case, Setup], Observed]


def in_turn(worker: Worker, case: Case, other: Case, setup: Setup) -> Observed:
    """Calls the kernel on B, then on A again. B's results are read last, in case A writes over them."""
    calls = []
    for which in (other, case):
        with worker.context():
            calls.append(Call(worker, which, setup).forward().backward())
    return [(call.case, worker.pack(call.case, call.results())) for call in calls]


def interleaved(worker: Worker, case: Case, other: Case, setup: Setup) -> Observed:
    """Runs the forwards of A and B, and then their backwards."""
    with worker.context():
        calls = [Call(worker, which, setup).forward() for which in (case, other)]
        for call in calls:
            call.backward()
    return [(call.case, worker.pack(call.case, call.results())) for call in calls]


def in_place(worker: Worker, case: Case, other: Case, setup: Setup) -> Observed:
    """Calls the kernel on A, puts B into the same tensors, and calls it again."""
    with worker.context():
        call = Call(worker, case, setup).forward().backward()
        call.refill(other)
        return [(other, worker.pack(other, call.forward().backward().results()))]


# For each scenario: when it goes wrong, and what that says of the kernel.
_SCENARIOS: dict[Scenario, tuple[str, str]] = {
    in_turn: (
        "in calls A, B, A with the same shapes",
        "only a second call is wrong: a cached value or a reused buffer carries over from one call to the next",
    ),
    interleaved: (
        "with two forwards before their backwards",
        "the backward relies on state outside its own forward, which the second forward replaced",
    ),
    in_place: (
        "after the inputs were changed in place",
        "something is cached by a tensor's identity or address, and goes stale when the tensor is changed in place",
    ),
}


def _scenarios(trial: Trial) -> list[tuple[Scenario, Oracle]]:
    """Every scenario with a sibling that differs in its contents, and A, B, A with those that differ in more."""
    case, declaration, usable = trial.case, trial.declaration, trial.siblings()
    alike = [other for other in usable if (other.dtype, other.options) == (case.dtype, case.options)]
    oracles = (trial.runner.oracle(other) for other in alike)
    try:
        same = next((x for x in oracles if x.sharding.share_sizes == trial.oracle.sharding.share_sizes), None)
    except BrokenContract:  # the partition's fault, which a case of its own will show
        return []
    if same is None:
        return []
    unlike = [x for x in usable if x not in alike or x.documents not in (case.documents, same.case.documents)]
    scenarios = [scenario for scenario in _SCENARIOS if declaration.backward or scenario is not interleaved]
    rng = random.Random(case.seed)
    if not trial.thorough or not trial.op.policy(case).affords_more_references:  # each sibling costs a reference
        scenarios, unlike = (
            ([], [rng.choice(unlike)]) if unlike and rng.random() < 0.4 else ([rng.choice(scenarios)], [])
        )
    changed = [trial.runner.oracle(other) for other in unlike]
    return [*((scenario, same) for scenario in scenarios), *((in_turn, other) for other in changed)]


def run(trial: Trial) -> Finding | None:
    for scenario, other in _scenarios(trial):
        if finding := _run_scenario(trial, scenario, other):
            return _on_its_own(trial, other.case) or finding
    return None


def _run_scenario(trial: Trial, scenario: Scenario, other: Oracle) -> Finding | None:
    when, cause = _SCENARIOS[scenario]
    changes = [name for name, value in other.case.options.items() if value != trial.case.options[name]]
    changes += ["dtype"] if other.case.dtype != trial.case.dtype else []
    when += f", where B has another {changes[0]}" if changes else ""
    cause += f", though {changes[0]} has changed" if changes else ""
    try:
        by_rank = trial.ask(scenario, other=other.case, setup=trial.memory.plain, may_compile=bool(changes))
    except CallFailed as error:
        return Finding.of_failed_call("history", trial.case, error, when=when, cause=cause)
    for observed in zip(*by_rank):
        oracle = other if observed[0][0] == other.case else trial.oracle
        results = trial.whole([packed for _, packed in observed], oracle)
        if finding := trial.judge("history", results, oracle, when=when, cause=cause):
            return finding
    return None


def _on_its_own(trial: Trial, case: Case) -> Finding | None:
    """Tries a sibling as a process's first call. If it fails there too, the bug is not one of history."""
    trial.runner.executor.restart()
    try:
        alone = trial.on(case)
        of_memory = [check for check in (poison.POISON, poison.GUARDS) if check.name not in trial.declaration.skip]
        return next(filter(None, (check.run(alone) for check in (values.CHECK, *of_memory))), None)
    except CallFailed as error:
        return Finding.of_failed_call("values", case, error)


def why_not(trial: Trial) -> str | None:
    if trial.op.policy(trial.case).held_alone:
        return "it needs a second reference, which is gigabytes at this size"
    return None


CHECK = Check(
    "history",
    "calls A, B, A; two forwards before their backwards; inputs changed in place",
    run,
    why_not,
    takes_turns=True,
)

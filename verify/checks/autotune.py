"""A configuration that an autotuner chose for one call must suit every call with the same key."""

import contextlib
import dataclasses
from collections.abc import Collection, Iterator

from ...fixtures import Case
from ..errors import CallFailed, Unsupported
from ..worker.call import Call, Setup
from ..worker.compilers.events import Choice
from ..worker.compilers.watch import ChoicesSeen
from ..worker.state import Packed, Worker
from .check import Check
from .finding import Finding
from .trial import Trial


def offers(worker: Worker, case: Case, others: list[Case], tuners: Collection[str], setup: Setup) -> list[list[Choice]]:
    """What the autotuners are offered for each of `others`. A call ends at the last of them, before that compiles."""
    worker.watch.awaited, seen = tuners, []
    for other in others:
        worker.watch.begin_forward()
        with contextlib.suppress(ChoicesSeen, Exception), worker.context():  # a case of its own will show an exception
            Call(worker, other, setup).forward().backward()
        seen.append(worker.watch.choices)
    return seen


def one_after_another(worker: Worker, case: Case, other: Case, setup: Setup) -> Packed:
    """Calls the kernel on the case, and then on `other` with what the autotuners remember of that."""
    for which in (case, other):
        with worker.context():
            results = Call(worker, which, setup).forward().backward().results()
        worker.watch.keeps_choices = True
    return dict(results)


def run(trial: Trial) -> Finding | None:
    """Tries the case's configurations on similar cases for which they are pruned, though the key is the same."""
    own = {(x.tuner, x.key): x.config for x in trial.choices if x.prunes and trial.configs.get(x.tuner) == x.config}
    neighbours, setup = dict(_neighbours(trial)), trial.memory.plain
    arguments = {"others": [*neighbours.values()], "tuners": {tuner for tuner, _ in own}, "setup": setup}
    for (change, other), choices in zip(neighbours.items(), trial.ask(offers, may_compile=True, **arguments)[0]):
        pruned = (x for x in choices if own.get((x.tuner, x.key), x.config) not in x.offered)
        if (choice := next(pruned, None)) and (finding := _after_the_case(trial, other)):
            cause = (
                f"the autotuner of {choice.tuner} prunes [{own[choice.tuner, choice.key]}] for a call with {change}. "
                "But its key is the same for both calls, so it reuses that configuration if this case chose it"
            )
            return dataclasses.replace(finding, when=f"in a next call with {change}", cause=cause)
    return None


def _after_the_case(trial: Trial, other: Case) -> Finding | None:
    """The failure of `other` after the case, unless it also fails with a configuration of its own."""
    alone = trial.on(other)
    try:
        if alone.judge("values", alone.open(alone.memory.zeroed).results):
            return None
    except (CallFailed, Unsupported):
        return None
    try:
        by_rank = trial.ask(one_after_another, other=other, setup=trial.memory.plain, may_compile=True)
    except CallFailed as error:
        return Finding.of_failed_call("autotune", trial.case, error)
    wrong = alone.judge("autotune", alone.whole(by_rank))
    return wrong and Finding("autotune", trial.case, str(wrong.symptom), wrong.kind, wrong.output)


def _neighbours(trial: Trial) -> Iterator[tuple[str, Case]]:
    """Yields small cases that differ in one option or param, or in a size, each with the difference in words."""
    case, family, space = trial.case, trial.op.family, trial.space
    others = [(f"{name}={x}", case.replace(**{name: x})) for name, x in family.other_options(case)]
    others += [
        (name, case.replace(**{name: x.on}))
        for name, x in family.options.items()
        if x.tensor and case.options[name] is None
    ]
    others += [
        (f"no {name}", case.replace(**{name: None})) for name in case.active_options if family.options[name].tensor
    ]
    others += [
        (f"{name}={x}", case.replace(params={**case.params, name: x}))
        for name in space.params
        for x in space.params[name]
    ]
    for names in dict.fromkeys([tuple(family.token_sizes), *((name,) for name in family.sizes)]):
        if names and not case.documents.keys() & names:
            size = case.sizes[names[0]]
            for n in dict.fromkeys(space.nearest(names[0], n) for n in (1, 4 * size, 1024)):
                other = family.settled(space, family.resized(case, **dict.fromkeys(names, n)))
                others.append((" and ".join(f"{name}={n}" for name in names), other))
    for change, other in others:
        is_known = any(bug.applies(other) for bug in trial.declaration.known)
        if (
            other != case
            and not is_known
            and family.admits(space, other)
            and trial.op.policy(other).affords_more_references
        ):
            yield change, other


def why_not(trial: Trial) -> str | None:
    if trial.case.ranks > 1:
        return "it is tried on one rank only"
    return None if trial.can_try_other_cases else "it needs other cases than the file's"


CHECK = Check(
    "autotune",
    "a configuration chosen for one call, on another with the same autotune key",
    run,
    why_not,
    concerns=lambda trial: any(x.prunes for x in trial.choices),
)

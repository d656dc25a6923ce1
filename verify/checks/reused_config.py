"""Part of `history`: a configuration that an autotuner chose for one call must suit every call with the same key."""

import contextlib
from collections.abc import Collection, Iterator

from ...fixtures import Case
from ..errors import CallFailed, Unsupported
from ..worker.call import Call, Setup
from ..worker.compilers.events import Choice
from ..worker.compilers.watch import ChoicesSeen
from ..worker.state import Packed, Worker
from .finding import Finding
from .trial import Trial

_MOST_CONFIGS = 3  # on one case, unless it is thorough; each costs two compiles


def choices_of(worker: Worker, case: Case, other: Case, tuners: Collection[str], setup: Setup) -> list[Choice]:
    """What the autotuners are offered for `other`. The call ends at the last of them, before that compiles."""
    worker.watch.awaited = tuners
    with contextlib.suppress(ChoicesSeen), worker.context():
        Call(worker, other, setup).forward().backward()
    return worker.watch.choices


def after_tuning(worker: Worker, case: Case, other: Case, tuner: str, config: str, setup: Setup) -> Packed | None:
    """Calls the kernel on `other` with the configuration, and then on the case. None if the first call fails."""
    watch = worker.watch
    watch.pinned = {tuner: config}
    try:
        with worker.context():
            Call(worker, other, setup).forward().backward()
    except Exception:  # a case of its own will show it
        return None
    if not any((x.tuner, x.config) == (tuner, config) for x in watch.choices):
        return None
    watch.keeps_choices = True
    with worker.context():
        return worker.pack(case, Call(worker, case, setup).forward().backward().results())


def run(trial: Trial) -> Finding | None:
    """Tries the configurations that are pruned for the case, but not for another with the same key."""
    pruning = [x for x in trial.choices if x.prunes]
    if not pruning or trial.case.ranks > 1 or not trial.can_try_other_cases:
        return None
    foreign = list(_foreign(trial, pruning).items())
    start = trial.case.seed % max(1, len(foreign))
    foreign = foreign if trial.thorough else (foreign[start:] + foreign[:start])[:_MOST_CONFIGS]
    for (tuner, config), (change, other) in foreign:
        when = f"after a call with {change}"
        cause = (
            f"the autotuner of {tuner} may choose [{config}] for that call. It prunes that configuration for this "
            "one, but reuses it, as the two calls have the same autotune key"
        )
        try:
            arguments = {"other": other, "tuner": tuner, "config": config, "setup": trial.memory.plain}
            by_rank = trial.ask(after_tuning, may_compile=True, **arguments)
        except CallFailed as error:
            return Finding.of_failed_call("history", trial.case, error, when=when, cause=cause)
        if by_rank[0] and (finding := trial.judge("history", trial.whole(by_rank), when=when, cause=cause)):
            return finding
    return None


def _foreign(trial: Trial, own: list[Choice]) -> dict[tuple[str, str], tuple[str, Case]]:
    offered, found = {(x.tuner, x.key): x.offered for x in own}, {}  # type: ignore[var-annotated]
    tuners = {x.tuner for x in own}
    for change, other in _neighbours(trial):
        with contextlib.suppress(CallFailed, Unsupported):
            (choices,) = trial.ask(choices_of, other=other, tuners=tuners, setup=trial.memory.plain, may_compile=True)
            for x in (x for x in choices if (x.tuner, x.key) in offered):
                for config in (config for config in x.offered if config not in offered[x.tuner, x.key]):
                    found.setdefault((x.tuner, config), (change, other))
    return found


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
        if other != case and family.admits(space, other) and trial.op.policy(other).affords_more_references:
            yield change, other

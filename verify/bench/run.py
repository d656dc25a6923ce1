"""`kernvet bench`: the time and memory of a kernel, or of two side by side. Nothing is verified."""

import contextlib
import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from ...fixtures import Case, Space
from ...fixtures.casefiles.fields import BadField
from ..casefiles.choose import exclusion, for_kernel
from ..casefiles.describe import case_from, flag_fields, names_of
from ..checks.runner import Runner
from ..engine.cost import cpu_seconds, too_large
from ..engine.devices import choose_device, why_not_here
from ..engine.timing import ROUNDS, Timer, Timing
from ..errors import CallFailed, DeviceFull, Unsupported, UsageError, unknown
from ..ranks.executor import Executor
from ..report.exit_status import FAILED, INTERRUPTED, NOT_CHECKED, OK
from ..report.model import Measurement
from ..report.terminal import console
from ..settings import Settings
from ..spec.discovery import Target
from ..spec.op import Op
from .results import Row, measurements, print_results

_SUITS_A_CPU = 10  # seconds


@dataclass(frozen=True)
class BenchFlags:
    shapes: Sequence[str] = ()
    seconds: float = 1.0
    threads: int = 1
    any_size: bool = False


def bench(targets: Sequence[Target], settings: Settings, flags: BenchFlags) -> tuple[int, list[Measurement]]:
    """Prints the figures, and returns the exit status with them."""
    device, out, rows, interrupted = _device(targets, settings), console(), list[Row](), False
    cases = _cases(targets, settings, flags, device)
    with contextlib.ExitStack() as stack:
        executors = [stack.enter_context(Executor(target, device, settings)) for target in targets]
        try:
            for name, case in cases.items():
                out.print(f"{name}: {case}", soft_wrap=True)
                rows.append(Row(name, case, _measure(executors, case, flags)))
        except KeyboardInterrupt:
            interrupted = True
    print_results(out, targets, rows, device, flags.threads)
    failed = any(isinstance(x, CallFailed) for row in rows for x in row.outcomes)
    complete = any(all(isinstance(x, Timing) for x in row.outcomes) for row in rows)
    status = FAILED if failed else INTERRUPTED if interrupted else OK if complete else NOT_CHECKED
    return status, list(measurements(targets, rows, device))


def _device(targets: Sequence[Target], settings: Settings) -> str:
    if len({target.declaration.op.name for target in targets}) > 1:
        ops = " and ".join(f"{target.name} is for {target.declaration.op.name}" for target in targets)
        raise UsageError(f"only kernels for one op can be compared: {ops}")
    for target in sorted(targets, key=lambda target: not target.declaration.devices):
        if (device := choose_device(target.declaration, settings.device)) is None:
            why = why_not_here(target.declaration, settings.device, "is the device in use")
            raise UsageError(f"{target.name} cannot be timed: {why}")
        settings = dataclasses.replace(settings, device=device)
    return str(settings.device)


def _spaces(targets: Sequence[Target], ranks: Sequence[int] | None) -> list[Space]:
    """A space for each rank count: the first kernel's, or the context-parallel one's, with the shared dtypes."""
    declarations = [target.declaration for target in targets]
    leader = min(declarations, key=lambda x: x.partition is None)
    dtypes = [x for x in leader.dtypes if all(x in other.dtypes for other in declarations)]
    counts = list(leader.space(ranks).ranks)
    if not dtypes or not counts:
        raise UsageError("the kernels have no dtype in common" if counts else f"--ranks fits no declaration: {ranks}")
    counts = counts if ranks else [min(counts, key=lambda n: (n == 1, n))]
    return [dataclasses.replace(leader.space([n]), dtypes=dtypes) for n in counts]


def _cases(targets: Sequence[Target], settings: Settings, flags: BenchFlags, device: str) -> dict[str, Case]:
    op, cases = targets[0].declaration.op, {}
    for space in _spaces(targets, settings.ranks):
        models, (ranks,) = op.family.models(space), space.ranks
        for name in set(settings.case or ()) - set(models):
            raise unknown(f"case of {op.name}", name, models)
        wanted = {name: models[name] for name in map(str, settings.case)}
        wanted |= {f"shape-{n}": _shape(op, text, space, settings.seed) for n, text in enumerate(flags.shapes, 1)}
        for name, case in (wanted or _usual(targets, space, device)).items():
            case = case.replace(ranks=ranks) if case.ranks == 1 else case
            on_ranks = f"{name} on {case.ranks} {'ranks' if case.ranks > 1 else 'rank'}"
            cases[on_ranks if space.padding else name] = case
    if not cases:
        raise UsageError('no named case lies within the declarations; give a shape, as in --shape "q_len=1024 heads=8"')
    return cases


def _shape(op: Op, text: str, space: Space, seed: int) -> Case:
    try:
        return case_from(op, flag_fields([text], "--shape", names_of(op)), space.narrow_first, seed)
    except BadField as problem:
        raise UsageError(str(problem) if "--shape" in str(problem) else f"--shape {text!r}: {problem}") from problem


def _usual(targets: Sequence[Target], space: Space, device: str) -> dict[str, Case]:
    """The model cases that suit the device; else the small named ones; else the largest of the directed ones."""
    op = targets[0].declaration.op

    def suits(case: Case) -> bool:
        slow = device == "cpu" and cpu_seconds(op, case, judged=False) > _SUITS_A_CPU
        barred = any(exclusion(x.declaration, for_kernel(x.declaration, case, space.ranks)) for x in targets)
        return not (slow or barred or too_large(op, case, device, judged=False))

    if models := {name: case for name, case in op.family.models(space).items() if suits(case)}:
        return models
    small = [case for case in op.family.named(space) if case.ranks in space.ranks and suits(case)]
    small = small or sorted(filter(suits, op.family.directed(space, device)), key=op.family.work)[-3:]
    return {f"small-{number}": case for number, case in enumerate(small, 1)}


def _measure(executors: Sequence[Executor], case: Case, flags: BenchFlags) -> list[Timing | Exception]:
    op = executors[0].declaration.op
    if large := not flags.any_size and too_large(op, case, executors[0].device, judged=False):
        return [Unsupported(f"{large}; --any-size runs it anyway")] * len(executors)
    states: dict[int, Timer | Exception] = {}
    for _ in range(ROUNDS):
        for place, executor in enumerate(executors):
            try:
                if place not in states:
                    own = for_kernel(executor.declaration, case, [case.ranks])
                    if reason := exclusion(executor.declaration, own):
                        raise Unsupported(reason)
                    states[place] = Timer(Runner(executor), own, flags.seconds, flags.threads)
                if isinstance(timer := states[place], Timer):
                    timer.round()
            except (Unsupported, CallFailed, DeviceFull) as error:
                states[place] = error
    policy = op.policy(case)
    if policy.frees_memory and not policy.held_alone:  # workers keep the inputs of any other case
        for executor in executors:
            executor.restart()
    return [x.result() if isinstance(x, Timer) else x for x in states.values()]

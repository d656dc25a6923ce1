"""Results that are declared deterministic must repeat bit for bit."""

from torch import Tensor

from ...fixtures import Case
from ...fixtures.strides import bits
from ..numerics.locations import place
from ..numerics.precision import NONE
from ..ranks.executor import LARGE
from ..worker.call import Call, Packed, Setup, Worker
from .trial import Check, Finding, Trial

_REPEATS = 3
_REPEATS_ON_A_FULL_GPU = 20


def repeat(worker: Worker, case: Case, setup: Setup, times: int) -> list[Packed]:
    """Only what differs from the first call travels, and only from the first repeat in which something does."""
    repeats: list[Packed] = []
    for _ in range(times):
        with worker.context():
            results = Call(worker, case, setup).forward().backward().results(copy=False)
        promised = {name: x for name, x in results.items() if name in worker.declaration.deterministic}
        differed = any(x is not None for earlier in repeats for x in earlier.values())
        repeats.append(dict.fromkeys(promised) if differed else worker.pack(case, promised))
        del results, promised  # or they would last through the next call
    return repeats


def run(trial: Trial) -> Finding | None:
    if trial.executor.device == "cpu":
        times = _REPEATS if trial.thorough else 1
    else:
        fills_it = trial.op.work(trial.case) > LARGE and not trial.op.is_vast(trial.case)
        times = _REPEATS_ON_A_FULL_GPU if fills_it else _REPEATS
    first = trial.first.results
    by_rank = trial.ask(repeat, setup=trial.plain, times=times)
    trial.repeats = times
    for number, packed in enumerate(zip(*by_rank), 1):
        for name, x in trial.whole(packed).items():
            if (differs := _judged(trial, name, bits(x) != bits(first[name]))).any():
                largest = (x.double() - first[name].double())[differs].abs().max().item()
                message = (
                    f"{name} is declared deterministic, but repeat {number} of {times} differs from the first call in "
                    f"{int(differs.sum())} of {x.numel()} elements, by up to {largest:.3g}, on "
                    f"{place(trial.oracle.sharding, name, differs)}"
                )
                rounding_only = not trial.judge("determinism", {name: x})
                cause = "the terms of a sum are added in an order that varies" if rounding_only else "a race"
                return Finding(
                    "determinism", trial.case, message, output=name, cause=f"{name} is not deterministic: {cause}"
                )
    return None


def _judged(trial: Trial, name: str, marked: Tensor) -> Tensor:
    """Leaves out the elements that may hold anything."""
    expected = trial.oracle.expected(NONE).get(name) if marked.any() else None
    if expected is None or expected.sigma.shape != marked.shape:
        return marked
    return marked & ~expected.sigma.isinf().to(marked.device)


def idle(trial: Trial) -> str | None:
    return None if trial.declaration.deterministic else "deterministic is not declared"


CHECK = Check("determinism", "declared results repeat bit for bit", run, idle)

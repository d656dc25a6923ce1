"""Results that are declared deterministic must repeat bit for bit."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.strides import bits
from ..numerics.locations import place
from ..numerics.precision import NONE
from ..numerics.sharding import Sharding
from ..spec.slot import Tensors
from ..worker.call import Call, Setup
from ..worker.state import Packed, Worker
from .check import Check
from .finding import Finding
from .trial import Trial

_REPEATS = 3
_REPEATS_ON_A_FULL_GPU = 20


def repeat(worker: Worker, case: Case, setup: Setup, times: int) -> list[Packed]:
    """Calls the kernel `times` times. Only the first repeat that differs from the first call sends its results."""
    repeats: list[Packed] = []
    for _ in range(times):
        with worker.context():
            results = Call(worker, case, setup).forward().backward().results(copy=False)
        promised = {name: x for name, x in results.items() if name in worker.declaration.deterministic}
        differed = any(x is not None for earlier in repeats for x in earlier.values())
        repeats.append(dict.fromkeys(promised) if differed else worker.pack(case, promised))
        del results, promised  # or they would last through the next call
    return repeats


@dataclass(frozen=True)
class Varies:
    """A result whose bits differ between two calls."""

    sharding: Sharding
    name: str
    differs: Tensor
    largest: float
    repeat: int
    repeats: int

    def __str__(self) -> str:
        return (
            f"{self.name} is declared deterministic, but repeat {self.repeat} of {self.repeats} differs from the first "
            f"call in {int(self.differs.sum())} of {self.differs.numel()} elements, by up to {self.largest:.3g}, on "
            f"{place(self.sharding, self.name, self.differs)}"
        )


def run(trial: Trial) -> Finding | None:
    if trial.runner.executor.device == "cpu":
        times = _REPEATS if trial.thorough else 1
    else:
        times = _REPEATS_ON_A_FULL_GPU if trial.op.policy(trial.case).gets_many_repeats else _REPEATS
    first = trial.first.results
    by_rank = trial.ask(repeat, setup=trial.memory.plain, times=times)
    trial.repeats = times
    for number, packed in enumerate(zip(*by_rank), 1):
        again = trial.whole(packed)
        # Numbers first: if they vary, a choice that is made from them varies for that reason.
        for name, x in sorted(again.items(), key=lambda item: trial.op.slot(item[0]).discrete):
            if (differs := _judged(trial, name, bits(x) != bits(first[name]))).any():
                largest = (x.double() - first[name].double())[differs].abs().max().item()
                symptom = Varies(trial.oracle.sharding, name, differs, largest, number, times)
                cause = f"{name} is not deterministic: {_how_it_varies(trial, name, again)}"
                return Finding("determinism", trial.case, symptom, output=name, cause=cause)
    return None


def _how_it_varies(trial: Trial, name: str, again: Tensors) -> str:
    """Tells by judging the repeat what kind of difference there is between it and the first call."""
    first = trial.first.results
    together = trial.op.outputs if trial.op.judge and name in trial.op.outputs else [name]
    if trial.judge("determinism", {x: again.get(x, first[x]) for x in together if x in first}):
        return "one call is right and another is wrong, as in a race"
    if not trial.op.slot(name).discrete:
        return "the terms of a sum may be added in an order that varies, as the calls differ only by rounding"
    if torch.equal(first[name].double().sort().values, again[name].double().sort().values):
        return "each row has the same entries in every call, in an order that varies"
    return "ties are broken differently between calls: each is a right choice among equal or close values"


def _judged(trial: Trial, name: str, marked: Tensor) -> Tensor:
    """`marked` without the elements that may hold anything."""
    expected = trial.oracle.expected(NONE).get(name) if marked.any() else None
    if expected is None or expected.sigma.shape != marked.shape:
        return marked
    return marked & ~expected.sigma.isinf().to(marked.device)


def why_not(trial: Trial) -> str | None:
    return None if trial.declaration.deterministic else "deterministic is not declared"


CHECK = Check("determinism", "declared results repeat bit for bit", run, why_not)

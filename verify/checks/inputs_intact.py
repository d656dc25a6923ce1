"""A kernel must leave its inputs as it found them, and its backward the forward's outputs too."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..worker.call import Overwrite
from .check import Check
from .finding import Finding
from .trial import Run, Trial


@dataclass(frozen=True)
class Overwritten:
    overwrites: Sequence[Overwrite]

    def __str__(self) -> str:
        return "; ".join(map(str, self.overwrites))


def overwritten(trial: Trial, run: Run, check: str = "inputs_intact", when: str = "") -> Finding | None:
    """A finding if the kernel changed, on any rank, a tensor that was not its own, or did not make an update."""
    if trial.op.update and run.by_rank[0].wrong_updates:
        name, left = next(iter(run.by_rank[0].wrong_updates.items()))
        wrong = trial.op.update.describe(name, left, trial.oracle)
        return Finding(check, trial.case, wrong.seen, output=name, when=when, cause=wrong.cause)
    if not (overwrites := list(dict.fromkeys(x for seen in run.by_rank for x in seen.overwrites))):
        return None
    name = overwrites[0].name
    cause = f"the kernel writes to {name} in place, though its caller may still need it"
    return Finding(check, trial.case, Overwritten(overwrites), output=name, when=when, cause=cause)


CHECK = Check(
    "inputs_intact",
    "inputs and the incoming gradient keep their bits, apart from what the op appends",
    lambda trial: overwritten(trial, trial.first),
)

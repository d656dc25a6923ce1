"""A second backward through one forward, as with `retain_graph=True`, must be right too."""

from ...fixtures import Case
from ..worker.call import Call, Setup
from ..worker.state import Packed, Worker
from .check import Check
from .finding import Finding
from .trial import Trial


def twice(worker: Worker, case: Case, setup: Setup) -> Packed:
    with worker.context():
        call = Call(worker, case, setup).forward().backward(retain=True).backward()
    return worker.pack(case, call.results())


def run(trial: Trial) -> Finding | None:
    cause = "only the second backward is wrong: the first changes or keeps something that the second relies on"
    results = trial.whole(trial.ask(twice, setup=trial.memory.plain))
    return trial.judge("backward_twice", results, when="in a second backward", cause=cause)


def why_not(trial: Trial) -> str | None:
    if not trial.op.gradients:
        return "the op has no backward"
    return None if trial.declaration.backward else "backward=False is declared"


CHECK = Check("backward_twice", "a second backward through the same forward", run, why_not, takes_turns=True)

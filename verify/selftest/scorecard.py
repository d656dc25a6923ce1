"""`kernvet selftest`: runs the planted faults and the correct kernels through an ordinary check, and keeps score."""

import importlib
import random
import re
import statistics
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ..engine.run import verify
from ..errors import unknown
from ..ranks.executor import Executor
from ..report.model import Observer
from ..report.terminal import console
from ..report.versions import FORMAT
from ..settings import Settings
from ..spec.discovery import Target
from . import peers

PLANTED = "kernvet.kernels.planted"
_CORRECT = "honest"  # what the JSON file calls the correct kernels, as a key and as a `kind`
_TIMEOUT = 4.0  # these kernels compile nothing, and one of them never returns
_FUZZ_CASES = 600


@dataclass
class Score:
    name: str
    kind: str  # of fault, or _CORRECT
    run: str  # check, fuzz or huge
    verdict: str
    flagged: bool  # caught, or for a correct kernel a false alarm
    seconds: float | None  # to the first failure
    cause_named: bool
    finding: str
    peers: dict[str, bool] = field(default_factory=dict)  # by common pass rule, whether it rejects the kernel


@dataclass
class Scorecard:
    faults: list[Score] = field(default_factory=list)
    correct: list[Score] = field(default_factory=list)

    @property
    def clean(self) -> bool:
        """Whether every fault was caught, with no false alarm."""
        return all(score.flagged for score in self.faults) and not any(score.flagged for score in self.correct)

    @property
    def median_seconds(self) -> float | None:
        times = [score.seconds for score in self.faults if score.seconds is not None]
        return statistics.median(times) if times else None

    def to_json(self) -> dict[str, Any]:
        scores = {"faults": [*map(vars, self.faults)], _CORRECT: [*map(vars, self.correct)]}
        return {"format": FORMAT, "median_seconds": self.median_seconds, **scores}


def run_scorecard(names: Sequence[str], sample: int | None, seed: int) -> Scorecard:
    """Scores the named kernels, or all of them, and prints the result.

    `sample` draws that many of the faults, and a quarter as many of the correct kernels.
    """
    planted: Any = importlib.import_module(PLANTED)
    names = [planted.current_name(name) for name in names]
    for name in (name for name in names if name not in planted.FAULTS and name not in planted.CORRECT):
        raise unknown("fault or correct kernel", name, [*planted.FAULTS, *planted.CORRECT])
    faults, correct = (
        [name for name in table if not names or name in names] for table in (planted.FAULTS, planted.CORRECT)
    )
    if sample:
        rng = random.Random(seed)
        faults, correct = (rng.sample(x, min(len(x), n)) for x, n in ((faults, sample), (correct, -(-sample // 4))))

    card, out = Scorecard(), console()
    baselines: dict[Any, Any] = {}
    out.print(f"{len(faults)} planted faults and {len(correct)} correct kernels, on the CPU.\n")
    with tempfile.TemporaryDirectory() as folder:
        for name in (*faults, *correct):
            score = score_kernel(name, seed, folder)
            score.peers = _peer_rejections(name, seed, baselines)
            (card.correct if score.kind == _CORRECT else card.faults).append(score)
            _print_score(out, score)
    _print_totals(out, card)
    return card


def _entry(name: str, seed: int) -> tuple[Target, Any, Settings]:
    """Returns the kernel of this name, its fault if it has one, and the settings to check it with."""
    planted: Any = importlib.import_module(PLANTED)
    fault = planted.FAULTS.get(name)
    run = fault.needs if fault else "check"
    settings = Settings(
        seed=seed,
        device="cpu",
        exitfirst=True,
        strict=fault is None or fault.verdict == "imprecise",
        fuzz=run == "fuzz",
        huge=run == "huge",
        cases={"fuzz": _FUZZ_CASES, "huge": 0}.get(run),
        **({"timeout": _TIMEOUT} if fault and run != "huge" else {}),  # type: ignore[arg-type]
    )
    return Target(name, getattr(planted, name), planted), fault, settings


def _peer_rejections(name: str, seed: int, baselines: dict[Any, Any]) -> dict[str, bool]:
    target, _, settings = _entry(name, seed)
    with Executor(target, "cpu", settings) as executor:
        return peers.rejections(executor, baselines)


def score_kernel(name: str, seed: int, folder: str, cases: int | None = None) -> Score:
    """Checks one kernel of the scorecard, and saves its failures in `folder`. `cases` is as `--cases`."""
    target, fault, settings = _entry(name, seed)
    report = verify(target, replace(settings, failures_folder=folder, cases=cases or settings.cases), Observer())
    if report.interrupted:
        raise KeyboardInterrupt
    first = next(iter(report.faults), None)
    finding = (
        (first.cause or first.symptom) if first else report.skipped or "; ".join(x.problem for x in report.missing)
    )
    flagged = report.failed or (fault is None and report.verdict in ("skipped", "incomplete"))
    named = bool(fault and fault.cause and flagged and re.search(fault.cause, finding))
    seconds = round(first.seconds, 3) if first and flagged else None
    kind, run = (fault.kind, fault.needs) if fault else (_CORRECT, "check")
    return Score(name, kind, run, report.verdict, flagged, seconds, named, finding)


def _print_score(out: Console, score: Score) -> None:
    if score.kind == _CORRECT:
        status, good = "FALSE ALARM" if score.flagged else "passed", not score.flagged
    else:
        status, good = f"caught {score.seconds:5.1f} s" if score.flagged else "MISSED", score.flagged
    title = score.name if score.run == "check" else f"{score.name} ({score.run})"
    out.print(f"{status:15} {title:40} {score.finding[:150]}", style=None if good else "bold red", soft_wrap=True)


def _print_totals(out: Console, card: Scorecard) -> None:
    table = Table("", "kernvet", *peers.RULES, box=box.SIMPLE_HEAD, pad_edge=False)

    def add(title: str, scores: list[Score]) -> None:
        columns = [[x.flagged for x in scores], *([x.peers[rule] for x in scores if x.peers] for rule in peers.RULES)]
        table.add_row(title, *(f"{sum(column)} of {len(column)}" for column in columns))

    for kind in dict.fromkeys(score.kind for score in card.faults):
        add(f"  {kind}", [score for score in card.faults if score.kind == kind])
    add("Faults caught", card.faults)
    add("False alarms", card.correct)
    table.add_row("Cause named correctly", f"{sum(score.cause_named for score in card.faults)} of {len(card.faults)}")
    if card.median_seconds is not None:
        table.add_row("Median time to first failure", f"{card.median_seconds:.1f} s")
    out.print(table)
    out.print(
        "The other rules judge the output and the gradients on one bf16 case of randn with round sizes; for "
        "attention, 512 causal tokens and 8/2 heads of 128. They do not apply to sets or quantised values."
    )

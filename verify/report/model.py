"""What a run found, as objects and as JSON, and the observer that is told of it. Importing this needs no torch."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..stacks import Place

if TYPE_CHECKING:
    from ...fixtures import Case
    from .error_map import ErrorMap

NOT_REPRODUCED = "it did not show again in new processes: a race, or state from earlier calls"
DECLARE = "If that is intended, declare"
_REMEDIES = {
    "refused": "State what it supports in `sizes`, `dtypes` or `where`",
    "look_alike": "Rename the parameter, or fix the option's value in `options`",
}


class Detail(str):
    """A note that does not qualify the verdict, so only verbose output prints it. Other notes are always printed."""


@dataclass
class Failure:
    """One distinct failure, on the smallest case that was found for it."""

    check: str
    kind: str  # wrong, nonfinite, exception, contract, crash, hang or imprecise
    output: str | None
    symptom: str
    case: "Case"
    cause: str = ""
    declaration: str = ""  # keywords of `kernel` with which it would not fail
    caution: str = ""  # about the declaration, such as that it only hides the failing cases
    patterns: list[str] = field(default_factory=list)  # in where the wrong elements lie
    needs: list[str] = field(default_factory=list)  # traits of the case that shrinking could not remove
    unusual: list[str] = field(default_factory=list)  # inputs that only fuzzing draws
    stack: str = ""
    first_case: "Case | None" = None  # before shrinking
    after: "list[Case]" = field(default_factory=list)  # must run first, in the same process
    steady: bool = True  # whether it reproduced in a new process
    known: str | None = None  # the reason, if the declaration knows of it
    count: int = 1  # cases that failed in this way
    seconds: float = 0.0  # into the run, when it was first seen
    replay: str | None = None  # the saved file
    replay_command: str | None = None
    maps: "list[ErrorMap]" = field(default_factory=list, repr=False)  # only for the HTML report
    places: Sequence[Place] = field(default=(), repr=False)  # in `stack`, for the short report

    @property
    def shrunk(self) -> bool:
        return self.first_case not in (None, self.case)

    @property
    def message(self) -> str:
        """The symptom and the whole diagnosis, as sentences."""
        sentences = [self.symptom, *(f"{label}: {text}" for label, text in self.explanations())]
        return ". ".join(sentence.rstrip(".") for sentence in sentences) + "."

    def explanations(self) -> list[tuple[str, str]]:
        """Returns the parts of the diagnosis that this failure has, each with its label."""
        lines = {
            "Cause": self.cause,
            "Pattern": "; ".join(self.patterns if self.steady else [*self.patterns, NOT_REPRODUCED]),
            "Needs": ", ".join(need for need in self.needs if need not in self.unusual),
            "Unusual input": ", ".join(self.unusual),
            DECLARE: self.declaration,
            "Caution": self.caution,
        }
        return [(label, text) for label, text in lines.items() if text]

    def to_json(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name not in ("maps", "places")}
        return plain | {
            "message": self.message,
            "seconds": round(self.seconds, 3),
            "case": self.case.to_json(),
            "first_case": self.first_case and self.first_case.to_json(),
            "after": [case.to_json() for case in self.after],
        }


@dataclass(frozen=True)
class Workload:
    """How a context-parallel kernel's partition shares the work of one case."""

    case: "Case"
    shares: list[float]  # by rank; they add up to 1
    summary: str

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"case": self.case.to_json()}


@dataclass(frozen=True)
class Shortfall:
    """One reason why too little was checked for a pass."""

    kind: str  # refused, uninformative, where, interrupted, values_skipped, all_known, known or look_alike
    declared: bool = False  # the declaration itself is the reason
    cases: int = 0  # that could show whether the values are right
    tried: int = 0
    sizes: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # that hardly varied: the least and the largest
    parameters: Mapping[str, str] = field(default_factory=dict)  # each with the keyword that it looks like

    @property
    def problem(self) -> str:
        """What is missing, in words."""
        stuck = [f"{name} {f'= {low}' if low == high else f'<= {high}'}" for name, (low, high) in self.sizes.items()]
        few = f"{self.cases} of {self.tried} cases" + (f", all with {' and '.join(stuck)}" if stuck else "")
        pairs = ", ".join(f"{name} looks like {meant}" for name, meant in self.parameters.items())
        return {
            "refused": f"it refused all but {few}",
            "uninformative": f"right could be told from wrong on only {few}",
            "where": f"the declaration left only {self.cases} of the planned cases",
            "interrupted": "the run was interrupted",
            "values_skipped": "its values were never judged, as `skip` names that check",
            "all_known": "no value could have failed, as `known` excuses every case",
            "known": f"a known bug showed on all but {few}",
            "look_alike": f"only kernvet's own names are passed, and {pairs}",
        }[self.kind]

    @property
    def message(self) -> str:
        """The problem, and what to do about it where that is not plain."""
        return f"{self.problem}. {_REMEDIES[self.kind]}" if self.kind in _REMEDIES else self.problem

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"message": self.message}


@dataclass(frozen=True)
class Combinations:
    """How many pairs and triples of a call's traits the kernel received, of those that its declaration allows."""

    traits: dict[str, list[str]]  # the levels of each that has several
    pairs: int
    possible_pairs: int
    triples: int
    possible_triples: int
    missing_pairs: list[dict[str, str]]  # levels by trait


@dataclass
class Compilation:
    """What Triton, TileLang and `torch.compile` cost in one run."""

    variants: int = 0  # that the planned cases used
    seconds: float = 0.0  # of the run, during which some worker was compiling or loading
    worker_seconds: float = 0.0  # the sum over the workers
    costliest_size: str | None = None
    would_save: int = 0  # variants, if that size had one value
    spans: list[tuple[float, float]] = field(default_factory=list, repr=False)  # that make up `seconds`, in order

    def add(self, seconds: float) -> None:
        """Counts a compile that has just ended."""
        start, end = (now := time.monotonic()) - seconds, now
        while self.spans and self.spans[-1][1] >= start:
            start = min(start, self.spans.pop()[0])
        self.spans.append((start, end))
        self.seconds, self.worker_seconds = sum(b - a for a, b in self.spans), self.worker_seconds + seconds

    def to_json(self) -> dict[str, Any]:
        return {name: round(x, 3) if type(x) is float else x for name, x in vars(self).items() if name != "spans"}


@dataclass
class KernelReport:
    """What verifying one kernel found. `cases` counts those that were judged and could have failed."""

    name: str
    op: str
    seed: int = 0
    strict: bool = False
    device: str | None = None
    skipped: str | None = None  # why nothing was checked
    cases: int = 0
    failed_cases: int = 0
    uninformative: int = 0  # could not tell right from wrong, as when all zeros would have passed
    refused: Counter[str] = field(default_factory=Counter)
    dtypes: Counter[str] = field(default_factory=Counter)
    ranks: Counter[int] = field(default_factory=Counter)
    checks: Counter[str] = field(default_factory=Counter)  # cases by check
    not_run: dict[str, str] = field(default_factory=dict)  # checks, with the reason
    skipped_checks: dict[str, str] = field(default_factory=dict)  # by the declaration
    sizes: dict[str, Counter[int]] = field(default_factory=dict)  # cases by each size's value
    options: Counter[str] = field(default_factory=Counter)  # cases that had each on
    saved: dict[str, str] = field(default_factory=dict)  # the saved failures that ran first: fails, passes or refused
    repeats: int = 0  # calls compared bit for bit with a first one
    most_repeats: int = 0  # of one case
    workload: Workload | None = None
    combinations: Combinations | None = None
    rounds: list[str] = field(default_factory=list)  # undeclared, and needed
    imprecision: Failure | None = None  # the first case that needed them
    failures: list[Failure] = field(default_factory=list)
    known: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fuzz: bool = False
    interrupted: bool = False
    seconds: float = 0.0
    missing: list[Shortfall] = field(default_factory=list)  # why it is incomplete
    # Phrases for the report's one line, by kind: options, options_off, dtypes, sizes, results, checks, or any other.
    not_reached: dict[str, list[str]] = field(default_factory=dict)
    compiling: Compilation = field(default_factory=Compilation)
    configs: dict[str, dict[str, int]] = field(default_factory=dict)  # by autotuner: declared, verified and unfit

    @property
    def verdict(self) -> str:
        """One of pass, imprecise, incomplete, fail and skipped."""
        if self.failures:
            return "fail"
        if self.skipped:
            return "skipped"
        if self.missing and not (self.strict and self.rounds):
            return "incomplete"
        return "imprecise" if self.rounds else "pass"

    @property
    def faults(self) -> list[Failure]:
        """The failures, or else the imprecision. Beside a failure, that may be only the same bug in a milder case."""
        return self.failures or [*filter(None, [self.imprecision])]

    @property
    def failed(self) -> bool:
        """Whether the kernel fails the run, as an imprecise one does under `strict`."""
        return self.verdict == "fail" or (self.strict and self.verdict == "imprecise")

    @property
    def unchecked(self) -> bool:
        """Whether it is an error that so little was checked. A declared shortfall is one only under `strict`."""
        if self.verdict == "incomplete":
            return self.strict or not all(shortfall.declared for shortfall in self.missing)
        return self.verdict == "skipped" and self.device is not None

    def count(self, case: "Case") -> None:
        """Adds a judged case to the counts."""
        self.cases += 1
        self.dtypes[str(case.dtype)] += 1
        self.ranks[case.ranks] += 1
        self.options.update({name: int(name in case.active_options) for name in case.options})
        for name, size in case.sizes.items():
            if name != "ranks":
                self.sizes.setdefault(name, Counter())[size] += 1

    def to_json(self) -> dict[str, Any]:
        return {
            "name": self.name,
            "op": self.op,
            "verdict": self.verdict,
            **vars(self),
            "ranks": _by_number(self.ranks),
            "sizes": {name: _by_number(values) for name, values in self.sizes.items()},
            "workload": self.workload and self.workload.to_json(),
            "combinations": self.combinations and dict(vars(self.combinations)),
            "compiling": self.compiling.to_json(),
            "imprecision": self.imprecision and self.imprecision.to_json(),
            "failures": [failure.to_json() for failure in self.failures],
            "known": [failure.to_json() for failure in self.known],
            "seconds": round(self.seconds, 3),
            "missing": [shortfall.to_json() for shortfall in self.missing],
        }


def _by_number(cases: Counter[int]) -> dict[str, int]:
    return {str(number): count for number, count in sorted(cases.items())}


@dataclass(frozen=True)
class Measurement:
    """One kernel's time and memory on one case. A figure that was not measured is None, and `note` says why."""

    kernel: str
    case: str  # its name
    forward_ms: float | None = None
    backward_ms: float | None = None
    peak_bytes: int | None = None
    overhead: float | None = None  # of forward + backward against the first kernel: 0.12 is 12% slower
    device: str = ""
    note: str = ""
    bytes_per_second: float | None = None  # inputs and results moved, over forward + backward
    copy_bytes_per_second: float | None = None  # of a device copy that moves as many
    backward_bytes_per_second: float | None = None  # also counts what the forward saved

    def to_json(self) -> dict[str, Any]:
        return dict(vars(self))


class Observer:
    """Receives the events of a run. This base class ignores them."""

    def started(self, report: KernelReport, total: int | None) -> None:
        """Called before a kernel's first case. `total` is the number of cases, if that is known."""

    def advanced(self, report: KernelReport, doing: str = "") -> None:
        """Called after each case; or, with `doing`, before other slow work such as shrinking."""

    def failed(self, report: KernelReport, failure: Failure) -> None:
        """Called once for each distinct failure, when it has been diagnosed."""

    def finished(self, report: KernelReport) -> None:
        """Called when the report is complete, also for a kernel that was skipped."""

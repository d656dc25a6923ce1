"""What a run found, as objects and as JSON."""

import json
import os
import platform
import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import UsageError

if TYPE_CHECKING:
    from ...fixtures import Case
    from .error_map import ErrorMap

FORMAT = 1
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


@dataclass
class Failure:
    """One distinct failure, on the smallest case that was found for it."""

    check: str
    kind: str  # wrong, nonfinite, exception, contract, crash or hang
    output: str | None
    symptom: str
    case: "Case"
    cause: str = ""
    declaration: str = ""  # that would make it go away
    patterns: list[str] = field(default_factory=list)
    needs: list[str] = field(default_factory=list)
    unusual: list[str] = field(default_factory=list)
    stack: str = ""
    first_case: "Case | None" = None  # before shrinking
    after: "list[Case]" = field(default_factory=list)  # must run first, in the same process
    steady: bool = True
    known: str | None = None  # the reason, if the declaration knows of it
    count: int = 1  # cases that failed in this way
    seconds: float = 0.0  # into the run, when it was first seen
    replay: str | None = None  # the saved file
    replay_command: str | None = None
    maps: "list[ErrorMap]" = field(default_factory=list, repr=False)  # for the page alone

    @property
    def shrunk(self) -> bool:
        return self.first_case not in (None, self.case)

    @property
    def message(self) -> str:
        """All that is known, in a few sentences."""
        sentences = [self.symptom, *(f"{label}: {text}" for label, text in self.explanations())]
        return ". ".join(sentence.rstrip(".") for sentence in sentences) + "."

    def explanations(self) -> list[tuple[str, str]]:
        unsteady = "" if self.steady else "it did not show again in new processes: a race, or state from earlier calls"
        lines = {
            "Cause": self.cause,
            "Pattern": "; ".join(filter(None, [*self.patterns, unsteady])),
            "Needs": ", ".join(need for need in self.needs if need not in self.unusual),
            "Unusual input": ", ".join(self.unusual),
            "If that is intended, declare": self.declaration,
        }
        return [(label, text) for label, text in lines.items() if text]

    def to_json(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name != "maps"}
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


@dataclass
class KernelReport:
    """`verdict` is pass, imprecise, fail or skipped. `cases` counts those that were judged and could have failed."""

    name: str
    op: str
    seed: int = 0
    strict: bool = False
    device: str | None = None
    skipped: str | None = None  # why nothing was checked
    cases: int = 0
    failed_cases: int = 0
    uninformative: int = 0  # all zeros would have passed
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
    rounds: list[str] = field(default_factory=list)  # undeclared, and needed
    imprecision: Failure | None = None  # the first case that needed them
    failures: list[Failure] = field(default_factory=list)
    known: list[Failure] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    fuzz: bool = False
    interrupted: bool = False
    seconds: float = 0.0

    @property
    def verdict(self) -> str:
        if self.failures:
            return "fail"
        return "skipped" if self.skipped else "imprecise" if self.rounds else "pass"

    @property
    def faults(self) -> list[Failure]:
        """The failures, or else the imprecision. Beside a failure, that may be only the same bug in a milder case."""
        return self.failures or [*filter(None, [self.imprecision])]

    @property
    def failed(self) -> bool:
        return self.verdict == "fail" or (self.strict and self.verdict == "imprecise")

    def count(self, case: "Case") -> None:
        """Notes that a case was judged."""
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
            "imprecision": self.imprecision and self.imprecision.to_json(),
            "failures": [failure.to_json() for failure in self.failures],
            "known": [failure.to_json() for failure in self.known],
            "seconds": round(self.seconds, 3),
        }

    def __str__(self) -> str:
        from .terminal import plain_text

        return plain_text(self)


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
    """Is told how a run goes."""

    def started(self, report: KernelReport, total: int | None) -> None: ...

    def advanced(self, report: KernelReport, doing: str = "") -> None: ...

    def failed(self, report: KernelReport, failure: Failure) -> None: ...

    def finished(self, report: KernelReport) -> None: ...


def exit_status(reports: Sequence[KernelReport]) -> int:
    """A kernel that is meant for another device may be skipped beside others; one that could run must be checked."""
    if any(report.failed for report in reports):
        return 1
    unchecked = [report for report in reports if report.verdict == "skipped"]
    return 2 if len(unchecked) == len(reports) or any(report.device for report in unchecked) else 0


def environment() -> dict[str, str]:
    """The versions that a result may depend on."""
    import importlib.metadata

    import torch

    versions = {"torch": str(torch.__version__), "python": platform.python_version()}
    try:
        return {"kernvet": importlib.metadata.version("kernvet"), **versions}
    except importlib.metadata.PackageNotFoundError:  # a checkout on the path
        return versions


def printable(text: str) -> str:
    """Spells out the control characters and lone surrogates, which XML cannot hold and a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def ensure_writable(path: str | os.PathLike[str]) -> None:
    """Called before a run, so that a mistyped path does not cost its results."""
    file = Path(path)
    try:
        if file.is_dir():
            raise IsADirectoryError(21, "it is a folder")
        if file.suffix == ".py":
            raise UsageError(f"refusing to write a report over {file}; give the report's own path, such as report.json")
        if not file.exists() or file.is_file():
            file.parent.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=file.parent).close()
    except OSError as error:
        raise UsageError(f"cannot write {file}: {error.strerror}") from error


def write_json(path: str | os.PathLike[str], data: Any) -> None:
    write_text(path, json_text(data))


def json_text(data: Any) -> str:
    return json.dumps(data, indent=1, ensure_ascii=False) + "\n"


def write_text(path: str | os.PathLike[str], text: str) -> None:
    """Whole or not at all, also when two processes write the same file."""
    file = Path(path)
    if file.is_symlink() or (file.exists() and not file.is_file()):  # such as /dev/stdout
        file.write_text(text, encoding="utf-8", errors="backslashreplace")
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{file.name}.{os.getpid()}")
    try:
        draft.write_text(text, encoding="utf-8", errors="backslashreplace")
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)

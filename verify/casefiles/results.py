"""The result sheet: the input's rows with the results beside them, rewritten as rows finish."""

import itertools
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...fixtures.casefiles import cells, sheet
from ..engine.timing import Timing, spread
from ..errors import UsageError
from ..report.model import Measurement
from .file_run import Result, notes_of
from .rows import Request

COLUMNS = (
    *("verdict", "kernel", "device", "determinism", "forward_ms", "backward_ms", "peak_memory_mib"),
    *("time_overhead_percent", "memory_overhead_percent", "details", "case"),
)
_SHARE_FOR_SAVING = 0.1  # of the time, at most: rewriting thousands of rows takes seconds


@dataclass(frozen=True)
class Overhead:
    """The cost of a deterministic row over the same case's other row. Time is the backward's, if there is one."""

    row: Request
    other: Request
    time: float
    memory: float
    kernels: str  # which ran: two implementations differ in more than their determinism


def claim(source: Path, kind: str, asked: Path | None) -> Path:
    """Creates an empty file: `asked`, or the first free name beside `source`, or here if that is read-only."""
    if asked and asked.suffix.lower() not in (".csv", ".xlsx"):
        raise UsageError(f"--output {asked} must end in .csv or .xlsx")
    beside = [source.parent] if source.parent.stat().st_mode & 0o222 else []  # root could write there anyway
    for folder in [asked.parent] if asked else [*beside, Path()]:
        numbers = ("" if n == 1 else f"-{n}" for n in itertools.count(1))
        for path in [asked] if asked else (folder / f"{source.stem}.results{n}.{kind}" for n in numbers):
            try:
                path.open("x").close()
                return path
            except FileExistsError:
                reason = "it exists, and a result sheet replaces nothing"
            except OSError as error:
                reason = str(error.strerror)
                break
    raise UsageError(f"cannot write {path}: {reason}; name another file with --output")


class Results:
    def __init__(self, path: Path, source: sheet.Sheet, requests: Sequence[Request]) -> None:
        self.path, self.source, self.requests = path, source, requests
        self.finished: dict[int, Result] = {}
        self._next_save = 0.0

    def add(self, request: Request, result: Result) -> None:
        self.finished[request.row.number] = result
        if time.monotonic() >= self._next_save:
            self.save()

    def save(self) -> None:
        start = time.monotonic()
        try:
            sheet.write(self.path, self._rows(), self.source.delimiter)
        except OSError as error:
            raise UsageError(f"cannot write {self.path}: {error.strerror}") from error
        end = time.monotonic()
        self._next_save = end + ((end - start) / _SHARE_FOR_SAVING if len(self.requests) > 100 else 0)

    def _timed(self) -> Iterator[tuple[Request, Result, Timing]]:
        for request in self.requests:
            if (result := self.finished.get(request.row.number)) and result.timing:
                yield request, result, result.timing

    def overheads(self) -> list[Overhead]:
        by_case: dict[Any, dict[bool | None, list[tuple[Request, Result, Timing]]]] = {}
        for entry in self._timed():
            by_case.setdefault(entry[0].case, {}).setdefault(entry[0].deterministic, []).append(entry)
        pairs = (pair for rows in by_case.values() for pair in zip(rows.get(True, ()), rows.get(False, ())))
        return [
            Overhead(
                row,
                other,
                (ours.backward_ms or ours.forward_ms) / (theirs.backward_ms or theirs.forward_ms) - 1,
                ours.peak_bytes / theirs.peak_bytes - 1,
                _kernels(result, other_result),
            )
            for (row, result, ours), (other, other_result, theirs) in pairs
        ]

    def measurements(self) -> list[Measurement]:
        """The times for the report files. The rows of a pair share the name of the one that is not deterministic."""
        timed = {request.row.number: (request, result, timing) for request, result, timing in self._timed()}
        partners = {x.row.row.number: x for x in self.overheads()}
        rows = []
        for number, (request, result, timing) in sorted(timed.items(), key=lambda item: item[0] in partners):
            pair = partners.get(number)
            base, overhead = (pair.other, pair.time) if pair else (None, None)
            name = result.target.name if result.target else result.report.name
            kernel = f"{name} (deterministic)" if base else name
            figures = timing.forward_ms, timing.backward_ms, timing.peak_bytes, overhead
            rows.append(Measurement(kernel, (base or request).title, *figures, device=result.report.device or ""))
        return rows

    def _rows(self) -> Iterator[list[Any]]:
        """The cells of the result sheet. Results of an earlier run, if the input has them, are replaced."""
        header, overheads = self.source.header, {x.row.row.number: x for x in self.overheads()}
        titles = set(map(cells.key, header))
        is_result = titles >= set(map(cells.key, COLUMNS))
        kept = [place for place, title in enumerate(header) if not (is_result and title in COLUMNS)]
        ours = [f"kernvet_{x}" if cells.key(x) in titles and not is_result else x for x in COLUMNS]
        yield [*(header[place] for place in kept), *ours]
        for request in self.requests:
            values, number = request.row.cells, request.row.number
            outcome = _outcome(request, self.finished.get(number), overheads.get(number))
            yield [*(values[place] if place < len(values) else None for place in kept), *map(outcome.get, COLUMNS)]
        if overheads:
            yield []
            times = spread([x.time for x in overheads.values()])
            memories = spread([x.memory for x in overheads.values()])
            for word in times:
                outcome = _percents(times[word], memories[word]) | {"details": f"{word} overhead"}
                yield [*[None] * len(kept), *map(outcome.get, COLUMNS)]


def _kernels(*results: Result) -> str:
    ours, theirs = (result.target.name if result.target else "" for result in results)
    return "both ran the same kernel" if ours == theirs else f"{ours} over {theirs}"


def _percents(time: float, memory: float) -> dict[str, Any]:
    return {"time_overhead_percent": round(100 * time, 2), "memory_overhead_percent": round(100 * memory, 2)}


def determinism(timing: Timing) -> str:
    return f"varies: {', '.join(timing.varying)}" if timing.varying else "repeats"


def _outcome(request: Request, result: Result | None, overhead: Overhead | None) -> dict[str, Any]:
    if request.case is None:
        return {"verdict": "invalid", "details": request.problem}
    if result is None:
        return {"verdict": "not run", "case": str(request.case)}
    report = result.report
    failures = [*report.failures, *filter(None, [report.imprecision])]
    details = [report.skipped]
    details += [f"{x.message} Replay: {x.replay_command}" if x.replay_command else x.message for x in failures]
    details += [*(f"Known bug: {x.known}" for x in report.known), *notes_of(report)]
    outcome = {"verdict": report.verdict, "kernel": result.target and result.target.name, "device": report.device}
    figures: dict[str, Any] = {}
    if timing := result.timing:
        figures = {"determinism": determinism(timing), "peak_memory_mib": round(timing.peak_bytes / 2**20, 3)}
        figures |= {"forward_ms": round(timing.forward_ms, 4)}
        figures |= {"backward_ms": timing.backward_ms and round(timing.backward_ms, 4)}
    if overhead:
        figures |= _percents(overhead.time, overhead.memory)
        details.append(f"Overhead over {overhead.other.title} ({overhead.kernels}).")
    return outcome | figures | {"details": " ".join(filter(None, details)), "case": str(result.case or request.case)}

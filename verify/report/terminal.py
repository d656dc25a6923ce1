"""Reports for people: progress, failures and the closing table. Users' words are always text, never markup."""

import os
import time
from collections import Counter
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from .model import Failure, KernelReport, Observer, printable

_STYLES = {"pass": "bold green", "imprecise": "bold yellow", "fail": "bold red", "skipped": "dim"}
MEANINGS = {
    "pass": "right on every case that ran, to within expected rounding",
    "imprecise": "right, but it rounds more than it declares; a failure only with --strict",
    "fail": "see above",
    "skipped": "not checked, so not passed",
}
_SAVED_OUTCOMES = {"fails": "still fails", "passes": "now passes", "refused": "is now refused"}
_SHORT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_SECONDS_BETWEEN_LINES = 15


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """After `| head` has had enough, the report files and the exit status must still be right."""
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


def console(stderr: bool = False) -> Console:
    made = _Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not made.is_terminal:
        made.width = max(made.width, 120)
    return made


def failure_details(failure: Failure) -> list[tuple[str, str]]:
    labelled = [("Known bug", failure.known), *failure.explanations()]
    labelled += [("Smallest case" if failure.shrunk else "Case", str(failure.case))]
    labelled += [("After", str(case)) for case in failure.after[:3]]
    return [(label, text) for label, text in labelled if text]


def failure_lines(report: KernelReport, failure: Failure) -> list[str]:
    label = "KNOWN" if failure.known else "IMPRECISE" if failure.kind == "imprecise" else "FAIL"
    lines = [f"{label} {report.name} [{failure.check}]: {failure.symptom}"]
    lines += [f"  {label}: {text}" for label, text in failure_details(failure)]
    lines += [f"    {line}" for line in failure.stack.splitlines()]
    return [*map(printable, lines + [f"  Replay: {failure.replay_command}"] * bool(failure.replay_command))]


def summary_lines(report: KernelReport) -> list[str]:
    """What was and was not covered."""
    if report.device is None:
        return []
    counts = ", ".join(f"{name} {count}" for name, count in report.checks.items())
    return [*map(printable, [f"Cases per check: {counts}."] * bool(counts) + efforts(report) + gaps(report))]


def efforts(report: KernelReport) -> list[str]:
    """What the run did and measured, besides its cases."""
    lines = [report.workload.summary] if report.workload else []
    if report.repeats:
        lines.append(f"{report.repeats} repeats were compared bit for bit, up to {report.most_repeats} of one case.")
    if report.saved:
        outcomes = ", ".join(f"{path} {_SAVED_OUTCOMES[outcome]}" for path, outcome in report.saved.items())
        lines.append(f"Saved failures ran first: {outcomes}.")
    return lines


def gaps(report: KernelReport) -> list[str]:
    lines = []
    if report.not_run:
        lines.append("Not run: " + "; ".join(f"{name} ({why})" for name, why in report.not_run.items()) + ".")
    if report.uninformative:
        lines.append(f"Not counted: {cases(report.uninformative)} that a result of all zeros would have passed.")
    return lines + _caveats(report)


def headline(reports: Sequence[KernelReport]) -> str:
    """Such as "1 kernel failed, 3 passed"."""
    verdicts = Counter(report.verdict for report in reports)
    words = {"fail": "failed", "imprecise": "imprecise", "pass": "passed", "skipped": "skipped"}
    (count, word), *others = ((verdicts[verdict], word) for verdict, word in words.items() if verdicts[verdict])
    return ", ".join([f"{count} kernel{'s' * (count != 1)} {word}", *(f"{count} {word}" for count, word in others)])


def remarks(report: KernelReport) -> list[str]:
    """What qualifies a verdict that is not a failure; often nothing."""
    lines = _caveats(report)
    if report.imprecision:
        lines.insert(0, f"{report.imprecision.cause}. If that is intended, declare {report.imprecision.declaration}")
    return (
        [f"{report.name}: {report.verdict} ({cases(report.cases)})", *(f"  {line}" for line in lines)] if lines else []
    )


def _caveats(report: KernelReport) -> list[str]:
    lines = [f"Check {name} is skipped: {why}" for name, why in report.skipped_checks.items()]
    lines += [f"Refused {cases(count)}: {why}" for why, count in report.refused.most_common(5)]
    if rest := sum(count for _, count in report.refused.most_common()[5:]):
        lines.append(f"Refused {cases(rest)} for other reasons.")
    lines += [f"Known bug in {x.check}, seen on {cases(x.count)}: {x.known}" for x in report.known]
    return lines + report.notes


def cases(count: int) -> str:
    return f"{count} case{'s' * (count != 1)}"


def plain_text(report: KernelReport) -> str:
    lines = [f"{report.name}: {report.verdict} ({report.skipped or cases(report.cases)})"]
    for failure in report.faults:
        lines += failure_lines(report, failure)
    return printable("\n".join([*lines, *summary_lines(report)]))


def details(report: KernelReport) -> str:
    if report.verdict == "fail":
        checks = ", ".join(dict.fromkeys(failure.check for failure in report.failures))
        return f"{checks}: {cases(report.failed_cases)} failed"
    parts = [report.skipped or "", f"needs rounds={report.rounds}".replace("'", '"') * bool(report.rounds)]
    parts += [f"{len(report.known)} known bug{'s' * (len(report.known) > 1)}" * bool(report.known)]
    parts += [f"{report.refused.total()} refused" * bool(report.refused)]
    parts += ["interrupted" * (report.interrupted and not report.fuzz and not report.skipped)]
    parts += [f"skips {', '.join(report.skipped_checks)}" * bool(report.skipped_checks)]
    return "; ".join(filter(None, parts))


def print_table(out: Console, reports: Sequence[KernelReport]) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for title in ("Kernel", "Verdict", "Cases", "Device", "Dtypes", "Ranks", "Time"):
        table.add_column(
            title,
            justify="right" if title in ("Cases", "Time") else "left",
            overflow="fold",
            no_wrap=title == "Verdict",
        )
    table.add_column("Notes")
    for report in reports:
        dtypes = " ".join(short for name, short in _SHORT_DTYPES.items() if name in report.dtypes)
        ranks = ",".join(map(str, sorted(report.ranks)))
        facts = (
            (str(report.cases), report.device, dtypes, ranks, f"{report.seconds:.0f} s") if report.device else ("",) * 5
        )
        table.add_row(Text(report.name), Text(report.verdict, _STYLES[report.verdict]), *facts, Text(details(report)))
    out.print(table)
    for verdict in (verdict for verdict in MEANINGS if any(report.verdict == verdict for report in reports)):
        out.print(Text.assemble((verdict, _STYLES[verdict]), f": {MEANINGS[verdict]}"), soft_wrap=True)


class Live(Observer):
    """Prints failures as they are found, and progress on standard error: a bar, or else a line now and then."""

    def __init__(self, out: Console | None) -> None:
        self.out, self.errors = out, console(stderr=True)
        self._bar: Progress | None = None
        self._printed: dict[int, str] = {}

    def started(self, report: KernelReport, total: int | None) -> None:
        self._total, self._done, self._last_line = total, 0, time.monotonic()
        if self.errors.is_terminal:
            columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
            self._bar = Progress(
                *columns, console=self.errors, transient=True, redirect_stdout=False, refresh_per_second=4
            )
            self._task = self._bar.add_task(report.name, total=total)
            self._bar.start()

    def advanced(self, report: KernelReport, doing: str = "") -> None:
        self._done += not doing
        status = f"{report.name}: case {self._done}" + f" of {self._total}" * bool(self._total)
        status += f", {report.failed_cases} failed" * bool(report.failed_cases) + f", {doing}" * bool(doing)
        if self._bar:
            self._bar.update(self._task, completed=self._done, description=status)
        elif time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES:
            self._last_line = time.monotonic()
            self.errors.print(status, soft_wrap=True)

    def failed(self, report: KernelReport, failure: Failure) -> None:
        if self.out is None:
            return
        if self._bar:
            self._bar.stop()
        heading, *rest = failure_lines(report, failure)
        style = "bold yellow" if failure.known or failure.kind == "imprecise" else "bold red"
        self.out.print(Text.assemble((heading, style), "".join(f"\n{line}" for line in rest), "\n"), soft_wrap=True)
        self._printed[id(failure)] = failure.declaration
        if self._bar:
            self._bar.start()

    def finished(self, report: KernelReport) -> None:
        self.close()
        if self.out is None or report.device is None:
            return
        if report.imprecision and not report.failures:
            self.failed(report, report.imprecision)
        lines = summary_lines(report)
        for failure in report.failures:  # what only the whole run could tell
            if failure.declaration != self._printed.get(id(failure), failure.declaration):
                lines.append(
                    f"It raised on a whole class of cases. If those are not supported, declare {failure.declaration}"
                )
        heading = Text.assemble((report.name, "bold"), f" ({report.op}): ", (report.verdict, _STYLES[report.verdict]))
        self.out.print(heading + "".join(f"\n  {line}" for line in dict.fromkeys(lines)) + "\n", soft_wrap=True)

    def close(self) -> None:
        if self._bar:
            self._bar.stop()
            self._bar = None

"""Printing to the terminal: colours, progress and the table. What users wrote is always text, never markup."""

import io
import os
import sys
import time
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Table
from rich.text import Text

from . import wording
from .model import Failure, KernelReport, Observer

_RED, _YELLOW = "bold red", "bold yellow"
_STYLES = {"pass": "bold green", "imprecise": _YELLOW, "incomplete": _YELLOW, "fail": _RED, "skipped": "dim"}
_SHORT_DTYPES = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_SECONDS_BETWEEN_LINES = 15


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Discards further output, so that a run piped into `head` still writes its files and has the right status."""
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), self.file.fileno())


def console(stderr: bool = False) -> Console:
    """Returns a console that prints text as it is, and is at least 120 columns wide in a pipe or a log."""
    if isinstance(stream := sys.stderr if stderr else sys.stdout, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")  # an ASCII locale must not end a run over a name
    made = _Console(stderr=stderr, highlight=False, markup=False, emoji=False)
    if not made.is_terminal:
        made.width = max(made.width, 120)
    return made


def verdict_text(title: str, verdict: str, rest: str = "") -> Text:
    """Returns "title: verdict" and the rest, with the verdict in its colour. A word that is no verdict is red."""
    return Text.assemble(
        f"{wording.printable(title)}: ", (verdict, _STYLES.get(verdict, _RED)), wording.printable(rest)
    )


def print_closing(out: Console, reports: Sequence[KernelReport], planned: int, verbose: bool) -> None:
    """Prints the line of counts, after the table if `verbose`. `planned` kernels would have run, if uninterrupted."""
    if verbose:
        _print_table(out, reports)
    counts = wording.verdict_counts(reports)
    if planned > len(reports):
        counts += f", {planned - len(reports)} not run"
    nothing_checked = all(report.verdict == "skipped" and not report.cases for report in reports)
    out.print(wording.closing_line(counts, nothing_checked, verbose), soft_wrap=True)


def _print_table(out: Console, reports: Sequence[KernelReport]) -> None:
    """Prints a row for each kernel, and what each verdict in the table means."""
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
        facts = [str(report.cases), report.device, dtypes, wording.rank_list(report), f"{report.seconds:.0f} s"]
        table.add_row(
            Text(report.name),
            Text(report.verdict, _STYLES[report.verdict]),
            *(fact if report.device else "" for fact in facts),
            Text(wording.printable(wording.table_notes(report))),
        )
    out.print(table)
    for name, verdict in wording.VERDICTS.items():
        if any(report.verdict == name for report in reports):
            out.print(Text.assemble((name, _STYLES[name]), f": {verdict.meaning}"), soft_wrap=True)


class _ProgressLine:
    """Shows progress on standard error: a bar on a terminal, and otherwise a line now and then."""

    def __init__(self, name: str, total: int | None) -> None:
        self.errors, self.total, self.done, self.last_line = console(stderr=True), total, 0, time.monotonic()
        columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
        self.bar = Progress(*columns, console=self.errors, transient=True, redirect_stdout=False, refresh_per_second=4)
        self.task = self.bar.add_task(name, total=total)

    def show(self) -> None:
        if self.errors.is_terminal:
            self.bar.start()

    def hide(self) -> None:
        if self.errors.is_terminal:
            self.bar.stop()

    def advance(self, report: KernelReport, doing: str) -> None:
        """Counts a case, unless the run is `doing` something else."""
        if not doing:
            self.done += 1
        in_total = self.total and self.done <= self.total  # covering may take more cases than were planned
        parts = [f"case {self.done} of {self.total}" if in_total else f"case {self.done}"]
        if report.failed_cases:
            parts.append(f"{report.failed_cases} failed")
        parts += filter(None, [wording.compiling_so_far(report), doing])
        status = f"{report.name}: {', '.join(parts)}"
        if self.errors.is_terminal:
            self.bar.update(self.task, completed=self.done, description=status)
        elif time.monotonic() - self.last_line > _SECONDS_BETWEEN_LINES:
            self.last_line = time.monotonic()
            self.errors.print(status, soft_wrap=True)


class Live(Observer):
    """Prints failures as they are found, and each kernel's verdict. With `out=None` it only shows progress."""

    def __init__(self, out: Console | None, verbose: bool = False) -> None:
        self.out, self.verbose = out, verbose
        self._progress: _ProgressLine | None = None
        self._after_blank = True  # or at the start: a failure needs no blank line before it
        self._held: list[tuple[KernelReport, Failure]] = []
        self._printed: dict[int, str] = {}  # the declaration that was printed, by the id of its failure

    def started(self, report: KernelReport, total: int | None) -> None:
        self._progress = _ProgressLine(report.name, total)
        self._progress.show()

    def advanced(self, report: KernelReport, doing: str = "") -> None:
        if self._progress:
            self._progress.advance(report, doing)

    def failed(self, report: KernelReport, failure: Failure) -> None:
        if failure.known and not self.verbose:
            return
        if failure.kind == "exception" and not report.fuzz:
            # The declaration that excludes its class of cases is known only at the end. Fuzzing may have no end.
            self._held.append((report, failure))
        else:
            self._print_failure(report, failure)

    def finished(self, report: KernelReport) -> None:
        self.close()
        if self.out is None:
            return
        for failure in wording.shown_as_failures(report, self.verbose):
            if id(failure) not in self._printed:
                self._print_failure(report, failure)
        heading, *lines = wording.verdict_lines(report)
        if self.verbose and report.device:
            lines = [f"  {line}" for line in (f"Op: {report.op}.", *wording.detail_lines(report))]
        late = [x.declaration for x in report.failures if x.declaration not in ("", self._printed[id(x)])]
        lines += [wording.late_declaration(declaration) for declaration in dict.fromkeys(late)]
        text, start = Text("\n".join([heading, *lines])), len(wording.printable(report.name)) + len(": ")
        text.stylize(_STYLES[report.verdict], start, start + len(report.verdict))
        self._after_blank = self.verbose or bool(self._printed)
        self.out.print(text + "\n" if self._after_blank else text, soft_wrap=True)
        self._printed.clear()

    def close(self) -> None:
        """Removes the progress bar and prints the failures that were held back, also after a run that raised."""
        if self._progress:
            self._progress.hide()
            self._progress = None
        while self._held:
            self._print_failure(*self._held.pop(0))

    def _print_failure(self, report: KernelReport, failure: Failure) -> None:
        if self.out is None:
            return
        if self._progress:
            self._progress.hide()
        heading, *rest = wording.failure_lines(report, failure, self.verbose)
        style = _YELLOW if failure.known or failure.kind == "imprecise" else _RED
        if not self._after_blank:
            self.out.print()
        self._after_blank = False
        self.out.print(Text.assemble((heading, style), *(f"\n{line}" for line in rest)), soft_wrap=True)
        self._printed[id(failure)] = failure.declaration
        if self._progress:
            self._progress.show()

"""The figures of `kernvet bench`, as tables and as rows of the report files."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ...fixtures import Case
from ..engine.timing import Timing, spread_in_words
from ..errors import CallFailed
from ..report.model import Measurement
from ..spec.discovery import Target

_FIGURES: dict[str, Callable[[Timing], float | None]] = {
    "Forward": lambda x: x.forward_ms,
    "Backward": lambda x: x.backward_ms,
    "Both": lambda x: x.backward_ms and x.total_ms,
    "Memory": lambda x: x.peak_bytes,
}


@dataclass(frozen=True)
class Row:
    """The kernels' times on one case."""

    name: str
    case: Case
    outcomes: list[Timing | Exception]  # by kernel

    def overhead(self, figure: str) -> float | None:
        """By what fraction the second kernel exceeds the first, if both have this figure."""
        values = [_FIGURES[figure](x) if isinstance(x, Timing) else None for x in self.outcomes]
        return values[1] / values[0] - 1 if len(values) == 2 and values[0] and values[1] else None


def measurements(targets: Sequence[Target], rows: Sequence[Row], device: str) -> Iterator[Measurement]:
    for row in rows:
        for place, (target, x) in enumerate(zip(targets, row.outcomes)):
            if isinstance(x, Exception):
                yield Measurement(target.name, row.name, device=device, note=str(x))
                continue
            both = row.overhead("Both")
            overhead = (row.overhead("Forward") if both is None else both) if place else None
            figures = x.forward_ms, x.backward_ms, x.peak_bytes, overhead
            yield Measurement(
                target.name,
                row.name,
                *figures,
                device,
                bytes_per_second=x.rate,
                copy_bytes_per_second=x.copy_rate,
                backward_bytes_per_second=x.backward_rate,
            )


def _table(*titles: str, left: int) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for place, title in enumerate(titles):
        table.add_column(title, justify="left" if place < left else "right", overflow="fold")
    return table


def print_results(out: Console, targets: Sequence[Target], rows: Sequence[Row], device: str, threads: int) -> None:
    rates = "GB/s", "Backward GB/s", "Copy GB/s"
    table, notes = _table("Case", "Kernel", "Forward ms", "Backward ms", "Peak MiB", *rates, left=2), []
    for row in rows:
        for target, x in zip(targets, row.outcomes):
            if isinstance(x, Timing):
                per_second = (rate and rate / 1e9 for rate in (x.rate, x.backward_rate, x.copy_rate))
                figures = x.forward_ms, x.backward_ms, x.peak_bytes / 2**20, *per_second
                words = ("" if n is None else f"{n:,.3f}" if n < 10 else f"{n:,.1f}" for n in figures)
                table.add_row(Text(row.name), Text(target.name), *words)
                if device != "cpu" and x.launch_ms > x.total_ms:
                    notes.append(f"{target.name} on {row.name}: the host takes {x.launch_ms:.2f} ms to launch it.")
            else:
                notes.append(f"{'FAIL' if isinstance(x, CallFailed) else 'Skipped'} {target.name} on {row.name}: {x}")
                notes += [f"    {line}" for line in getattr(x, "stack", "").splitlines()]
    if table.rows:
        out.print(table)
        where = device if device != "cpu" else f"{threads} CPU threads" if threads > 1 else "1 CPU thread"
        ranks = " Each figure is that of the slowest or largest rank." if any(x.case.ranks > 1 for x in rows) else ""
        out.print(f"Medians on {where}. Results are not verified; `kernvet check` does that.{ranks}", soft_wrap=True)
    overheads = {
        figure: {row.name: ratio for row in rows if (ratio := row.overhead(figure)) is not None} for figure in _FIGURES
    }
    if overheads := {figure: by_case for figure, by_case in overheads.items() if by_case}:
        out.print(f"\nOverhead of {targets[1].name} over {targets[0].name}:", soft_wrap=True)
        table = _table("Case", *overheads, left=1)
        for name in overheads["Forward"]:
            table.add_row(Text(name), *(f"{by_case[name]:+.1%}" for by_case in overheads.values()))
        out.print(table)
        for figure, by_case in overheads.items():
            out.print(f"{figure}: {spread_in_words(list(by_case.values()))}", soft_wrap=True)
    for note in notes:
        out.print(note, soft_wrap=True)

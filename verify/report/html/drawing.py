"""The geometry of the page's pictures. Paths are in entries of the tensor, and labels in per cent of the picture."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from ..error_map import LEVELS, MOST_BORDERS, WRONG, Axis, ErrorMap
from ..model import Measurement

_MOST_TILES = 32


@dataclass(frozen=True)
class Bar:
    """One row of the benchmark chart, with its lengths in per cent."""

    measurement: Measurement
    forward: float
    backward: float
    memory: float


def cell_paths(heat: ErrorMap) -> dict[int, str]:
    """Returns an SVG path for each level but the lowest, which is the background. Merges equal cells in a row."""
    paths: dict[int, list[str]] = {}
    columns, rows = heat.columns, heat.rows or Axis(("", ""), 1, 1)
    for row, levels in enumerate(heat.levels):
        top, bottom, left = row * rows.step, min((row + 1) * rows.step, rows.length), 0
        for level, cells in itertools.groupby(levels):
            right = min(left + len(list(cells)) * columns.step, columns.length)
            paths.setdefault(level, []).append(f"M{left} {top}H{right}V{bottom}H{left}z")
            left = right
    return {level: "".join(paths[level]) for level in sorted(paths) if level}


def tile_width(heat: ErrorMap) -> int | None:
    """Returns the width of the tiles to draw, if any: the usual 64, unless that gives no border or too many."""
    if not heat.tokens or heat.documents is None:
        return None
    longest = max(end - start for start, end in itertools.pairwise(heat.documents or [0, heat.columns.length]))
    tile = 64 if longest > 64 else 16
    while heat.columns.length > tile * _MOST_TILES:
        tile *= 2
    return tile if tile < longest else None


def borders(heat: ErrorMap) -> dict[str, list[int]]:
    """Returns where tiles, ranks and documents begin. Tiles restart in each document, as in a packed kernel."""
    documents, tile = heat.documents or [0, heat.columns.length], tile_width(heat)
    tiles = [x for start, end in itertools.pairwise(documents) for x in range(start, end, tile)[1:]] if tile else []
    ranks = [start for start, _ in heat.ranks or ()] if len(heat.ranks or ()) <= MOST_BORDERS else []
    found = {"tile": tiles, "rank": ranks, "document": documents}
    inside = {kind: [x for x in places if 0 < x < heat.columns.length] for kind, places in found.items()}
    return {kind: places for kind, places in inside.items() if places}


def rank_spans(heat: ErrorMap) -> list[tuple[int, float]]:
    """Returns the rank and the width of each run of tokens that one rank holds."""
    runs = itertools.pairwise([*(heat.ranks or ()), (heat.columns.length, 0)])
    return [(rank, percent(end - start, heat.columns.length)) for (start, rank), (end, _) in runs]


def ticks(axis: Axis, most: int) -> list[tuple[int, float]]:
    """Returns up to `most` round indices to label an axis with, each with the position of its middle."""
    step = 1
    while axis.length > step * most:
        step *= 2
    return [(entry, percent(entry + 0.5, axis.length)) for entry in range(0, axis.length, step)]


def legend(heat: ErrorMap) -> dict[int, str]:
    """Returns the label of each level that the map uses."""
    if not heat.graded:
        return {0: "right", WRONG: "wrong"}
    return {level: LEVELS[level] for level in sorted({0}.union(*heat.levels))}


def bars(benchmark: Sequence[Measurement]) -> dict[str, list[Bar]]:
    """Returns the bars of each case. A case has its own scale, since the chart compares kernels, not cases."""
    cases: dict[str, list[Bar]] = {}
    for case in dict.fromkeys(row.case for row in benchmark):
        rows = [row for row in benchmark if row.case == case]
        slowest = max((row.forward_ms or 0) + (row.backward_ms or 0) for row in rows)
        largest = max(row.peak_bytes or 0 for row in rows)
        cases[case] = [
            Bar(x, percent(x.forward_ms, slowest), percent(x.backward_ms, slowest), percent(x.peak_bytes, largest))
            for x in rows
        ]
    return cases


def percent(part: float | None, whole: float) -> float:
    """Returns `part` in per cent of `whole`, or 0 if either is missing."""
    return round(100 * part / whole, 3) if part and whole else 0.0

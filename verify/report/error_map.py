"""Where in a result the error lies, reduced to a small grid. The op's named axes say what to put along which side."""

import itertools
import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ...fixtures import Case
from ..numerics.compare import z_limit
from ..spec.mismatch import Mismatch
from ..spec.op import Op

MOST_COLUMNS, MOST_ROWS, MOST_BORDERS = 256, 32, 64
# What a cell's level means. From WRONG on, an element of it is past the pass rule's limit.
LEVELS = ("under 1 sigma", "1 to 3", "3 to the limit", "past the limit", "over 100", "over 10,000", "NaN or infinite")
WRONG = 3


@dataclass(frozen=True)
class Axis:
    """One side of the grid."""

    words: tuple[str, str]  # its name, singular and plural
    length: int
    step: int  # entries per cell; a power of two, so that cells do not straddle tiles


@dataclass(frozen=True)
class ErrorMap:
    """The error of one result on one case, as a grid of levels."""

    output: str
    case: Case
    columns: Axis
    rows: Axis | None
    levels: list[list[int]]  # by row, then column: the highest of LEVELS in the cell
    graded: bool  # False if all that is known of an element is whether it is wrong
    worst: tuple[int, int] | None  # column and row, in entries
    folded: list[str]  # the other axes, over which each cell takes the highest level
    tokens: bool  # whether the columns are tokens
    documents: list[int] | None  # offsets, with the end; None if there are too many to draw
    ranks: list[tuple[int, int]] | None  # where each run of one rank's tokens starts, and the rank; None likewise


def error_map(op: Op, case: Case, mismatch: Mismatch, owners: Tensor | None = None) -> ErrorMap | None:
    """Reduces a mismatch to a grid, or returns None if it has no axis to draw. `owners` has each token's rank."""
    errors = mismatch.wrong if mismatch.errors is None else mismatch.errors
    slot = op.slot(mismatch.output)
    if errors is None or not errors.numel() or not 0 < errors.dim() <= len(slot.axes):
        return None
    shape, sizes = errors.shape, slot.axes[: errors.dim()]
    words = [op.axis_words[size] for size in sizes]
    tokens = [axis for axis, size in enumerate(sizes) if size in op.token_axes and shape[axis] == case.sizes[size]]
    column = tokens[0] if tokens else max(range(len(shape)), key=shape.__getitem__)
    others = [axis for axis in range(len(shape)) if axis != column and shape[axis] > 1]
    # Heads if there are several, else the innermost axis: channels, keys or slots.
    row = max(others, key=lambda axis: (words[axis][0].endswith("head"), axis), default=None)
    folded = [axis for axis in others if axis != row]

    plane = (errors.amax(folded, keepdim=True) if folded else errors).cpu().double()
    plane = plane.movedim(column, -1).reshape(-1, shape[column])
    columns = _axis(words[column], shape[column], MOST_COLUMNS)
    rows = None if row is None else _axis(words[row], shape[row], MOST_ROWS)
    cell = (rows.step if rows else 1, columns.step)
    cells = torch.nn.functional.max_pool2d(plane[None], cell, ceil_mode=True)[0]
    bounds = cells.new_tensor([1, 3, z_limit(errors.numel()), 1e2, 1e4, torch.finfo(cells.dtype).max])
    levels = cells.long() * WRONG if mismatch.errors is None else torch.bucketize(cells, bounds)

    index, lengths = mismatch.index, case.documents.get(sizes[column], ())
    return ErrorMap(
        output=mismatch.output,
        case=case,
        columns=columns,
        rows=rows,
        levels=levels.tolist(),
        graded=mismatch.errors is not None,
        worst=(index[column], 0 if row is None else index[row]) if len(index) == len(shape) else None,
        folded=[words[axis][1] for axis in folded],
        tokens=bool(tokens),
        documents=_offsets(lengths),
        ranks=_runs(owners) if tokens and owners is not None and not slot.replicated else [],
    )


def _axis(words: tuple[str, str], length: int, most: int) -> Axis:
    return Axis(words, length, 2 ** max(0, math.ceil(math.log2(length / most))))


def _offsets(lengths: tuple[int, ...]) -> list[int] | None:
    offsets = sorted({*itertools.accumulate(lengths, initial=0)}) if lengths else []
    return offsets if len(offsets) <= MOST_BORDERS else None


def _runs(owners: Tensor) -> list[tuple[int, int]] | None:
    ranks, counts = owners.unique_consecutive(return_counts=True)
    return [*zip((counts.cumsum(0) - counts).tolist(), ranks.tolist())] if len(ranks) <= 2 * MOST_BORDERS else None

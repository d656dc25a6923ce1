"""What the rows of a sheet ask for."""

import difflib
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from ...fixtures import Case, Space
from ...fixtures.casefiles import cann, cells
from ...fixtures.casefiles.fields import BadField, Fields
from ...fixtures.casefiles.files import BadFile
from ...fixtures.casefiles.sheet import Row, Sheet, letters
from ..errors import UsageError
from ..ops.catalogue import OPS
from ..spec.discovery import Target
from ..spec.op import Op
from .describe import case_from, made, names_of, op_named

_NAME_COLUMNS, _OP_COLUMNS = ("name", "Testcase_Name"), ("op", "op_name")
_IN_ANY_ROW = (*_NAME_COLUMNS, *_OP_COLUMNS, "deterministic", "dtype", "seed")
_TOTALS = ("total", "sum", "mean", "average", "合计", "总计", "平均")
_CANN_OPS = {cells.key(name): name for name in (cann.FORWARD, cann.GRADIENT)}


@dataclass(frozen=True)
class Request:
    """One row. It has a `case`, or else a `problem`."""

    row: Row
    name: str
    case: Case | None = None
    problem: str = ""
    deterministic: bool | None = None
    cann_op: str | None = None
    columns: Sequence[str] = ()  # the names that were read for it

    @property
    def title(self) -> str:
        return f"row {self.row.number} {self.name}" if self.name else f"row {self.row.number}"


def known_columns() -> list[str]:
    return list(dict.fromkeys([*_IN_ANY_ROW, *cann.COLUMNS, *(name for op in OPS.values() for name in names_of(op))]))


def read_rows(sheet: Sheet, overrides: Fields, targets: Sequence[Target], seed: int) -> tuple[list[Request], list[str]]:
    """The rows that describe cases, and notes on what was passed over."""
    known, columns = set(map(cells.key, known_columns())), dict[str, int]()
    for place, title in enumerate(sheet.header):
        if (key := cells.key(title)) in columns:
            raise BadFile(f"columns {letters(columns[key])} and {letters(place)} are both named {title.strip()!r}")
        columns |= {key: place} if key in known else {}
    labels = {key: f"column {sheet.header[place].strip()} ({letters(place)})" for key, place in columns.items()}

    requests, remarks, used = [], [], set(map(cells.key, _IN_ANY_ROW))
    for row in sheet.rows:
        fields = Fields({key: row.text(place) for key, place in columns.items()}, labels)
        if row.text(0).lstrip().startswith("# ") or _is_remark(fields):
            remarks.append(str(row.number))
            continue
        fields |= overrides
        name = " ".join(fields.text(_first(fields, _NAME_COLUMNS)).split())
        try:
            op = _op(fields, targets)
            read = (*_IN_ANY_ROW, *(names_of(op) if isinstance(op, Op) else cann.COLUMNS))
            used |= set(map(cells.key, read))
            fields = Fields({}, {cells.key(x): f"column {x}" for x in read}) | fields  # to name a missing one
            if any(row.text(place).strip() for place in range(len(sheet.header), len(row.cells))):
                raise BadField(
                    f"it has cells past the header's last column, {letters(len(sheet.header) - 1)}; a list that holds "
                    'commas needs quotes, as in "[7, 20]"'
                )
            if isinstance(op, Op):
                case, cann_op = _own_case(op, fields, overrides, targets, seed), None
            else:
                case, cann_op = _cann_case(fields, overrides, seed), op
            requests.append(Request(row, name, case, "", fields.get("deterministic", cells.flag), cann_op, read))
        except BadField as problem:
            requests.append(Request(row, name, problem=str(problem)))
            used |= known
    unread = [title.strip() for title in sheet.header if title.strip() and cells.key(title) not in used]
    notes = []
    if sheet.guessed_encoding:
        notes.append(
            f"The file is not UTF-8, and was read as {sheet.guessed_encoding}. If its text looks garbled, save it as "
            "CSV UTF-8 or as xlsx."
        )
    if unread:
        notes.append(f"Columns that kernvet does not read, and carries through: {', '.join(map(_with_guess, unread))}.")
    if remarks:
        notes.append(f"Rows that describe no case: {', '.join(remarks)}.")
    return requests, notes


def _with_guess(title: str) -> str:
    """A column's title, with the known one that it resembles: misspelt, it would leave its rows on defaults."""
    names = {cells.key(name): name for name in known_columns()}
    close = [] if cells.key(title) in names else difflib.get_close_matches(cells.key(title), names, n=1, cutoff=0.8)
    return f"{title} (did you mean {names[close[0]]}?)" if close else title


def _is_remark(fields: Fields) -> bool:
    """Whether a row is a comment, a subheading, a total or the header again."""
    filled = {key: text for key, text in fields.texts.items() if key in fields}
    if all(cells.key(text) == key for key, text in filled.items()):
        return True
    if any(cells.key(text) in (*map(cells.key, OPS), *_CANN_OPS) for text in filled.values()):
        return False
    first = cells.word(next(iter(filled.values())))
    return first.rstrip(":") in _TOTALS or (len(filled) == 1 and not first[0].isdigit())


def _first(fields: Fields, names: Sequence[str]) -> str:
    return next((name for name in names if name in fields), names[0])


def _op(fields: Fields, targets: Sequence[Target]) -> Op | str:
    """The row's op: one of kernvet's, or the name of one of CANN's."""
    if (column := _first(fields, _OP_COLUMNS)) in fields:
        return _CANN_OPS.get(cells.key(fields.text(column))) or op_named(fields, column, also=_CANN_OPS.values())
    if "N1" in fields:
        return cann.FORWARD if cann.is_of_the_tests(fields) else cann.GRADIENT
    if len({target.declaration.op.name for target in targets}) == 1:
        return targets[0].declaration.op
    raise BadField("it names no op; fill in a column op, or give a TARGET")


def _own_case(op: Op, fields: Fields, overrides: Fields, targets: Sequence[Target], seed: int) -> Case:
    own = set(map(cells.key, (*_IN_ANY_ROW, *names_of(op))))
    for name in (*overrides.texts, *cann.REPORT_COLUMNS, *(name for x in OPS.values() for name in names_of(x))):
        if cells.key(name) not in own and fields.is_on(name):
            raise fields.problem(name, f"{op.name} has no such column; it has {', '.join(names_of(op))}")
    declared = [x for target in targets if target.declaration.op is op for x in target.declaration.space().narrow_first]
    return case_from(op, fields, declared or Space().narrow_first, seed)


def _cann_case(fields: Fields, overrides: Fields, seed: int) -> Case:
    for key in overrides.texts.keys() - map(cells.key, (*cann.COLUMNS, *_IN_ANY_ROW)):
        raise overrides.problem(key, f"rows of CANN's operator have {', '.join(cann.COLUMNS)}")
    if "dtype" in overrides:  # it stands for the dtype of each tensor, too
        fields |= Fields({cells.key(x): overrides.text("dtype") for x in cann.DTYPE_COLUMNS if x in fields})
    description = cann.describe(fields)
    return made(description, values=description.values, seed=fields.get("seed", cells.natural, seed))


def chosen(requests: Sequence[Request], text: str | None) -> list[Request]:
    """The rows that `text` picks. It lists row numbers, ranges and patterns for names, such as 2,5-8,*_det."""
    if text is None:
        return list(requests)
    numbers: set[int] = set()
    for part in (part.strip() for part in text.split(",")):
        if not (found := _matching(requests, part)):
            span = f"{requests[0].row.number} to {requests[-1].row.number}"
            raise UsageError(
                f"--rows {part!r} picks no case. Give names, or numbers as a spreadsheet shows them: the cases are in "
                f"rows {span}"
            )
        numbers.update(found)
    return [request for request in requests if request.row.number in numbers]


def _matching(requests: Sequence[Request], part: str) -> list[int]:
    first, dash, last = (x.strip() for x in part.partition("-"))
    if (first + last).isdecimal():
        highest = int(last or requests[-1].row.number) if dash else int(first)
        return [x.row.number for x in requests if int(first or 0) <= x.row.number <= highest]
    return [x.row.number for x in requests if x.name and (part == x.name or fnmatchcase(x.name.lower(), part.lower()))]

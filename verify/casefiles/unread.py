"""Columns that a row fills in and that are not read, though they look as if they described its case."""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass

from ...fixtures.casefiles import cells
from ...fixtures.casefiles.sheet import Sheet
from ..ops.catalogue import OPS
from ..report.model import Shortfall
from ..spec.look_alikes import meant_keyword
from .results import COLUMNS
from .rows import Request, known_columns

_OF_A_CASE = re.compile(
    r"(seq)?len(gth)?s?|seq(used|uence)?|(head)?dims?|(block|page|batch)?sizes?|shapes?|n?heads?|batch|bs|tokens?|hidden"
    r"|channels?|pages?|blocks?|topk|ratio|win(dow)?|dtypes?|precision|layouts?|strides?|(data)?range|mask|causal"
    r"|scale|sinks?|bias|dropout|quant|sparse|indices|rope|template|q|k|v|q?kv|ori|cmp"
)
_SHORT_SIZE = re.compile(r"[bdghkmnst](\d|q|k|v|kv|qk)?|(data|input)type")
_NOT_OF_A_CASE = re.compile(r"[mun]s|[kmg]i?b|bytes|percent|time|tflops|error|notes?|comments?|remarks?|id|job")


@dataclass(frozen=True)
class UnreadColumns(Shortfall):
    """`parameters` holds each column's title, with what it looks like."""

    @property
    def problem(self) -> str:
        return "; ".join(f"column {x} is not read, but looks like {meant}" for x, meant in self.parameters.items())

    @property
    def message(self) -> str:
        return f"{self.problem}. Rename it, or put # before its name if it does not describe the case"


def unread_columns(sheet: Sheet, request: Request, op_name: str) -> list[Shortfall]:
    """What keeps the row from a pass: it may have run as another case than its author meant."""
    not_ours = set(map(cells.key, (*request.columns, *COLUMNS)))
    found = {}
    for place, title in enumerate(map(str.strip, sheet.header)):
        is_on = cells.is_on(request.row.text(place))
        if is_on and cells.key(title).removeprefix("kernvet") not in not_ours and not title.startswith("#"):
            found[title] = _resembled(title, request.columns, op_name)
    found = {title: meant for title, meant in found.items() if meant}
    return [UnreadColumns("look_alike", declared=True, parameters=found)] if found else []


def _resembled(title: str, own: Sequence[str], op_name: str) -> str:
    key = cells.key(title)
    words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", cells.clean(title)).lower())
    if any(map(_NOT_OF_A_CASE.fullmatch, words)):  # a measurement or a remark
        return ""
    names = {cells.key(name): name for name in own if "name" not in name.lower()}
    if close := difflib.get_close_matches(key, names, n=1, cutoff=0.8):
        return names[close[0]]
    meant = meant_keyword(OPS[op_name], "_".join(words))
    if meant and meant in own:
        return meant
    is_known = key in map(cells.key, known_columns())
    fits = meant or is_known or _SHORT_SIZE.fullmatch(key) or any(map(_OF_A_CASE.fullmatch, words))
    return "a size or an option" if fits else ""

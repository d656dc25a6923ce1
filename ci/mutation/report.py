"""What became of each mutant, the totals, and the listing of misses, causes and equivalent mutants."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

LABELS = Path(__file__).with_name("labels.json")
LEAST_CAUGHT, MOST_FALSE = 0.97, 0.02
_COLUMNS = ("crash", "equivalent", "scored", "caught", "with a cause", "false cause", "not labelled")


@dataclass
class Record:
    op: str
    kind: str
    place: str  # file:line:column
    line: str  # as it was
    before: str
    after: str
    status: str  # crashes, equivalent or differs
    evidence: str  # of the comparison
    verdict: str = ""  # of the check, if it ran
    symptom: str = ""
    cause: str = ""
    case: str = ""  # the smallest

    @property
    def key(self) -> str:
        """Names the mutant together with its cause, so that a label holds only for the words that were read."""
        words = (self.op, self.line, self.before, self.after, self.place.rpartition(":")[2], self.cause)
        return hashlib.sha256(repr(words).encode()).hexdigest()[:8]


def read_labels() -> dict[str, str]:
    """Returns, for each cause that has been read, why it is false; or an empty string if it is true."""
    labels = json.loads(LABELS.read_text())
    return dict.fromkeys(labels["true"], "") | labels["false"]


def counts(records: Sequence[Record], labels: Mapping[str, str]) -> dict[str, int]:
    scored = [x for x in records if x.status == "differs"]
    causes = [labels.get(x.key) for x in scored if x.cause]
    aside = [sum(x.status == status for x in records) for status in ("crashes", "equivalent")]
    caught = sum(x.verdict == "fail" for x in scored)
    return dict(zip(_COLUMNS, (*aside, len(scored), caught, len(causes), sum(map(bool, causes)), causes.count(None))))


def meets_targets(total: Mapping[str, int]) -> bool:
    """Whether enough were caught, and few enough have a cause that is false or has not been read."""
    doubtful = total["false cause"] + total["not labelled"]
    return total["caught"] >= LEAST_CAUGHT * total["scored"] > 0 and doubtful <= MOST_FALSE * total["scored"]


def summary(records: Sequence[Record], labels: Mapping[str, str]) -> str:
    groups: dict[str, list[Record]] = {}
    for name_of in (lambda x: x.op, lambda x: x.kind, lambda x: "all"):
        for record in records:
            groups.setdefault(name_of(record), []).append(record)
    rows = [("", *_COLUMNS), ("---",) * (1 + len(_COLUMNS))]
    rows += [(name, *map(str, counts(group, labels).values())) for name, group in groups.items()]
    widths = [max(map(len, column)) for column in zip(*rows)]
    table = "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)
    total = counts(records, labels)
    caught, false = (total[name] / max(1, total["scored"]) for name in ("caught", "false cause"))
    unread = f" That leaves out {total['not labelled']} causes that have no label yet." if total["not labelled"] else ""
    return (
        f"{table}\n\nCaught: {caught:.1%} of {total['scored']} (target: at least {LEAST_CAUGHT:.0%}). "
        f"False cause: {false:.1%} (target: at most {MOST_FALSE:.0%}).{unread}"
    )


def listing(records: Sequence[Record], labels: Mapping[str, str]) -> str:
    scored = [x for x in records if x.status == "differs"]
    equivalent = [x for x in records if x.status == "equivalent"]
    sections = {
        "Missed": [x for x in scored if x.verdict != "fail"],
        "False causes": [x for x in scored if x.cause and labels.get(x.key)],
        "Causes without a label": [x for x in scored if x.cause and x.key not in labels],
        "True causes": [x for x in scored if x.cause and labels.get(x.key) == ""],
        "Set aside as equivalent, but failed by the check": [x for x in equivalent if x.verdict == "fail"],
        "Equivalent": [x for x in equivalent if x.verdict != "fail"],
    }
    lines = ["# Mutants", "", summary(records, labels)]
    for title, members in sections.items():
        if members:
            lines += ["", f"## {title} ({len(members)})", ""]
            lines += [line for x in members for line in _entry(x, labels)]
    return "\n".join(lines) + "\n"


def _entry(x: Record, labels: Mapping[str, str]) -> Iterator[str]:
    yield f"- {x.key} {x.op}, {x.place}: `{x.before}` becomes `{x.after}` in `{x.line}`"
    if x.verdict != "fail":
        yield f"  - Comparison: {x.evidence}"
    if x.verdict:
        yield f"  - {x.verdict}{f': {x.symptom}, on {x.case}' if x.symptom else ''}"
    if x.cause:
        yield f"  - Cause: {x.cause}"
    if labels.get(x.key):
        yield f"  - False: {labels[x.key]}"

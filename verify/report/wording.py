"""A report in words, as plain lines: the short form that is printed by default, and the full form behind -v."""

import json
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .model import DECLARE, NOT_REPRODUCED, Combinations, Detail, Failure, KernelReport


class Verdict(NamedTuple):
    counted: str  # as in "3 passed"
    meaning: str


# In the order in which they are counted. A new verdict also needs a colour, in terminal.py and in report.css.
VERDICTS = {
    "fail": Verdict("failed", "see above"),
    "incomplete": Verdict("incomplete", "nothing failed, but too little was checked for a pass"),
    "imprecise": Verdict("imprecise", "right, but it rounds more than it declares; a failure only with --strict"),
    "pass": Verdict("passed", "right on every case that ran, to within expected rounding"),
    "skipped": Verdict("skipped", "not checked, so not passed"),
}
_SAVED_OUTCOMES = {"fails": "still fails", "passes": "now passes", "refused": "is now refused"}
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")
_LONG_COMPILING = 10  # seconds, from which the short form says how to save some
_SHORT_REASON = 100  # characters
_MOST_REFUSALS, _MOST_EARLIER_CASES, _MOST_PAIRS = 5, 3, 5


# One failure


def failure_lines(report: KernelReport, failure: Failure, verbose: bool) -> list[str]:
    """Describes a failure: what is wrong, why, the smallest case and how to replay it."""
    label = "KNOWN" if failure.known else "IMPRECISE" if failure.kind == "imprecise" else "FAIL"
    lines = [f"{label} {report.name} [{failure.check}]: {failure.symptom}"]
    lines += _labelled(failure_details(failure) if verbose else [*_why(failure), _case(failure)])
    if verbose:
        lines += [f"    {line}" for line in failure.stack.splitlines()]
    lines += _labelled([("Replay", failure.replay_command or "")])
    return [printable(line) for line in lines]


def failure_details(failure: Failure) -> list[tuple[str, str]]:
    """Returns the whole diagnosis and the cases, each with its label."""
    known = [("Known bug", failure.known)] if failure.known else []
    earlier = [("After", str(case)) for case in failure.after[:_MOST_EARLIER_CASES]]
    return [*known, *failure.explanations(), _case(failure), *earlier]


def late_declaration(declaration: str) -> str:
    """Gives the declaration for a failure that was printed before the whole run had shown what to declare."""
    return printable(
        f"  It raised on a whole class of cases. To hide those, which mends nothing, declare {declaration}"
    )


def _why(failure: Failure) -> list[tuple[str, str]]:
    """Returns the short diagnosis, with empty text for the parts that this failure lacks."""
    earlier = f"it fails only after {counted(len(failure.after), 'other case')} in the same process"
    return [
        ("Cause", failure.cause),
        *_where(failure),
        ("Earlier calls", earlier if failure.after else ""),
        ("Intermittent", "" if failure.steady else NOT_REPRODUCED),
        ("Unusual input", ", ".join(failure.unusual)),
        (DECLARE, failure.declaration),
        ("Caution", failure.caution),
    ]


def _where(failure: Failure) -> Iterable[tuple[str, str]]:
    """Yields the user's innermost frame of each stack, and the library's frame that raised, if there is one."""
    for place in failure.places:
        text = f"{place.ranks} at {place.frame}" if place.ranks else str(place.frame)
        if place.frame.source:
            text += f": {place.frame.source}"
        yield "Where", text
        if place.raised_in:
            yield "Raised in", str(place.raised_in)


def _case(failure: Failure) -> tuple[str, str]:
    return "Smallest case" if failure.shrunk else "Case", str(failure.case)


def _labelled(parts: Iterable[tuple[str, str]]) -> list[str]:
    return [f"  {label}: {text}" for label, text in parts if text]


# One kernel, in short


def verdict_lines(report: KernelReport) -> list[str]:
    """Returns the verdict and whatever qualifies it. A pass takes at most two lines."""
    line = f"{report.name}: {report.verdict} ({_extent(report)})"
    if report.verdict == "skipped":
        return [_one_line(". ".join([line, *qualifiers(report)]))]
    return [printable(line), *_under_verdict(report)]


def _extent(report: KernelReport) -> str:
    """Says how much was checked, such as "156 cases on cpu, 12 s". Figures of coverage belong here."""
    if report.verdict == "skipped":
        return report.skipped or ""
    judged = f"{report.failed_cases} of {cases(report.cases)} failed" if report.failures else cases(report.cases)
    parts = [f"{judged} on {report.device}"]
    if set(report.ranks) - {1}:
        parts.append(f"{rank_list(report)} ranks")
    if report.combinations and not report.failures:
        parts.append(_shares(report.combinations))
    parts.append(f"{report.seconds:.0f} s")
    if compiling := compiling_so_far(report):
        parts[-1] += f" with {compiling}"
    if report.interrupted and not report.fuzz:
        parts.append("interrupted")
    return ", ".join(parts)


def compiling_so_far(report: KernelReport) -> str:
    """Returns "9 s of compiling 40 variants", or nothing if no compiler has been seen."""
    x = report.compiling
    return f"{x.seconds:.0f} s of compiling {counted(x.variants, 'variant')}" if x.variants else ""


def _savings(report: KernelReport) -> list[str]:
    if not (x := report.compiling).would_save:
        return []
    return [f"With one {x.costliest_size} in `sizes` it would need about {x.would_save} fewer variants"]


def _under_verdict(report: KernelReport) -> list[str]:
    lines = [f"  {line}" for line in missing_lines(report)]
    if report.rounds and not report.failures and not (report.strict and report.imprecision):  # or it is a failure
        example = report.imprecision
        advice = [("Cause", example.cause), (DECLARE, example.declaration)] if example else []
        lines += map(printable, _labelled(advice or [("Cause", _needed_rounds(report))]))
    savings = _savings(report) if report.compiling.seconds > _LONG_COMPILING else []
    if sentences := [*qualifiers(report), *not_reached(report), *savings]:
        lines.append(f"  {_one_line('. '.join(sentences))}.")
    return lines


def qualifiers(report: KernelReport) -> list[str]:
    """Returns a short sentence for each thing that limits the verdict."""
    if report.device is None:
        return []
    sentences = [f"Check {name} is skipped: {why}" for name, why in report.skipped_checks.items()]
    if report.known:
        bugs = "; ".join(_short(reason) for reason in dict.fromkeys(x.known or "" for x in report.known))
        label = "Known bug" if len({x.known for x in report.known}) == 1 else "Known bugs"
        sentences.append(f"{label}, seen {counted(sum(x.count for x in report.known), 'time')}: {bugs}")
    if report.refused:
        (reason, _), *others = report.refused.most_common()
        rest = f" (and {counted(len(others), 'other reason')})" if others else ""
        sentences.append(f"Refused {cases(report.refused.total())}: {_short(reason)}{rest}")
    sentences += [note for note in report.notes if not isinstance(note, Detail)]
    return [sentence.rstrip(".") for sentence in sentences]


def missing_lines(report: KernelReport) -> list[str]:
    """Returns a line for each reason why the kernel is incomplete."""
    is_warning = report.verdict == "incomplete" and not report.unchecked
    label = "Missing (an error with --strict)" if is_warning else "Missing"
    return [printable(f"{label}: {shortfall.message}.") for shortfall in report.missing]


def incomplete_warning(report: KernelReport) -> str:
    """Returns the warning about a kernel that only its own declaration keeps from passing."""
    return f"{report.name} is incomplete: {'; '.join(shortfall.message for shortfall in report.missing)}"


def not_reached(report: KernelReport) -> list[str]:
    """Returns one sentence on all that no case reached, or none if there is nothing to say."""
    forms = {"options_off": "{} off", "checks": "checks {}"}
    parts = [forms.get(kind, "{}").format(", ".join(names)) for kind, names in report.not_reached.items()]
    return [f"Not reached: {'; '.join(parts)}"] if parts else []


def shown_as_failures(report: KernelReport, verbose: bool) -> list[Failure]:
    """Returns what gets a failure's lines. In the short form an imprecision does only if it fails the run."""
    return report.faults if verbose or report.failed else []


def error_text(report: KernelReport, verbose: bool, flag: str = "-v") -> str:
    """Returns the message of an exception about this report. `flag` is how its reader can ask for the full text."""
    if verbose:
        return full_text(report)
    lines = [line for x in shown_as_failures(report, verbose) for line in failure_lines(report, x, verbose)]
    return "\n".join([*lines, *verdict_lines(report), _more_with(flag)])


def assertion_text(report: KernelReport) -> str:
    """Returns what `assert_close` says of results that are wrong or imprecise. The caller has the case at hand."""
    (failure,) = report.faults
    parts = [("Cause", failure.cause), *(("Pattern", pattern) for pattern in failure.patterns)]
    parts += [("If that is intended, pass", f"rounds={report.rounds}")] if report.rounds else []
    return printable("\n".join([f"against {report.op} in float64, {failure.symptom}", *_labelled(parts)]))


def case_lines(report: KernelReport, verbose: bool) -> list[str]:
    """Returns what goes under the verdict on one case of a case file."""
    failures = [*shown_as_failures(report, verbose), *(report.known if verbose else ())]
    lines = [line for failure in failures for line in failure_lines(report, failure, verbose)]
    return lines + (detail_lines(report) if verbose else [line.lstrip() for line in _under_verdict(report)])


# One kernel, in full


def full_text(report: KernelReport) -> str:
    """Returns the verdict, every failure in full, and what was and was not covered."""
    lines = [f"{report.name}: {report.verdict} ({report.skipped or cases(report.cases)})"]
    for failure in report.faults:
        lines += failure_lines(report, failure, verbose=True)
    return printable("\n".join([*lines, *detail_lines(report)]))


def detail_lines(report: KernelReport) -> list[str]:
    """Says what was and was not covered."""
    if report.device is None:
        return []
    counts = ", ".join(f"{name} {count}" for name, count in report.checks.items())
    lines = [f"Cases per check: {counts}."] if counts else []
    return [printable(line) for line in (*lines, *extra_work(report), *gaps(report))]


def extra_work(report: KernelReport) -> list[str]:
    """Says what the run did and measured besides its cases."""
    lines = [report.workload.summary] if report.workload else []
    if x := report.combinations:
        lines.append(
            f"The calls covered {_shares(x)} of their traits ({x.pairs} of {x.possible_pairs}, and {x.triples} of "
            f"{x.possible_triples}): {', '.join(x.traits)}."
        )
    if (spent := report.compiling).variants:
        lines.append(
            f"Compiling {counted(spent.variants, 'variant')} took {spent.worker_seconds:.0f} s of the workers' time "
            f"and {spent.seconds:.0f} s of the run; {max(0, report.seconds - spent.seconds):.0f} s were only checking."
        )
        lines += [f"{sentence}." for sentence in _savings(report)]
    for tuner, counts in report.configs.items():
        unfit = f"; {counts['unfit']} did not compile" if counts["unfit"] else ""
        lines.append(f"{counts['verified']} of {counts['declared']} autotune configurations of {tuner} ran{unfit}.")
    if report.repeats:
        lines.append(f"{report.repeats} repeats were compared bit for bit, up to {report.most_repeats} of one case.")
    if report.saved:
        outcomes = ", ".join(f"{path} {_SAVED_OUTCOMES[outcome]}" for path, outcome in report.saved.items())
        lines.append(f"Saved failures ran first: {outcomes}.")
    return lines


def gaps(report: KernelReport) -> list[str]:
    """Says what the run left out and why, and ends with its notes."""
    lines = [*missing_lines(report), *(f"{sentence}." for sentence in not_reached(report))]
    if report.not_run:
        lines.append("Not run: " + "; ".join(f"{name} ({why})" for name, why in report.not_run.items()) + ".")
    if report.combinations and (missing := report.combinations.missing_pairs):
        listed = [" with ".join(f"{trait} {level}" for trait, level in pair.items()) for pair in missing[:_MOST_PAIRS]]
        rest = len(missing) - len(listed)
        lines.append(f"Pairs not covered: {'; '.join(listed)}{f'; and {rest} more' if rest else ''}.")
    if report.uninformative:
        lines.append(f"Not counted: {cases(report.uninformative)} that could not tell right from wrong.")
    lines += [f"Check {name} is skipped: {why}" for name, why in report.skipped_checks.items()]
    refusals = report.refused.most_common()
    lines += [f"Refused {cases(count)}: {why}" for why, count in refusals[:_MOST_REFUSALS]]
    if rest := sum(count for _, count in refusals[_MOST_REFUSALS:]):
        lines.append(f"Refused {cases(rest)} for other reasons.")
    lines += [f"Known bug in {x.check}, seen on {cases(x.count)}: {x.known}" for x in report.known]
    return lines + report.notes


def table_notes(report: KernelReport) -> str:
    """Returns the last column of the kernel's row in the table of verdicts."""
    if report.failures:
        checks = ", ".join(dict.fromkeys(failure.check for failure in report.failures))
        return f"{checks}: {cases(report.failed_cases)} failed"
    parts = [report.skipped] if report.skipped else []
    parts += [x.problem for x in report.missing if x.kind != "interrupted"]
    if report.rounds:
        parts.append(_needed_rounds(report))
    if report.known:
        parts.append(counted(len(report.known), "known bug"))
    if report.refused:
        parts.append(f"{report.refused.total()} refused")
    if report.interrupted and not report.fuzz and not report.skipped:
        parts.append("interrupted")
    if report.skipped_checks:
        parts.append(f"skips {', '.join(report.skipped_checks)}")
    return "; ".join(parts)


# The whole run


def verdict_counts(reports: Sequence[KernelReport]) -> str:
    """Counts the verdicts, as in "1 kernel failed, 3 passed"."""
    counts = Counter(report.verdict for report in reports)
    (first, word), *others = ((counts[name], verdict.counted) for name, verdict in VERDICTS.items() if counts[name])
    return ", ".join([f"{counted(first, 'kernel')} {word}", *(f"{count} {word}" for count, word in others)])


def closing_line(counts: str, nothing_checked: bool, verbose: bool) -> str:
    """Returns the last line of a command: its counts, and how to see more."""
    sentences = [f"{counts}."] if counts else []
    if nothing_checked:
        sentences.append("Nothing was checked.")
    if not verbose:
        sentences.append(_more_with("-v"))
    return " ".join(sentences)


# Small pieces


def counted(count: int, noun: str) -> str:
    """Returns "1 case" or "2 cases"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def cases(count: int) -> str:
    return counted(count, "case")


def rank_list(report: KernelReport) -> str:
    """Lists the rank counts that ran, as --ranks takes them."""
    return ",".join(map(str, sorted(report.ranks)))


def printable(text: str) -> str:
    """Spells out the control characters and lone surrogates, which XML cannot hold and a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text)


def _shares(x: Combinations) -> str:
    """Returns "100% of pairs and 98% of triples". It rounds down, so 100% means all."""
    counts = {"pairs": (x.pairs, x.possible_pairs), "triples": (x.triples, x.possible_triples)}
    return " and ".join(f"{100 * part // whole}% of {name}" for name, (part, whole) in counts.items() if whole)


def _needed_rounds(report: KernelReport) -> str:
    return f"needs rounds={json.dumps(report.rounds)}"


def _more_with(flag: str) -> str:
    return f"Add {flag} for details."


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _short(reason: str) -> str:
    """Cuts a long reason at a word, or inside its first word if that alone is too long."""
    first, *rest = textwrap.wrap(reason, _SHORT_REASON) or [""]
    return f"{first} [...]" if rest else first

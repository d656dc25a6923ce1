"""The report as JUnit XML: a suite for each kernel, and a test case for each of its checks or failures."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from xml.etree import ElementTree
from xml.etree.ElementTree import Element, SubElement

from .model import Failure, KernelReport
from .wording import cases, detail_lines, failure_lines, printable

_TOTALS = {"failures": "failure", "errors": "error", "skipped": "skipped"}


@dataclass(frozen=True)
class _Test:
    name: str
    outcome: str | None  # failure, error or skipped; None passes
    message: str
    text: str = ""


def junit_xml(reports: Sequence[KernelReport]) -> str:
    """Returns the XML document for these reports."""
    root = Element("testsuites", name="kernvet")
    root.extend(_suite(report) for report in reports)
    for total in ("tests", "failures", "errors"):
        root.set(total, str(sum(int(suite.attrib[total]) for suite in root)))
    root.set("time", f"{sum(report.seconds for report in reports):.3f}")
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{printable(ElementTree.tostring(root, encoding="unicode"))}\n'


def _suite(report: KernelReport) -> Element:
    tests, seen = list(_tests(report)), Counter[str]()
    totals = {total: str(sum(test.outcome == outcome for test in tests)) for total, outcome in _TOTALS.items()}
    suite = Element("testsuite", {"name": report.name, "tests": str(len(tests)), **totals})
    suite.set("time", f"{report.seconds:.3f}")
    properties = SubElement(suite, "properties")
    for name in ("op", "verdict", "device", "seed", "cases"):
        if (value := getattr(report, name)) is not None:
            SubElement(properties, "property", name=name, value=str(value))
    for test in tests:
        seen[test.name] += 1  # readers merge test cases of one name
        name = test.name if seen[test.name] == 1 else f"{test.name} ({seen[test.name]})"
        # Checks share their calls, so the kernel's time goes to the first; some readers add up the cases' times.
        time = f"{report.seconds if test is tests[0] else 0:.3f}"
        element = SubElement(suite, "testcase", classname=f"kernvet.{report.name}", name=name, time=time)
        if test.outcome:
            SubElement(element, test.outcome, message=test.message).text = test.text or test.message
        else:
            SubElement(element, "system-out").text = test.text or test.message
    SubElement(suite, "system-out").text = "\n".join(detail_lines(report))
    return suite


def _tests(report: KernelReport) -> Iterator[_Test]:
    """Yields a kernel's test cases: its checks, then its rounding, refusals, completeness and interruption."""

    def about(name: str, outcome: str | None, failure: Failure, message: str) -> _Test:
        return _Test(name, outcome, message, "\n".join(failure_lines(report, failure, verbose=True)))

    if report.skipped and not report.failures:
        yield _Test("values", "error" if report.device else "skipped", report.skipped)
        return
    for check in dict.fromkeys([*report.checks, *(x.check for x in (*report.failures, *report.known))]):
        failures, known = ([x for x in found if x.check == check] for found in (report.failures, report.known))
        yield from (about(check, "failure", x, x.message) for x in failures)
        if not failures and (passed := report.checks[check] - sum(x.count for x in known)) > 0:
            yield _Test(check, None, f"Passed on {cases(passed)}.")
        yield from (about(f"{check}: known bug", "skipped", x, f"known bug: {x.known}") for x in known)
    for check, why in (report.not_run | report.skipped_checks).items():
        yield _Test(check, "skipped", why)
    if report.imprecision and not report.failures:
        yield about("rounding", "failure" if report.strict else None, report.imprecision, report.imprecision.message)
    if report.refused:
        reasons = "\n".join(f"{cases(count)}: {why}" for why, count in report.refused.most_common())
        yield _Test("refused cases", "skipped", f"the kernel refused {cases(report.refused.total())}", reasons)
    if missing := [x.message for x in report.missing if x.kind != "interrupted"]:
        yield _Test("completeness", "error" if report.unchecked else "skipped", f"incomplete: {'; '.join(missing)}")
    if report.interrupted and not report.fuzz:
        yield _Test("remaining cases", "error", "the run was interrupted")

"""The JSON, JUnit and HTML reports, and the heat maps."""

import json
import math
from collections import Counter
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from kernvet.fixtures import Case, Space
from kernvet.verify import Unsupported, UsageError, check, kernel
from kernvet.verify.ops.catalogue import OPS
from kernvet.verify.report.error_map import MOST_COLUMNS, MOST_ROWS, WRONG, error_map
from kernvet.verify.report.files import ReportFiles
from kernvet.verify.report.html import drawing
from kernvet.verify.report.html.render import render
from kernvet.verify.report.junit import junit_xml
from kernvet.verify.report.model import Failure, KernelReport, Measurement
from kernvet.verify.spec.mismatch import Mismatch

HOSTILE = '</style><script src="x">&amp; ]]> \x00\x1b[31m \udc80 {{ 1 }} 核'
SHOWN = r'</style><script src="x">&amp; ]]> \x00\x1b[31m \udc80 {{ 1 }} 核'


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def having(self, name):
        return [attributes for _, attributes in self.elements if name in attributes.get("class", "").split()]


def outcomes(xml):
    root = ElementTree.fromstring(xml)
    for total, tag in {"tests": "testcase", "failures": "failure", "errors": "error"}.items():
        assert all(int(node.get(total)) == len([*node.iter(tag)]) for node in (root, *root))
    return {x.get("name"): x[0].tag.replace("system-out", "passed") for x in root.iter("testcase")}


def mismatch(output, errors=None, wrong=None, index=()):
    return Mismatch(output, 2.0, 50.0, index, 1.0, 0.0, 0.02, wrong, errors=errors)


def packed(lengths, heads, ranks=1):
    sizes = {"batch": len(lengths), "q_len": sum(lengths), "heads": heads, "ranks": ranks}
    return Case("varlen_attention", "float32", sizes, documents={"q_len": lengths})


def test_a_check_writes_all_three_reports(small, attend):
    def mine(q, k, v):
        if q.shape[1] % 3 == 1:
            raise Unsupported("an awkward length")
        out = attend(q, k, v)[0]
        out[:, 32:33] += 1
        return out

    declared = kernel("attention", backward=False, skip={"history": "it caches"}, **small)(mine)
    report = check(declared, cases=10, raises=False, isolate=False, json="r.json", junit="r.xml", html="r.html")
    (entry,) = json.loads(Path("r.json").read_text())["kernels"]
    assert sum(entry["sizes"]["q_len"].values()) == entry["options"]["scale"] == report.cases
    assert entry["options"]["causal"] == 0 and "maps" not in entry["failures"][0]
    tests = outcomes(Path("r.xml").read_bytes())
    assert (tests["values"], tests["history"], tests["refused cases"]) == ("failure", "skipped", "skipped")

    page, (failure,) = Page(Path("r.html").read_text()), report.failures
    assert all(
        text in page.text for text in (failure.symptom, failure.replay_command, "an awkward length", "it caches")
    )
    assert len(failure.maps) == len(page.having("heat")) == 2
    for heat in failure.maps:
        assert {column for row in heat.levels for column, level in enumerate(row) if level >= WRONG} == {32}


def test_each_ranks_share_of_the_work_is_in_the_reports():
    example = Path(__file__).parents[2] / "examples" / "context_parallel.py"
    report = check(str(example), cases=0, ranks=2, device="cpu", json="r.json", html="r.html")
    workload = json.loads(Path("r.json").read_text())["kernels"][0]["workload"]
    half = workload["case"]["sizes"]["q_len"] // 2
    first = half * (half + 1) / (2 * half * (2 * half + 1))  # of the causal triangle, split in the middle
    assert workload["shares"] == pytest.approx([first, 1 - first])
    assert f"{first:.0%} {1 - first:.0%}" in str(report) and f"{first:.1%}" in Page(Path("r.html").read_text()).text


def test_users_text_stays_text_and_the_page_loads_nothing():
    failure = Failure("values", "exception", None, HOSTILE, packed((3,), 1), HOSTILE, stack=HOSTILE)
    failure.replay_command = HOSTILE
    report = KernelReport(HOSTILE, "attention", device="cpu", failures=[failure], notes=[HOSTILE])
    report.refused[HOSTILE], report.skipped_checks["nan"] = 1, HOSTILE
    ReportFiles("r.json", "r.xml", "r.html").write([report], [Measurement(HOSTILE, HOSTILE, note=HOSTILE)])

    assert json.loads(Path("r.json").read_text())["kernels"][0]["name"] == HOSTILE
    suite = ElementTree.parse("r.xml").find("testsuite")
    assert suite.get("name") == SHOWN and SHOWN in suite.find("testcase/failure").text
    page = Page(Path("r.html").read_text())
    assert page.text.count(SHOWN) == 12 and "\x1b" not in str(report)
    assert not any(tag in ("script", "link") or "src" in attributes for tag, attributes in page.elements)
    assert all(attributes.get("href", "#").startswith("#") for _, attributes in page.elements)


def failing(check="values", **details):
    return Failure(check, "wrong", "out", "out is wrong", packed((3,), 1), **details)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"device": None, "skipped": "it runs on cuda"}, {"values": "skipped"}),
        ({"skipped": "nothing was checked"}, {"values": "error"}),
        ({"not_run": {"nan": "fuzz only"}}, {"values": "passed", "nan": "skipped"}),
        ({"failures": [failing(), failing()]}, {"values": "failure", "values (2)": "failure"}),
        ({"failures": [failing("history")]}, {"values": "passed", "history": "failure"}),
        ({"known": [failing(known="why")]}, {"values": "passed", "values: known bug": "skipped"}),
        ({"known": [failing(known="why", count=2)]}, {"values: known bug": "skipped"}),
        ({"imprecision": failing()}, {"values": "passed", "rounding": "passed"}),
        ({"imprecision": failing(), "strict": True}, {"values": "passed", "rounding": "failure"}),
        ({"imprecision": failing(), "failures": [failing()]}, {"values": "failure"}),
        ({"interrupted": True}, {"values": "passed", "remaining cases": "error"}),
        ({"interrupted": True, "fuzz": True}, {"values": "passed"}),
    ],
)
def test_junit_tells_passes_from_skips_and_failures(fields, expected):
    report = KernelReport("mine", "attention", **{"device": "cpu", "cases": 2, "checks": Counter(values=2)} | fields)
    assert outcomes(junit_xml([report])) == expected and "mine" in Page(render([report])).text


def test_a_heat_map_has_tile_document_and_rank_borders():
    errors = torch.zeros(300, 4, 8)
    errors[199, 2, 5], errors[0, 0, 0] = 50, math.inf
    owners = torch.tensor([0, 1, 0]).repeat_interleave(100)
    heat = error_map(OPS["varlen_attention"], packed((130, 0, 170), 4, 2), mismatch("out", errors), owners)
    assert drawing.cell_paths(heat) == {WRONG: "M198 2H200V3H198z", 6: "M0 0H2V1H0z"}
    assert drawing.borders(heat) == {"tile": [64, 128, 194, 258], "rank": [100, 200], "document": [130]}
    assert [rank for rank, _ in drawing.rank_spans(heat)] == [0, 1, 0]


def test_a_heat_map_of_a_huge_result_is_small_and_loses_no_element():
    errors = torch.rand(100, 50_000, generator=torch.Generator().manual_seed(0)) * 1.0001
    errors[99, 49_999] = 50
    case = packed((5,) * 10_000, 100, 2)
    heat = error_map(OPS["varlen_attention"], case, mismatch("lse", errors), torch.arange(50_000) % 2)
    assert len(heat.levels) <= MOST_ROWS and len(heat.levels[0]) <= MOST_COLUMNS and heat.levels[-1][-1] == WRONG
    page = render([KernelReport("mine", case.op, failures=[failing(maps=[heat])])])
    assert len(page) < 100_000 and "Too many documents" in page and "ranks alternate" in page


@pytest.mark.parametrize("op", OPS.values(), ids=OPS)
def test_every_result_of_every_op_can_be_drawn(op):
    case = op.family.named(Space())[0]
    for name in (*op.outputs, *op.gradients):
        wrong = torch.zeros([op.extents(case).get(size, 3) for size in op.slot(name).axes], dtype=torch.bool)
        wrong.view(-1)[-1] = True
        heat = error_map(op, case, mismatch(name, wrong=wrong))
        assert (heat is None) == (wrong.dim() == 0)
        if heat:
            page = Page(render([KernelReport("mine", op.name, failures=[failing(maps=[heat])])]))
            assert heat.levels[-1][-1] == WRONG and len(page.having("wrong")) == 1


def test_the_benchmark_is_a_chart_with_a_scale_for_each_case():
    rows = [Measurement("a", "small", 1.0, 3.0, 2**20), Measurement("b", "small", 2.0, 6.0, 2**21, overhead=1.0)]
    rows += [Measurement("a", "large", 500.0), Measurement("b", "large", note="out of memory")]
    ReportFiles(json="r.json", html="r.html").write([], rows)
    page = Page(Path("r.html").read_text())
    assert [x["style"] for x in page.having("forward")[1:]] == ["width:12.5%", "width:25.0%", "width:100.0%"]
    assert all(text in page.text for text in ("+100.0%", "2.0 MiB", "out of memory"))
    assert json.loads(Path("r.json").read_text())["benchmark"][1]["overhead"] == 1.0


def test_bad_paths_are_refused_and_one_that_fails_late_costs_no_other():
    with pytest.raises(UsageError, match="both the json and the html"):
        check("sdpa_math", json="report", html="./report")
    with pytest.raises(UsageError, match="html=True must be the path"):
        check("sdpa_math", html=True)
    with pytest.raises(UsageError, match="named like a case file"):
        check("sdpa_math", junit="Cases.XLSX")
    Path("file").touch()
    with pytest.raises(UsageError, match="cannot write file/report"):
        ReportFiles(json="file/report", junit="r.xml").write([KernelReport("mine", "attention", skipped="why")])
    assert Path("r.xml").exists()

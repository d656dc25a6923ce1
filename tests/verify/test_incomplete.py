"""A pass must rest on enough cases, and every report says what it did not reach."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from kernvet.verify import Unsupported, UsageError, check, kernel
from kernvet.verify.casefiles.file_run import FileRun, Form, Task, notes_of
from kernvet.verify.checks.examine import Outcome
from kernvet.verify.engine.completeness import Completeness
from kernvet.verify.engine.plan import Plan
from kernvet.verify.report import wording
from kernvet.verify.report.exit_status import exit_status
from kernvet.verify.report.model import KernelReport, Shortfall
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target

ANY_ATTENTION = kernel("attention")(lambda q, k, v, *, scale, causal: None).__kernvet__


def planned(declaration=ANY_ATTENTION, **flags):
    plan = Plan(declaration.op, declaration.space(work=2**24), "cpu", Settings(**flags))
    return plan, [*filter(None, plan)]


@pytest.fixture(scope="module")
def default_plan():
    return planned()


def report_if_it_takes(takes, plan, cases, declaration=ANY_ATTENTION, **fields):
    """The report on a kernel that is right on the cases that it `takes`, and refuses the others."""
    report = KernelReport("mine", "attention", device="cpu", **fields)
    completeness = Completeness(declaration, report)
    for case in cases:
        report.count(case) if takes(case) else report.refused.update(["no"])
        completeness.add(case, Outcome(), counted=takes(case))
    completeness.conclude(plan)
    return report


@pytest.mark.parametrize(
    ("takes", "said"),
    [
        (lambda c: c.kv_len == 1, "kv_len = 1"),
        (lambda c: c.q_len <= 8, "q_len <= "),
        (lambda c: c.q_len == c.kv_len == 64, "q_len = 64"),
        (lambda c: c.heads == c.batch == 1 and c.causal, "heads = 1"),
        (lambda c: c.seed % 64 == 1, "it refused all but"),
    ],
)
def test_a_kernel_that_takes_only_a_corner_is_incomplete(default_plan, takes, said):
    report = report_if_it_takes(takes, *default_plan)
    assert (report.verdict, exit_status([report])) == ("incomplete", 2) and said in report.missing[0].message


@pytest.mark.parametrize(
    ("takes", "unreached"),
    [
        (lambda c: c.heads == c.kv_heads, "GQA"),
        (lambda c: c.batch == 1, "batch > 1"),
        (lambda c: c.head_dim == 64, "head_dim other than 64"),
        (lambda c: not c.causal, "causal"),
        (lambda c: c.causal, "causal off"),
        (lambda c: c.heads == c.kv_heads and c.head_dim in (64, 128) and c.dtype != "float32", "float32"),
    ],
)
def test_a_partial_kernel_passes_and_is_told_once_what_was_not_reached(default_plan, takes, unreached):
    report = report_if_it_takes(takes, *default_plan)
    _, second = wording.verdict_lines(report)
    assert report.verdict == "pass" and unreached in second.partition("Not reached: ")[2]
    assert len(set(report.not_reached["sizes"])) == len(report.not_reached["sizes"]) and "document" not in second


def test_few_cases_are_no_shortfall_if_the_flags_asked_for_them(default_plan):
    plan, cases = default_plan

    def first_alone(plan, tried, **fields):
        return report_if_it_takes(lambda c: c is tried[0], plan, tried, **fields).verdict

    assert first_alone(*planned(cases=0)) == first_alone(planned(seconds=1e-9)[0], cases[:40]) == "pass"
    assert first_alone(plan, cases[:40], interrupted=True, fuzz=True) == "pass"
    assert first_alone(plan, cases[:1], interrupted=True) == first_alone(plan, cases[:40]) == "incomplete"


def test_a_where_that_ends_the_drawing_with_few_cases_is_incomplete(monkeypatch):
    monkeypatch.setattr("kernvet.verify.engine.plan._MOST_REJECTIONS", 20)
    declaration = kernel("swiglu", where=lambda c: c.seed == 0 and c.tokens > 1)(lambda x: None).__kernvet__
    report = report_if_it_takes(lambda c: True, *planned(declaration), declaration)
    assert [x.kind for x in report.missing] == ["where"] and report.unchecked


def test_refusing_nearly_everything_raises_and_every_file_says_why(small, attend):
    def short_keys(q, k, v):
        if k.shape[1] > 16:
            raise Unsupported("too many keys")
        return attend(q, k, v)

    sized = kernel("attention", **small | {"sizes": {"q_len": [4], "kv_len": [3, *range(17, 300)]}})(short_keys)
    with pytest.raises(UsageError, match=r"(?s)incomplete.*Missing: it refused all but .* kv_len = 3"):
        check(sized, cases=40, isolate=False, json="r.json", junit="r.xml", html="r.html")
    (entry,) = json.loads(Path("r.json").read_text())["kernels"]
    assert (entry["verdict"], entry["missing"][0]["kind"]) == ("incomplete", "refused")
    assert "causal" in entry["not_reached"]["options"] and "nan" in entry["not_reached"]["checks"]
    assert "refused all but" in ElementTree.parse("r.xml").find(".//testcase[@name='completeness']/error").text
    assert all(text in Path("r.html").read_text() for text in ("badge incomplete", "Missing: it", "Not reached: "))


@pytest.mark.parametrize(
    ("keywords", "kind", "cases"),
    [
        ({"skip": {"values": "slow"}}, "values_skipped", 1),
        ({"known": [(lambda c: True, "values", "unfinished")]}, "all_known", 1),
        ({"known": [(lambda c: c.tokens > 1, "values", "unfinished")]}, "known", 20),
    ],
)
def test_a_declaration_that_hides_the_values_is_a_warning_unless_strict(keywords, kind, cases):
    def first_token_only(x):
        gate, up = x.chunk(2, -1)
        return gate * gate.sigmoid() * up * len(x)

    sizes = {"tokens": range(1, 200), "hidden": [8]}
    declared = kernel("swiglu", dtypes=["float32"], devices=["cpu"], sizes=sizes, **keywords)(first_token_only)
    with pytest.warns(UserWarning, match="is incomplete"):
        report = check(declared, cases=cases, isolate=False)
    assert (report.verdict, [x.kind for x in report.missing], exit_status([report])) == ("incomplete", [kind], 0)
    with pytest.raises(UsageError, match="Missing: "):
        check(declared, cases=cases, isolate=False, strict=True)


def test_a_look_alike_is_pointed_out_with_the_options_name(small, attend):
    declared = kernel("attention", **small)(lambda q, k, v, sm_scale=None, block=64: attend(q, k, v))
    with pytest.warns(UserWarning, match="sm_scale looks like scale"):
        assert "does not know them: block." in str(check(declared, cases=1, isolate=False))
    with pytest.raises(UsageError, match="Did you mean 'softcap'"):
        kernel("attention")(lambda q, k, v, logit_cap: None)


@pytest.mark.parametrize(
    ("op", "parameters", "meant"),
    [
        ("attention", "softmax_scale is_causal window_size dropout_p", "scale causal window dropout"),
        ("attention", "attn_mask logit_cap casual logits_soft_cap s_aux", "mask softcap causal softcap sinks"),
        ("attention", "block BLOCK_M num_warps mask_value deterministic return_lse", ""),
        ("attention", "scale softmax_scale", ""),
        ("swiglu", "limit alpha", "clamp"),
        ("topk", "top_k block_k", "k"),
    ],
)
def test_what_looks_like_an_option(op, parameters, meant):
    function = eval(f"lambda *tensors, {', '.join(f'{name}=None' for name in parameters.split())}: None")
    assert list(kernel(op)(function).__kernvet__.look_alikes.values()) == meant.split()


def test_fixing_the_option_settles_a_look_alike():
    declared = kernel("attention", options={"causal": [True]})(lambda q, k, v, is_causal=True: None)
    assert not declared.__kernvet__.look_alikes


@pytest.mark.parametrize(("strict", "verdict", "status"), [(False, "incomplete", 0), (True, "imprecise", 1)])
def test_incomplete_does_not_hide_imprecision(strict, verdict, status):
    missing = [Shortfall("values_skipped", declared=True)]
    report = KernelReport("mine", "attention", strict=strict, device="cpu", rounds=["scores"], missing=missing)
    text = "\n".join(wording.verdict_lines(report))
    assert (report.verdict, exit_status([report])) == (verdict, status) and "scores" in text and "Missing" in text


def test_what_others_add_joins_the_line_of_what_was_not_reached(default_plan):
    added = {"sizes": ["hidden = 2^40"], "ranges": ["the top of q_len"]}
    report = report_if_it_takes(lambda c: True, *default_plan, not_reached=added)
    _, second = wording.verdict_lines(report)
    assert all(text in second for text in ("kv_len > ", "hidden = 2^40", "the top of q_len"))


@pytest.mark.parametrize(("strict", "status"), [(False, 0), (True, 2)])
def test_a_row_whose_values_were_not_judged_is_incomplete(strict, status, capsys):
    unjudged = kernel("swiglu", skip={"values": "slow"}, backward=False)(lambda x: x[:, : x.shape[1] // 2] * 3)
    declaration = unjudged.__kernvet__
    case = declaration.op.family.named(declaration.space())[0]
    with FileRun(Settings(strict=strict, isolate=False, device="cpu")) as run:
        report = run.run(Task("row 2", "swiglu", lambda _: [Form(case)]), [Target.of(unjudged)]).report
        run.tell(report, "row 2")
        assert run.conclude() == status
    assert "row 2: incomplete" in capsys.readouterr().out and "never judged" in notes_of(report)[0]

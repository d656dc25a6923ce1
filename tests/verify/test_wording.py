"""What the short and the full text say, on reports that are made by hand."""

import io
import traceback
from collections import Counter

import pytest
import torch
from rich.console import Console

from kernvet.fixtures import Case
from kernvet.verify import KernelFault, check, kernel
from kernvet.verify.report import wording
from kernvet.verify.report.exit_status import exit_status
from kernvet.verify.report.model import Detail, Failure, KernelReport
from kernvet.verify.report.terminal import Live, print_closing
from kernvet.verify.stacks import places_in_dump, places_of_exception

CASE = Case("attention", "float32", {"q_len": 3})
LIBRARY = f'  File "{torch.__file__}", line 7 in wait'


def report_with(**fields):
    return KernelReport("mine", "attention", **{"device": "cpu", "cases": 9, "checks": Counter(values=9)} | fields)


def failure_with(kind="wrong", **fields):
    return Failure("values", kind, "out", "out is wrong", CASE, **fields)


def printed(*reports, verbose=False, unrun=0):
    out = Console(file=io.StringIO(), width=200)
    live = Live(out, verbose)
    for report in reports:
        for failure in (*report.failures, *report.known):
            live.failed(report, failure)
        live.finished(report)
    print_closing(out, reports, len(reports) + unrun, verbose)
    return out.file.getvalue().splitlines()


def test_a_plain_pass_takes_one_line_and_verbose_shows_the_rest():
    report = report_with(repeats=4, not_run={"nan": "fuzz only"}, uninformative=2, notes=[Detail("Through gloo.")])
    assert printed(report) == ["mine: pass (9 cases on cpu, 0 s)", "1 kernel passed. Add -v for details."]
    full = "\n".join(printed(report, verbose=True))
    rest = ["values 9", "4 repeats", "nan (fuzz only)", "Not counted: 2", "Through gloo.", "Verdict", "pass: right on"]
    assert all(text in full for text in rest) and "Add -v" not in full


QUALIFIED = {
    "Check history is skipped: it caches": {"skipped_checks": {"history": "it\ncaches"}},
    "Known bug, seen 3 times: odd lengths": {"known": [failure_with(known="odd lengths", count=3)]},
    "Refused 5 cases: too wide (and 1 other reason)": {"refused": Counter({"too long": 1, "too wide": 4})},
    "Drawing stopped": {"notes": ["Drawing stopped."]},
    "interrupted": {"interrupted": True},
}


def test_whatever_qualifies_a_pass_is_said_within_two_lines():
    *lines, _ = printed(report_with(**{name: value for x in QUALIFIED.values() for name, value in x.items()}))
    assert len(lines) == 2 and all(text in "\n".join(lines) for text in QUALIFIED)


def test_a_skip_takes_one_line_with_its_reason_and_is_no_pass():
    absent = report_with(device=None, cases=0, skipped="it runs on cuda", skipped_checks={"nan": "slow"})
    refusing = report_with(cases=0, skipped="nothing was checked", refused=Counter(never=2))
    assert printed(absent, refusing, unrun=1) == [
        "mine: skipped (it runs on cuda)",
        "mine: skipped (nothing was checked). Refused 2 cases: never",
        "2 kernels skipped, 1 not run. Nothing was checked. Add -v for details.",
    ]


@pytest.mark.parametrize("strict", [False, True])
def test_an_imprecise_kernel_is_told_what_to_declare_and_gets_a_case_only_if_it_fails(strict):
    example = failure_with("imprecise", cause="it rounds more", declaration='rounds=["scores"]')
    text = "\n".join(printed(report_with(rounds=["scores"], imprecision=example, strict=strict)))
    assert text.count('declare: rounds=["scores"]') == 1 and ("Case: " in text) == strict


def test_a_failure_says_what_why_which_case_and_how_to_replay_in_that_order():
    failure = failure_with(cause="a cache", declaration="contiguous=True", replay_command="kernvet replay x.json")
    failure.first_case, failure.after, failure.steady = CASE.replace(seed=1), [CASE, CASE], False
    failure.patterns, failure.needs, failure.unusual = ["only the last tile"], ["GQA"], ["a negative scale"]
    report = report_with(failures=[failure], failed_cases=2)
    assert [line.partition(":")[0].strip() for line in printed(report)[:9]] == [
        "FAIL mine [values]",
        *("Cause", "Earlier calls", "Intermittent", "Unusual input", "If that is intended, declare"),
        *("Smallest case", "Replay", "mine"),
    ]
    full = "\n".join(printed(report, verbose=True))
    assert all(text in full for text in ("Pattern: only the last tile", "Needs: GQA", "After: "))


def test_fuzzing_prints_an_exception_at_once_and_its_declaration_at_the_end():
    out, failure = Console(file=io.StringIO(), width=200), failure_with("exception")
    live, report = Live(out), report_with(failures=[failure], fuzz=True)
    live.failed(report, failure)
    assert out.file.getvalue().startswith("FAIL mine")
    failure.declaration = "dtypes=['float32']"
    live.finished(report)
    assert out.file.getvalue().count("FAIL") == 1 and "declare dtypes=['float32']" in out.file.getvalue()


def test_a_traceback_gives_the_innermost_own_frame():
    def inner():
        torch.nn.Linear(3, 3)(torch.zeros(2))

    with pytest.raises(RuntimeError) as caught:
        inner()
    (place,) = places_of_exception(traceback.extract_tb(caught.tb))
    assert (place.frame.function, place.frame.source) == ("inner", "torch.nn.Linear(3, 3)(torch.zeros(2))")
    assert str(place.raised_in).startswith("torch/nn/modules/linear.py:")


@pytest.mark.parametrize(
    ("stack", "expected"),
    [
        ("", []),
        (f'Fatal Python error\n{LIBRARY}\n  File "a.py", line 2 in f\n  File "a.py", line 9 in g', ["a.py:2 in f"]),
        (LIBRARY, ["torch/__init__.py:7 in wait"]),
    ],
)
def test_a_crash_or_a_hang_keeps_one_frame_of_each_stack(stack, expected):
    failure = failure_with("hang", stack=stack, places=places_in_dump(stack))
    short, full = (wording.failure_lines(report_with(), failure, verbose) for verbose in (False, True))
    assert short[1:-1] == [f"  Where: {text}" for text in expected]
    assert full[2:] == [f"    {line}" for line in stack.splitlines()]


def test_a_deadlock_says_where_the_ranks_are():
    @kernel("attention", partition="contiguous", backward=False, devices=["cpu"])
    def waits(q, k, v, *, group):
        if group.rank() == 0:
            torch.distributed.barrier(group)
        return q.new_zeros(*q.shape[:-1], v.shape[-1])

    with pytest.raises(KernelFault, match=r"Where: rank 0 at \S*test_wording.py:\d+ in waits"):
        check(waits, ranks=2, cases=0, exitfirst=True)


@pytest.mark.parametrize(
    ("kernels", "status"),
    [
        ([{}, {"device": None, "skipped": "elsewhere"}], 0),
        ([{"device": None, "skipped": "elsewhere"}], 2),
        ([{}, {"skipped": "nothing was checked"}], 2),
        ([{"interrupted": True}], 130),
        ([{"interrupted": True, "fuzz": True}], 0),
        ([{"failures": [failure_with()]}, {"interrupted": True}], 1),
    ],
)
def test_exit_status(kernels, status):
    assert exit_status([report_with(**fields) for fields in kernels]) == status


@pytest.mark.parametrize("verbose", [False, True])
def test_verbose_governs_the_exception_and_the_report_always_prints_in_full(small, attend, verbose):
    negated = kernel("attention", backward=False, **small)(lambda q, k, v: -attend(q, k, v)[0])
    with pytest.raises(KernelFault, match="out has the wrong sign") as caught:
        check(negated, exitfirst=True, isolate=False, verbose=verbose)
    assert ("Cases per check" in str(caught.value)) == verbose and "Cases per check" in str(caught.value.report)

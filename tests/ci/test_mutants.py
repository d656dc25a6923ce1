"""The mutation benchmark makes the changes that it says, and sets aside only mutants that change nothing."""

import ast
import dataclasses
import functools
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[2] / "ci"))

import mutants
from mutation import report
from mutation.equivalence import Comparison
from mutation.mutations import mutations, shuffled
from mutation.subjects import SUBJECTS

SOURCE = """
def head(x: list[int], n: int = 2):
    if n < 0:
        raise ValueError(n)
    return sum(x[:n]) * 0.5 if x[0] < n else n
"""


def test_each_kind_of_change_is_made_and_changes_one_place():
    every = mutations(SOURCE)
    assert {(x.kind, x.before, x.after) for x in every} >= {
        ("comparison", "x[0] < n", "x[0] <= n"),
        ("bound", "n", "n - 1"),
        ("index", "0", "1"),
        ("constant", "0.5", "1.0"),
        ("dropped term", "sum(x[:n]) * 0.5", "sum(x[:n])"),
    }
    assert {x.line for x in every} == {5}  # not the annotation, the default or the refusal
    programs = {ast.unparse(x.applied(SOURCE)) for x in every}
    assert len(programs) == len(every) and ast.unparse(ast.parse(SOURCE)) not in programs
    assert any(x.endswith("return sum(x[:n - 1]) * 0.5 if x[0] < n else n") for x in programs)


def test_a_seed_fixes_the_order_and_the_kinds_take_turns():
    every = mutations(SUBJECTS["attention"].source)
    order = shuffled(every, "1")
    assert order == shuffled(every, "1") != shuffled(every, "2") and set(order) == set(every)
    assert len({x.kind for x in order[:5]}) == 5


@pytest.mark.parametrize("op", SUBJECTS)
def test_every_subject_runs_unmutated(op):
    assert all(x.lines and x.results for x in Comparison(op, 0, {2**12: 2}, fixed=False).inputs)


@functools.cache
def comparison(op):
    return Comparison(op, 0, {2**16: 40}, fixed=False)


def mutation(op, in_line, before, after):
    source = SUBJECTS[op].source
    lines = source.splitlines()
    return next(x for x in mutations(source) if (x.before, x.after) == (before, after) and in_line in lines[x.line - 1])


@pytest.mark.parametrize(
    ("op", "in_line", "before", "after", "status"),
    [
        ("attention", "tile = 64", "64", "63", "equivalent"),  # other rounding
        ("attention", "1 - tanh * tanh", "tanh * tanh", "tanh", "differs"),  # only in the backward, with one option
        ("swiglu", "return gate >= limit", "gate >= limit", "gate > limit", "equivalent"),  # the op allows both
        ("swiglu", "gradient[live:] = 0", "gradient[live:] = 0", "pass", "differs"),  # only in poisoned memory
        ("swiglu", "y = p.x.new_empty", "1", "2", "crashes"),
        ("indexer_loss", "return products > 0", "products > 0", "products >= 0", "equivalent"),
        ("indexer_loss", "return products > 0", "0", "-1", "differs"),
        ("topk", "key < ends", "key < ends[..., None]", "key <= ends[..., None]", "differs"),
    ],
)
def test_the_comparison_tells_faults_from_changes_that_do_no_harm(op, in_line, before, after, status):
    assert comparison(op).verdict(mutation(op, in_line, before, after)).status == status


def test_a_mutant_goes_through_a_check():
    said = mutants.checked(SUBJECTS["swiglu"], mutation("swiglu", "gradient[live:] = 0", "gradient[live:] = 0", "pass"))
    assert said["verdict"] == "fail" and "uninitialised" in said["cause"]


def test_only_a_fail_is_a_catch_and_an_unread_cause_is_not_taken_as_true():
    caught = report.Record("swiglu", "bound", "f.py:1:0", "y = n", "n", "n + 1", "differs", "y is off", "fail")
    blamed = dataclasses.replace(caught, cause="the tail")
    others = [dataclasses.replace(caught, status=status, verdict="") for status in ("crashes", "equivalent")]
    records = [caught, blamed, *others]
    total = report.counts(records, {})
    assert (total["scored"], total["caught"], total["not labelled"]) == (2, 2, 1) and not report.meets_targets(total)
    assert report.meets_targets(report.counts(records, {blamed.key: ""}))
    assert "False: no tail" in report.listing(records, {blamed.key: "no tail"})
    assert "## Missed (1)" in report.listing([dataclasses.replace(caught, verdict="imprecise")], {})

"""A declaration is advised only after it has been run, and says so if it only hides the failing cases."""

import pytest
import torch

from kernvet.fixtures.attention.family import ATTENTION
from kernvet.verify import check, kernel
from kernvet.verify.engine.plan import Plan
from kernvet.verify.engine.run import verify
from kernvet.verify.report.model import Observer
from kernvet.verify.report.wording import failure_lines
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target

SIZES = {"q_len": 4, "kv_len": 4, "heads": 2, "kv_heads": 2, "head_dim": 16, "value_dim": 16}


def case_with(options=None, strides=None, **sizes):
    return ATTENTION.make("float32", SIZES | sizes, options, strides=strides or {})


def replayed(declared, case):
    report = verify(Target.of(declared), Settings(device="cpu"), Observer(), [case])
    return report.failures[0], "\n".join(failure_lines(report, report.failures[0], verbose=False))


def test_classes_that_only_happen_to_hold_the_raising_cases_are_not_excluded(monkeypatch, small, attend):
    @kernel("attention", **small, backward=False)
    def plain_only(q, k, v):
        if q.shape[2] != k.shape[2]:
            raise ValueError("grouped heads")
        if q.shape[1] != k.shape[1]:
            raise ValueError("unequal lengths")
        if k.shape[3] != v.shape[3]:
            raise ValueError("unequal widths")
        return attend(q, k, v)[0]

    # Every case that raises has many heads, and none has unequal widths.
    cases = [case_with(), case_with(heads=8), case_with(heads=16), case_with(heads=8, kv_heads=8, q_len=2)]
    cases.insert(3, case_with(heads=8, kv_heads=8, q_len=6))  # the same exception, from a case of another class
    monkeypatch.setattr(Plan, "__iter__", lambda plan: iter(cases))
    report = check(plain_only, raises=False)
    own = ["where=lambda c: c.heads == c.kv_heads", "where=lambda c: c.q_len == c.kv_len"]
    assert [failure.declaration for failure in report.failures] == own
    whole = "declare where=lambda c: c.heads == c.kv_heads and c.head_dim == c.value_dim and c.q_len == c.kv_len."
    assert any(note.endswith(whole) for note in report.notes)


@pytest.mark.parametrize(
    ("misreads", "advice"),
    [(lambda k: k.stride(-1) != 1, 'contiguous="last"'), (lambda k: not k.is_contiguous(), "contiguous=True")],
)
def test_advice_on_strides_is_as_strong_as_it_must_be_and_says_that_it_hides(small, attend, misreads, advice):
    @kernel("attention", **small, backward=False)
    def strided(q, k, v):
        return attend(q, k, v)[0] + misreads(k)

    failure, text = replayed(strided, case_with(strides={"k": "scattered"}))
    assert failure.declaration == advice and "only hides the failing cases, and mends nothing" in text


def test_a_convention_is_advised_without_a_caution(small, attend):
    @kernel("attention", **small, backward=False)
    def base_two(q, k, v):
        out, lse = attend(q, k, v)
        return out, lse / torch.tensor(2.0).log()

    failure, _ = replayed(base_two, case_with())
    assert (failure.declaration, failure.caution) == ('lse_base="2"', "")


@pytest.mark.parametrize(("always", "advice"), [(False, "empty_rows=False"), (True, "")])
def test_advice_that_does_not_help_is_not_given(small, always, advice):
    @kernel("attention", **small, backward=False, where=lambda c: c.heads == c.kv_heads)
    def not_a_number(q, k, v, *, causal):
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 4
        visible = torch.ones(scores.shape[2:], dtype=torch.bool).tril(k.shape[1] - q.shape[1] if causal else 99)
        out = torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~visible, -torch.inf).softmax(-1), v)
        return out * torch.nan if always and k.shape[1] > 4 else out

    failure, _ = replayed(not_a_number, case_with({"causal": True}, q_len=6))
    assert "sees no key" in failure.cause and failure.declaration == advice

"""A cause is stated only after a test that could have refuted it, and one failure does not hide another."""

import pytest
import torch

from kernvet.fixtures.attention.family import ATTENTION
from kernvet.refs import ROUNDING_TERMS
from kernvet.verify import check, define_op, kernel
from kernvet.verify.engine.plan import Plan
from kernvet.verify.engine.run import verify
from kernvet.verify.report.model import Observer
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target
from kernvet.verify.spec.registry import op_of


def cause_on(declared, case):
    (failure,) = verify(Target.of(declared), Settings(device="cpu"), Observer(), [case]).failures
    return failure.cause


def run_on(monkeypatch, declared, cases):
    """A whole check, with these cases for its plan."""
    monkeypatch.setattr(Plan, "__iter__", lambda plan: iter(cases))
    return check(declared, device="cpu", raises=False)


def test_a_mix_up_that_fits_only_special_values_is_refuted_on_plain_ones(attend):
    @kernel("attention", dtypes=["float32"], backward=False)
    def unscaled_when_quiet(q, k, v, *, scale):
        return attend(q, k, v, 1.0 if q.std() < 0.5 else scale)[0]

    @kernel("attention", dtypes=["float32"], backward=False)
    def unscaled(q, k, v, *, scale):
        return attend(q, k, v, 1.0)[0]

    case = ATTENTION.make("float32", {"q_len": 8, "kv_len": 24, "head_dim": 16}, values=("near_flat",))
    assert cause_on(unscaled, case) == "the scores are not scaled"
    assert cause_on(unscaled_when_quiet, case) == ""


@pytest.mark.parametrize("only_zero", [False, True])
def test_an_option_that_is_ignored_at_one_value_is_not_simply_called_ignored(only_zero):
    @kernel("attention", dtypes=["float32"], backward=False)
    def windowed(q, k, v, *, window):
        left, right = (torch.inf if n <= 0 or not only_zero else n for n in window or (-1, -1))
        ahead = torch.arange(k.shape[1]) - torch.arange(k.shape[1] - q.shape[1], k.shape[1])[:, None]
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        visible = (-left <= ahead) & (ahead <= right)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first, visible, enable_gqa=True).transpose(1, 2)

    cause = cause_on(windowed, ATTENTION.make("float32", {"q_len": 8, "kv_len": 8}, {"window": (0, 0)}))
    assert cause.endswith("window is ignored") and ("right on a usual case" in cause) == only_zero


def test_a_result_that_is_zero_throughout_is_not_blamed_on_hidden_keys(small):
    @kernel("attention", **small | {"backward": False})
    def unwritten(q, k, v):
        return q.new_zeros(*q.shape[:3], v.shape[-1])

    assert "all exactly zero" in check(unwritten, device="cpu", raises=False, cases=3).failures[0].cause


@pytest.mark.parametrize("values", [(), ("near_flat", "dominant")])
def test_a_long_range_of_unseen_keys_is_named_to_the_key(attend, values):
    @kernel("attention", dtypes=["bfloat16"], backward=False)
    def truncates(q, k, v, *, scale):
        return attend(q, k[:, :100], v[:, :100], scale)[0]

    sizes = {"q_len": 1, "kv_len": 4096, "heads": 1, "head_dim": 32}
    case = ATTENTION.make("bfloat16", sizes, values=values, seed=3)
    assert cause_on(truncates, case) == "query 0 does not see keys 100..4095"


@pytest.mark.parametrize(("extra", "padding"), [(1, False), (3, False), (11, True)])
def test_padding_is_named_only_if_the_extra_keys_fill_a_tile(attend, extra, padding):
    @kernel("attention", dtypes=["float32"], backward=False)
    def pads(q, k, v):
        return attend(q, *(torch.nn.functional.pad(x, (0, 0, 0, 0, 0, extra)) for x in (k, v)))[0]

    cause = cause_on(pads, ATTENTION.make("float32", {"q_len": 4, "kv_len": 5, "head_dim": 16}))
    assert ("not exist" if extra > 1 else "add up to 0.83") in cause and ("pad" in cause) == padding


@pytest.mark.parametrize(("varies", "cause"), [("ties", "ties are broken differently"), ("slots", "the same entries")])
def test_a_choice_that_varies_is_not_blamed_on_a_sum(varies, cause):
    @kernel("topk", sizes={"topk": [8], "kv_len": range(16, 200), "tokens": range(1, 9)}, deterministic=True)
    def chooses(scores, starts, ends, *, k):
        rows = []
        for row, start, end in zip(scores, starts.tolist(), ends.tolist()):
            count = max(end - start, 0)
            keys = start + (torch.randperm(count) if varies == "ties" else torch.arange(count))
            best = keys[row[keys].argsort(descending=True, stable=True)[:k]].sort().values
            best = best[torch.randperm(len(best))] if varies == "slots" else best
            rows.append(torch.nn.functional.pad(best, (0, k - len(best)), value=-1))
        return torch.stack(rows).int()

    (failure,) = check(chooses, device="cpu", exitfirst=True, raises=False).failures
    assert failure.check == "determinism" and cause in failure.cause


@pytest.mark.parametrize(("factor", "twice"), [(0.0, False), (0.3, False), (0.125, True)])
def test_loose_rounding_does_not_make_a_mix_up_fit(attend, factor, twice):
    @kernel("attention", dtypes=["bfloat16"], backward=False, rounds=list(ROUNDING_TERMS))
    def flatter(q, k, v):
        return attend(q, k, v, 0.125 * factor)[0]

    case = ATTENTION.make("bfloat16", {"q_len": 4, "kv_len": 8, "heads": 1, "head_dim": 64})
    assert (cause_on(flatter, case) == "the scale is applied twice") == twice


def test_further_cases_decide_between_mix_ups_that_both_fit(attend):
    @kernel("attention", dtypes=["float32"], backward=False, sizes={"q_len": range(1, 9), "kv_len": range(1, 9)})
    def by_values(q, k, v, *, scale):
        return attend(q, k, v, v.shape[-1] ** -0.5)[0]

    case = ATTENTION.make("float32", {"q_len": 4, "kv_len": 8, "head_dim": 16, "value_dim": 16}, {"scale": 0.7})
    assert cause_on(by_values, case) == "the scale comes from value_dim, not head_dim"


@pytest.mark.parametrize("swaps", [False, True])
def test_an_option_whose_values_are_swapped_is_not_called_ignored(swaps):
    @define_op(inputs={"x": "tokens hidden"}, outputs={"y": "tokens hidden"}, options={"squash": ["tanh", "sigmoid"]})
    def squashed(x, *, squash):
        return getattr(x, squash)()

    @kernel(squashed, dtypes=["float32"], backward=False)
    def mistaken(x, *, squash):
        return x.sigmoid() if swaps and squash == "tanh" else x.tanh()

    case = op_of(squashed).family.make("float32", {"tokens": 8, "hidden": 16}, {"squash": "sigmoid"})
    assert ("squash is ignored" in cause_on(mistaken, case)) != swaps


def sized(q_len, kv_len, seed=0, **options):
    return ATTENTION.make("float32", {"q_len": q_len, "kv_len": kv_len, "heads": 1, "head_dim": 16}, options, seed=seed)


@pytest.mark.parametrize("both_at_first", [False, True])
def test_a_second_fault_is_found_behind_a_frequent_mix_up(monkeypatch, small, both_at_first):
    @kernel("attention", **small, backward=False, where=lambda c: c.q_len <= c.kv_len and c.heads == 1)
    def decodes(q, k, v, *, sinks=None):
        k, v = k[:, -q.shape[1] :], v[:, -q.shape[1] :]
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / 4
        sink = torch.zeros(1) if sinks is None else sinks
        weights = torch.cat([scores, sink.expand(*scores.shape[:3], 1)], -1).softmax(-1)
        return torch.einsum("bhqk,bkhd->bqhd", weights[..., :-1], v)

    cases = [sized(2, 5)] * both_at_first + [sized(n, n) for n in range(2, 27)] + [sized(3, 7)]
    sink, cached = run_on(monkeypatch, decodes, cases).failures
    assert (
        "or a sink took the rest" if both_at_first else "sinks=None acts as a sink of 0"
    ) in sink.cause and sink.count >= 25
    assert cached.cause == "query 0 does not see key 0" and (cached.case.q_len, cached.case.kv_len) == (1, 2)


def test_cases_like_those_that_failed_are_left_out_and_the_others_run(monkeypatch, small, attend):
    @kernel("attention", **small, backward=False)
    def two_faults(q, k, v, *, softcap=None):
        if softcap:
            raise KeyError("softcap")
        return attend(q, k, v)[0] + 1

    report = run_on(monkeypatch, two_faults, [sized(n, n) for n in range(2, 32)] + [sized(2, 2, softcap=5.0)])
    assert [(x.kind, x.count) for x in report.failures] == [("wrong", 20), ("exception", 1)]
    assert any(note.startswith("Left out 10 more") for note in report.notes)


def test_a_wrong_value_that_needs_an_option_is_not_taken_for_an_earlier_one(monkeypatch, small, attend):
    @kernel("attention", **small, backward=False)
    def two_faults(q, k, v, *, causal):
        return attend(q, k, v)[0] + q.shape[1] % 2

    odd, causal = run_on(
        monkeypatch, two_faults, [sized(3, 3), sized(5, 5, causal=True), sized(4, 4, causal=True)]
    ).failures
    assert (odd.count, causal.cause) == (2, "causal is ignored")

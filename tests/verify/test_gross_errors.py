"""Rounding never excuses a gross error, and real rounding on the same extreme values stays `imprecise`."""

from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

from kernvet.kernels import styles
from kernvet.kernels.declared.tiled import declare
from kernvet.refs import ROUNDING_TERMS
from kernvet.verify import kernel
from kernvet.verify.engine.plan import Plan
from kernvet.verify.engine.run import verify
from kernvet.verify.report.model import Observer
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target

EVERY_TERM = list(ROUNDING_TERMS)


def report_on(declared, values, options=None, **sizes):
    target = Target.of(declared)
    shape = {"q_len": 60, "kv_len": 50, "head_dim": 32} | sizes
    case = target.declaration.op.family.make("bfloat16", shape, options, values=values)
    return verify(target, Settings(device="cpu", isolate=False), Observer(), replayed=[case])


def attention(rounds, of_scores=lambda s: s, factor_if_low=1.0):
    @kernel("attention", layout="bhsd", dtypes=["bfloat16"], backward=False, rounds=rounds)
    def function(q, k, v, *, scale):
        scores = q.float() @ k.float().mT * scale
        out = of_scores(scores).softmax(-1) @ v.float()
        return out.where(scores.amax(-1, keepdim=True) > -80, out * factor_if_low).to(q.dtype)

    return function


def narrow(scores):
    return scores.bfloat16().float()


@pytest.mark.parametrize("rounds", [[], ["scores"], EVERY_TERM], ids=len)
@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"factor_if_low": 0.0, "of_scores": narrow}, "whole rows of out are zero"),
        ({"factor_if_low": 0.85}, "out is 0.85 times"),
        ({"of_scores": lambda s: s.clamp(min=-119)}, "only on such extreme values"),
    ],
    ids=["zeroed", "factor", "clamped"],
)
def test_what_no_rounding_does_fails_under_any_rounds(rounds, fault, cause):
    (failure,) = report_on(attention(rounds, **fault), ("low",)).failures
    assert cause in failure.cause


def test_weights_that_do_not_add_up_fail_even_in_a_kernel_with_16_bit_scores():
    (failure,) = report_on(attention(["scores"], narrow, factor_if_low=0.7), ("low",)).failures
    assert "weights of a row add up to 0.699" in failure.cause


@pytest.mark.parametrize("values", [("low",), ("high", "sloped"), ("sharp", "dominant"), ("flat", "high")])
@pytest.mark.parametrize("style", [styles.NarrowScores, styles.NarrowLse, styles.Eager])
def test_real_rounding_on_extreme_values_is_no_fault(style, values):
    assert not report_on(declare(style()), values).failures


def test_real_16_bit_scores_are_imprecise_until_declared():
    assert report_on(attention([], narrow), ("low",)).rounds == ["scores"]
    assert report_on(attention(["scores"], narrow), ("sharp",)).verdict == "pass"
    assert not report_on(attention(["scores"], narrow), ("low",)).failures


def test_a_case_that_cannot_tell_is_followed_by_one_that_can():
    seen = []

    @kernel("attention", layout="bhsd", dtypes=["bfloat16"], backward=False, rounds=["scores"])
    def narrowed(q, k, v, *, scale):
        scores = q.float() @ k.float().mT * scale
        seen.append(scores.max() < -80)
        return (narrow(scores).softmax(-1) @ v.float()).to(q.dtype)

    case = Target.of(narrowed).declaration.op.family.make("bfloat16", {"q_len": 60, "kv_len": 50}, values=("low",))
    with mock.patch.object(Plan, "__iter__", lambda plan: iter([case])):
        report = verify(Target.of(narrowed), Settings(device="cpu", isolate=False), Observer())
    assert (report.uninformative, report.cases, seen[0], seen[-1]) == (1, 1, True, False)


def test_a_gradient_that_a_saturated_cap_rounds_to_zero_is_no_fault():
    options = {"softcap": 0.5, "causal": True, "scale": 0.2, "window": (1, 100)}
    assert not report_on(declare(styles.Eager()), ("low", "sloped"), options, q_len=32, kv_len=32, head_dim=96).failures


def test_a_gross_error_that_too_few_rows_cannot_settle_is_no_evidence():
    report = report_on(attention([], lambda s: s.clamp(min=-119)), ("low",), q_len=3)
    assert (report.verdict, report.uninformative, report.rounds) == ("skipped", 1, [])


@pytest.mark.parametrize(
    ("change", "status", "text"),
    [
        ({}, 0, ": pass"),
        ({"of_scores": narrow}, 0, ": imprecise"),
        ({"of_scores": lambda s: 1.1 * s}, 1, "scale that is 1.1x"),
        ({"dk": 0.5}, 1, "dk is exactly 2x too small"),
        ({"dq": 0.0}, 1, "dq is wrong"),
        ({"out": torch.tensor([1.0, 1.0, 1.0, 0.75]).repeat(24)[:, None]}, 1, "out is wrong"),
    ],
    ids=["right", "narrow", "scale", "halved", "zeroed", "rows"],
)
def test_captured_tensors_on_sharp_logits(cli, change, status, text):
    generator = torch.Generator().manual_seed(1)
    q, k, v, grad = (torch.randn(1, 2, 96, 32, generator=generator).mul(gain).bfloat16() for gain in (4, 4, 1, 1))
    leaves = [x.float().requires_grad_() for x in (q, k, v)]
    out = change.get("of_scores", lambda s: s)(leaves[0] @ leaves[1].mT * 32**-0.5).softmax(-1) @ leaves[2]
    results = dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *torch.autograd.grad(out, leaves, grad.float()))))
    results = {name: (x * change.get(name, 1)).bfloat16().contiguous() for name, x in results.items()}
    save_file(
        {"q": q, "k": k, "v": v, "grad_out": grad} | results, "step.safetensors", {"op": "attention", "layout": "bhsd"}
    )
    result = cli("run", "step.safetensors")
    assert (result.returncode, text in result.stdout) == (status, True), result.stdout

"""Faults that only a search finds: at the end of a range, inside a narrow `where`, down a rare path, in padded rows."""

import sys

import pytest
import torch

from kernvet import refs
from kernvet.fixtures import Space, attention_inputs
from kernvet.fixtures.attention.family import ATTENTION
from kernvet.fixtures.attention.inputs import PADDING_BIAS_PATTERNS
from kernvet.kernels.declared.tiled import declare
from kernvet.kernels.tiled import Problem, Tiled
from kernvet.verify import kernel
from kernvet.verify.checks.examine import examine
from kernvet.verify.checks.runner import Runner
from kernvet.verify.checks.trial import Trial
from kernvet.verify.engine.coverage import Coverage
from kernvet.verify.engine.plan import Plan
from kernvet.verify.engine.run import WORK, verify
from kernvet.verify.numerics.compare import compare_values
from kernvet.verify.ops.catalogue import OPS
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.report.model import Detail, Observer
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target
from kernvet.verify.worker.call import Setup
from kernvet.verify.worker.paths import record_path

QUICK = {"dtypes": ["float32"], "backward": False}


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up


def run(function, **settings):
    settings = Settings(isolate=False, exitfirst=True, device="cpu", **settings)
    return verify(Target("mine", function, None), settings, Observer())


def trial_of(function, case, device="cpu"):
    return Trial(Runner(Executor(Target("mine", function, None), device, Settings(isolate=False))), case)


def test_a_fault_at_the_top_of_a_range_fails():
    @kernel("swiglu", sizes={"tokens": range(1, 5001), "hidden": [8]}, **QUICK)
    def grid_too_small(x):
        return swiglu(x).index_fill(0, torch.arange(len(x))[4096:], 0)

    (failure,) = run(grid_too_small).failures
    assert failure.first_case.tokens == 5000 and failure.case.tokens > 4096


@pytest.mark.parametrize("values", [(), ("tiny_v",)])
@pytest.mark.parametrize("rounds", [[], ["running"]])
def test_a_running_sum_does_not_excuse_the_keys_that_a_long_row_lost(rounds, values, attend):
    @kernel("attention", rounds=rounds, backward=False)
    def first_half(q, k, v):
        return attend(q, k[:, : 2**15], v[:, : 2**15])[0]

    case = ATTENTION.make("bfloat16", {"q_len": 1, "kv_len": 2**16, "head_dim": 8}, values=values)
    assert examine(trial_of(first_half, case), ()).finding.output == "out"


def test_a_top_that_is_too_large_is_always_reported():
    plan = Plan(OPS["swiglu"], Space(sizes={"tokens": range(1, 2**20 + 1), "hidden": [2**20]}), "cpu", Settings())
    (note,) = (note for note in plan.notes if not isinstance(note, Detail))
    assert note.startswith("The declared tokens of 1,048,576 is too large for this machine; ")


def test_without_sizes_nothing_is_added_to_the_plan():
    plan = Plan(OPS["attention"], Space(), "cpu", Settings())
    assert plan.directed == ATTENTION.directed(Space(), "cpu") and plan.guide is None


def test_a_fault_inside_a_narrow_where_fails():
    @kernel("swiglu", where=lambda c: c.hidden % 200 == 0 and c.tokens % 9 == 0, **QUICK)
    def one_block(x):
        return swiglu(x[:9]).repeat(len(x) // 9, 1)

    assert run(one_block).failures[0].first_case.tokens > 9


@pytest.mark.parametrize("seed", range(3))
def test_a_narrow_where_varies_its_lengths_though_the_covering_cases_are_all_the_smallest(seed):
    def where(c):
        return c.q_len == c.kv_len and c.q_len % 128 == 0 and c.head_dim in (64, 128) and c.heads % 8 == 0

    declaration = kernel("attention", where=where, empty_rows=False)(lambda q, k, v, *, scale, causal: q).__kernvet__
    plan = Plan(declaration.op, declaration.space(work=WORK["cpu"]), "cpu", Settings(seed=seed))
    plan.coverage = Coverage(declaration, plan.space, seed)
    assert {case.causal for case in filter(None, plan) if case.kv_len > 128} == {False, True}


def test_fuzz_follows_new_lines_to_a_fault_behind_three_branches():
    @kernel("swiglu", **QUICK)
    def special_path(x):
        y = swiglu(x)
        if y.shape[1] % 53 == 0:
            y = y.clone()
            if len(y) == 43:
                y = y.contiguous()
                if y.shape[1] > 53:
                    y[:, 53:] = 0
        return y

    (failure,) = run(special_path, fuzz=True, cases=400).failures
    assert failure.case.tokens == 43


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_path_has_the_lines_of_the_backward_and_the_kernels_that_one_line_launches(device):
    class Identity(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            return y.clone()

        @staticmethod
        def backward(ctx, grad):
            return grad.clamp(max=4099)

    @kernel("swiglu", dtypes=["float32"])
    def mine(x):
        return Identity.apply(swiglu(x.flip(0).flip(0) if len(x) > 5 else x))

    tracer, make = sys.gettrace(), OPS["swiglu"].family.make
    trials = (trial_of(mine, make("float32", {"tokens": n}), device) for n in (4, 4, 8))
    _, (few,), (many,) = (trial.ask(record_path, setup=Setup()) for trial in trials)
    assert few[f"{__file__}:{Identity.backward.__code__.co_firstlineno + 2}"] == {4099}
    assert any("flip" in step for step in many.keys() - few.keys())
    assert not any("guarded_memory" in step for step in many) and sys.gettrace() is tracer


def padded_case(dtype, pattern, axes, **options):
    sizes = {"batch": 2, "q_len": 70, "heads": 2, "head_dim": 16}
    return ATTENTION.make(dtype, sizes, {"bias": (pattern, axes), **options})


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("pattern", PADDING_BIAS_PATTERNS)
def test_correct_kernels_pass_on_rows_that_a_finite_bias_hides_whole(dtype, pattern):
    @kernel("attention", layout="bhsd")
    def plain(q, k, v, *, scale, bias):
        return ((q.float() @ k.float().mT * scale + bias).softmax(-1) @ v.float()).to(q.dtype)

    tiled_attention = declare(Tiled())
    tiled = [{"causal": True}, {"window": (3, 3), "mask": ("holes", "bhqk")}, {"sinks": True}]
    trials = [trial_of(tiled_attention, padded_case(dtype, pattern, "b11k", **options)) for options in tiled]
    for trial in (*trials, *(trial_of(x, padded_case(dtype, pattern, "b1qk")) for x in (plain, tiled_attention))):
        assert examine(trial, ()).finding is None and not trial.pass_rule.terms


@pytest.mark.parametrize(("axes", "causal"), [("b1qk", False), ("b11k", True)])
def test_weights_rebuilt_from_an_lse_that_the_bias_absorbed_fail(axes, causal):
    class NoOffset(Tiled):
        def row_offset(self, p):
            return None

    @kernel("attention", rounds=["scores", "lse"])
    def flash(q, k, v, *, scale, causal, bias):
        return NoOffset()(Problem(q, k, v, scale, causal, bias=bias))

    case = padded_case("bfloat16", "rows_lowest_finite", axes, causal=causal)
    assert examine(trial_of(flash, case), ()).finding.output in ("dq", "dv")
    plan = Plan(OPS["attention"], Space(unusual=True), "cpu", Settings(fuzz=True))
    assert any(x.bias == case.bias for x in plan.directed)


# In the longer rows, ALiBi leaves far keys no weight at all.
@pytest.mark.parametrize(("dtype", "kv_len"), [("bfloat16", 70), ("float32", 6000)])
@pytest.mark.parametrize(("form", "is_right"), [("absorbed", True), ("kept", True), ("slopes too steep", False)])
def test_the_alibi_of_a_hidden_row_may_be_absorbed_or_kept(dtype, kv_len, form, is_right):
    @kernel("attention", layout="bhsd")
    def plain(q, k, v, *, scale, bias, alibi_slopes):
        distance = (torch.arange(q.shape[2])[:, None] + kv_len - q.shape[2] - torch.arange(kv_len)).abs()
        penalty = alibi_slopes.view(-1, 1, 1) * distance * (1 if is_right else 1.1)
        if form == "kept":
            bias = bias.float() - bias.detach().amax(-1, keepdim=True)
        return ((q.float() @ k.float().mT * scale - penalty + bias).softmax(-1) @ v.float()).to(q.dtype)

    case = padded_case(dtype, "rows_lowest_finite", "b1qk", alibi_slopes=True)
    trial = trial_of(plain, case.replace(q_len=12, kv_len=kv_len))
    assert (examine(trial, ()).finding is None and not trial.pass_rule.terms) == is_right


def test_a_kernel_without_empty_rows_gets_hidden_ones_only_with_no_other_mask():
    cases = [padded_case("float32", "rows_lowest_finite", "b1qk", causal=causal) for causal in (False, True)]
    assert [ATTENTION.admits(Space(empty_rows=False), case) for case in cases] == [True, False]


def test_the_scores_of_a_hidden_row_may_be_absorbed_or_kept():
    q, k, v = (attention_inputs(ATTENTION.make("float32", {"q_len": 40}))[name] for name in "qkv")
    expected = refs.attention(q, k, v, bias=torch.full((1, 1, 40, 40), -1e9))["out"]
    for out in (v.mean(1, keepdim=True).expand_as(q), refs.attention(q, k, v)["out"].value.float()):
        assert compare_values("out", out, expected) is None

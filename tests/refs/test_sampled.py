"""The sampled reference: exact values, and sigmas that admit correct kernels and nothing much looser."""

import math

import pytest
import torch
import torch.nn.functional as F

from kernvet import refs
from kernvet.refs.noise.sampled import SAMPLES, SampledReference, student_factor
from kernvet.refs.noise.steps import UnfitFunction
from kernvet.verify.numerics.compare import compare_values

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def in_place(x, w):
    y = torch.zeros(x.shape, dtype=x.dtype)
    x.mul_(w).add_(1)
    y[1:] += x[1:]
    y[:, 0] = 0
    return y.relu_()


FUNCTIONS = {
    "gated": lambda x, w: F.silu(x) * w,
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w),
    "product": lambda x, w: (x * w) @ x.T,
    "softmax": lambda x, w: (x * w).softmax(-1),
    "sdpa": lambda x, w: F.scaled_dot_product_attention(x[None], (x * w)[None], x[None], is_causal=True),
    "branches": lambda x, w: (x * w).clamp(max=0.3) - torch.where(x * w > 1, x, w) + (x + w).amax(-1, keepdim=True),
    "gathered": lambda x, w: x[torch.arange(50) % 7] * w,
    "in_place": in_place,
}


def normal(dtype, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape) + len(shape))).to(dtype)


def tensors(function, dtype):
    x, w = normal(dtype, 29, 24), normal(dtype, 24)
    return x, w, normal(dtype, 1, *function(x.clone(), w).shape)[0]


def expected(function, x, w, grad_out, **keywords):
    return SampledReference(function, ("x", "w"), ("y",), summed=("dw",))(x=x, w=w, grad_out=grad_out, **keywords)


def computed(function, x, w, grad_out, steps):
    """What a kernel returns whose steps have the dtype `steps`."""
    leaves = [each.to(steps, copy=True).requires_grad_() for each in (x, w)]
    y = function(*(each.clone() for each in leaves))
    results = y.detach(), *torch.autograd.grad(y, leaves, grad_out.to(steps))
    return {name: result.to(x.dtype) for name, result in zip(("y", "dx", "dw"), results)}


def rejected(results, estimates):
    return [name for name, result in results.items() if compare_values(name, result, estimates[name])]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_fused_kernel_passes_and_one_that_is_a_quarter_off_does_not(name, dtype):
    function = FUNCTIONS[name]
    given = tensors(function, dtype)
    estimates, results = expected(function, *given), computed(function, *given, torch.float32)
    for result, exact in computed(function, *(x.double() for x in given), torch.float64).items():
        torch.testing.assert_close(estimates[result].value, exact, rtol=1e-10, atol=1e-12)
    assert not rejected(results, estimates)
    assert rejected({name: 1.25 * x for name, x in results.items()}, estimates) == ["y", "dx", "dw"]


@pytest.mark.parametrize("name", ["layer_norm", "softmax", "branches"])
def test_sixteen_bit_steps_need_the_term_intermediates(name):
    function = FUNCTIONS[name]
    given = tensors(function, torch.bfloat16)
    eager = computed(function, *given, torch.bfloat16)
    assert rejected(eager, expected(function, *given))
    assert not rejected(eager, expected(function, *given, rounds=["intermediates"]))


def cut(x):
    return (x.view(torch.int32) & -(2**13)).view(torch.float32)


def running_total(x, w):
    total = torch.zeros(len(x), dtype=x.dtype)
    for tile in (x.float() * w.float()).split(32, -1):
        total = (total + tile.sum(-1)).to(x.dtype)
    return total


def halves(x, w):
    return sum(half.sum(-1).to(x.dtype) for half in (x.float() * w.float()).chunk(2, -1))


@pytest.mark.parametrize(
    ("term", "dtype", "function", "kernel"),
    [
        ("tf32", torch.float32, torch.mv, lambda x, w: cut(x) @ cut(w)),
        ("running", torch.bfloat16, torch.mv, running_total),
        ("partials", torch.bfloat16, torch.mv, halves),
        ("coarse_exp", torch.float16, lambda x, w: x.exp() - 1, lambda x, w: x.exp() - 1),
    ],
)
def test_each_term_admits_its_rounding(term, dtype, function, kernel):
    x, w = normal(dtype, 100, 256), normal(dtype, 256)
    assert rejected({"y": kernel(x, w)}, expected(function, x, w, None))
    assert not rejected({"y": kernel(x, w)}, expected(function, x, w, None, rounds=[term]))


def test_each_rank_may_round_its_part_of_a_summed_gradient():
    x, w, grad_out = tensors(torch.mul, torch.bfloat16)
    parts = [part.sum(0).bfloat16() for part in (x.float() * grad_out.float()).chunk(4)]
    alone, shared = (expected(torch.mul, x, w, grad_out, ranks=ranks) for ranks in (1, 4))
    assert rejected({"dw": sum(part.double() for part in parts)}, alone)
    assert not rejected({"dw": sum(part.double() for part in parts)}, shared)
    assert torch.equal(alone["dx"].sigma, shared["dx"].sigma)


def test_a_flash_backward_passes_where_one_key_takes_all_the_weight():
    def flash(x, w):
        return F.scaled_dot_product_attention(*(y[None, :, None] for y in (x * w, x, x)))[0, :, 0]

    given = normal(torch.float32, 300, 128), normal(torch.float32, 128), normal(torch.float32, 1, 300, 128)[0]
    assert not rejected(computed(flash, *given, torch.float32), expected(flash, *given))


def test_the_errors_of_equal_values_add_up():
    x, w = torch.full((400, 1), 0.7).bfloat16(), torch.ones(400).bfloat16()
    total = expected(lambda x, w: w @ x.exp() - 805, x, w, None)["y"]
    one = expected(lambda x, w: w @ x.exp() - 805 / 400, x[:1], w[:1], None)["y"]
    assert total.sigma / one.sigma > 200  # unrelated errors would give 20


def test_rounding_an_operand_does_not_hide_the_float32_error_of_terms_that_cancel():
    x, w = normal(torch.bfloat16, 200, 2), torch.ones(2, dtype=torch.bfloat16)
    sigma = expected(lambda x, w: (x.softmax(-1) - 0.5) @ w.expand(2, 2), x, w, None)["y"].sigma
    assert sigma.min() > 1e-8


def test_a_decision_may_tip_only_within_rounding_of_its_threshold():
    x = torch.tensor([1 + 12 * 2.0**-23, 1.001])
    step = expected(lambda x, w: (x.exp().log() > w).float(), x, torch.ones(2), None)["y"]
    assert not compare_values("y", torch.tensor([0.0, 1.0]), step)
    assert compare_values("y", torch.tensor([1.0, 0.0]), step)


def test_either_slope_is_right_at_a_kink_and_any_of_the_tied_maxima_may_get_the_gradient():
    x, w = torch.zeros(1, 40), torch.ones(40)
    assert not compare_values("dx", torch.ones(1, 40), expected(lambda x, w: x.relu(), x, w, x + 1)["dx"])
    assert not compare_values("dx", torch.eye(1, 40), expected(lambda x, w: x.amax(-1), x, w, w[:1])["dx"])


def test_casts_and_tables_inside_the_function_stay_float64():
    x, w, _ = tensors(torch.mul, torch.float32)
    found = expected(lambda x, w: x.float() * (torch.arange(24) / 7).cos() * w.to(torch.float32), x, w, None)["y"]
    assert torch.equal(found.value, x.double() * (torch.arange(24).double() / 7).cos() * w.double())


@pytest.mark.parametrize("cast", [lambda y, x: y.to(x.dtype), lambda y, x: y.type_as(x), lambda y, x: y.bfloat16()])
def test_a_cast_in_the_function_allows_a_rounding_there_and_a_last_one_adds_nothing(cast):
    def rounds_twice(x, w):
        return cast(cast(x.float().exp(), x).float() - w.float().exp(), x)

    def rounds_once(x, w):
        return cast(x.float().exp() - w.float().exp(), x)

    given = tensors(torch.mul, torch.bfloat16)
    results, plain = computed(rounds_twice, *given, torch.bfloat16), expected(lambda x, w: x.exp() - w.exp(), *given)
    assert not rejected(results, expected(rounds_twice, *given)) and "y" in rejected(results, plain)
    assert torch.equal(expected(rounds_twice, *given)["y"].value, plain["y"].value)
    assert (expected(rounds_once, *given)["y"].sigma / plain["y"].sigma).median() < 1.01


def test_the_same_inputs_get_the_same_sigma_and_are_left_as_they_were():
    given, state = tensors(in_place, torch.float32), torch.get_rng_state()
    first, second = expected(in_place, *given), expected(in_place, *given)
    assert all(torch.equal(first[name].sigma, second[name].sigma) for name in first)
    assert all(map(torch.equal, given, tensors(in_place, torch.float32)))
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("dtype", "most"), [(torch.bfloat16, 1.05), (torch.float16, 1.05), (torch.float32, 4)])
def test_sigma_is_near_that_of_the_hand_derived_swiglu(dtype, most):
    """In float32 the steps outweigh the known last rounding, and they carry Student's factor and a margin of 2."""
    x = normal(dtype, 29, 48)
    sampled = expected(lambda x, w: F.silu(x) * w, *x.chunk(2, -1), None)["y"]
    assert 0.9 < (sampled.sigma / refs.swiglu(x)["y"].sigma).median() < most


def test_the_factor_restores_the_odds_that_students_tails_take_away():
    limit = 3.0  # low enough for the tail to be counted
    draws = torch.randn(100_000, 9, generator=torch.Generator().manual_seed(0))
    t = draws[:, 0].abs() / draws[:, 1:].square().mean(-1).sqrt()
    assert (
        (t > limit * student_factor(8, limit)).double().mean() < math.exp(-(limit**2) / 2) < (t > limit).double().mean()
    )
    assert 1 < student_factor(4 * SAMPLES) < student_factor(SAMPLES) < 2


@pytest.mark.parametrize(
    ("function", "remedy"),
    [
        (lambda x, w: x if x.sum() > 0 else -x, "use torch.where"),
        (lambda x, w: x[x > 0].sum(), "use torch.where"),
        (lambda x, w: x.max(-1).values, "use amax"),
        (lambda x, w: x.topk(2).values, "picks positions by value"),
        (lambda x, w: F.dropout(x), "draws random numbers"),
        (lambda x, w: x.view(torch.int32).float(), "reads a tensor's bits"),
        (lambda x, w: F.conv1d(x[:, None], w[None, None]), "convolution.* is not known"),
    ],
)
def test_what_cannot_be_modelled_is_refused(function, remedy):
    with pytest.raises(UnfitFunction, match=remedy):
        expected(function, torch.ones(3, 4), torch.ones(4), None)

"""The SwiGLU references against worked examples, autograd and other implementations of the number formats."""

import math

import pytest
import torch
import torch.nn.functional as F

from kernvet.refs import plain
from kernvet.refs.chunked.swiglu import swiglu
from kernvet.refs.chunked.swiglu_quant import swiglu_quant
from kernvet.refs.quantisation import FORMATS
from kernvet.verify.numerics.compare import compare_values

EVERY_BFLOAT16 = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).double()


def giving(*values):
    """An x whose activation is one row of these values: silu(64) is 64 in float64."""
    up = torch.tensor([values], dtype=torch.float64) / 64
    return torch.cat([torch.full_like(up, 64), up], -1).float()


def at_the_limit():
    x = torch.tensor([[1.0, 2, 2, 1]])
    return swiglu(x, grad_out=torch.ones(1, 2), weight=torch.tensor([0.5]), clamp=2.0)


def test_the_worked_example():
    results = at_the_limit()
    assert results["y"].value[0].tolist() == pytest.approx([1.4621 / 2, 1.7616 / 2], abs=1e-4)
    assert results["dx"].value[0].tolist() == pytest.approx([0.9277, 0, 0, 0.8808], abs=1e-4)
    assert results["dx"].or_up_to[0].tolist() == pytest.approx([0.9277, 0.5454, 0.3655, 0.8808], abs=1e-4)
    assert results["dweight"].value.item() == pytest.approx(3.2237, abs=1e-4)


@pytest.mark.parametrize(("share", "right"), [(0, True), (0.5, True), (1, True), (1.01, False), (-0.01, False)])
def test_at_the_limit_a_gradient_may_be_anything_between_the_two_sides(share, right):
    dx = at_the_limit()["dx"]
    assert (compare_values("dx", dx.value.lerp(dx.or_up_to, share).float(), dx) is None) == right


@pytest.mark.parametrize("clamp", [None, 1.5])
@pytest.mark.parametrize("counts", [None, [3, 0, 38], [0, 0], [50, 50]])
def test_it_matches_autograd_across_blocks_of_rows(clamp, counts):
    torch.manual_seed(0)
    x, weight = torch.randn(70, 2002).double().requires_grad_(), torch.randn(70).double().requires_grad_()
    grad, live = torch.randn(70, 1001).double(), 70 if counts is None else sum(counts)
    options = {"weight": weight, "clamp": clamp, "group_counts": counts and torch.tensor(counts)}
    y = plain.swiglu(x, **options)
    results = swiglu(x, grad_out=grad, **options)
    for name, expected in zip(("y", "dx", "dweight"), (y, *torch.autograd.grad(y, (x, weight), grad))):
        torch.testing.assert_close(results[name].value, expected.detach())
    assert results["y"].sigma[live:].isinf().all() and results["y"].sigma[:live].isfinite().all()
    assert (results["dx"].sigma[live:] < 1e-20).all() and (results["dweight"].sigma[live:] < 1e-20).all()


def test_its_gradients_pass_gradcheck():
    class Reference(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return swiglu(x, weight=weight, clamp=1.0)["y"].value

        @staticmethod
        def backward(ctx, grad):
            results = swiglu(ctx.saved_tensors[0], grad_out=grad, weight=ctx.saved_tensors[1], clamp=1.0)
            return results["dx"].value, results["dweight"].value

    torch.manual_seed(0)
    inputs = torch.randn(3, 8).double().requires_grad_(), torch.randn(3).double().requires_grad_()
    assert torch.autograd.gradcheck(Reference.apply, inputs)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_one_cast_passes_even_when_every_element_shares_its_error_and_a_second_step_does_not(dtype):
    torch.manual_seed(0)
    for clamp in (0.5, 1.5, 2.0, 7.0, 10.0):
        x = torch.cat([torch.full((200, 200), 20.0), 20 * torch.randn(200, 200).sign()], -1).to(dtype)
        y = swiglu(x, clamp=clamp)["y"]
        assert compare_values("y", y.value.to(dtype), y) is None
    x = torch.randn(200, 400).to(dtype)
    twice = F.silu(x[:, :200]) * x[:, 200:]
    assert compare_values("y", twice, swiglu(x)["y"])
    assert not compare_values("y", twice, swiglu(x, rounds=["intermediates"])["y"])


def test_only_a_kernel_that_sums_in_float16_may_overflow_dweight():
    x, ones = torch.full((1, 2048), 10.0).half(), torch.ones(1, 1024).half()
    for rounds, right in (([], False), (["intermediates"], True)):
        dweight = swiglu(x, grad_out=ones, weight=torch.ones(1), rounds=rounds)["dweight"]
        assert (compare_values("dweight", torch.tensor([math.inf]), dweight) is None) == right


@pytest.mark.parametrize("name", ["fp8_e4m3", "fp8_e5m2"])
def test_fp8_rounds_as_torch_does(name):
    element = FORMATS[name].element
    x = EVERY_BFLOAT16[EVERY_BFLOAT16.abs() <= element.largest]
    assert torch.equal(element.encode(x), x.float().to(element.dtype).view(torch.uint8))


def test_e2m1_rounds_as_ml_dtypes_does():
    ml_dtypes = pytest.importorskip("ml_dtypes")
    x = EVERY_BFLOAT16[EVERY_BFLOAT16.isfinite()]
    expected = x.float().numpy().astype(ml_dtypes.float4_e2m1fn).astype("float64")
    assert torch.equal(FORMATS["mxfp4_e2m1"].element.nearest(x), torch.from_numpy(expected))


def test_hifloat8s_landmarks():
    element = FORMATS["hifloat8"].element
    known = {0x01: 2**-22, 0x07: 2**-16, 0x08: 1, 0x10: 2, 0x18: 0.5, 0x2F: 15, 0x38: 0.125, 0x4F: 224, 0x6E: 2**15}
    known |= {0x6F: math.inf, 0x7E: 2**-15, 0xEE: -(2**15)}
    assert element.decode(torch.tensor(list(known), dtype=torch.uint8)).tolist() == list(known.values())
    values = element.decode(torch.arange(256).byte())
    assert values.isnan().nonzero().tolist() == [[0x80]] and len(values[values.isfinite()].unique()) == 253
    ties = torch.tensor([1.0625, -18, 2**-23, -1e-9], dtype=torch.float64)
    assert element.nearest(ties).tolist() == [1.125, -20, 2**-22, 0]


@pytest.mark.parametrize("name", FORMATS)
def test_only_the_nearest_value_may_come_from_a_number_that_is_no_tie(name):
    element = FORMATS[name].element
    x = EVERY_BFLOAT16[EVERY_BFLOAT16.abs().clamp(1e-9, 1e6) == EVERY_BFLOAT16.abs()] * (1 + 2**-20)
    for other in (x, x * 1.1, x * 0.7, -x):
        same = element.nearest(other) == element.nearest(x)
        assert torch.equal(element.may_come_from(element.encode(other), x, x), same)


@pytest.mark.parametrize(
    ("options", "values", "scale", "stored"),
    [
        ({"format": "mxfp8_e4m3"}, (3, -1), 120, [384, -128]),
        ({"round_scale": True}, (3, -1), 2**-7, [384, -128]),
        ({}, (3, -1), 3 / 448, [448, -144]),
        ({"format": "fp8_e5m2"}, (0, 0), 1e-4 / 57344, [0, 0]),
        ({"format": "mxfp4_e2m1"}, (3.75, -0.6), 126, [6, -1]),
        ({"format": "mxfp4_e2m1"}, (3.999, 1), 127, [4, 1]),
        ({"format": "mxfp4_e2m1"}, (0, 0), 0, [0, 0]),
        ({"format": "mxfp4_e1m2"}, (3.75, -0.6), 128, [1.75, -0.25]),
        ({"format": "hifloat8"}, (3, -1), 0.2, [15, -5]),
        ({"format": "hifloat8", "target_amax": 224}, (7, 1), 1 / 32, [224, 32]),
        ({"format": "hifloat8", "static_scale": torch.tensor([4.0])}, (3, -1), 0.25, [12, -4]),
    ],
)
def test_scales_and_stored_values(options, values, scale, stored):
    results = swiglu_quant(giving(*values), **options)
    element = FORMATS[options.get("format", "fp8_e4m3")].element
    assert results["y_scale"].value.item() == pytest.approx(scale)
    assert element.decode(results["y"].value.byte())[0].tolist() == stored
    assert plain.swiglu_quant(giving(*values).double(), **options)[0][0].tolist() == stored


def test_the_even_channel_is_in_the_low_nibble():
    assert swiglu_quant(giving(6, -0.5), format="mxfp4_e2m1")["y"].value.item() == 0x97


def test_a_power_of_two_scale_may_tip_only_at_its_edge():
    for amax, scales in ((3.5, [2**-7, 2**-6]), (3.49, [2**-7, 2**-7]), (3.51, [2**-6, 2**-6])):
        results = swiglu_quant(giving(amax), round_scale=True)
        assert [results[name].value.item() for name in ("least_scale", "greatest_scale")] == scales


def test_hifloat8_has_a_scale_for_each_group():
    x = torch.cat([giving(value) for value in (3, 1.5, 30, 300)])
    results = swiglu_quant(x, format="hifloat8", group_counts=torch.tensor([2, 0, 1]))
    assert results["y_scale"].value[:3, 0].tolist() == pytest.approx([0.2, 0.2, 2])
    assert results["y_scale"].sigma[3].isinf()


@pytest.mark.parametrize(
    ("reference", "arguments", "message"),
    [
        (swiglu, {"x": torch.zeros(2, 5)}, r"\[T,2H\]"),
        (swiglu, {"weight": torch.zeros(3)}, "weight has shape"),
        (swiglu, {"grad_out": torch.zeros(2, 6)}, "grad_out has shape"),
        (swiglu, {"clamp": -1}, "clamp=-1"),
        (swiglu, {"group_counts": torch.tensor([1.0])}, "vector of integers"),
        (swiglu, {"group_counts": torch.tensor([3, -1])}, "cannot be negative"),
        (swiglu_quant, {"format": "int4"}, "must be one of"),
        (swiglu_quant, {"format": "mxfp4_e2m1"}, "must be even"),
        (swiglu_quant, {"static_scale": torch.ones(1)}, "only for hifloat8"),
        (swiglu_quant, {"format": "hifloat8", "static_scale": torch.ones(2)}, "for each group"),
        (swiglu_quant, {"format": "hifloat8", "static_scale": torch.zeros(1)}, "positive"),
        (swiglu_quant, {"format": "hifloat8", "target_amax": 1e6}, "target_amax"),
    ],
)
def test_bad_input_is_named(reference, arguments, message):
    with pytest.raises(ValueError, match=message):
        reference(**{"x": torch.zeros(2, 6), **arguments})

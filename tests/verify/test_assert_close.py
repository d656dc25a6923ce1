"""The pass rule in one line of an ordinary test."""

import pytest
import torch
import torch.nn.functional as F

from kernvet.verify import Input, KernelFault, UsageError, assert_close, define_op


def normal(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def norm(x, weight, eps=1e-6, centre=False):
    x = x - x.mean(-1, keepdim=True) if centre else x
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


def fused(x, weight, *rest, **options):
    return norm(x.float(), weight.float(), *rest, **options).to(x.dtype)


X, W = normal(40, 96), normal(96)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_right_result_passes_against_a_function_a_builtin_and_a_module(dtype):
    x, w = X.to(dtype), W.to(dtype)
    assert_close(fused(x, w, 1e-5), norm, x, w, 1e-5)
    assert_close(torch.softmax(x, -1), torch.softmax, x, dim=-1)
    linear = torch.nn.Linear(96, 8, dtype=dtype)
    assert_close(linear(x), linear, x)


def test_a_wrong_element_is_placed():
    y = fused(X, W)
    y[37, 5] *= 1.1
    with pytest.raises(KernelFault, match=r"out is wrong \(\d+ sigma\) on row 37: out\[37, 5\] is .* expected"):
        assert_close(y, norm, X, W)


@pytest.mark.parametrize(
    ("actual", "options", "cause"),
    [
        (fused(X, W), {"centre": True}, "centre is ignored"),
        (fused(X, W), {"eps": 0.5}, "eps is ignored"),
        (2 * fused(X, W), {}, "exactly 2x too large"),
        (fused(X, W).T, {}, r"shape \[96, 40\]"),
    ],
)
def test_the_message_has_the_cause(actual, options, cause):
    with pytest.raises(AssertionError, match=cause):
        assert_close(actual, norm, X, W, **options)


def test_more_rounding_is_a_warning_until_it_is_stated(recwarn):
    def difference(x, weight):
        return x.exp() - weight.exp()

    assert_close(difference(X, W), difference, X, W, rounds=["intermediates"])
    assert not recwarn
    with pytest.warns(UserWarning, match=r"pass: rounds=\["):
        assert_close(difference(X, W), difference, X, W)


def test_gradients_are_judged_by_name():
    x, w, grad = X.clone().requires_grad_(), W.clone().requires_grad_(), normal(1, 40, 96)[0]
    (y := fused(x, w)).backward(grad)
    assert_close({"y": y, "dx": x.grad, "dweight": w.grad}, norm, x, w, grad_out=grad)
    with pytest.raises(KernelFault, match="dweight is wrong"):
        assert_close({"y": y, "dweight": w.grad.roll(1)}, norm, x, w, grad_out=grad)


def test_a_built_in_op_takes_its_options_and_conventions():
    q, k, v = normal(3, 1, 2, 50, 16)
    out = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True).bfloat16()
    assert_close(out, "attention", q, k, v, causal=True, layout="bhsd")
    with pytest.raises(KernelFault, match="out is wrong"):
        assert_close(out, "attention", q, k, v, layout="bhsd")


def test_a_defined_op_reads_its_sizes_from_the_tensors():
    @define_op(inputs={"ids": Input("tokens", index_of="vocab"), "table": "vocab 2*half"}, outputs={"y": "tokens half"})
    def first_half(ids, table):
        return table[ids].chunk(2, -1)[0]

    ids = torch.tensor([3, 39, 3])
    assert_close(X[ids, :48], first_half, ids, X)
    with pytest.raises(KernelFault, match="token 1"):
        assert_close(X[ids % 39, :48], first_half, ids, X)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: assert_close(X, X), "must be a function or an op's name, not a Tensor"),
        (lambda: assert_close(X, "atention", X), "Did you mean 'attention'"),
        (lambda: assert_close(X, "attention", X), "takes 3 tensors by position"),
        (lambda: assert_close(X, "attention", X, X, X, is_causal=True), "Did you mean 'causal'"),
        (lambda: assert_close(1.0, norm, X, W), "must be a tensor"),
        (lambda: assert_close(X, norm, X, W[:5]), "norm raised RuntimeError"),
        (lambda: assert_close({"y": X, "dx": X}, norm, X, W), "grad_out="),
        (lambda: assert_close(X, norm, X.double(), W.double()), "needs an input of"),
    ],
)
def test_a_call_that_cannot_be_judged_says_why(call, message):
    with pytest.raises(UsageError, match=message):
        call()

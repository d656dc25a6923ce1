import math

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from kernvet import refs
from kernvet.refs.chunked import blocks


def assert_agree(results, expected):
    assert results.keys() == expected.keys()
    for name, x in expected.items():
        torch.testing.assert_close(results[name].value, x.detach(), rtol=1e-8, atol=1e-8, msg=name)


def test_gradients_pass_gradcheck():
    options = {"causal": True, "window": (3, -1), "softcap": 1.5, "scale": 0.7}

    class Reference(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *tensors):
            ctx.tensors = dict(zip(("q", "k", "v", "bias", "sinks"), tensors))
            return refs.attention(**ctx.tensors, **options)["out"].value.clone()

        @staticmethod
        def backward(ctx, grad):
            results = refs.attention(**ctx.tensors, **options, grad_out=grad)
            return tuple(results[f"d{name}"].value for name in ctx.tensors)

    shapes = (1, 6, 4, 3), (1, 5, 2, 3), (1, 5, 2, 2), (1, 1, 6, 5), (4,)
    assert torch.autograd.gradcheck(
        Reference.apply, [torch.randn(x, dtype=torch.float64, requires_grad=True) for x in shapes]
    )


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "value_dim"), [(4, 4, 128, 128), (8, 2, 64, 64), (4, 1, 576, 512)]
)
@pytest.mark.parametrize("causal", [False, True])
def test_matches_torchs_math_back_end(heads, kv_heads, head_dim, value_dim, causal):
    shapes = (2, 33, heads, head_dim), (2, 50, kv_heads, head_dim), (2, 50, kv_heads, value_dim)
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    with sdpa_kernel(SDPBackend.MATH):
        out = F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in leaves), is_causal=causal, enable_gqa=True)
    out, grad = out.transpose(1, 2), torch.randn(2, 33, heads, value_dim, dtype=torch.float64)
    results = refs.attention(*leaves, grad_out=grad, causal=causal, causal_align="top_left")
    del results["lse"]
    assert_agree(results, dict(zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, leaves, grad)))))


def test_worked_example_with_a_sink_and_values_that_are_the_keys_first_channel():
    q, kv = torch.tensor([0.0, 1]).view(1, 1, 1, 2), torch.tensor([[4, 0], [8, math.log(2)]]).view(1, 2, 1, 2)
    arguments = {"scale": 1.0, "sinks": torch.zeros(1), "grad_out": torch.ones(1, 1, 1, 1)}
    results = {name: x.value.flatten().tolist() for name, x in refs.attention(q, kv, kv[..., :1], **arguments).items()}
    expected = {
        "out": [5],
        "lse": [math.log(4)],
        "dq": [11, 1.0397],
        "dk": [0, -0.25, 0, 1.5],
        "dv": [0.25, 0.5],
        "dsinks": [-1.25],
    }
    assert results == {name: pytest.approx(x, abs=1e-4) for name, x in expected.items()}
    without = refs.attention(q, kv, kv[..., :1], **arguments, lse_includes_sink=False)
    assert without["lse"].value.item() == pytest.approx(math.log(3))


def test_worked_example_of_a_window():
    """Two queries on eight keys: the first sits at position 6, and a window of 2/0 leaves it keys 4, 5 and 6."""
    out = refs.attention(
        torch.zeros(1, 2, 1, 1), torch.zeros(1, 8, 1, 1), torch.eye(8).view(1, 8, 1, 8), window=(2, 0)
    )["out"]
    assert out.value[0, 0, 0].nonzero().flatten().tolist() == [4, 5, 6]


def test_the_size_of_the_blocks_changes_no_value(monkeypatch):
    q, k, v = (torch.randn(2, 150, heads, 8).bfloat16() for heads in (4, 2, 2))
    arguments = {"grad_out": q, "bias": torch.randn(1, 1, 1, 150), "sinks": torch.randn(4), "window": (40, 7)}
    monkeypatch.setitem(blocks.BLOCK_ELEMENTS, "cpu", 2**30)
    whole = refs.attention(q, k, v, **arguments)
    monkeypatch.setitem(blocks.BLOCK_ELEMENTS, "cpu", 1)
    for name, part in refs.attention(q, k, v, **arguments).items():
        torch.testing.assert_close(part.value, whole[name].value, rtol=1e-10, atol=1e-12)
        torch.testing.assert_close(part.sigma, whole[name].sigma, rtol=0.05, atol=0)


def test_memory_grows_linearly_with_length():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    q = torch.randn(1, 2048, 1, 4)
    with Largest() as largest:
        refs.attention(q, q, q, grad_out=q)
    assert largest.elements <= 2048 * 64


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": torch.zeros(1, 4, 2, 8), "v": torch.zeros(1, 4, 2, 8)}, "3 query heads do not divide among 2"),
        ({"q": torch.zeros(4, 3, 8)}, r"must be \[batch, tokens, heads, channels\]"),
        ({"mask": torch.zeros(1, 1, 4, 4)}, "mask must be boolean"),
        ({"bias": torch.zeros(4, 4)}, r"bias must be 4-D and broadcast to \[1, 3, 4, 4\]"),
        ({"sinks": torch.zeros(2)}, "each of 3 query heads"),
        ({"window": (-2, 0)}, "window="),
        ({"softcap": 0.0}, "must be positive"),
        ({"causal_align": "middle"}, "causal_align='middle'"),
        ({"rounds": ["everything"]}, "unknown terms"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        refs.attention(**dict.fromkeys("qkv", torch.zeros(1, 4, 3, 8)) | changes)


@pytest.mark.parametrize(
    ("offsets", "message"), [([2, 4], "must start at 0"), ([0, 3, 1], "not decrease"), ([0, 5], "past the 4")]
)
def test_bad_offsets_are_named(offsets, message):
    x = torch.zeros(4, 1, 8)
    with pytest.raises(ValueError, match=message):
        refs.varlen_attention(x, x, x, offsets, offsets)

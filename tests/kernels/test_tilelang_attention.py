"""What `kernvet check` does not ask of the TileLang FlashAttention. test_built_in.py runs the check."""

import importlib.util
import math
import subprocess
import sys

import pytest
import torch

from kernvet.kernels import cp
from kernvet.kernels.declared import tilelang_flash
from kernvet.kernels.tilelang import attention as module
from kernvet.kernels.tilelang import attention_tiles, target
from kernvet.kernels.tilelang.attention import attention, attention_backward, attention_forward, varlen_attention
from kernvet.kernels.tilelang.local import TileLangKernel
from kernvet.verify import check, kernel

pytest.importorskip("tilelang")


def inputs(batch=2, q_len=40, kv_len=50, heads=4, kv_heads=2, width=16, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    shapes = (q_len, heads), (kv_len, kv_heads), (kv_len, kv_heads)
    return [torch.randn(batch, *shape, width, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def results(q, k, v, **options):
    out, lse = attention(q, k, v, **options)
    return out, lse, *torch.autograd.grad(out, (q, k, v), out.detach().cos())


def test_the_raw_backward_gives_each_block_of_keys_its_part():
    q, k, v = inputs()
    out, lse = attention_forward(q, k, v)
    parts = [attention_backward(q, *block, out, lse, out.cos()) for block in zip(k.split(19, 1), v.split(19, 1))]
    dq, dk, dv = zip(*parts)
    torch.testing.assert_close((out, lse, sum(dq), torch.cat(dk, 1), torch.cat(dv, 1)), results(q, k, v))


def test_rows_after_the_last_document_give_zeros():
    q, k, v = inputs(batch=1)
    offsets = (torch.tensor([0, n], dtype=torch.int32) for n in (33, 20))
    torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
    try:
        out, lse = varlen_attention(q[0], k[0], v[0], *offsets)
        gradients = torch.autograd.grad(out, (q, k, v), out.detach().cos())
    finally:
        torch.use_deterministic_algorithms(False)
    expected, _ = attention(q[:, :33], k[:, :20], v[:, :20])
    torch.testing.assert_close(gradients, torch.autograd.grad(expected, (q, k, v), expected.detach().cos()))
    assert torch.equal(out[:33], expected[0]) and not out[33:].any() and (lse[:, 33:] == -math.inf).all()


def test_new_lengths_head_counts_and_options_do_not_compile():
    results(*inputs())
    compiled = target._compiled.cache_info().currsize
    results(*inputs(3, 7, 131, 6, 1, 40), scale=0.3, causal=True, mask=torch.rand(7, 131) < 0.5)
    assert target._compiled.cache_info().currsize == compiled


def test_a_plan_that_is_used_again_keeps_no_mask():
    before = results(*inputs())
    results(*inputs(), mask=torch.rand(40, 50) < 0.5)
    assert all(map(torch.equal, before, results(*inputs())))


def test_a_second_derivative_is_refused():
    q, k, v = inputs()
    out, _ = attention(q, k, v)
    (dq,) = torch.autograd.grad(out, q, out.cos(), create_graph=True)
    with pytest.raises(RuntimeError, match="once_differentiable"):
        dq.sum().backward()


def test_nan_stays_in_its_document():
    q, k, v = (x.detach()[0] for x in inputs(1, 12, 12))
    for x in (q, k, v):
        x[5:7] = math.nan
        x.requires_grad_()
    offsets = torch.tensor([0, 5, 7, 12], dtype=torch.int32)
    out, _ = varlen_attention(q, k, v, offsets, offsets)
    for x in (out, *torch.autograd.grad(out, (q, k, v), out.detach())):
        assert x[5:7].isnan().all() and x[:5].isfinite().all() and x[7:].isfinite().all()


@pytest.mark.parametrize("size", ["batch", "q_len", "kv_len"])
def test_an_empty_axis_gives_zeros(size):
    out, lse, *gradients = results(*inputs(**{size: 0}))
    assert (lse == -math.inf).all() and not any(x.any() for x in (out, *gradients))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(40, 4, 16)}, r"must be \[B,S,H,D\]"),
        ({"q": torch.zeros(2, 40, 3, 16)}, "3 heads, which is not a multiple of the 2"),
        ({"k": torch.zeros(1, 50, 2, 16)}, "k has shape"),
        ({"v": torch.zeros(2, 49, 2, 16)}, "v has shape"),
        ({"v": torch.zeros(2, 50, 2, 16).half()}, "v has dtype"),
        ({"v": torch.zeros(2, 50, 2, 600)}, "1 to 576"),
        ({"mask": torch.zeros(40, 50)}, "mask has dtype"),
        ({"mask": torch.zeros(50, 40).bool()}, "does not broadcast"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        attention(**dict(zip("qkv", inputs())) | change)


@pytest.mark.parametrize(
    ("offsets", "longest", "message"),
    [
        ([0, 10, 41], None, "must rise from 0, within the 40 tokens"),
        ([0, 41, 40], None, "must rise"),
        ([0, 40], None, "cu_seqlens_k has shape"),
        ([0, 10, 40], 29, "max_seqlen_q=29, but a document has 30"),
    ],
)
def test_bad_offsets_are_named(offsets, longest, message):
    offsets = (torch.tensor(x, dtype=torch.int32) for x in (offsets, [0, 20, 50]))
    with pytest.raises(ValueError, match=message):
        varlen_attention(*(x[0] for x in inputs()), *offsets, max_seqlen_q=longest)


def test_without_tilelang_a_check_is_skipped_and_a_call_names_the_remedy(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert check(tilelang_flash.tilelang_attention, raises=False).skipped == "it needs tilelang, which is not installed"
    script = (
        "import sys, torch; sys.modules['tilelang'] = None\n"
        "from kernvet.kernels.tilelang.attention import attention\n"
        "attention(*torch.zeros(3, 1, 4, 1, 8))"
    )  # in a new process, which has compiled nothing yet
    assert "`tilelang` extra" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr


def ring(q, k, v, *, group, scale, causal):
    return cp.ring_attention(q, k, v, group=group, scale=scale, causal=causal, local=TileLangKernel())


def packed_ring(q, k, v, cu_seqlens_q, cu_seqlens_k, *, group, scale, causal):
    return cp.ring_attention(q, k, v, cu_seqlens_q, group=group, scale=scale, causal=causal, local=TileLangKernel())


@pytest.mark.parametrize(("op", "function"), [("attention", ring), ("varlen_attention", packed_ring)])
@pytest.mark.long
def test_a_ring_runs_on_it(op, function):
    sizes = {"head_dim": [16], "value_dim": [16, 32], "q_len": range(1, 130), "heads": [2, 4]}
    keywords = {"dtypes": ["bfloat16"], "rounds": ["partials"], "deterministic": True}
    declared = kernel(op, partition="zigzag", sizes=sizes, **keywords)(function)
    assert check(declared, cases=3, ranks=2, strict=True).verdict == "pass"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["tilelang_attention", "tilelang_varlen_attention"])
def test_the_gpus_tiles_are_right_on_the_cpu(name, monkeypatch):
    monkeypatch.setattr(module, "choose_tiles", lambda *a: attention_tiles.choose_tiles(*a[:3], "cuda"))
    monkeypatch.setattr(module, "_batched", module._batched.__wrapped__)  # or plans with the CPU's tiles would serve
    assert check(name, cases=10, device="cpu", strict=True, isolate=False).verdict == "pass"


@pytest.mark.gpu
def test_it_repeats_100_times():
    tensors = inputs(2, 2000, 2100, 8, 2, 128, torch.bfloat16, "cuda")
    first = results(*tensors, causal=True)
    assert all(all(map(torch.equal, first, results(*tensors, causal=True))) for _ in range(100))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(16, 1024, 1024, 8, 2, 64, 64), (1, 8192, 8192, 32, 8, 128, 128)])
def test_model_sizes(shape):
    def causal_or_not(q, k, v, *, causal):
        return attention(q, k, v, causal=causal)

    names = "batch", "q_len", "kv_len", "heads", "kv_heads", "head_dim", "value_dim"
    sizes = {name: [size] for name, size in zip(names, shape)}
    declared = kernel("attention", sizes=sizes, dtypes=["bfloat16", "float16"], deterministic=True)(causal_or_not)
    assert check(declared, cases=4, device="cuda", strict=True).verdict == "pass"

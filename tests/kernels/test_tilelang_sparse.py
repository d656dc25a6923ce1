"""What `kernvet check` does not ask of the TileLang sparse MLA. test_built_in.py runs the check."""

import math
import subprocess
import sys

import pytest
import torch

from kernvet.fixtures.sparse.sparse_mla import GLM5_LENGTHS
from kernvet.kernels.declared import tilelang_sparse
from kernvet.kernels.tilelang import slot_lists, sparse_programs
from kernvet.kernels.tilelang import sparse_mla as module
from kernvet.kernels.tilelang.slot_gradients import Layout
from kernvet.kernels.tilelang.sparse_mla import sparse_mla
from kernvet.kernels.tilelang.target import DTYPES
from kernvet.verify import check
from kernvet.verify.checks.memory import _measured

pytest.importorskip("tilelang")


def inputs(batch=2, q_len=9, heads=3, kv_len=20, topk=24, width=32, dtype=torch.float32, device="cpu"):
    torch.manual_seed(0)
    q, kv = torch.randn(batch, q_len, heads, width), torch.randn(batch, kv_len, width)
    indices = torch.randint(-1, max(kv_len, 1), (batch, q_len, topk), dtype=torch.int32, device=device)
    return q.to(device, dtype).requires_grad_(), kv.to(device, dtype).requires_grad_(), indices


def gradients(q, kv, indices, **options):
    out, _ = sparse_mla(q, kv, indices, **options)
    return torch.autograd.grad(out, (q, kv), out.detach().cos())


def test_the_worked_example():
    q, sinks = torch.tensor([[[[0.0, 1.0]]]], requires_grad=True), torch.zeros(1, requires_grad=True)
    kv = torch.tensor([[[4, 0], [8, math.log(2)]]], requires_grad=True)
    indices = torch.tensor([[[0, -1, 1, 2, -7]]], dtype=torch.int32)  # 2 and -7 are no rows of kv
    out, lse = sparse_mla(q, kv, indices, scale=1, value_dim=1, sinks=sinks)
    out.backward()
    got = torch.cat([x.flatten() for x in (out, lse, q.grad, kv.grad, sinks.grad)])
    assert got.tolist() == pytest.approx([5, math.log(4), 11, 1.03972, 0.25, -0.25, 0.5, 1.5, -1.25], abs=1e-5)


@pytest.mark.parametrize("queries", [1, 2, 7, 7.9])
@pytest.mark.parametrize("heads", [3, 17])
def test_any_budget_gives_the_same_bits_and_the_atomic_result(queries, heads):
    tensors = inputs(batch=3, heads=heads)
    budget = int(queries * slot_lists.least_bytes(-(-heads // 8), 32, Layout(128)))
    (dq, dkv), atomic = gradients(*tensors, scratch_bytes=budget), gradients(*tensors, deterministic=False)
    assert torch.equal(dq, atomic[0]) and torch.equal(dkv, gradients(*tensors)[1])
    torch.testing.assert_close(dkv, atomic[1])


def test_the_order_of_a_rows_indices_changes_no_bit():
    q, kv, indices = inputs()
    assert all(map(torch.equal, gradients(q, kv, indices), gradients(q, kv, indices.flip(-1))))


def test_a_list_too_long_to_sort_is_added_in_the_same_order():
    tensors = inputs(batch=1, q_len=200, kv_len=2)  # 1,600 slots for each key
    short_lists = gradients(*tensors, scratch_bytes=20 * slot_lists.least_bytes(1, 32, Layout(128)))
    assert all(map(torch.equal, gradients(*tensors), short_lists))


@pytest.mark.long
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_spilled_gradient_keeps_its_small_channels_and_its_nan(dtype):
    q, kv, indices = inputs(batch=1, q_len=1, heads=1, kv_len=1, topk=1, width=128, dtype=dtype)
    lowest = -100 if dtype == torch.bfloat16 else -14
    grad = (torch.logspace(lowest, 14, 128, base=2) * (-1) ** torch.arange(128)).to(dtype).view(q.shape)
    out, _ = sparse_mla(q, kv, indices * 0, scale=0)  # so dkv is the incoming gradient
    assert torch.equal(torch.autograd.grad(out, kv, grad, retain_graph=True)[0].flatten(), grad.flatten())
    assert torch.autograd.grad(out, kv, grad * math.nan)[0].isnan().all()


@pytest.mark.parametrize("batch", [1, 6])
def test_scratch_memory_stays_within_a_budget_that_counts_the_batch(batch):
    def peak(**options):
        tensors = inputs(batch, q_len=40, heads=1, topk=256, width=128)
        with _measured(torch.device("cpu")) as usage:
            gradients(*tensors, **options)
        return usage.peak

    assert 2**19 < peak(scratch_bytes=2**20) - peak(deterministic=False) <= 2**20


def test_chunks_are_sized_by_the_slots_in_use():
    def chunks(tiles_in_use, wave=1):
        starts = torch.arange(24, dtype=torch.int32) * tiles_in_use
        split = slot_lists.Chunks(starts, 64, 16, 2, Layout(128), 5 * slot_lists.least_bytes(2, 64, Layout(128)), wave)
        return [(first, queries) for first, queries, _ in split._split()]

    assert chunks(4) == [(0, 5), (5, 5), (10, 5), (15, 5), (20, 3)]
    assert chunks(1) == [(0, 20), (20, 3)]
    assert chunks(0) == chunks(0, wave=20) == [(0, 23)]
    assert chunks(1, wave=18) == [(0, 18), (18, 5)]
    assert chunks(1, wave=24) == chunks(1, wave=100) == chunks(1)


@pytest.mark.parametrize("size", ["batch", "q_len", "heads", "kv_len", "topk"])
def test_an_empty_axis_gives_zeros(size):
    q, kv, indices = inputs(**{size: 0})
    out, lse = sparse_mla(q, kv, indices)
    assert out.shape == q.shape and not out.any() and (lse == -math.inf).all()
    assert not any(x.any() for x in gradients(q, kv, indices))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": torch.zeros(9, 3, 32)}, r"expected q \[B,S,H,D\]"),
        ({"q": torch.zeros(2, 9, 3, 32).double()}, "q has dtype torch.float64"),
        ({"kv": torch.zeros(2, 20, 16)}, r"kv has shape \[2, 20, 16\], expected \[2, 20, 32\]"),
        ({"kv": torch.zeros(2, 20, 32).half()}, "kv has dtype torch.float16"),
        ({"kv": torch.zeros(2, 20, 32, device="meta")}, "kv is on meta"),
        ({"indices": torch.zeros(2, 9, 4).long()}, "indices has dtype torch.int64"),
        ({"indices": torch.zeros(2, 8, 4).int()}, "indices has shape"),
        ({"sinks": torch.zeros(4)}, "sinks has shape"),
        ({"topk_length": torch.zeros(9).int()}, "topk_length has shape"),
        ({"value_dim": 33}, "value_dim=33"),
        ({"q": torch.zeros(2, 9, 3, 640), "kv": torch.zeros(2, 20, 640)}, "1 to 576"),
        ({"scratch_bytes": 100}, "use at least 16768"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        sparse_mla(**dict(zip(("q", "kv", "indices"), inputs())) | change)


def test_bad_input_is_refused_under_python_O_before_tilelang_is_imported():
    script = (
        "import os, sys, torch; from kernvet.kernels.tilelang.sparse_mla import sparse_mla\n"
        "try: sparse_mla(torch.zeros(1, 2, 3, 8), torch.zeros(1, 2, 4), torch.zeros(1, 2, 2).int())\n"
        "except ValueError as error: print(error, 'tilelang' in sys.modules, flush=True); os._exit(0)"
    )
    printed = subprocess.run([sys.executable, "-O", "-c", script], capture_output=True, text=True).stdout
    assert printed == "kv has shape [1, 2, 4], expected [1, 2, 8] False\n"


@pytest.mark.slow
def test_the_gpus_tiles_are_right_on_the_cpu(monkeypatch):
    monkeypatch.setattr(module, "choose_tiles", lambda *a: sparse_programs.choose_tiles(*a[:3], "cuda"))
    assert check("tilelang_sparse_mla", cases=10, device="cpu", strict=True, isolate=False).verdict == "pass"


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [8, 24, 64, 128])
def test_the_backward_repeats_100_times(heads):
    tensors = inputs(2, 700, heads, 4096, 2051, 576, torch.bfloat16, "cuda")
    first = gradients(*tensors, value_dim=512)
    assert all(all(map(torch.equal, first, gradients(*tensors, value_dim=512))) for _ in range(100))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
def test_budgets_long_lists_and_a_cuda_graph_give_the_same_bits(dtype):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        q, kv, indices = inputs(1, 1500, 64, 300, 200, 512, dtype, "cuda")
        indices[..., :3] = 7
        whole, chunked = gradients(q, kv, indices), gradients(q, kv, indices, scratch_bytes=2**26)
    with torch.cuda.graph(graph, stream=stream):
        captured = gradients(q, kv, indices, scratch_bytes=2**27)
    graph.replay()
    assert all(map(torch.equal, whole * 2, chunked + captured))


@pytest.mark.gpu
def test_the_atomic_mode_is_caught_if_it_claims_to_be_deterministic():
    claimed = tilelang_sparse.declare("", atomic=True, deterministic=True)
    report = check(claimed, device="cuda", raises=False)
    assert {(failure.check, failure.output) for failure in report.failures} == {("determinism", "dkv")}


@pytest.mark.gpu
@pytest.mark.parametrize("case", GLM5_LENGTHS)
@pytest.mark.parametrize("name", ["tilelang_sparse_mla", "tilelang_sparse_mla_atomic", "tilelang_compressed_mla"])
def test_model_sizes(name, case):
    assert check(name, case=case, device="cuda", strict=True).verdict == "pass"

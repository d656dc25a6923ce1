"""`kernvet bench`. Kernels here sleep, so that only lower bounds on time are asserted."""

import json
from pathlib import Path

import pytest

SHAPE = "fp32 q_len=8 heads=2 head_dim=16"
TENSOR_BYTES = 8 * 2 * 16 * 4


@pytest.fixture
def timed(kernel_file):
    return kernel_file(
        """
        def backward(grad_out, outputs, q, k, v):
            return {"dq": q.clone(), "dk": k.clone(), "dv": v.clone()}

        def slow_backward(*tensors):
            time.sleep(0.02)
            scratch = torch.ones(2**18)
            return backward(*tensors)

        @kernel("attention", backward=backward)
        def lean(q, k, v):
            time.sleep(0.01)
            return q.clone()

        heavy = kernel("attention", backward=slow_backward)(lean)
        forward_only = kernel("attention", backward=False, sizes={"q_len": [8]})(lean)

        @kernel("attention")
        def raises(q, k, v):
            raise RuntimeError("no such tile")

        @kernel("attention", backward=backward, partition="contiguous")
        def uneven(q, k, v, *, group):
            time.sleep(0.02 * group.rank())
            return q.clone()
        """
    )


@pytest.fixture
def bench(kernvet):
    def run(*arguments):
        ran = kernvet("bench", *arguments, "--seconds", 0.01, "--json", "b.json")
        return ran, json.loads(Path("b.json").read_text())["benchmark"] if Path("b.json").exists() else []

    return run


def test_two_kernels_side_by_side(bench, timed):
    ran, rows = bench(f"{timed}:lean", f"{timed}:heavy", "--shape", SHAPE, "--shape", "q_len=4", "--html", "b.html")
    lean, heavy = rows[:2]
    totals = [x["forward_ms"] + x["backward_ms"] for x in rows]
    assert ran.status == 0 and lean["forward_ms"] >= 10 and heavy["backward_ms"] >= 20
    assert (lean["peak_bytes"], heavy["peak_bytes"]) == (8 * TENSOR_BYTES, 8 * TENSOR_BYTES + 2**20)
    assert lean["bytes_per_second"] == pytest.approx(11 * TENSOR_BYTES / totals[0] * 1e3)
    assert lean["backward_bytes_per_second"] == pytest.approx(7 * TENSOR_BYTES / lean["backward_ms"] * 1e3)
    overheads = [totals[1] / totals[0] - 1, totals[3] / totals[2] - 1]
    assert [x["overhead"] for x in rows] == [None, pytest.approx(overheads[0]), None, pytest.approx(overheads[1])]
    assert (
        f"Both: mean {sum(overheads) / 2:+.1%}, highest {max(overheads):+.1%}, lowest {min(overheads):+.1%}" in ran.text
    )
    assert "heavy" in Path("b.html").read_text()


def test_a_context_parallel_kernel_takes_as_long_as_its_slowest_rank(bench, timed):
    ran, (row,) = bench(f"{timed}:uneven", "--shape", SHAPE, "--ranks", 2)
    assert ran.status == 0 and row["forward_ms"] >= 20
    assert row["peak_bytes"] == 4 * TENSOR_BYTES + 4 + 4  # seqlens, and shared_tokens


def test_by_default_a_cpu_gets_cases_that_suit_it(bench):
    ran, rows = bench("torch_sparse_mla")
    assert ran.status == 0 and rows and all(x["case"].startswith("small-") and x["backward_ms"] for x in rows)


def test_what_is_not_measured_says_why(bench, timed):
    ran, (fits, outside) = bench(f"{timed}:forward_only", "--shape", SHAPE, "--shape", "q_len=9")
    assert ran.status == 0 and fits["backward_ms"] is None and outside["note"] == "its sizes exclude q_len=9"
    ran, _ = bench(f"{timed}:raises", "--shape", SHAPE)
    assert ran.status == 1 and "no such tile" in ran.text
    ran, (row,) = bench("torch_sparse_mla", "--case", "glm5-1m")
    assert ran.status == 2 and row["note"].startswith("too large")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sdpa_math", "--case", "gqa-2k"], "Known: gqa-1k"),
        (["sdpa_math", "--shape", "qlength=4"], "Did you mean 'q_len'?"),
        (["sdpa_math", "--shape", "heads=3 kv_heads=2"], "heads (3) must be a multiple of kv_heads (2)"),
        (["sdpa_math", "torch_sparse_mla"], "only kernels for one op"),
        (["sdpa_cudnn"], "it runs on cuda"),
    ],
)
def test_bad_usage(bench, arguments, message):
    ran, _ = bench(*arguments)
    assert ran.status == 2 and message in ran.text


def test_the_backwards_rate_counts_what_the_forward_saved(bench, kernel_file):
    name = kernel_file("saves = kernel('attention')(lambda q, k, v: (q + k + v).exp())")
    _, (row,) = bench(name, "--shape", SHAPE)
    assert row["backward_bytes_per_second"] == pytest.approx(8 * TENSOR_BYTES / row["backward_ms"] * 1e3)


@pytest.mark.gpu
def test_on_a_gpu(bench):
    ran, (flash, math) = bench("sdpa_flash_cuda", "sdpa_math", "--case", "gqa-1k", "--device", "cuda")
    assert ran.status == 0 and flash["backward_ms"] > 0 and math["peak_bytes"] > flash["peak_bytes"]


def test_a_forked_worker_can_use_several_threads(cli, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "2")  # with one, the fork server could start none
    shape = "bf16 tokens=256 hidden=1024"
    result = cli("bench", "fused_swiglu", "--device", "cpu", "--threads", 2, "--shape", shape, "--timeout", 10)
    assert result.returncode == 0 and "on 2 CPU threads" in result.stdout, result.stdout

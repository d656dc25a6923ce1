"""A device that others have filled is not the kernel's fault. The CPU stands in for one, by reporting its memory."""

import os
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from kernvet.verify import check, kernel
from kernvet.verify.errors import TorchError
from kernvet.verify.worker.torch_errors import recognise

GIB = 2**30
SMALL = {"dtypes": ["float32"], "devices": ["cpu"], "sizes": {"tokens": range(1, 70), "hidden": range(1, 70)}}


def run_out(own_gib):
    torch.cpu.mem_get_info, torch.cpu.memory_reserved = lambda _: (0, 80 * GIB), lambda _: own_gib * GIB
    raise RuntimeError("CUDA error: out of memory")


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def is_alive(pid):
    return Path("/proc", pid).exists()


def test_a_run_goes_on_with_as_many_jobs_as_fit(tmp_path):
    @kernel("swiglu", **SMALL)
    def one_fits(x):
        (tmp_path / f"{os.getpid()}.pid").touch()
        if sum(is_alive(file.stem) for file in tmp_path.glob("*.pid")) > 1:
            run_out(own_gib=1)
        return swiglu(x)

    crowded, alone = (check(one_fits, jobs=jobs, cases=5) for jobs in (4, 1))
    assert (crowded.verdict, crowded.cases, crowded.checks) == ("pass", alone.cases, alone.checks)
    assert "Memory ran out, so the run went on with new workers and 1 job." in crowded.notes
    assert not any("Memory" in note for note in alone.notes)


def test_one_job_gives_back_what_its_workers_have_gathered():
    calls = []

    @kernel("swiglu", **SMALL)
    def gathers(x):
        calls.append(None)
        return run_out(own_gib=1) if len(calls) > 40 else swiglu(x)

    report = check(gathers, jobs=1, cases=5)
    assert report.verdict == "pass" and any("Memory ran out" in note for note in report.notes)


def test_a_device_that_stays_full_skips_the_kernel_and_is_an_error():
    @kernel("attention", partition="contiguous", devices=["cpu"], backward=False)
    def crowded_out(q, k, v, *, group):
        if group.rank() == 0:
            raise RuntimeError("NCCL Error 1: unhandled cuda error")
        run_out(own_gib=1)

    report = check(crowded_out, ranks=2, jobs=1, raises=False)
    assert report.verdict == "skipped" and report.unchecked and not report.failures
    assert report.skipped.startswith("the GPU is full") and "79 of its 80 GiB" in report.skipped


def test_a_kernel_that_fills_the_device_itself_fails():
    @kernel("swiglu", **SMALL)
    def greedy(x):
        run_out(own_gib=70)

    (failure,) = check(greedy, jobs=1, exitfirst=True, raises=False).failures
    assert "out of memory" in failure.symptom


@pytest.mark.parametrize(
    "text",
    [
        "CUDA error: out of memory",
        "Triton Error [CUDA]: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "NCCL Error 1: unhandled cuda error\nLast error:\nCuda failure 2 'out of memory'",
        "failed with error: CUDA_ERROR_OUT_OF_MEMORY",
    ],
)
def test_each_librarys_words_for_it_are_known(text):
    assert recognise(RuntimeError(text)) is TorchError.OUT_OF_MEMORY


def test_too_much_shared_memory_is_another_matter():
    assert recognise(RuntimeError("out of resource: shared memory, Required: 262144")) is None

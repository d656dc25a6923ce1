"""A slow compiler is not a hung kernel, and a hung kernel is found among the threads round it."""

import contextlib
import ctypes
import importlib
import queue
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kernvet.verify import check, kernel
from kernvet.verify.errors import CallFailed
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target
from kernvet.verify.stacks import places_in_dump
from kernvet.verify.worker.call import Setup, run_once
from kernvet.verify.worker.compilers.watch import Watch


def compile_for(seconds):
    Watch.active.compile("rows", lambda: time.sleep(seconds))


def second_call(body, on_compiling=bool, **limits):
    """Runs `body` in a call at a size that the worker has seen, which has only `timeout`."""
    calls = []

    @kernel("swiglu", devices=["cpu"], backward=False)
    def twice(x):
        calls.append(calls and body())
        return x.chunk(2, -1)[0].clone()

    declaration = Target.of(twice).declaration
    case = declaration.op.family.directed(declaration.space(), "cpu")[0]
    with Executor(Target.of(twice), "cpu", Settings(**limits)) as executor:
        executor.on_compiling = on_compiling
        return [executor.ask(run_once, case, {"setup": Setup()}) for _ in range(2)]


def hang_of(body, **limits):
    with pytest.raises(CallFailed) as caught:
        second_call(body, **limits)
    return caught.value


def test_a_compilers_time_does_not_count_towards_the_timeout():
    assert len(second_call(lambda: compile_for(1.5), timeout=1, compile_timeout=600)) == 2


def test_a_hang_after_a_compile_does_not_get_the_compile_timeout():
    failure = hang_of(lambda: (compile_for(0.1), time.sleep(1000)), timeout=0.3, compile_timeout=600)
    assert "the kernel hung" in failure.detail and "600" not in failure.detail


def test_a_kernel_that_compiles_again_and_again_still_ends():
    failure = hang_of(lambda: [compile_for(0.3) for _ in range(10**6)], timeout=1, compile_timeout=3)
    assert failure.kind == "hang" and " 3 s" in failure.detail


def test_a_compile_that_outlasts_its_limit_is_named_and_not_shrunk(tmp_path):
    @kernel("attention", partition="contiguous", devices=["cpu"], backward=False)
    def slow(q, k, v, *, group):
        if group.rank() == 1:
            with open(tmp_path / "calls", "a") as file:
                file.write("x")
            compile_for(1000)
        torch.distributed.barrier(group)

    (failure,) = check(slow, ranks=2, jobs=1, exitfirst=True, timeout=1, compile_timeout=3, raises=False).failures
    assert failure.symptom == "on rank 1, the kernel was still compiling after 3 s; --compile-timeout allows more"
    assert not failure.needs and (tmp_path / "calls").read_text() == "x"


def hangs():
    time.sleep(1000)


def crashes():
    ctypes.string_at(0)


def listens():
    threading.Event().wait()


@pytest.mark.parametrize("end", [hangs, crashes])
def test_the_place_is_in_the_kernels_thread_and_idle_pools_are_left_out(end):
    def body():
        threading.Thread(target=queue.Queue().get).start()
        threading.Thread(target=listens).start()
        end()

    failure = hang_of(body, timeout=1, compile_timeout=600)
    assert [place.frame.function for place in failure.places] == [end.__name__]
    assert "in listens" in failure.stack and "queue.py" not in failure.stack


def test_a_crash_in_another_thread_is_placed_there():
    failure = hang_of(lambda: ThreadPoolExecutor().submit(crashes).result())
    assert failure.kind == "crash" and [place.frame.function for place in failure.places] == ["crashes"]


@pytest.mark.parametrize("in_turn", [True, False])
def test_workers_wait_for_each_other_only_where_they_share_the_result(tmp_path, in_turn):
    both = threading.Barrier(2, timeout=0.5 if in_turn else 600)

    def worker(_):
        with contextlib.suppress(threading.BrokenBarrierError):
            return Watch(locks=str(tmp_path)).compile("rows", both.wait, in_turn=in_turn)

    assert set(ThreadPoolExecutor(2).map(worker, range(2))) == ({None} if in_turn else {0, 1})


def test_a_checkout_of_a_library_is_not_the_users_code(monkeypatch):
    monkeypatch.setattr(torch, "__path__", ["/src/pytorch/torch"])
    dump = '  File "/src/pytorch/torch/_ops.py", line 7 in __call__\n  File "/src/pytorch/torchy.py", line 3 in mine'
    assert [place.frame.function for place in places_in_dump(dump)] == ["mine"]


def test_a_hang_has_its_stack_after_triton_has_compiled(tmp_path, monkeypatch):
    triton = pytest.importorskip("triton")
    (tmp_path / "empty_kernel.py").write_text("import triton\n\n\n@triton.jit\ndef empty(x):\n    pass\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))  # LLVM must run, as it then installs its signal handlers

    def compile_it():
        source = triton.compiler.ASTSource(importlib.import_module("empty_kernel").empty, {"x": "*fp32"})
        triton.compile(source, target=triton.backends.compiler.GPUTarget("cuda", 90, 32))

    failure = hang_of(lambda: (Watch.active.compile("empty", compile_it), hangs()), timeout=1, compile_timeout=600)
    assert [place.frame.function for place in failure.places] == ["hangs"]


def test_progress_is_told_throughout_a_long_compile():
    heard = []
    second_call(lambda: compile_for(1), heard.append)
    assert sum(event.seconds is None for event in heard) > 1

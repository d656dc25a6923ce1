"""`--jobs`: the same run for any number of workers, and failures that cost little."""

import contextlib
import json
import os
import queue
import signal
import threading
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from kernvet.fixtures import Space
from kernvet.verify import UsageError, check, kernel
from kernvet.verify.engine.jobs import Jobs, Task, job_count
from kernvet.verify.errors import CallFailed
from kernvet.verify.ops.catalogue import OPS
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target

SMALL = {"dtypes": ["float32"], "devices": ["cpu"], "sizes": {"tokens": range(1, 70), "hidden": range(1, 70)}}
SWIGLU = OPS["swiglu"].family


def swiglu(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def note(file, text):
    with open(file, "a") as log:
        log.write(f"{text}\n")


def without_times(data):
    if isinstance(data, dict):
        return {name: without_times(x) for name, x in data.items() if name != "seconds"}
    return [*map(without_times, data)] if isinstance(data, list) else data


def right(x):
    return swiglu(x)


def wrong_past_a_tile(x):
    return swiglu(x) * (1.1 if x.shape[0] > 64 else 1)


def rounds_its_gate(x):
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate).to(x.dtype) * up).to(x.dtype)


def crashes_on_one_size(x):
    if x.shape[0] == 65:
        os._exit(3)
    return swiglu(x)


@pytest.mark.parametrize(
    ("function", "verdict"), [(rounds_its_gate, None), (wrong_past_a_tile, "fail"), (crashes_on_one_size, "fail")]
)
def test_the_report_and_the_saved_failures_are_the_same_for_any_number_of_jobs(function, verdict, tmp_path):
    def logged(x):
        note(tmp_path / "pids", os.getpid())
        return function(x)

    declared, runs = kernel("swiglu", **SMALL | {"dtypes": ["bfloat16" if verdict is None else "float32"]})(logged), []
    for jobs in (1, 3):
        report = check(declared, jobs=jobs, raises=False)
        saved = {path.name: json.loads(path.read_text()) for path in Path(".kernvet").glob("*")}
        runs.append((without_times(report.to_json()), saved, len(set((tmp_path / "pids").read_text().split()))))
        for path in (tmp_path / "pids", *Path(".kernvet").glob("*")):
            path.unlink()
    assert runs[0][:2] == runs[1][:2] and report.verdict == (verdict or report.verdict) and report.cases > 100
    assert verdict or (runs[0][2], runs[1][2]) == (1, 3)
    assert report.failed_cases < 30 and threading.active_count() <= 2


def spans_of(tasks, count=3):
    """Runs tasks that only wait, and returns each one's thread, start and end."""
    executor = Executor(Target("mine", kernel("swiglu")(right), None), "cpu", Settings())
    executor.has_workers = lambda case: True

    def run(task):
        start = time.monotonic()
        with executor.waiting():
            time.sleep(0.02)
        return threading.get_ident(), start, time.monotonic()

    with Jobs(executor, count, run, lambda *_: False) as jobs:
        jobs.tasks.extend(tasks)
        return [jobs.take() for _ in tasks]


def test_cases_of_one_variant_go_to_one_worker():
    spans = spans_of([Task(SWIGLU.make("float32", {}), False, [], variant=n % 3) for n in range(9)])
    assert [len({thread for thread, _, _ in spans[n::3]}) for n in range(3)] == [1, 1, 1]
    assert len({thread for thread, _, _ in spans}) > 1


def test_a_large_case_has_the_device_to_itself():
    small, large = (SWIGLU.make("float32", {"tokens": n, "hidden": n}) for n in (8, 8192))
    spans = spans_of([Task(large if n == 4 else small, False, [], variant=n) for n in range(9)])
    _, start, end = spans.pop(4)
    assert all(after <= start or before >= end for _, before, after in spans)


def test_small_cases_go_on_while_a_failure_is_shrunk_and_a_large_one_waits():
    executor = Executor(Target("mine", kernel("swiglu")(right), None), "cpu", Settings())
    executor.has_workers, done = lambda case: True, threading.Event()
    first, large, last = (SWIGLU.make("float32", {"tokens": n, "hidden": n}) for n in (8, 8192, 9))
    with Jobs(executor, 2, lambda task: done.set() or task.case, lambda *_: False) as jobs:
        jobs.tasks.extend(Task(first, False, []) for _ in range(2))
        jobs.take(), jobs.take(), done.clear()
        jobs.tasks.extend(Task(case, False, []) for case in (large, last))
        jobs._turn.notify_all()
        with executor.waiting():
            done.wait(60)
        assert [task.result for task in jobs.tasks] == [None, last]


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("shrinking", [False, True])
def test_ctrl_c_while_a_job_has_the_turn_leaves_it_to_that_job(shrinking, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    executor = Executor(Target("mine", kernel("swiglu")(right), None), "cpu", Settings())
    executor.has_workers, started, waits = lambda case: True, threading.Event(), []

    def run(task):
        if task.thorough:
            started.set()
            time.sleep(0.8)  # the main thread comes to wait for the turn
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.2)
            with executor.waiting():
                waits.append(task)
        return task.case

    case = SWIGLU.make("float32", {})
    with pytest.raises(KeyboardInterrupt), Jobs(executor, 2, run, lambda *_: False) as jobs:
        jobs.tasks.extend(Task(case, False, []) for _ in range(2))
        jobs.take(), jobs.take()
        jobs.tasks.append(Task(case, True, []))
        if shrinking:
            jobs._turn.notify_all()
            with executor.waiting():
                started.wait(60)
        jobs.take()
    assert len(waits) == 1


def process_id(worker, case):
    return os.getpid()


def crash(worker, case):
    os._exit(3)


def test_an_idle_jobs_workers_replace_crashed_ones_but_never_stand_for_new_ones():
    case, lent, over = SWIGLU.make("float32", {}), queue.Queue(), threading.Event()

    def job():
        pid = executor.ask(process_id, case, {})
        with executor.lending():
            lent.put(pid)
            over.wait()

    with Executor(Target("mine", kernel("swiglu")(right), None), "cpu", Settings()) as executor:
        threading.Thread(target=job, daemon=True).start()
        pid = lent.get(timeout=120)
        assert executor.ask(process_id, case, {}) != pid
        with pytest.raises(CallFailed):
            executor.ask(crash, case, {})
        assert executor.ask(process_id, case, {}) == pid
        over.set()


def test_waiting_for_the_turn_does_not_count_as_the_kernels_time():
    case = SWIGLU.make("float32", {})
    with Executor(Target("mine", kernel("swiglu")(right), None), "cpu", Settings()) as executor:
        assert executor.has_workers(case)
        executor.waiting = lambda: contextlib.nullcontext(time.sleep(1))
        executor.ask(process_id, case, {})
    assert 0 < executor.slowest < 1


def test_jobs_take_only_this_processs_share_of_the_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    monkeypatch.setattr("kernvet.verify.engine.jobs.memory_free", lambda device: 2**40)
    executor = Executor(Target("mine", kernel("swiglu")(right), None), "cpu", Settings())
    for workers, ranks, jobs in ((1, 1, 16), (4, 1, 4), (16, 1, 1), (1, 8, 2)):
        monkeypatch.setenv("PYTEST_XDIST_WORKER_COUNT", str(workers))
        assert job_count(executor, Space(ranks=[ranks])) == jobs
    monkeypatch.setattr("kernvet.verify.engine.jobs.memory_free", lambda device: 2**33)
    assert job_count(executor, Space()) == 3
    with pytest.raises(UsageError, match="jobs=0 must be"):
        check(kernel("swiglu")(right), jobs=0)


def test_an_exception_on_sound_ranks_costs_new_processes_only_once(tmp_path):
    @kernel("swiglu", partition="contiguous", backward=False, **SMALL)
    def picky(x, *, group):
        note(tmp_path / "pids", os.getpid())
        dist.all_reduce(torch.ones(1), group=group)
        if x.shape[1] > 40 and dist.get_rank(group) == 1:
            raise ValueError("too wide")
        return swiglu(x)

    report = check(picky, ranks=2, cases=10, jobs=1, raises=False)
    assert report.failed_cases > 10 and report.failures[0].case.hidden == 21
    assert len(set((tmp_path / "pids").read_text().split())) <= 6  # with a subgroup, and once more to reproduce it


def test_check_takes_case_objects():
    declared, case = kernel("swiglu", **SMALL)(wrong_past_a_tile), SWIGLU.make("float32", {"tokens": 64, "hidden": 8})
    assert check(declared, case=case).cases == 1
    assert check(declared, case=[case, case.replace(tokens=66)], raises=False).failed_cases == 1
    with pytest.raises(UsageError, match="is one of attention, but the kernel is for swiglu"):
        check(declared, case=OPS["attention"].family.make("float32", {}))

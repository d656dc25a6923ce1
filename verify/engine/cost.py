"""What a case would cost, told from its sizes alone, so that one that is too large can be refused at once."""

import functools
import time

import torch

from ...fixtures import Case
from ..spec.op import Op
from ..worker.device import memory_free

LONGEST_SECONDS = 20 * 60
# Bytes for each element of a result: the float64 value and sigma, and the working copies of the one being judged.
_REFERENCE, _JUDGING = 16, 32
_COPIES = 3  # of each tensor in a process: as built, as placed, as sent
# A verified and timed case takes about as long as float64 matrix products of this many times its work.
_VERIFYING, _TIMING = 150, 60


def memory_needed(op: Op, case: Case, device: str, judged: bool) -> dict[str, int]:
    """The bytes that a case needs on each device, without the kernel's own scratch memory."""
    inputs, results = op.elements(case)
    tensors = (sum(inputs) + sum(results)) * case.torch_dtype.itemsize
    processes = case.ranks + 1 if judged else case.ranks  # each draws the whole inputs, in float32
    on_device, on_host = _COPIES * tensors, 4 * sum(inputs) * processes
    if judged:
        on_device += _REFERENCE * sum(results) + _JUDGING * max(results)
        on_host += _COPIES * tensors
    return {"cpu": on_host + on_device} if device == "cpu" else {"cpu": on_host, device: on_device}


@functools.cache
def _multiply_adds_per_second() -> float:
    """Measures the speed of one thread, which is what judges and what runs a kernel."""
    threads, x, seconds = torch.get_num_threads(), torch.ones(256, 256, dtype=torch.float64), []
    torch.set_num_threads(1)
    for _ in range(5):
        start = time.perf_counter()
        x @ x
        seconds.append(time.perf_counter() - start)
    torch.set_num_threads(threads)
    return len(x) ** 3 / min(seconds)


def cpu_seconds(op: Op, case: Case, judged: bool) -> float:
    return op.family.work(case) * (_VERIFYING if judged else _TIMING) / _multiply_adds_per_second()


def too_large(op: Op, case: Case, device: str, judged: bool = True) -> str | None:
    """Why the case should not be started on this machine."""
    needed = memory_needed(op, case, device, judged)
    for where, count in needed.items():
        if count > (free := memory_free(where)):
            kind = "memory" if where == "cpu" else "GPU memory"
            return f"too large: it needs about {_gib(count)} of {kind}, and {_gib(free)} is free"
    if device == "cpu" and (seconds := cpu_seconds(op, case, judged)) > LONGEST_SECONDS:
        duration = f"{seconds / 3600:,.1f} hours" if seconds > 5400 else f"{seconds / 60:.0f} minutes"
        return f"too large: it would take about {duration} on this CPU, and {_gib(needed['cpu'])} of memory"
    return None


def _gib(count: int) -> str:
    return f"{count / 2**30:,.1f} GiB"

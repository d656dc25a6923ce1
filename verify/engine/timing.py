"""Timing a kernel, in its worker."""

import contextlib
import copy
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...fixtures import Case
from ..accelerator import synchronize
from ..checks.memory import scratch
from ..checks.runner import Runner
from ..numerics.compare import same_bits
from ..spec.slot import GRAD_OUT, Tensors
from ..worker.call import Call, Setup
from ..worker.state import Worker

ROUNDS = 3  # in which the kernels take turns, so that a drift in the machine's speed hits all alike
_FEWEST, _MOST = 2, 200  # calls in a round
_WARM_UP = 2
_FLUSH_BYTES = 2**28  # more than a GPU's L2 cache
# Flushes keep the GPU busy until the host has launched the whole pass, as earlier layers do in training.
_FLUSHES_PER_MS = 12  # on an H100
_LEAST_HEAD_START_MS, _MOST_HEAD_START_MS = 2.0, 20.0
_LARGEST_COPY = 2**29
_COPIES = 9


@dataclass(frozen=True)
class Timing:
    """Medians of the slowest rank. Bytes are those of the rank that has most."""

    forward_ms: float
    backward_ms: float | None
    peak_bytes: int  # inputs, results and scratch
    moved_bytes: int  # the inputs and results of each pass
    copy_rate: float  # bytes read and written per second by a copy that moves as many
    calls: int
    varying: Sequence[str]  # results whose bits differed between calls
    backward_bytes: int  # its inputs and results, and what the forward saved for it
    launch_ms: float  # the host's time in both passes

    @property
    def total_ms(self) -> float:
        return self.forward_ms + (self.backward_ms or 0.0)

    @property
    def rate(self) -> float:
        return self.moved_bytes / self.total_ms * 1e3

    @property
    def backward_rate(self) -> float | None:
        return self.backward_ms and self.backward_bytes / self.backward_ms * 1e3


@dataclass(frozen=True)
class _WarmedUp:
    ms: float
    launch_ms: float
    peak_bytes: int
    moved_bytes: int
    backward_bytes: int
    copy_rate: float
    varying: Sequence[str]


@dataclass
class _Laps:
    """Stands in for `Worker.calling`, so that only the kernel's own call is timed."""

    worker: Worker
    head_start_ms: float
    ms: list[float] = field(default_factory=list)
    launch_ms: float = 0.0

    @contextlib.contextmanager
    def __call__(self, *_: object) -> Iterator[None]:
        if group := self.worker.distributed.get("group"):
            dist.barrier(group)
        with self.worker.calling(), _stopwatch(self.worker.device, self.ms, self.head_start_ms):
            began = time.perf_counter()
            yield
            self.launch_ms += (time.perf_counter() - began) * 1e3


@contextlib.contextmanager
def _stopwatch(device: torch.device, laps: list[float], head_start_ms: float = 0) -> Iterator[None]:
    if device.type != "cuda":
        synchronize(device)
        began = time.perf_counter()
        yield
        synchronize(device)
        laps.append((time.perf_counter() - began) * 1e3)
        return
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    flushed = torch.empty(_FLUSH_BYTES, dtype=torch.uint8, device=device)
    for _ in range(int(_FLUSHES_PER_MS * max(_LEAST_HEAD_START_MS, head_start_ms))):
        flushed.zero_()
    del flushed
    start.record()
    yield
    end.record()
    end.synchronize()
    laps.append(start.elapsed_time(end))


def _timed_calls(
    worker: Worker, case: Case, calls: int, threads: int, head_start_ms: float = 0
) -> tuple[list[list[float]], list[str], Tensors]:
    """The milliseconds of each call's passes and then of its launch, the results that varied, and the last results."""
    torch.set_num_threads(threads)
    timed, laps, first, varying = copy.copy(worker), [], None, set()
    call = Call(timed, case, Setup())
    for _ in range(calls):
        timed.calling = passes = _Laps(worker, head_start_ms)  # type: ignore[method-assign, assignment]
        call.outputs, call.gradients, call.returned = {}, {}, None
        with worker.context():
            results = call.forward().backward().results(copy=first is None)
        first = first or results
        varying |= {name for name, x in results.items() if not same_bits(x, first[name])}
        laps.append([*passes.ms, passes.launch_ms])
    return laps, sorted(varying), call.outputs | call.gradients


def time_calls(
    worker: Worker, case: Case, calls: int, threads: int, head_start_ms: float
) -> tuple[list[list[float]], list[str]]:
    return _timed_calls(worker, case, calls, threads, head_start_ms)[:2]


def warm_up(worker: Worker, case: Case, threads: int) -> _WarmedUp:
    """Makes the first calls, which compile, tune and fill caches, and measures everything but the time."""
    laps, varying, results = _timed_calls(worker, case, _WARM_UP, threads)
    sizes = {name: x.nbytes for name, x in (worker.inputs(case) | results).items()}
    gradients = sum(sizes[name] for name in results if name in worker.declaration.op.gradients)
    outputs = sum(sizes[name] for name in results) - gradients
    incoming = sizes.get(GRAD_OUT, 0) if gradients else 0
    inputs = sum(sizes[name] for name in sizes if name not in (*results, GRAD_OUT))
    del results
    extra = scratch(worker, case)
    peak = inputs + incoming + outputs + max(extra["forward"], gradients + extra["backward"], 0)
    moved = inputs + outputs + (inputs + incoming + gradients if gradients else 0)
    backward = inputs + incoming + gradients + _saved_bytes(worker, case) if gradients else 0
    *passes, launch = laps[-1]
    return _WarmedUp(sum(passes), launch, peak, moved, backward, _copy_rate(worker.device, moved), varying)


def _saved_bytes(worker: Worker, case: Case) -> int:
    """What autograd keeps for the backward, besides the inputs."""
    call, saved = Call(worker, case, Setup()), {}

    def note(x: Tensor) -> Tensor:
        with contextlib.suppress(RuntimeError):  # it has no memory of its own
            saved[x.untyped_storage().data_ptr()] = x.nbytes
        return x.detach()

    with worker.context(), torch.autograd.graph.saved_tensors_hooks(note, lambda x: x):
        call.forward()
    inputs = {x.untyped_storage().data_ptr() for x in call.tensors.values()}
    return sum(nbytes for address, nbytes in saved.items() if address not in inputs)


def _copy_rate(device: torch.device, moved: int) -> float:
    source = torch.ones(max(1, min(moved // 2, _LARGEST_COPY)), dtype=torch.uint8, device=device)
    target, laps = torch.empty_like(source), list[float]()
    for _ in range(_COPIES):
        with _stopwatch(device, laps):
            target.copy_(source)
    return 2 * source.nbytes / statistics.median(laps) * 1e3


class Timer:
    """Gathers one kernel's times on one case, a round at a time. Its methods raise what `Runner.ask` raises."""

    def __init__(self, runner: Runner, case: Case, seconds: float, threads: int = 1) -> None:
        self.runner, self.case, self.threads = runner.under(timing=True), case, threads
        self.ranks = self._ask(warm_up)
        launch_ms = max(facts.launch_ms for facts in self.ranks)
        self.head_start_ms = min(2 * launch_ms, _MOST_HEAD_START_MS) if "cuda" in runner.executor.device else 0
        slowest = max(facts.ms for facts in self.ranks) + 2 * self.head_start_ms
        self.calls = max(_FEWEST, min(_MOST, int(seconds * 1e3 / ROUNDS / slowest)))
        self.laps: list[list[float]] = []
        self.varying = {name for facts in self.ranks for name in facts.varying}

    def _ask(self, procedure: Callable[..., Any], **arguments: Any) -> list[Any]:
        return self.runner.ask(procedure, self.case, may_compile=True, threads=self.threads, **arguments)

    def round(self) -> None:
        by_rank = self._ask(time_calls, calls=self.calls, head_start_ms=self.head_start_ms)
        for call in zip(*(laps for laps, _ in by_rank)):
            self.laps.append([max(one_pass) for one_pass in zip(*call)])
        self.varying.update(name for _, names in by_rank for name in names)

    def result(self) -> Timing:
        forward, *backward, launch = (statistics.median(one_pass) for one_pass in zip(*self.laps))
        busiest = max(self.ranks, key=lambda facts: facts.moved_bytes)
        return Timing(
            forward_ms=forward,
            backward_ms=backward[0] if backward else None,
            peak_bytes=max(facts.peak_bytes for facts in self.ranks),
            moved_bytes=busiest.moved_bytes,
            copy_rate=busiest.copy_rate,
            calls=len(self.laps),
            varying=sorted(self.varying),
            backward_bytes=busiest.backward_bytes,
            launch_ms=launch,
        )


def spread(overheads: Sequence[float]) -> dict[str, float]:
    return {"mean": statistics.fmean(overheads), "highest": max(overheads), "lowest": min(overheads)}


def spread_in_words(overheads: Sequence[float]) -> str:
    return ", ".join(f"{word} {value:+.1%}" for word, value in spread(overheads).items())

"""The path that a call takes: the lines of the kernel's Python that run, and the device kernels that they launch."""

import contextlib
import functools
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any

import torch
from torch.autograd import set_multithreading_enabled

from ... import fixtures, refs
from ...fixtures import Case
from ...fixtures.search.constants import constants_by_line
from ..stacks import is_standard
from .call import Call, Setup
from .state import Worker

_TORCH = os.path.dirname(torch.__file__)
_NOT_THE_KERNELS = (
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    *(os.path.dirname(str(package.__file__)) + os.sep for package in (fixtures, refs)),
    *(os.path.join(_TORCH, start) for start in ("_", "utils", "fx")),  # its dispatcher and its compiler
)


Path = dict[str, set[int]]  # each step, a `file:line` or the name of a device kernel, with the numbers that it mentions


def quiet_profile(**options: Any) -> torch.autograd.profiler.profile:
    """Returns a profiler that does not announce each start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    return torch.autograd.profiler.profile(**options)


def record_path(worker: Worker, case: Case, setup: Setup) -> Path:
    """The procedure that runs the forward and the backward once more, only to see where they go."""
    call = Call(worker, case, setup)
    path: Path = {}
    # A GPU's backward would run in a thread of its own, which is not traced.
    with worker.context(), set_multithreading_enabled(False), _launches(worker.device, path), _lines(path):
        call.forward().backward()
    return path


@contextlib.contextmanager
def _launches(device: torch.device, path: Path) -> Iterator[None]:
    """Adds the names of the kernels that ran on a GPU. On the CPU those of torch's operators stand for them."""
    on_gpu = device.type == "cuda"
    with quiet_profile(use_kineto=True, use_cpu=not on_gpu, use_device="cuda" if on_gpu else None) as profile:
        yield
    events = profile.kineto_results.events()
    path |= {event.name(): set() for event in events if event.device_type().name == ("CUDA" if on_gpu else "CPU")}


@contextlib.contextmanager
def _lines(path: Path) -> Iterator[None]:
    """Adds the lines that ran, with their numbers. A debugger's own tracer is put back afterwards."""
    lines: dict[tuple[str, CodeType], set[int]] = defaultdict(set)  # equal code may stand in two files
    namespaces: dict[str, dict[str, Any]] = {}

    def on_line(frame: FrameType, event: str, _: Any) -> Any:
        lines[frame.f_code.co_filename, frame.f_code].add(frame.f_lineno)
        return on_line

    def on_call(frame: FrameType, event: str, _: Any) -> Any:
        if not _is_the_kernels(frame.f_code.co_filename):
            return None
        namespaces[frame.f_code.co_filename] = frame.f_globals
        return on_line

    before = sys.gettrace()
    sys.settrace(on_call)
    try:
        yield
    finally:
        sys.settrace(before)
    for (file, code), reached in lines.items():
        numbers = {} if file.startswith(_TORCH + os.sep) else constants_by_line(code, namespaces[file])
        for line in reached:
            path.setdefault(f"{file}:{line}", set()).update(numbers.get(line, ()))


@functools.cache
def _is_the_kernels(file: str) -> bool:
    return not file.startswith(_NOT_THE_KERNELS) and not is_standard(file)

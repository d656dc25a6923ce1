"""What this machine has room for."""

import contextlib
import errno
import os
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import torch

from ..accelerator import module_of
from ..errors import DeviceFull, TorchError, UsageError
from .torch_errors import recognise

_OUT_OF_MEMORY = "too large: kernvet itself ran out of memory, which says nothing about the kernel"
_MOST_CACHED = 2**30
_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_RLIMITS = {resource.RLIMIT_AS: "VmSize", resource.RLIMIT_DATA: "VmData"}  # each with the figure that it bounds
# By the controller named in /proc/self/cgroup (none in v2): the limit's file, the usage's, and memory.stat's prefix.
_CGROUP_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}


def release_gpu_memory() -> None:
    """Hands back what the allocator keeps for later: the judge and the ranks share the GPU."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _MOST_CACHED:
        torch.cuda.empty_cache()


def memory_free(device: str) -> int:
    """The bytes that this process could still allocate on the device, within its rlimits and its cgroups' limits."""
    if hasattr(module := module_of(device), "mem_get_info"):  # one without it is taken to share the host's
        return int(module.mem_get_info(device)[0] + module.memory_reserved(device))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    available = _figures(_PROC / "meminfo").get("MemAvailable", physical)
    return max(0, min(physical, available, *_left_by_rlimits(), *_left_by_cgroups()))


def why_full(device: torch.device) -> str | None:
    """Says so if most of the device's memory is held outside this process's allocator, as by other workers."""
    if not hasattr(module := module_of(device), "mem_get_info"):
        return None
    try:
        free, total = module.mem_get_info(device)
    except RuntimeError:  # the context is lost
        return None
    if (others := total - free - module.memory_reserved(device)) <= total / 2:
        return None
    return (
        f"the GPU is full: a call ran out of memory while {others / 2**30:.0f} of its {total / 2**30:.0f} GiB were "
        "held outside that worker's tensors, by other ranks or other programs"
    )


def _left_by_rlimits() -> Iterator[int]:
    used = _figures(_PROC / "self/status")
    for kind, figure in _RLIMITS.items():
        if (limit := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            yield limit - used.get(figure, 0)


def _left_by_cgroups() -> Iterator[int]:
    """Yields what is left in this process's cgroup and in each above it. Cached files count as free."""
    paths = dict(re.findall(r"^\d+:(?:[^:]*\b(memory)\b[^:]*)?:/(.*)$", _text(_PROC / "self/cgroup"), re.MULTILINE))
    for controller, (limit_file, usage_file, prefix) in _CGROUP_FILES.items():
        own = Path(paths.get(controller, ""))
        for folder in (_CGROUPS / controller / x for x in (own, *own.parents)):  # a container sees its own at the top
            with contextlib.suppress(ValueError):  # there is no such file, or it says "max"
                limit, stat = int(_text(folder / limit_file)), _figures(folder / "memory.stat")
                cached = sum(stat.get(f"{prefix}{name}", 0) for name in ("active_file", "inactive_file"))
                yield limit - max(0, int(_text(folder / usage_file) or 0) - cached)


def _figures(path: Path) -> dict[str, int]:
    """Reads lines such as "VmSize: 12 kB" or "active_file 4096", as bytes by name."""
    lines = re.findall(r"^(\w+):?\s+(\d+)( kB)?$", _text(path), re.MULTILINE)
    return {name: int(number) * (1024 if unit else 1) for name, number, unit in lines}


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def is_out_of_memory(error: BaseException) -> bool:
    """Whether `error` says that memory ran out, and not by the kernel's fault."""
    if isinstance(error, DeviceFull):
        return True
    if isinstance(error, OSError):
        return error.errno == errno.ENOMEM
    return isinstance(error, RuntimeError | MemoryError) and recognise(error) is TorchError.OUT_OF_MEMORY


def why_out_of_memory(error: BaseException) -> str:
    return str(error) if isinstance(error, DeviceFull) else _OUT_OF_MEMORY


@contextlib.contextmanager
def refusing_if_out_of_memory() -> Iterator[None]:
    """Turns a failed allocation in this process into a `UsageError`."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UsageError(why_out_of_memory(error)) from error

"""What this machine has room for."""

import contextlib
import os
import re
from pathlib import Path

import torch

_MOST_CACHED = 2**30


def release_gpu_memory() -> None:
    """Hands back what the allocator keeps for later: the judge and the ranks share the GPU."""
    if torch.cuda.is_initialized() and torch.cuda.memory_reserved() > _MOST_CACHED:
        torch.cuda.empty_cache()


def memory_free(device: str) -> int:
    """The bytes that this process could still allocate on the device."""
    if device != "cpu":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    free = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    with contextlib.suppress(OSError):
        free += [int(n) * 1024 for n in re.findall(r"MemAvailable: *(\d+)", Path("/proc/meminfo").read_text())]
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):  # of a container
        with contextlib.suppress(OSError, ValueError):
            free.append(int(Path(limit).read_text()))
    return min(free)

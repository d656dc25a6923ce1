"""A worker's process groups: the world, the group under test, and the axes of its mesh."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from .shipping import Assignment
from .torchrun.rendezvous import open_store

_PATIENCE = datetime.timedelta(days=1)  # the driver keeps the time


def choose_backend(store: dist.Store, ranks: int, rank: int | None, gpu: str) -> str:
    """NCCL if each of several ranks has a GPU of its own. `gpu` identifies this rank's, or is empty without NCCL."""
    if rank is not None:
        store.set(f"gpu/{rank}", gpu or "none")
    gpus = {store.get(f"gpu/{other}") for other in range(ranks)}
    return "nccl" if len(gpus) == ranks > 1 and b"none" not in gpus else "gloo"


def join(job: Assignment, device: torch.device) -> dict[str, Any]:
    """The `group` and the `mesh`. Every world rank must create every group, which is why kernels are handed theirs."""
    if job.loopback:
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = (
            "lo0" if sys.platform == "darwin" else "lo"
        )
    if job.launch:
        store = open_store(job.launch, job.rendezvous)
        os.environ.update(RANK=str(job.world_rank), WORLD_SIZE=str(job.world_size))
    else:
        store = dist.FileStore(job.rendezvous, job.world_size)
    backend = "gloo"
    if device.type == "cuda":
        usable = job.rank is not None and dist.is_nccl_available()
        gpu = str(torch.cuda.get_device_properties(device).uuid) if usable else ""
        backend = choose_backend(store, len(job.members), job.rank, gpu)
    grid = torch.tensor(job.members).view(*(job.mesh_shape or {"": -1}).values())
    with _silenced():
        # Without device_id NCCL connects a group at its first use, so the ranks outside never need a GPU.
        dist.init_process_group(backend, store=store, rank=job.world_rank, world_size=job.world_size, timeout=_PATIENCE)
        whole = len(job.members) == job.world_size
        group = dist.group.WORLD if whole else dist.new_group(job.members, timeout=_PATIENCE)
        axes: list[Any] = []
        for axis in range(grid.dim()) if grid.dim() > 1 else ():
            for line in grid.movedim(axis, -1).reshape(-1, grid.shape[axis]).tolist():
                created = dist.new_group(line, timeout=_PATIENCE)
                axes += [created] if job.world_rank in line else []
    if job.rank is None:
        return {}
    for own in (group, *axes) if backend == "nccl" else ():  # or a barrier would guess the GPU from the global rank
        dist.all_reduce(torch.zeros(1, device=device), group=own)
    if job.mesh_shape is None:
        return {"group": group}
    groups: Any = axes or group
    mesh = DeviceMesh.from_group(groups, device.type, grid, mesh_dim_names=tuple(job.mesh_shape))
    return {"group": group, "mesh": mesh}


@contextlib.contextmanager
def _silenced() -> Iterator[None]:
    """gloo announces every connection on standard output."""
    saved = os.dup(1)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)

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

_TIMEOUT = datetime.timedelta(days=1)  # in effect none: the driver has its own


def choose_backend(store: dist.Store, ranks: int, rank: int | None, gpu: str) -> str:
    """Returns "nccl" if each of several ranks has a GPU of its own, and otherwise "gloo".

    `gpu` identifies this rank's GPU, and is empty where there is no NCCL.
    """
    if rank is not None:
        store.set(f"gpu/{rank}", gpu or "none")
    gpus = {store.get(f"gpu/{other}") for other in range(ranks)}
    return "nccl" if len(gpus) == ranks > 1 and b"none" not in gpus else "gloo"


def join(job: Assignment, device: torch.device) -> dict[str, Any]:
    """Joins the other ranks, and returns the kernel's `group` and `mesh`; nothing, on a rank outside the group.

    They are made here and not by the kernel, because every rank of the world must take part in creating each group.
    """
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
        if job.shipment.transport == "nccl" and backend == "gloo":
            # NCCL refuses two ranks on one GPU, unless each seems to be on a machine of its own.
            os.environ.update(NCCL_HOSTID=f"rank-{job.world_rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
        backend = job.shipment.transport or backend
    grid = torch.tensor(job.members).view(*(job.mesh_shape or {"": -1}).values())
    with _silenced():
        # Without device_id NCCL connects a group at its first use, so the ranks outside never need a GPU.
        dist.init_process_group(backend, store=store, rank=job.world_rank, world_size=job.world_size, timeout=_TIMEOUT)
        whole = len(job.members) == job.world_size
        group = dist.group.WORLD if whole else dist.new_group(job.members, timeout=_TIMEOUT)
        axes: list[Any] = []
        for axis in range(grid.dim()) if grid.dim() > 1 else ():
            for members in grid.movedim(axis, -1).reshape(-1, grid.shape[axis]).tolist():
                created = dist.new_group(members, timeout=_TIMEOUT)
                if job.world_rank in members:
                    axes.append(created)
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
    """Discards standard output, on which gloo announces every connection."""
    saved = os.dup(1)
    with open(os.devnull, "w") as devnull:
        os.dup2(devnull.fileno(), 1)
    try:
        yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)

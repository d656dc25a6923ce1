"""A worker's process groups: the world, the group under test, and the axes of its mesh."""

import contextlib
import datetime
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ..accelerator import count
from ..errors import NoDevice
from .shipping import Assignment
from .torchrun.rendezvous import open_store

_TIMEOUT = datetime.timedelta(days=1)  # in effect none: the driver has its own
_MOST_SHARING = 4  # ranks
_STAGED = "staged through the host for gloo, which hides races with communication"


def choose_backend(gpus: Sequence[str], is_subgroup: bool) -> str:
    """`gpus` identifies each rank's GPU, and has an empty string where there is no NCCL.

    On a shared GPU NCCL is slow, so there it gets only a few ranks that are the whole world.
    """
    if len(gpus) == 1 or not all(gpus):
        return "gloo"
    return "nccl" if len(set(gpus)) == len(gpus) or (len(gpus) <= _MOST_SHARING and not is_subgroup) else "gloo"


def describe_backends(used: Mapping[tuple[int, bool], str]) -> str:
    """Says which ranks ran on what. The keys are rank counts, and whether those were a subgroup."""
    on_nccl = [key for key, backend in sorted(used.items()) if backend != "gloo"]
    if not on_nccl:
        return f"Collectives were {_STAGED}." if any(ranks > 1 for ranks, _ in used) else ""
    name = used[on_nccl[0]].upper()
    if all(key in on_nccl or key[0] == 1 for key in used):
        return f"Collectives ran on {name}."
    counts = ", ".join(dict.fromkeys(str(ranks) for ranks, _ in on_nccl))
    return f"Collectives ran on {name} with {counts} ranks. Those of the other cases were {_STAGED}."


def _gpus(store: dist.Store, job: Assignment, device: torch.device) -> list[str]:
    if job.rank is not None:
        own = torch.cuda.get_device_properties(device).uuid if dist.is_nccl_available() else ""
        store.set(f"gpu/{job.rank}", f"gpu {own}")
    return [store.get(f"gpu/{rank}").decode().removeprefix("gpu ") for rank in range(len(job.members))]


def _has_a_device_for_each(job: Assignment, device: torch.device) -> bool:
    """Under torchrun each rank is taken to have its own."""
    return ":" not in job.device and len(job.members) > 1 and bool(job.launch or len(job.members) <= count(device.type))


def join(job: Assignment, device: torch.device) -> dict[str, Any]:
    """Joins the other ranks, and returns the kernel's `group` and `mesh`; nothing, on a rank outside the group.

    They are made here and not by the kernel, because every rank of the world must take part in creating each group.
    """
    if job.loopback:
        interface = "lo0" if sys.platform == "darwin" else "lo"
        os.environ.update(GLOO_SOCKET_IFNAME=interface, NCCL_SOCKET_IFNAME=interface)
    if job.launch:
        store = open_store(job.launch, job.rendezvous)
        os.environ.update(RANK=str(job.world_rank), WORLD_SIZE=str(job.world_size))
    else:
        store = dist.FileStore(job.rendezvous, job.world_size)
    backend = "gloo"
    if device.type == "cuda":
        gpus = _gpus(store, job, device)
        backend = job.shipment.transport or choose_backend(gpus, len(job.members) < job.world_size)
        if backend == "nccl" and len(set(gpus)) < len(gpus):
            # NCCL refuses two ranks on one GPU, unless each seems to be on a machine of its own.
            os.environ.update(NCCL_HOSTID=f"rank-{job.world_rank}", NCCL_NET="Socket", NCCL_IB_DISABLE="1")
    elif device.type != "cpu" and job.shipment.transport is None and _has_a_device_for_each(job, device):
        backend = dist.Backend.default_device_backend_map.get(device.type, "gloo")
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
    for own in (group, *axes) if backend != "gloo" else ():  # or a barrier would guess the GPU from the global rank
        try:
            dist.all_reduce(torch.zeros(1, device=device), group=own)
        except RuntimeError as error:
            reason = str(error).strip().splitlines()[-1]
            problem = f"{backend.upper()} could not connect the ranks ({reason}); --transport gloo does without it"
            raise NoDevice(problem) from error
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

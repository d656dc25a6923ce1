"""A set-up on a subgroup. The ranks outside it run the set-up too, as a second group, like a data-parallel replica."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d
from torch.distributed.device_mesh import DeviceMesh

from .shipping import Assignment

_OTHER_NAMES = 2**20  # torch names groups by counting them, and the two sides must not meet under one name


def join_idle_ranks(job: Assignment, device: torch.device) -> dict[str, Any]:
    """On a rank outside the group under test: returns a `group` and a `mesh` of the same shape, over such ranks."""
    distributed_c10d._world.group_count += _OTHER_NAMES
    idle = [rank for rank in range(job.world_size) if rank not in job.members]
    distributed: dict[str, Any] = {"group": dist.new_group(idle)}
    if job.mesh_shape:
        grid = torch.tensor(idle).view(*job.mesh_shape.values())
        distributed["mesh"] = DeviceMesh(device.type, grid, mesh_dim_names=tuple(job.mesh_shape))
    return distributed


@contextlib.contextmanager
def sides_kept_apart(job: Assignment) -> Iterator[None]:
    """Refuses a new group that has ranks of both sides: a kernel that used it would wait for ranks that run nothing."""
    create = distributed_c10d._new_process_group_helper

    def checked(size: int, rank: int, world_ranks: list[int], *args: Any, **kwargs: Any) -> Any:
        if len({x in job.members for x in world_ranks}) > 1:
            raise RuntimeError("it makes a group with ranks that are not in `group`")
        return create(size, rank, world_ranks, *args, **kwargs)

    distributed_c10d._new_process_group_helper = checked  # type: ignore[assignment]
    try:
        yield
    finally:
        distributed_c10d._new_process_group_helper = create

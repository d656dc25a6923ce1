"""The life of a worker process: join the other ranks, load the kernel, answer requests."""

import contextlib
import datetime
import faulthandler
import os
import signal
import sys
import traceback
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import torch
import torch._functorch.config
import torch.distributed as dist
import torch.fx.experimental.symbolic_shapes  # autograd imports it on first use; here the server does, once
from torch.distributed.device_mesh import DeviceMesh

from .. import checks  # noqa: F401  (their procedures are what requests name)
from ..stage import Stage
from .collectives import Board, Watch
from .requests import Reply, perform
from .shipping import Assignment, stack_file
from .transport import encode, receive

_MOST_CACHED = 2**30


def main(connection: Connection) -> None:
    job: Assignment = receive(connection)
    stacks = os.open(stack_file(job.folder, job.world_rank), os.O_WRONLY | os.O_CREAT)
    faulthandler.enable(stacks)
    faulthandler.register(signal.SIGUSR1, stacks)
    torch.set_num_threads(1)
    torch.seed()  # or every forked worker would draw the same "random" numbers
    torch._functorch.config.donated_buffer = False  # or a compiled kernel refuses a second backward
    try:
        stage, watch = _prepare(job)
    except BaseException as error:
        connection.send_bytes(encode(Reply("exception", f"{type(error).__name__}: {error}", traceback.format_exc())))
        return
    connection.send_bytes(encode(Reply("done")))
    while stage is None:
        signal.pause()
    while True:
        request = receive(connection)
        torch.set_num_threads(request.threads)
        if watch:
            watch.reset(request.hold_back)
        reply = perform(stage, request)
        sys.stdout.flush()
        if stage.device.type == "cuda" and not reply.spoilt and torch.cuda.memory_reserved() > _MOST_CACHED:
            torch.cuda.empty_cache()  # the GPU is shared with the judge and with other ranks
        connection.send_bytes(encode(reply))


def _prepare(job: Assignment) -> tuple[Stage | None, Watch | None]:
    """A rank outside the group under test only helps to form it."""
    rank = job.members.index(job.world_rank) if job.world_rank in job.members else None
    device = torch.device(job.device)
    distributed = _join(job, device.type) if job.distributed else {}
    if rank is None:
        return None, None
    declaration = job.shipment.unpack()
    if device.type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count() if device.index is None else device.index)
        torch.cuda.set_device(device)
    watch = None
    if distributed:
        watch = Watch(Board(os.path.join(job.folder, "board"), len(job.members)), rank, distributed["group"])
    return Stage(declaration, device, rank, distributed, job.guard_fronts), watch


def _join(job: Assignment, device_type: str) -> dict[str, Any]:
    """Every world rank must create every group, which is why kernels are handed theirs."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    patience = datetime.timedelta(days=1)  # the driver keeps the time
    with _silenced():
        store = dist.FileStore(os.path.join(job.folder, "rendezvous"), job.world_size)
        dist.init_process_group("gloo", store=store, rank=job.world_rank, world_size=job.world_size, timeout=patience)
        whole = len(job.members) == job.world_size
        group = dist.group.WORLD if whole else dist.new_group(job.members, timeout=patience)
        if job.mesh_shape is None:
            return {"group": group}
        grid = torch.tensor(job.members).view(*job.mesh_shape.values())
        own = [group] if grid.dim() == 1 else []
        for axis in range(grid.dim()) if grid.dim() > 1 else ():
            for line in grid.movedim(axis, -1).reshape(-1, grid.shape[axis]).tolist():
                created = dist.new_group(line, timeout=patience)
                own += [created] if job.world_rank in line else []
    if job.world_rank not in job.members:
        return {}
    groups: Any = own[0] if grid.dim() == 1 else own
    return {
        "group": group,
        "mesh": DeviceMesh.from_group(groups, device_type, grid, mesh_dim_names=tuple(job.mesh_shape)),
    }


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

"""The life of a worker process: join the other ranks, load the kernel, answer requests."""

import contextlib
import dataclasses
import faulthandler
import fcntl
import functools
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection

import torch
import torch._functorch.config
import torch.fx.experimental.symbolic_shapes  # autograd imports it on first use; here the server does, once

from ...fixtures import Case
from ..accelerator import module_of, open_device
from ..errors import CallFailed, NoDevice
from ..settings import cores
from ..stacks import STACK_SIGNAL
from ..worker.compilers.watch import Watch
from ..worker.device import release_gpu_memory
from ..worker.state import Worker
from ..worker.torch_errors import recognise
from .groups import join
from .idle_ranks import join_idle_ranks, sides_kept_apart
from .kernel_globals import globals_read
from .many_ranks import is_many
from .requests import Reply, only_set_up, perform
from .shipping import Assignment
from .trace.collectives import Tracer
from .trace.functional import reroute
from .trace.journal import Journal
from .transport import receive, send


def main(connection: Connection, journal: Journal, stacks: int) -> None:
    """Answers the driver's requests until the process is ended. Crashes write their stack to the file `stacks`."""
    faulthandler.enable(stacks)
    faulthandler.register(STACK_SIGNAL, stacks)
    job: Assignment = receive(connection)
    torch.set_num_threads(1)
    torch.seed()  # or every forked worker would draw the same "random" numbers
    torch._functorch.config.donated_buffer = False  # or a compiled kernel refuses a second backward
    try:
        worker, tracer = _prepare(job, journal)
        read = globals_read(worker.declaration) if worker and job.rank == 0 and job.shipment.inherited else {}
    except NoDevice as error:
        send(connection, Reply(failure=CallFailed("no_device", str(error))))
        return
    except BaseException as error:
        failure = CallFailed("exception", str(error), traceback.format_exc(), error_type=type(error).__name__)
        send(connection, Reply(failure=dataclasses.replace(failure, torch_error=recognise(error))))
        return
    send(connection, Reply((tracer and tracer.backend, read)))
    if worker is None:
        return _stay_idle(connection, job)
    worker.watch = Watch(functools.partial(send, connection), None if job.launch else os.path.dirname(job.rendezvous))
    while True:
        request, start = receive(connection), time.monotonic()
        torch.set_num_threads(request.threads)
        journal.start_request()
        if tracer:
            tracer.reset(request.conditions.hold_back, request.conditions.timing)
        if job.launch is None and is_many(len(job.members)):
            _build_in_turn(worker, request.case, os.path.dirname(job.rendezvous))
        with sides_kept_apart(job) if request.procedure is only_set_up else contextlib.nullcontext():
            reply = perform(worker, request)
        if tracer and request.procedure is only_set_up:
            tracer.end_set_up()
        sys.stdout.flush()
        if not (reply.failure and reply.failure.context_lost):
            release_gpu_memory()
        seconds, in_flight = time.monotonic() - start, bool(tracer and tracer.in_flight)
        send(connection, dataclasses.replace(reply, seconds=seconds, snapshot=journal.snapshot(), in_flight=in_flight))
        del reply


def _stay_idle(connection: Connection, job: Assignment) -> None:
    """A rank outside the group under test gets one request at most: to take part in the set-up."""
    request, device = receive(connection), torch.device(job.device)
    if device.type != "cpu":
        device = open_device(device, int(os.environ["LOCAL_RANK"]) if job.launch else job.world_rank // 2)
    worker = Worker(job.shipment.load(), device, distributed=join_idle_ranks(job, device))
    with sides_kept_apart(job):
        send(connection, perform(worker, request))
    while True:
        signal.pause()


def _build_in_turn(worker: Worker, case: Case, folder: str) -> None:
    """Builds the inputs, a few ranks at a time: each needs them whole, and memory may not hold so many copies."""
    with open(os.path.join(folder, f"turn-{worker.rank % min(8, cores())}"), "a") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)
        with contextlib.suppress(Exception):  # the request meets it again, and reports it
            worker.inputs(case)


def _prepare(job: Assignment, journal: Journal) -> tuple[Worker | None, Tracer | None]:
    """Joins the other ranks and loads the kernel. A rank outside the group under test only helps to form it."""
    job.shipment.apply_environment()
    if module_of(job.device) is None:  # the kernel's imports add it
        job.shipment.load()
    device = torch.device(job.device)
    if device.type != "cpu" and job.rank is not None:
        device = open_device(device, int(os.environ["LOCAL_RANK"]) if job.launch else job.rank)
    distributed = join(job, device) if job.distributed else {}
    if job.rank is None:
        return None, None
    declaration = job.shipment.load()
    worker, tracer = Worker(declaration, device, job.rank, distributed, job.guard_fronts), None
    if distributed:
        tracer = Tracer(journal, worker, **distributed)
        reroute(tracer, device)
    return worker, tracer

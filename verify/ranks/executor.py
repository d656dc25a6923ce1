"""Where a kernel's calls run: in pools of workers, or, on request or of necessity, in this process."""

import time
from collections.abc import Callable
from typing import Any

import torch

from ...fixtures import Case
from ..errors import CallFailed, NoDevice, UsageError
from ..numerics.oracle import Oracle
from ..settings import Settings, cores
from ..spec.discovery import Target
from ..spec.recent import Recent
from ..worker.call import Worker
from ..worker.device import release_gpu_memory
from .pool import Pool
from .requests import Reply, Request, perform
from .server import ServerLost
from .shipping import Shipment, Unshippable
from .torchrun.world import current_world
from .transport import decode, encode

LARGE = 2**28  # work from which a case gets more time
_PAUSES = (0.5, 2.0, 5.0)  # a GPU can turn new processes away for a moment, as when many share it
_ON_GPUS = {
    "gloo": "Collectives were staged through the host, which hides races between CUDA streams.",
    "nccl": "Where each rank had its own GPU, collectives ran on NCCL, and no result was held back until wait().",
}


class Executor:
    def __init__(self, target: Target, device: str, settings: Settings) -> None:
        self.target, self.declaration, self.device, self.settings = target, target.declaration, device, settings
        self.notes: list[str] = []
        self.passes = 0  # forwards and backwards
        self.slowest = 0.0
        self.impatience: float | None = None  # a shorter time limit, while shrinking a hang
        self.hold_back = True
        self.timing = False
        # An investigation comes back to the same few cases, and a large one's reference takes seconds.
        self.oracle = Recent(self.declaration.op, lambda case: Oracle(self.declaration, case, device), most=4)
        self._pools: dict[tuple[int, bool], Pool] = {}
        self._guard_fronts = True
        self._here: Worker | None = None
        self._shipment: Shipment | None = None
        self._import_name = target.import_name
        if not settings.isolate:
            self._stay_here("isolate=False was given")

    def __enter__(self) -> "Executor":
        # Threads spin while they wait for each other: beside busy ranks, two judge ten times slower than one.
        self._threads_before = torch.get_num_threads()
        torch.set_num_threads(1)
        return self

    def __exit__(self, *_: object) -> None:
        torch.set_num_threads(self._threads_before)
        self.restart()

    def restart(self) -> None:
        """The next request goes to new processes, which remember no earlier call."""
        while self._pools:
            self._pools.popitem()[1].close()

    def ask(self, procedure: Callable[..., Any], case: Case, may_compile: bool = False, **arguments: Any) -> list[Any]:
        """What `procedure(worker, case, **arguments)` returns on each rank."""
        work = self.declaration.op.work(case)
        request = Request(procedure, case, arguments, cores() if case.period else 1, self.hold_back, self.timing)
        sharing = 1 if current_world() else max(1, case.ranks / max(8, cores()))  # many ranks take turns on few cores
        if work > LARGE:
            release_gpu_memory()
        try:
            replies = self._replies(request, may_compile, sharing * max(1, min(10, work / LARGE)))
        except ServerLost as error:
            self._note(f"The run stopped because {error}.")
            raise
        except CallFailed as error:
            if "not resizable" not in str(error) or not self._guard_fronts:
                raise
            self._guard_fronts = False
            self.notes.append("The kernel resizes its own buffers, so those have a guard band only after their end.")
            self.restart()
            if self._here:
                self._here.guard_fronts = False
            return self.ask(procedure, case, may_compile, **arguments)
        self.passes += replies[0].passes
        return [reply.value for reply in replies]

    def _replies(self, request: Request, may_compile: bool, allowance: float) -> list[Reply]:
        case = request.case
        if isinstance(pool := self._pool(case), Worker):
            if (reply := perform(pool, request)).kind != "done":
                raise reply.error()
            return [decode(encode(reply))]  # on the CPU, as from a worker
        size = case.replace(seed=0, values=(), strides={})
        timeout = (
            self.settings.timeout if size in pool.compiled and not may_compile else self.settings.first_call_timeout
        )
        pool.compiled.add(size)
        start = time.monotonic()
        replies = pool.ask(request, self.impatience or timeout * allowance)
        self.slowest = max(self.slowest, time.monotonic() - start)
        return replies

    def _pool(self, case: Case) -> Pool | Worker:
        key, pauses = (case.ranks, case.subgroup), list(_PAUSES)
        while self._here is None and (key not in self._pools or self._pools[key].closed):
            try:
                self._shipment = self._shipment or Shipment.of(self.target, self._import_name)
                self._pools[key] = Pool(self.declaration, self._shipment, self.device, *key, self._guard_fronts)
                if self.device != "cpu" and (backend := self._pools[key].backend):
                    self._note(_ON_GPUS[backend])
            except NoDevice as error:
                if not pauses:
                    raise UsageError(
                        f"the workers of {self.target.name} could not open the GPU: {error}. Each rank is a process, "
                        "so the GPU must have memory to spare and must not be in exclusive mode"
                    ) from error
                time.sleep(pauses.pop(0))
            except Unshippable as error:
                if self._import_name is None:
                    self._stay_here(f"it could not be sent to a worker ({error})")
                self._shipment = self._import_name = None
        return self._here or self._pools[key]

    def _note(self, text: str) -> None:
        self.notes += [text] * (text not in self.notes)

    def _stay_here(self, reason: str) -> None:
        if self.declaration.partition is not None:
            raise UsageError(
                f"{self.target.name} needs a process for each rank, but {reason}. Define it at the top level of a "
                "file that can be imported, and leave isolate on"
            )
        self.notes.append(f"Ran in the calling process, because {reason}. A crash or a hang would have ended the run.")
        device = torch.empty(0, device=self.device).device
        self._here = Worker(self.declaration, device)

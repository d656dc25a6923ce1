"""The worker processes of one group of ranks, kept between cases."""

import contextlib
import math
import os
import re
import shutil
import signal
import tempfile
import time
from multiprocessing.connection import Connection, wait
from typing import Any, cast

import torch

from ..declaration import Declaration
from ..errors import Breakdown
from ..places import spans
from ..signature import keywords_of
from .collectives import Board
from .requests import HARNESS, Reply, Request
from .server import shared_server
from .shipping import Assignment, Shipment, Unshippable, stack_file
from .transport import encode, receive

_POLL = 0.1
_STUCK_POLLS = 10  # a message from a rank that has returned may still be on its way
_GRACE = 0.3  # for the other ranks to report, once one has failed
_START = 600.0  # to import the kernel's module, which may compile


class Pool:
    """After a crash, a hang, or any exception among several ranks, it closes itself and must be replaced."""

    def __init__(
        self, declaration: Declaration, shipment: Shipment, device: str, ranks: int, subgroup: bool, guard_fronts: bool
    ) -> None:
        self._server = shared_server()
        self._folder = tempfile.mkdtemp(dir=self._server.folder)
        self._board = Board(os.path.join(self._folder, "board"), ranks, create=True)
        self._members = list(range(1, 2 * ranks, 2) if subgroup else range(ranks))
        self._workers: dict[int, tuple[int, Connection]] = {}
        self.closed = False
        self.compiled: set[Any] = set()  # the sizes that these processes have seen
        asked = {*declaration.parameters.named, *(keywords_of(declaration.context) if declaration.context else ())}
        mesh_shape = declaration.mesh_shape(ranks) if "mesh" in asked else None
        world, distributed = ranks * (1 + subgroup), declaration.partition is not None
        try:
            for rank in range(world):
                self._workers[rank] = self._server.fork()
                job = Assignment(
                    shipment, device, self._folder, rank, world, self._members, distributed, mesh_shape, guard_fronts
                )
                self._workers[rank][1].send_bytes(encode(job))
            self._collect(list(self._workers), _START)
        except BaseException as error:
            self.close()
            if isinstance(error, Breakdown):
                raise Unshippable(str(error).replace("the kernel raised ", "")) from error
            raise

    def ask(self, request: Request, timeout: float) -> list[Reply]:
        """Every rank's reply. Raises `Breakdown` or `Unsupported` unless all are done."""
        message = encode(request)
        try:
            for member in self._members:
                with contextlib.suppress(OSError):  # a dead worker is noticed below
                    self._workers[member][1].send_bytes(message)
            return self._collect(self._members, timeout)
        except KeyboardInterrupt:
            self.close()
            raise

    def close(self) -> None:
        self.closed = True
        while self._workers:
            self._end(next(iter(self._workers)))
        shutil.rmtree(self._folder, ignore_errors=True)

    def _end(self, world_rank: int) -> int:
        pid, connection = self._workers.pop(world_rank)
        code = self._server.end(pid)
        connection.close()
        return code

    def _collect(self, world_ranks: list[int], timeout: float) -> list[Reply]:
        pending = {self._workers[world_rank][1]: rank for rank, world_rank in enumerate(world_ranks)}
        replies: dict[int, Reply] = {}
        deadline, stuck_polls = time.monotonic() + timeout, 0
        while pending:
            ready = cast(list[Connection], wait(list(pending), _POLL))
            for connection in ready:
                rank = pending.pop(connection)
                try:
                    replies[rank] = receive(connection)
                except (EOFError, OSError):
                    raise self._crash(rank, world_ranks) from None
                if replies[rank].kind in ("exception", "contract"):
                    deadline = min(deadline, time.monotonic() + _GRACE)
            if ready:
                continue
            stuck = world_ranks is self._members and self._cannot_finish(replies, list(pending.values()))
            stuck_polls = stuck_polls + 1 if stuck else 0
            if time.monotonic() > deadline or stuck_polls > _STUCK_POLLS:
                break

        errors = [rank for rank, reply in replies.items() if reply.kind in ("exception", "contract")]
        refusers = [rank for rank, reply in replies.items() if reply.kind == "refused"]
        if errors:
            alike = [rank for rank in errors if replies[rank].value == replies[errors[0]].value]
            failure = replies[errors[0]].error(self._on(alike, world_ranks))
        elif refusers and len(refusers) < len(world_ranks):
            message = (
                f"the kernel raised Unsupported ({replies[refusers[0]].value}), but a refusal must come from every rank"
            )
            failure = Breakdown("contract", self._on(refusers, world_ranks) + message)
        elif pending:
            failure = self._hang(sorted(pending.values()), world_ranks, None if stuck else timeout)
        elif refusers:
            raise replies[0].error()
        else:
            return [replies[rank] for rank in range(len(world_ranks))]
        if len(world_ranks) > 1 or pending or replies[0].spoilt:
            self.close()
        raise failure

    def _cannot_finish(self, replies: dict[int, Reply], pending: list[int]) -> bool:
        """Whether a rank waits for one that has returned without joining it, or for one that runs no kernel."""
        fewest = min((self._board.read(rank).issued for rank in replies), default=math.inf)
        waits = (self._board.read(rank).waiting for rank in pending)
        return any(x.number > fewest or x.peer in replies or x.on_outsider for x in waits)

    def _crash(self, rank: int, world_ranks: list[int]) -> Breakdown:
        code = self._end(world_ranks[rank])
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        how += " (out of memory?)" if code == -signal.SIGKILL else ""
        failure = Breakdown(
            "crash", f"{self._on([rank], world_ranks)}the process crashed: it {how}", self._stack(world_ranks[rank])
        )
        self.close()
        return failure

    def _hang(self, waiting: list[int], world_ranks: list[int], timeout: float | None) -> Breakdown:
        for rank in waiting:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._workers[world_ranks[rank]][0], signal.SIGUSR1)
        patience = time.monotonic() + 2
        while time.monotonic() < patience and not all(self._stack(world_ranks[rank]) for rank in waiting):
            time.sleep(0.02)
        time.sleep(0.02)  # a stack is written a line at a time
        message = (
            "the ranks are deadlocked"
            if timeout is None
            else f"the kernel hung: it did not return within {timeout:.3g} s"
        )
        if len(world_ranks) == 1:
            return Breakdown("hang", message, self._stack(world_ranks[0]))
        states: dict[str, list[int]] = {}
        stacks: dict[str, list[int]] = {}
        for rank, world_rank in enumerate(world_ranks):
            where = self._board.read(rank).waiting.where if world_ranks is self._members else ""
            state = "returned" if rank not in waiting else f"in {where}" if where else "still running"
            states.setdefault(state, []).append(rank)
            if rank in waiting:
                stacks.setdefault(self._stack(world_rank), []).append(rank)
        told = []
        for state, ranks in sorted(states.items(), key=lambda item: item[0] == "returned"):
            verbs = ("has", "have") if state == "returned" else ("is", "are")
            told.append(f"{_ranks(ranks, len(world_ranks))} {verbs[1 < len(ranks) < len(world_ranks)]} {state}")
        stack = "\n".join(f"{_ranks(ranks, len(world_ranks))}:\n{text}" for text, ranks in stacks.items())
        return Breakdown("hang", f"{message}: {'; '.join(told)}", stack)

    def _stack(self, world_rank: int) -> str:
        """What faulthandler wrote, innermost frame first, without the harness's own frames."""
        with contextlib.suppress(OSError), open(stack_file(self._folder, world_rank), errors="replace") as file:
            lines = [line.rstrip() for line in file if HARNESS not in line and "<frozen runpy>" not in line]
            return "\n".join(line for line in lines if re.match(r"\s+File |Fatal", line))
        return ""

    @staticmethod
    def _on(ranks: list[int], world_ranks: list[int]) -> str:
        return f"on {_ranks(ranks, len(world_ranks))}, " if len(world_ranks) > 1 else ""


def _ranks(ranks: list[int], count: int) -> str:
    return spans(torch.isin(torch.arange(count), torch.tensor(ranks)), ("rank", "ranks"))

"""Verifying a list of kernels in two processes, one from each end.

A driver and its worker take turns, so one kernel keeps only one core busy.
"""

import contextlib
import dataclasses
import multiprocessing
import os
import signal
from collections.abc import Generator, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from ..ranks.server import close_shared_server, signal_when_orphaned
from ..ranks.torchrun.world import current_world
from ..report.model import KernelReport, Observer
from ..settings import Settings, cores
from ..spec.discovery import Target
from .devices import choose_device
from .run import verify


def has_room_for_two(targets: Sequence[Target], settings: Settings) -> bool:
    """Whether a second process has a core to itself, and competes neither for a GPU nor for gigabytes."""
    if cores() < 2 or current_world() or settings.huge or settings.case or settings.jobs:
        return False
    return all(choose_device(target.declaration, settings.device) in (None, "cpu") for target in targets)


def verify_from_both_ends(
    targets: Sequence[Target], settings: Settings, observer: Observer
) -> Generator[KernelReport, None, None]:
    """Yields the reports in order. Of the kernels that the second process takes, `observer` sees only the end."""
    settings = dataclasses.replace(settings, jobs=1)
    tickets, dispenser = os.pipe()  # a process reads one byte for each kernel that it takes, so the two meet exactly
    os.write(dispenser, bytes(len(targets)))
    os.close(dispenser)
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_from_the_end, args=(targets, settings, tickets, theirs))
    with theirs:
        process.start()
    try:
        left = list(targets)
        while os.read(tickets, 1):
            yield verify(left.pop(0), settings, observer)
        reports = _collect(process, ours)
        for target in left[: len(left) - len(reports)]:  # the second process failed, and an error will show here
            yield verify(target, settings, observer)
        for report in reports:
            observer.finished(report)
            yield report
    finally:
        process.kill()  # its fork server then ends its workers
        process.join()
        ours.close()
        os.close(tickets)


def _from_the_end(targets: Sequence[Target], settings: Settings, tickets: int, connection: Connection) -> None:
    """Verifies the last kernels while there are tickets, and sends their reports in the order of `targets`."""
    signal_when_orphaned(signal.SIGKILL)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process passes Ctrl-C on, as SIGTERM
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    left, reports = list(targets), list[KernelReport]()
    with contextlib.suppress(Exception, KeyboardInterrupt):
        while not (reports and reports[0].interrupted) and os.read(tickets, 1):
            reports.insert(0, verify(left.pop(), settings, Observer()))
    close_shared_server()
    connection.send(reports)


def _collect(process: BaseProcess, connection: Connection) -> list[KernelReport]:
    """Waits for the second process's reports. Ctrl-C has it end its kernel as interrupted."""
    try:
        connection.poll(None)
    except KeyboardInterrupt:
        process.terminate()
    try:
        return connection.recv()
    except EOFError:
        return []

"""Two processes share a list of kernels."""

import multiprocessing
import os
import time
from pathlib import Path

import pytest

from kernvet.verify import kernel
from kernvet.verify.engine import both_ends
from kernvet.verify.report.model import Observer
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target

SETTINGS = Settings(cases=0, isolate=False, exitfirst=True)
FIRST_PROCESS = os.getpid()


@pytest.fixture
def targets(attend):
    """Builds three kernels. The first waits until the last has been called, and the last passes `out` to `change`."""

    def build(change):
        def first(q, k, v):
            deadline = time.monotonic() + 60
            while not Path("called").exists() and time.monotonic() < deadline:
                time.sleep(0.01)
            return attend(q, k, v)[0]

        def middle(q, k, v):
            return attend(q, k, v)[0]

        def last(q, k, v):
            Path("called").write_text(str(os.getpid()))
            return change(attend(q, k, v)[0])

        declare = kernel("attention", devices=["cpu"], backward=False, where=lambda c: c.q_len <= 72 and c.heads <= 4)
        return [Target(function.__name__, declare(function), None) for function in (first, middle, last)]

    return build


class Finished(Observer):
    def __init__(self):
        self.names = []

    def finished(self, report):
        self.names.append(report.name)


def test_reports_come_in_order_with_the_second_processs_failures(targets):
    observer = Finished()
    reports = list(both_ends.verify_from_both_ends(targets(lambda out: -out), SETTINGS, observer))
    assert int(Path("called").read_text()) != os.getpid()
    assert [(x.name, x.verdict) for x in reports] == [("first", "pass"), ("middle", "pass"), ("last", "fail")]
    assert observer.names == ["first", "middle", "last"] and reports[2].failures[0].check == "values"


def test_the_kernels_of_a_second_process_that_dies_are_still_verified(targets):
    dying = targets(lambda out: out if os.getpid() == FIRST_PROCESS else os._exit(1))
    reports = list(both_ends.verify_from_both_ends(dying, SETTINGS, Observer()))
    assert [(x.name, x.verdict) for x in reports] == [("first", "pass"), ("middle", "pass"), ("last", "pass")]


def test_leaving_early_ends_the_second_process(targets):
    run = both_ends.verify_from_both_ends(targets(lambda out: time.sleep(600)), SETTINGS, Observer())
    assert next(run).name == "first" and multiprocessing.active_children()
    run.close()
    assert not multiprocessing.active_children()


@pytest.mark.parametrize(("cores", "huge", "room"), [(2, False, True), (1, False, False), (2, True, False)])
def test_it_takes_a_spare_core_and_small_cases(targets, monkeypatch, cores, huge, room):
    monkeypatch.setattr(both_ends, "cores", lambda: cores)
    assert both_ends.has_room_for_two(targets(None), Settings(huge=huge)) == room

"""Races between CUDA streams, and with NCCL."""

import re

import pytest

from kernvet.kernels import planted
from kernvet.kernels.planted.streams import TwoStreams, declare_two_streams
from kernvet.verify import check

pytestmark = pytest.mark.gpu
FAULTS = planted.GPU_FAULTS | {"read_before_it_arrives": planted.FAULTS["read_before_it_arrives"]}


@pytest.mark.parametrize("name", FAULTS)
def test_a_race_is_caught_and_named(name):
    (failure,) = check(FAULTS[name].kernel, ranks=2, jobs=1, exitfirst=True, raises=False).failures
    assert failure.check == "streams" and failure.steady, failure.symptom
    assert re.search(FAULTS[name].cause, failure.cause), failure.cause


def test_streams_that_wait_for_each_other_pass():
    report = check(declare_two_streams(TwoStreams()), cases=20, jobs=1)
    assert report.verdict == "pass" and report.checks["streams"] > 5

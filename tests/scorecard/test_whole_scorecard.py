"""Every planted fault and every correct kernel, checked as `kernvet selftest` checks it. `ci/scorecard` runs these."""

import pytest

from kernvet.kernels import planted
from kernvet.verify.failures import shrink
from kernvet.verify.selftest.scorecard import score_kernel

pytestmark = pytest.mark.long


@pytest.mark.parametrize("name", planted.CORRECT)
def test_a_correct_kernel_passes(name, pytestconfig):
    score = score_kernel(name, seed=0, folder="saved", cases=None if pytestconfig.getoption("--slow") else 10)
    assert score.verdict == "pass", score.finding


@pytest.mark.parametrize("name", planted.FAULTS)
def test_a_planted_fault_is_caught_and_its_cause_named(name, monkeypatch):
    if planted.FAULTS[name].cause in (None, "did not return"):  # nothing below depends on a small case
        monkeypatch.setattr(shrink, "_SECONDS", 0)
    score = score_kernel(name, seed=0, folder="saved")
    assert score.flagged, score.verdict
    assert score.cause_named or planted.FAULTS[name].cause is None, score.finding

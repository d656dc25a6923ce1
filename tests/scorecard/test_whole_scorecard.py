"""Every planted fault and every correct kernel, checked as `kernvet selftest` checks it. `ci/scorecard` runs these."""

import pytest

from kernvet.kernels import planted
from kernvet.verify.failures import shrink
from kernvet.verify.selftest.scorecard import score_kernel

pytestmark = pytest.mark.long
SLOWEST = ("blocked_indexer_loss", "chunked_delta_rule", "split_paged_attention")


@pytest.mark.parametrize("name", planted.CORRECT)
def test_a_correct_kernel_passes(name, pytestconfig):
    is_cut = (name.startswith("correct_") or name in SLOWEST) and not pytestconfig.getoption("--slow")
    score = score_kernel(name, seed=0, folder="saved", cases=20 if is_cut else None)
    assert score.verdict == "pass", score.finding


@pytest.mark.parametrize("name", planted.FAULTS)
def test_a_planted_fault_is_caught_and_its_cause_named(name, monkeypatch):
    if planted.FAULTS[name].cause in (None, "did not return"):  # nothing below depends on a small case
        monkeypatch.setattr(shrink, "_SECONDS", 0)
    score = score_kernel(name, seed=0, folder="saved")
    assert score.flagged, score.verdict
    assert score.cause_named or planted.FAULTS[name].cause is None, score.finding

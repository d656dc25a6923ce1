"""Planted faults are caught and explained, and correct kernels are left alone."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernvet.verify import kernel

CI = Path(__file__).parents[2] / "ci"


@pytest.mark.long
def test_selftest_scores_a_seeded_sample(cli):
    result = cli("selftest", "--sample", 2, "--seed", 10, "--json", "card.json")
    card = json.loads(Path("card.json").read_text())
    assert result.returncode == 0, result.stdout
    assert [x["flagged"] for x in card["faults"]] == [True] * 2 and [x["flagged"] for x in card["honest"]] == [False]
    assert all(
        title in result.stdout for title in ("Faults caught", "False alarms", "allclose", "2x eager", "similarity")
    )


@pytest.mark.long
def test_the_other_rules_see_a_gross_fault_and_miss_a_dropped_key(cli):
    assert (
        cli("selftest", "gqa_by_modulo", "key_dropped_in_last_row", "nan_swallowed", "--json", "card.json").returncode
        == 0
    )
    peers = {x["name"]: set(x["peers"].values()) for x in json.loads(Path("card.json").read_text())["faults"]}
    assert peers["gqa_by_modulo"] == {True} and False in peers["key_dropped_in_last_row"]


@pytest.mark.parametrize("axis", ["batch", "q_len"])
@pytest.mark.parametrize("wraps", [False, True])
def test_a_periodic_case_is_judged_on_every_repeat(axis, wraps, attend, small):
    """The machinery of --huge, at a size that any machine has room for."""
    from kernvet.fixtures.attention.family import ATTENTION
    from kernvet.verify.engine.run import verify
    from kernvet.verify.report.model import Observer
    from kernvet.verify.settings import Settings
    from kernvet.verify.spec.discovery import Target

    @kernel("attention", layout="bhsd", **small)
    def wrapping(q, k, v):
        read = q.flatten()[torch.arange(q.numel()) % 2**11].view(q.shape) if wraps else q
        return attend(*(x.transpose(1, 2) for x in (read, k, v)))[0].transpose(1, 2)

    period = ATTENTION.make("float32", {"batch": 3, "q_len": 7, "heads": 2, "kv_heads": 1, "head_dim": 16})
    case = period.replace(period=(axis, period.sizes[axis]), **{axis: 11 * period.sizes[axis]})
    report = verify(Target.of(wrapping), Settings(), Observer(), replayed=[case])
    assert report.verdict == ("fail" if wraps else "pass")
    assert any("overflows 32 bits" in x.message for x in report.failures) == wraps


@pytest.mark.long
def test_correct_kernels_raise_no_false_alarm_on_a_short_seeded_run():
    command = [sys.executable, CI / "false_alarms.py", "--cases", "600", "--seed", "7", "--jobs", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    total = result.stdout.splitlines()[-1].split()
    assert total[0] == "all" and int(total[1]) >= 600 and total[-3:-1] == ["0", "0"]


@pytest.mark.slow
def test_the_eight_faults_at_4096_tokens():
    assert subprocess.run([sys.executable, CI / "long_faults.py"]).returncode == 0

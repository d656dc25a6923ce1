"""Planted faults are caught and explained, and honest kernels are left alone."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kernvet.kernels import planted
from kernvet.verify import check, kernel

CI = Path(__file__).parents[2] / "ci"
# With the seeded sample below, every check and every kind of diagnosis is exercised.
ALWAYS = [
    "key_dropped_in_backward",
    "backward_tail_masked_per_half_tile",
    "empty_row_divides_by_zero",
    "queryless_document_never_written",
    "gqa_by_modulo",
    "top_left_causal",
    "window_excludes_its_edge",
    "backward_ignores_sink",
    "dv_only_with_dk",
    "scale_slightly_off",
    "expanded_gradient_misread",
    "heads_rounded_up_to_a_tile",
    "tail_read_and_multiplied_by_zero",
    "zero_added_before_the_start",
    "saved_lse_converted_in_place",
    "scratch_budget_forgets_the_batch",
    "contiguous_only_on_cache_miss",
    "lse_kept_in_a_workspace",
    "output_buffer_reused",
    "deterministic_flag_ignored",
    "gradients_averaged_over_ranks",
    "metadata_cached_by_identity",
    "remainder_tokens_lost",
    "chunks_chosen_by_global_rank",
    "read_before_it_arrives",
    "idle_rank_skips_a_collective",
]


@pytest.mark.parametrize("name", ALWAYS)
def test_a_planted_fault_is_caught_and_its_cause_named(name):
    fault = planted.FAULTS[name]
    (failure,) = check(fault.kernel, device="cpu", exitfirst=True, raises=False).failures
    assert re.search(fault.cause or "^$", failure.cause or failure.symptom * bool(fault.cause))


def test_selftest_scores_a_seeded_sample(cli):
    result = cli("selftest", "--sample", 4, "--seed", 3, "--json", "card.json")
    card = json.loads(Path("card.json").read_text())
    assert result.returncode == 0, result.stdout
    assert [x["flagged"] for x in card["faults"]] == [True] * 4 and [x["flagged"] for x in card["honest"]] == [False]
    assert all(
        title in result.stdout for title in ("Faults caught", "False alarms", "allclose", "2x eager", "similarity")
    )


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
    from kernvet.fixtures.attention import make_case
    from kernvet.verify.run import Observer, verify
    from kernvet.verify.settings import Settings
    from kernvet.verify.targets import Target

    @kernel("attention", layout="bhsd", **small)
    def wrapping(q, k, v):
        read = q.flatten()[torch.arange(q.numel()) % 2**11].view(q.shape) if wraps else q
        return attend(*(x.transpose(1, 2) for x in (read, k, v)))[0].transpose(1, 2)

    period = make_case("attention", wrapping.__kernvet__.space(), "float32", (7,), batch=3, heads=(2, 1), dims=(16, 16))
    case = period.replace(period=(axis, period.sizes[axis]), **{axis: 11 * period.sizes[axis]})
    report = verify(Target.of(wrapping), Settings(), Observer(), replayed=[case])
    assert report.verdict == ("fail" if wraps else "pass")
    assert ("overflows 32 bits" in str(report)) == wraps


def test_honest_kernels_raise_no_false_alarm_on_a_short_seeded_run():
    command = [sys.executable, CI / "false_alarms.py", "--cases", "600", "--seed", "7", "--jobs", "1"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    total = result.stdout.splitlines()[-1].split()
    assert total[0] == "all" and int(total[1]) >= 600 and total[-3:-1] == ["0", "0"]


@pytest.mark.slow
def test_the_eight_faults_at_4096_tokens():
    assert subprocess.run([sys.executable, CI / "long_faults.py"]).returncode == 0


@pytest.mark.slow
def test_the_whole_scorecard(cli):
    result = cli("selftest")
    assert result.returncode == 0, result.stdout

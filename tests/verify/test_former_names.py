"""The scorecard's `correct_*` kernels were released as `honest_*`, and still answer to those names."""

import json
from pathlib import Path

import pytest

from kernvet.kernels import planted
from kernvet.verify import UsageError
from kernvet.verify.spec.discovery import resolve

PLANTED = "kernvet.kernels.planted"


def test_a_former_name_finds_the_kernel():
    (target,) = resolve(f"{PLANTED}:honest_ring")
    assert target.function is planted.CORRECT["correct_ring"] is planted.HONEST["honest_ring"]
    assert list(planted.HONEST.values()) == list(planted.CORRECT.values())


def test_former_names_are_not_listed():
    assert {target.name for target in resolve(PLANTED)} == {*planted.FAULTS, *planted.GPU_FAULTS, *planted.CORRECT}
    assert not [name for name in planted.CORRECT if "honest" in name]


@pytest.mark.parametrize("name", ["honest_nothing", "honest_tiled_attention"])
def test_a_name_that_never_existed_is_unknown(name):
    with pytest.raises(UsageError, match=name):
        resolve(f"{PLANTED}:{name}")


def test_a_worker_loads_a_kernel_by_its_former_name(cli):
    result = cli("check", f"{PLANTED}:honest_radix_topk", "--cases", 1)
    assert result.returncode == 0, result.stdout + result.stderr


def test_selftest_runs_a_kernel_once_under_both_names(cli):
    result = cli("selftest", "honest_radix_topk", "correct_radix_topk", "--json", "card.json")
    assert result.returncode == 0, result.stdout + result.stderr
    (score,) = json.loads(Path("card.json").read_text())["honest"]
    assert (score["name"], score["kind"], score["verdict"]) == ("correct_radix_topk", "honest", "pass")

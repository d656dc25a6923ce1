import pytest

from kernvet.verify import check
from kernvet.verify.numerics.oracle import Oracle
from kernvet.verify.ranks.many_ranks import ManyRanks
from kernvet.verify.spec.discovery import resolve_one


@pytest.mark.parametrize("name", ["allgather_cp", "ring_cp"])
def test_128_ranks_get_two_cases_in_which_every_rank_holds_real_tokens(name):
    declaration = resolve_one(name).declaration
    many = ManyRanks(declaration.op, declaration.space([2, 128]), "cpu")
    assert many.rest.ranks == [2] and len(many.cases) == 2 and many.cases[0].causal
    for case in many.cases:
        assert len(Oracle(declaration, case, "cpu").sharding.owners.unique()) == 128


@pytest.mark.slow
@pytest.mark.parametrize("name", ["allgather_cp", "ring_cp"])
def test_128_ranks_pass_and_the_report_says_what_they_were_spared(name):
    report = check(name, ranks=128, device="cpu")
    assert report.verdict == "pass" and report.ranks == {128: 2} and report.checks["determinism"] == 1
    assert any("128 ranks are slow" in note for note in report.notes)

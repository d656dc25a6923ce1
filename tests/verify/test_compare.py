import math

import pytest
import torch

from kernvet.refs import Estimate
from kernvet.verify.numerics.compare import compare_values

SHAPE = (256, 2, 64)


def noise(scale=1.0):
    return scale * torch.randn(SHAPE, generator=torch.Generator().manual_seed(0))


def zeros(**more):
    return Estimate(torch.zeros(SHAPE, dtype=torch.float64), torch.ones(SHAPE, dtype=torch.float64), **more)


def test_noise_of_the_expected_size_passes():
    assert compare_values("out", noise(), zeros()) is None


@pytest.mark.parametrize("value", [9.0, math.nan, math.inf])
def test_one_element_is_enough_to_fail(value):
    got = noise()
    got[100, 1, 7] = value
    mismatch = compare_values("out", got, zeros())
    assert mismatch.index == (100, 1, 7) and mismatch.wrong.sum() == 1


def test_slightly_too_much_noise_everywhere_fails_by_its_mean():
    mismatch = compare_values("out", noise(1.3), zeros())
    assert mismatch.wrong is None and mismatch.sigmas == pytest.approx(1.3, abs=0.02)


def test_one_error_that_all_elements_share_counts_once():
    assert compare_values("out", torch.full(SHAPE, 3.0), zeros()) is None


def test_infinity_is_right_only_where_it_is_allowed_or_the_value_overflows():
    infinite = torch.full(SHAPE, math.inf, dtype=torch.float16)
    assert compare_values("lse", -infinite, zeros(or_infinite=torch.ones(SHAPE, dtype=torch.bool))) is None
    too_large = Estimate(zeros().value + 1e5, zeros().sigma)
    assert compare_values("dk", infinite, too_large) is None
    assert compare_values("dk", -infinite, too_large)


def test_a_large_result_is_judged_in_parts_to_the_same_effect(monkeypatch):
    from kernvet.verify.numerics import compare

    value = torch.randn(2, 50, 8, dtype=torch.float64)
    expected, got = Estimate(value, torch.full_like(value, 0.01)), value + 0.01 * torch.randn(2, 50, 8)
    got[1, 47, 3] += 1
    whole = compare_values("out", got, expected)
    monkeypatch.setattr(compare, "_AT_ONCE", 100)
    parts = compare_values("out", got, expected)
    assert (parts.index, parts.excess) == ((1, 47, 3), pytest.approx(whole.excess)) and compare.tells_from_zero(
        expected
    )

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernvet import refs
from kernvet.fixtures import documents


def spans(*ranges):
    return [token for first, last in ranges for token in range(first, last + 1)]


def test_worked_examples():
    assert refs.zigzag([0, 16, 40], 2, 0).tolist() == spans((0, 3), (12, 15), (16, 21), (34, 39))
    assert refs.zigzag([0, 16, 40], 2, 1).tolist() == spans((4, 7), (8, 11), (22, 27), (28, 33))
    assert refs.contiguous([0, 16, 40], 2, 1).tolist() == spans((20, 39))
    assert refs.striped([0, 4, 6], 2, 1).tolist() == [1, 3, 5]
    assert refs.pad_offsets([0, 5, 12], 4) == [0, 8, 16]
    assert refs.pad_offsets([0, 5, 12], 12) == [0, 12, 24]
    assert refs.pad_offsets([0, 5, 13], 4, last_only=True) == [0, 5, 16]
    assert refs.real_positions([0, 5, 12], [0, 8, 16]).tolist() == spans((0, 4), (8, 14))


@pytest.mark.parametrize("partition", [refs.zigzag, refs.striped, refs.contiguous])
@given(lengths=documents(), ranks=st.integers(1, 8))
def test_every_token_goes_to_exactly_one_rank(partition, lengths, ranks):
    padded = refs.pad_offsets([0, *itertools.accumulate(lengths)], 2 * ranks)
    shares = [partition(padded, ranks, rank) for rank in range(ranks)]
    assert sorted(torch.cat(shares).tolist()) == list(range(padded[-1]))
    assert len({len(share) for share in shares}) == 1


@given(documents(), st.integers(1, 8))
def test_zigzag_gives_every_rank_the_same_causal_work(lengths, ranks):
    padded = refs.pad_offsets([0, *itertools.accumulate(lengths)], 2 * ranks)
    keys_seen = torch.cat([torch.arange(1, end - start + 1) for start, end in itertools.pairwise(padded)])
    assert len({int(keys_seen[refs.zigzag(padded, ranks, rank)].sum()) for rank in range(ranks)}) == 1


def test_a_length_that_does_not_divide_is_refused_with_a_remedy():
    with pytest.raises(ValueError, match=r"length 30 does not split into 2 \* ranks = 8 zigzag chunks; pad it to 32"):
        refs.zigzag([0, 30], 4, 0)
    with pytest.raises(ValueError, match="rank within the group"):
        refs.striped([0, 8], 2, 3)

import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernvet.fixtures import documents
from kernvet.refs import zigzag
from kernvet.refs.batches import pad_batch, padding_multiple, split_batch
from kernvet.refs.partitions import causal_work, contiguous, hybrid_zigzag, permuted, zigzag_2d


def offsets_of(lengths):
    return [0, *itertools.accumulate(lengths)]


def batch_of(*shape):
    tokens = 1 + torch.arange(torch.Size(shape).numel()).view(shape)
    return {"tokens": tokens, "labels": tokens + 1, "loss_mask": torch.ones(shape), "position_ids": tokens + 2}


def test_worked_examples_of_partitions():
    assert [hybrid_zigzag([0, 8], 4, rank, ulysses=2).tolist() for rank in range(4)] == [[0, 1], [6, 7], [2, 3], [4, 5]]
    assert [zigzag_2d([0, 8], 2, rank, tp_y=2).tolist() for rank in range(2)] == [[0, 7, 1, 6], [2, 5, 3, 4]]
    assert permuted([0, 4], 2, 1, order=[2, 0, 3, 1]).tolist() == [3, 1]
    assert [causal_work([0, 8], contiguous([0, 8], 2, rank)) for rank in range(2)] == [10, 26]
    assert causal_work([0, 2, 2, 5], torch.tensor([1, 2, 4])) == 2 + 1 + 3


def test_worked_example_of_padding():
    padded, offsets = pad_batch(batch_of(1, 12), [0, 5, 12], padding_multiple(2))
    assert offsets == [0, 8, 16]
    assert padded["tokens"].tolist() == [[1, 2, 3, 4, 5, 0, 0, 0, 6, 7, 8, 9, 10, 11, 12, 0]]
    assert all(torch.equal(x == 0, padded["tokens"] == 0) for x in padded.values())
    assert pad_batch(batch_of(2, 6), [0, 5, 12], padding_multiple(2, tp=3))[1] == [0, 12, 24]
    assert pad_batch(batch_of(2, 6), [0, 5, 12], 4)[0]["labels"].shape == (1, 16)
    assert pad_batch(batch_of(2, 6), [0, 4, 12], 4)[0]["labels"].shape == (2, 6)


def test_rows_of_a_dense_batch_are_split_alike():
    assert split_batch(batch_of(2, 4), None, 2, 0)["tokens"].tolist() == [[1, 4], [5, 8]]


@given(documents(), st.integers(1, 8), st.integers(1, 4))
def test_every_token_is_on_one_rank_and_padding_has_no_loss(lengths, ranks, tp):
    padded, offsets = pad_batch(batch_of(1, sum(lengths)), offsets_of(lengths), padding_multiple(ranks, tp))
    shares = [split_batch(padded, offsets, ranks, rank) for rank in range(ranks)]
    tokens, labels, loss = (torch.cat([x[name] for x in shares]) for name in ("tokens", "labels", "loss_mask"))
    assert sorted(tokens[tokens > 0].tolist()) == list(range(1, sum(lengths) + 1))
    assert torch.equal(loss > 0, tokens > 0) and torch.equal(labels, (tokens + 1) * (tokens > 0))
    assert tokens.shape[1] % tp == 0


@given(st.integers(1, 5), st.integers(1, 4), st.integers(1, 4))
def test_two_level_splits_hold_every_token_once_and_balance_causal_work(outer, inner, chunk):
    ranks, offsets = outer * inner, [0, 2 * outer * inner * chunk]
    hybrid = torch.stack([hybrid_zigzag(offsets, ranks, rank, ulysses=inner) for rank in range(ranks)])
    two_d = torch.stack([zigzag_2d(offsets, outer, rank, tp_y=inner) for rank in range(outer)])
    assert sorted(hybrid.flatten().tolist()) == list(range(offsets[1]))
    assert len({causal_work(offsets, row) for row in hybrid.view(outer, -1)}) == 1
    assert torch.equal(two_d.view(ranks, -1), torch.stack([zigzag(offsets, ranks, rank) for rank in range(ranks)]))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hybrid_zigzag([0, 12], 3, 0, ulysses=2), "must divide ranks=3"),
        (lambda: hybrid_zigzag([0, 4], 3, 0, ulysses=3), "4 tokens do not split into ulysses = 3"),
        (lambda: hybrid_zigzag([0, 8], 4, 4, ulysses=2), r"0\.\.3"),
        (lambda: zigzag_2d([0, 12], 2, 0, tp_y=2), "pad it to 16"),
        (lambda: permuted([0, 4], 2, 0, order=[0, 1, 1, 3]), "once"),
        (lambda: causal_work([0, 4], torch.tensor([-1])), "outside"),
        (lambda: pad_batch(batch_of(1, 12), [5, 12], 4), "put a 0 before"),
        (lambda: pad_batch(batch_of(1, 12), [0, 5], 4), "holds 12 tokens"),
        (lambda: split_batch(batch_of(12), None, 2, 0), r"all \[B,S\]"),
    ],
)
def test_bad_arguments_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()

"""The plan by which the indexer's backward adds up dk."""

import pytest
import torch

from kernvet.kernels.tilelang import ordered_sum

pytest.importorskip("tilelang")


def test_no_two_slots_of_a_chunk_write_to_one_place():
    """This is what fixes the order on a GPU. The CPU, which runs blocks in turn, would repeat its bits anyway."""
    keys = torch.randint(-1, 30, (23, 16), dtype=torch.int32)
    chunks = 0
    for rows, places, _ in ordered_sum.in_order(keys, 2, torch.zeros(30, 128), 5 * ordered_sum.least_bytes(2, 16, 128)):
        named = keys[rows, None].expand(-1, 2, -1)
        targets = torch.where(places[: len(named)] == 0, named, -places[: len(named)])[named >= 0]
        assert len(targets.unique()) == len(targets)
        chunks += 1
    assert chunks == 5

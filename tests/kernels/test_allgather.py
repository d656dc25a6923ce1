import pytest
import torch

from kernvet.kernels.allgather import metadata

CPU = torch.device("cpu")


def test_worked_example():
    first, second = (metadata((0, 16, 40), 2, rank, CPU) for rank in range(2))
    assert first.cu_seqlens_q.tolist() == second.cu_seqlens_q.tolist() == [0, 4, 8, 14, 20]
    assert (first.cu_seqlens_k.tolist(), second.cu_seqlens_k.tolist()) == ([0, 4, 20, 26, 50], [0, 8, 20, 32, 50])
    spans = (0, 3), (0, 3), (20, 27), (4, 7), (8, 13), (8, 13), (28, 39), (14, 19)
    assert first.rows.tolist() == [row for start, end in spans for row in range(start, end + 1)]
    assert [sum(q * kv for q, kv in zip(x.q_lens, x.kv_lens)) for x in (first, second)] == [260, 260]


def test_metadata_is_cached_by_value():
    assert metadata((0, 8), 2, 0, CPU) is metadata((0, *[8]), 2, 0, CPU)


def test_a_document_that_does_not_divide_is_refused():
    with pytest.raises(ValueError, match=r"5 tokens does not split into 2 \* ranks = 4"):
        metadata((0, 5, 12), 2, 0, CPU)

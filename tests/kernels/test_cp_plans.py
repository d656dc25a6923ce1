"""What the context-parallel algorithms work out or refuse before they communicate."""

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from kernvet.kernels import cp
from kernvet.kernels.cp.allgather import contiguous_prefixes, zigzag_prefixes
from kernvet.kernels.cp.schedule import IDLE, schedule

CPU = torch.device("cpu")


def offsets(block):
    return block.documents.cu_seqlens_q.tolist(), block.documents.cu_seqlens_k.tolist()


def test_worked_example_of_all_gather():
    first, second = (zigzag_prefixes((0, 16, 40), 2, rank, CPU) for rank in range(2))
    assert offsets(first) == ([0, 4, 8, 14, 20], [0, 4, 20, 26, 50])
    assert offsets(second) == ([0, 4, 8, 14, 20], [0, 8, 20, 32, 50])
    spans = (0, 3), (0, 3), (20, 27), (4, 7), (8, 13), (8, 13), (28, 39), (14, 19)
    assert first.keys.tolist() == [row for start, end in spans for row in range(start, end + 1)]
    assert zigzag_prefixes((0, 16, *[40]), 2, 0, CPU) is first

    first, second = (contiguous_prefixes((0, 16, 40), 2, rank, CPU) for rank in range(2))
    assert (offsets(first), first.keys) == (([0, 16, 20], [0, 16, 20]), slice(0, 20))
    assert (offsets(second), second.keys) == (([0, 20], [0, 24]), slice(16, 40))


@pytest.mark.parametrize("ranks", [*range(2, 19), 64, 128])
def test_cycles_visit_every_rank_and_share_no_link(ranks):
    cycles = cp.hamiltonian_cycles(ranks)
    links = {(cycle[n - 1], cycle[n]) for cycle in cycles for n in range(ranks)}
    assert len(cycles) == {4: 2, 6: 4}.get(ranks, ranks - 1) and len(links) == len(cycles) * ranks
    assert all(sorted(cycle) == list(range(ranks)) for cycle in cycles)


def test_worked_example_of_the_schedule():
    plan = cp.adaptive_plan(torch.ones(1, 1, 16, 16, dtype=torch.bool).tril(), 4, torch.arange(16))
    assert plan.rounds == ((0, 5, 10, 15), (8, 4, 9, 12), (-1, -1, 14, 13))


@given(st.integers(1, 8).flatmap(lambda n: st.tuples(st.frozensets(st.integers(0, n * n - 1)), st.just(n))))
def test_each_task_is_done_once_by_an_owner_of_its_queries_or_keys(problem):
    tasks, ranks = problem
    taken = [(rank, task) for row in schedule(tasks, ranks) for rank, task in enumerate(row) if task != IDLE]
    assert sorted(task for _, task in taken) == sorted(tasks)
    assert all(rank in divmod(task, ranks) for rank, task in taken)


@pytest.mark.parametrize(("ranks", "length", "run"), [(2, 24, 1), (3, 24, 1), (4, 64, 1), (4, 2048, 2)])
def test_interleaved_documents_are_each_put_on_one_rank(ranks, length, run):
    document = torch.arange(length) // run % ranks
    mask = (document[:, None] == document)[None, None]
    assert len(cp.adaptive_plan(mask, ranks, torch.arange(length)).rounds) >= ranks
    assert cp.adaptive_plan(mask, ranks).rounds == (tuple(rank * (ranks + 1) for rank in range(ranks)),)


class Mesh:
    ndim, shape = 1, (4,)


def qkv(*shape):
    return [torch.zeros(shape)] * 3


DENSE, PACKED, MASK = qkv(1, 6, 4, 8), qkv(6, 4, 8), torch.ones(1, 1, 24, 24, dtype=torch.bool)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cp.allgather_packed_attention(*PACKED, torch.tensor([0, 5, 24])), r"5 tokens .* 2 \* ranks = 8"),
        (lambda: cp.allgather_packed_attention(*PACKED, torch.tensor([8, 24])), "must start at 0"),
        (lambda: cp.allgather_packed_attention(*PACKED, torch.tensor([0, 16, 8])), "never decrease"),
        (lambda: cp.allgather_packed_attention(*PACKED, torch.tensor([0, 8])), "offsets of the whole pack"),
        (lambda: cp.allgather_packed_attention(*PACKED, torch.tensor([0, 23]), balanced=False), "pack of 23"),
        (lambda: cp.allgather_dense_attention(*qkv(3, 1, 4, 8)), r"12 tokens .* 2 \* ranks = 8"),
        (lambda: cp.ring_attention(*qkv(1, 3, 4, 8), causal=True), r"12 tokens .* 2 \* ranks = 8"),
        (lambda: cp.ring_attention(*PACKED), r"\[B,S,H,D\]"),
        (lambda: cp.ring_attention(DENSE[0], *qkv(1, 6, 3, 8)[:2]), "multiple of the 3 KV heads"),
        (lambda: cp.ring_attention(DENSE[0], *qkv(1, 4, 4, 8)[:2]), "same tokens"),
        (lambda: cp.ring_attention(DENSE[0].half(), *DENSE[1:]), "must all be"),
        (lambda: cp.masked_ring_attention(*DENSE, mask=MASK[:, :, :6]), "cover the whole sequence"),
        (lambda: cp.masked_ring_attention(*DENSE, length=25), r"0\.\.24"),
        (lambda: cp.ulysses_attention(*qkv(1, 6, 6, 8)), "6 do not divide by 4 ranks"),
        (lambda: cp.ulysses_attention(*PACKED, torch.tensor([0, 24]), mask=MASK), "cannot be combined"),
        (lambda: cp.hybrid_attention(*DENSE, mesh=Mesh), "two axes"),
        (lambda: cp.hamilton_attention(*PACKED, torch.tensor([0, 6, 24])), "6 tokens .* ranks = 4"),
        (lambda: cp.hamilton_attention(*DENSE, cycles=[[0, 1, 2]]), "each of the group's ranks"),
        (lambda: cp.hamilton_attention(*DENSE, cycles=[[0, 1, 2, 3], [0, 1, 3, 2]]), "from rank 0 to rank 1"),
        (lambda: cp.adaptive_plan(MASK, 5), "24 tokens does not split"),
        (lambda: cp.adaptive_plan(MASK, 4, torch.zeros(24, dtype=torch.int64)), "once"),
        (lambda: cp.adaptive_attention(*DENSE, cp.adaptive_plan(MASK, 2)), "24 tokens in 2 parts"),
        (lambda: cp.sparse_mla_attention(DENSE[0], torch.zeros(1, 24, 8), torch.zeros(1, 6, 2)), "this rank's share"),
    ],
)
def test_what_an_algorithm_cannot_do_is_refused(call, message, monkeypatch):
    monkeypatch.setattr(dist, "get_world_size", lambda group: 4)
    monkeypatch.setattr(dist, "get_rank", lambda group: 1)
    with pytest.raises(ValueError, match=message):
        call()

"""The watch on collectives: users' calls give what they give without it, and a wait that cannot end is explained."""

import re
import threading
import time

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

from kernvet.verify import kernel
from kernvet.verify.errors import CallFailed, NoDevice, UsageError
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.ranks.groups import choose_backend, describe_backends
from kernvet.verify.ranks.pool import Pool
from kernvet.verify.ranks.trace.deadlock import Traffic, name_ranks
from kernvet.verify.ranks.trace.journal import Entry, Journal
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target
from kernvet.verify.worker.call import Setup, run_once
from kernvet.verify.worker.streams import Timing

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu), pytest.param("cuda", marks=pytest.mark.gpu)]
OPS = torch.ops._c10d_functional


def on_ranks(body, ranks, subgroup=False, device="cpu", timeout=600, transport=None, timing=Timing.USUAL, **declared):
    """Calls `body(group, mesh, device)` once on each rank, from inside a kernel."""

    @kernel("attention", partition="contiguous", backward=False, **declared)
    def calls(q, k, v, *, group, mesh):
        body(group, mesh, q.device)
        return q.new_zeros(*q.shape[:-1], v.shape[-1])

    declaration = Target.of(calls).declaration
    case = declaration.op.family.directed(declaration.space([ranks]), "cpu")[0].replace(subgroup=subgroup)
    settings = Settings(timeout=timeout, compile_timeout=timeout, transport=transport)
    with Executor(Target.of(calls), device, settings) as executor:
        executor.ask(run_once, case, {"setup": Setup(timing=timing)})
    return executor


def explanation(body, ranks, **keywords):
    with pytest.raises(CallFailed) as caught:
        on_ranks(body, ranks, **keywords)
    assert caught.value.kind == "hang", caught.value.stack
    return re.sub(r"\(test_collectives.py:\d+\)", "(here)", str(caught.value))


def plain_calls(group, mesh, device):
    rank, ranks = group.rank(), group.size()
    ahead, behind = (rank + 1) % ranks, (rank - 1) % ranks

    def full(n, value):
        return torch.full((n,), float(value), device=device)

    mine, got = full(3, rank), full(3, -1)
    if rank % 2:
        dist.recv(got, group=group, group_src=behind)
    dist.send(mine, group=group, group_dst=ahead)
    if not rank % 2:
        dist.recv(got, group=group, group_src=behind)
    assert got.tolist() == [behind] * 3

    peers = [(dist.isend, mine, behind), (dist.irecv, got, ahead)]
    for work in dist.batch_isend_irecv([dist.P2POp(op, x, group=group, group_peer=peer) for op, x, peer in peers]):
        work.wait()
    assert got.tolist() == [ahead] * 3

    got = full(ranks * (rank + 1), -1)
    rows = [peer + 1 for peer in range(ranks)]
    dist.all_to_all_single(got, full(sum(rows), rank), [rank + 1] * ranks, rows, group=group)
    assert got.tolist() == [peer for peer in range(ranks) for _ in range(rank + 1)]

    parts = [full(n, -1) for n in rows]
    dist.all_to_all(parts, [full(rank + 1, 10 * rank + peer) for peer in range(ranks)], group, async_op=True).wait()
    assert [x.tolist() for x in parts] == [[10 * peer + rank] * (peer + 1) for peer in range(ranks)]
    dist.all_gather(parts, full(rank + 1, rank), group)
    assert [x.tolist() for x in parts] == [[peer] * (peer + 1) for peer in range(ranks)]

    dist.reduce_scatter(got := full(2, -1), [full(2, peer) for peer in range(ranks)], group=group)
    assert got.tolist() == [rank * ranks] * 2
    dist.scatter(got, [full(2, peer) for peer in range(ranks)] if rank == 1 else None, group=group, group_src=1)
    dist.gather(got, parts := [full(2, -1) for _ in rows] if rank == 2 else None, group=group, group_dst=2)
    assert rank != 2 or [int(x[0]) for x in parts] == list(range(ranks))
    dist.reduce(got, op=dist.ReduceOp.MAX, group=group, group_dst=0)
    dist.broadcast(got, group=group, group_src=0)
    assert got.tolist() == [ranks - 1] * 2

    dist.all_gather_object(objects := [None] * ranks, "x" * rank, group)
    assert objects == ["x" * peer for peer in range(ranks)]
    dist.broadcast_object_list(objects := [{"from": rank}], group=group, group_src=1)
    assert objects == [{"from": 1}]
    dist.all_reduce(total := full(1, rank), group=mesh["ring"].get_group())
    assert total.item() == 2 + 2 * (rank % 2)
    dist.barrier(group)


def functional_calls(group, mesh, device):
    rank, ranks = group.rank(), group.size()
    x = torch.full((ranks,), float(rank), device=device)
    assert functional.all_reduce(x, "max", group).tolist() == [3] * 4
    assert functional.all_reduce(x, "sum", (mesh, 1)).tolist() == [1 + 4 * (rank // 2)] * 4
    assert functional.broadcast(x, 2, group).tolist() == [2] * 4
    assert functional.permute_tensor(x, [1, 2, 3, 0], group).tolist() == [(rank - 1) % 4] * 4
    assert [y.tolist() for y in functional.all_reduce_coalesced([x, 2 * x], "sum", group)] == [[6] * 4, [12] * 4]
    name = group.group_name
    assert OPS.wait_tensor(OPS.all_gather_into_tensor(x[:1], ranks, name)).tolist() == [0, 1, 2, 3]
    assert OPS.wait_tensor(OPS.reduce_scatter_tensor(x, "sum", ranks, name)).tolist() == [6]
    with torch.enable_grad():
        exchanged = functional.all_to_all_single_autograd(x.requires_grad_(), None, None, group)
        (exchanged * rank).sum().backward()
    assert exchanged.tolist() == x.grad.tolist() == [0, 1, 2, 3]
    if hasattr(OPS, "batch_p2p_ops"):
        tensors, peers = [x.detach(), torch.empty_like(x)], [(rank + 1) % 4, (rank - 1) % 4]
        _, got = map(OPS.wait_tensor, OPS.batch_p2p_ops(["isend", "irecv"], peers, [0, 0], tensors, name))
        assert got.tolist() == [peers[1]] * 4


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("body", "subgroup"), [(plain_calls, True), (functional_calls, True), (plain_calls, False)])
def test_users_calls_work_unchanged(body, subgroup, device):
    executor = on_ranks(body, 4, subgroup, device, mesh=lambda ranks: {"ring": 2, "ulysses": 2})
    on_nccl = (device != "cpu" and not subgroup) or (device == "cuda" and torch.cuda.device_count() >= 4)
    assert any("NCCL" in note for note in executor.notes) == on_nccl


@pytest.mark.parametrize("device", DEVICES[:2])
def test_on_gloo_a_functional_result_is_held_back_until_its_wait(device):
    def body(group, mesh, device):
        ops = torch.ops._c10d_functional
        gathered = ops.all_gather_into_tensor(torch.ones(1, device=device), 2, group.group_name)
        dist.barrier(group)
        assert gathered.isnan().all() and ops.wait_tensor(gathered).tolist() == [1, 1]

    on_ranks(body, 2, device=device, transport="gloo")


@pytest.mark.gpu
def test_on_nccl_a_functional_result_is_late_when_communication_is_delayed():
    def body(group, mesh, device):
        for _ in range(2):  # the first time, loading the code may wait for the device
            summed = OPS.all_reduce(torch.ones(1, device=device), "sum", group.group_name)
            early, waited = summed.clone(), OPS.wait_tensor(summed).item()
        assert (early.item(), waited) == (1, 2)

    on_ranks(body, 2, device="cuda:0", transport="nccl", timing=Timing.LATE_COMMUNICATION | Timing.LONG)


def one_scatters_alone(group, mesh, device):
    for _ in range(2):
        dist.barrier(group)
    if group.rank() == 2:
        dist.reduce_scatter(torch.zeros(1), [torch.zeros(1)] * 4, group=group)


def both_send_first(group, mesh, device):
    dist.send(torch.zeros(1), group=group, group_dst=1 - group.rank())


def axes_in_opposite_order(group, mesh, device):
    for axis in ("ring", "ulysses")[:: 1 if group.rank() in (0, 3) else -1]:
        dist.barrier(mesh.get_group(axis))


def one_reduces_functionally(group, mesh, device):
    if group.rank():
        functional.all_reduce(torch.zeros(1), "sum", group).tolist()


@pytest.mark.parametrize(
    ("body", "ranks", "expected"),
    [
        (one_scatters_alone, 4, "rank 2 is in reduce_scatter #3 (here); ranks 0, 1 and 3 have returned"),
        (both_send_first, 2, "rank 0 is in send to rank 1 (here); rank 1 is in send to rank 0 (here)"),
        (one_reduces_functionally, 2, "rank 1 is in all_reduce #1 (here); rank 0 has returned"),
        (
            axes_in_opposite_order,
            4,
            "ranks 0 and 3 are in barrier #1 on the ring axis (here); "
            "ranks 1 and 2 are in barrier #1 on the ulysses axis (here)",
        ),
    ],
)
def test_a_deadlock_is_proved_and_explained(body, ranks, expected):
    found = explanation(body, ranks, mesh=lambda ranks: {"ring": 2, "ulysses": ranks // 2})
    assert found == f"the ranks are deadlocked: {expected}"


MISMATCHES = {
    "rank 0 calls barrier #1 (here); rank 1 calls all_reduce #1 (here) of 1 float32 values, by SUM": lambda g: (
        dist.all_reduce(torch.zeros(1), group=g) if g.rank() else dist.barrier(g)
    ),
    "of 8 float32 values, by SUM; rank 1 calls all_reduce #1 (here) of 16 float32": lambda g: dist.all_reduce(
        torch.zeros(8 + 8 * g.rank()), group=g
    ),
    "by SUM; rank 1 calls all_reduce #1 (here) of 1 float32 values, by MAX": lambda g: dist.all_reduce(
        torch.zeros(1), dist.ReduceOp.MAX if g.rank() else dist.ReduceOp.SUM, g
    ),
    "with root 0; rank 1 calls broadcast #1 (here) of 4 bytes, with root 1": lambda g: dist.broadcast(
        torch.zeros(1), group=g, group_src=g.rank()
    ),
    "rank 0 calls send to rank 1 (here) of 4 bytes; rank 1 calls recv from rank 0 (here) of 8 bytes": lambda g: (
        dist.recv(torch.zeros(2), 0) if g.rank() else dist.send(torch.zeros(1), 1)
    ),
    "in all_to_all #1 (here), rank 0 sends 8 bytes to rank 1, which expects 4": lambda g: dist.all_to_all_single(
        torch.zeros(2), torch.zeros(3), [1, 1], [2, 1] if g.rank() else [1, 2], g
    ),
    "rank 1 calls barrier #1 (here); rank 0 has returned without it": lambda g: (
        g.rank() and dist.barrier(g, async_op=True)
    ),
}


@pytest.mark.parametrize("expected", MISMATCHES, ids=["kind", "size", "op", "root", "message", "splits", "count"])
def test_a_mismatch_is_reported_whether_gloo_hangs_aborts_or_lets_it_pass(expected):
    call = MISMATCHES[expected]
    found = explanation(lambda group, mesh, device: call(group), 2)
    assert found.startswith("the ranks' collectives do not match: ") and expected in found


def a_slow_rank_and_a_chain_behind_it(group, mesh, device):
    if (rank := group.rank()) == 0:
        time.sleep(1)
    else:
        dist.recv(torch.zeros(1), rank - 1 if rank == 1 else None)
    if rank < 2:
        dist.send(torch.zeros(1), rank + 1)


def a_thread_sends_later(group, mesh, device):
    sender = threading.Timer(1, dist.send, [torch.zeros(1), (group.rank() + 1) % 3])
    sender.start()
    dist.recv(torch.zeros(1), (group.rank() - 1) % 3)
    sender.join()


@pytest.mark.parametrize("body", [a_slow_rank_and_a_chain_behind_it, a_thread_sends_later])
def test_a_long_wait_that_can_end_is_no_deadlock(body):
    on_ranks(body, 3)


@pytest.mark.parametrize(
    ("gpus", "is_subgroup", "backend"),
    [
        ("abcde", True, "nccl"),
        ("aaaa", False, "nccl"),
        ("aaaa", True, "gloo"),
        ("abcda", False, "gloo"),
        ("a", False, "gloo"),
        (["a", ""], False, "gloo"),
        (["", ""], False, "gloo"),
    ],
)
def test_nccl_is_for_ranks_with_their_own_gpus_and_for_a_few_that_share(gpus, is_subgroup, backend):
    assert choose_backend(gpus, is_subgroup) == backend


def test_the_report_says_which_ranks_ran_on_nccl():
    used = {(1, False): "gloo", (4, False): "nccl", (2, False): "nccl"}
    assert describe_backends(used) == "Collectives ran on NCCL."
    assert "NCCL with 2, 4 ranks. Those of the other cases were staged" in describe_backends(
        used | {(8, False): "gloo"}
    )
    assert describe_backends({(8, False): "gloo"}).startswith("Collectives were staged")


def test_a_rank_that_has_only_begun_an_operation_is_not_blocked_in_it():
    journals = [Journal() for _ in range(3)]
    for rank in (0, 1):
        journals[rank].append(Entry(f"{rank}>{1 - rank}", 1, "send", [1 - rank], "send", ""))
    journals[0].append(Entry("all", 1, "barrier", [0, 1, 2], "barrier #1", ""))
    traffic = Traffic(3, {rank: journal.snapshot() for rank, journal in enumerate(journals)}, {2})
    assert not traffic.deadlocked() and traffic.describe_ranks().startswith("rank 0 is still running, after barrier #1")
    assert traffic.mismatch() is None


def dtensor_and_compiled_calls(group, mesh, device):
    from torch.distributed.tensor import DTensor, Partial, Shard

    x = torch.full((2, 2), float(group.rank()), device=device)
    assert DTensor.from_local(x, mesh, [Shard(0)]).full_tensor()[:, 0].tolist() == [0, 0, 1, 1]
    assert DTensor.from_local(x, mesh, [Partial()]).redistribute(mesh, [Shard(1)]).to_local().tolist() == [[1], [1]]

    def doubled_sum(x):
        dist.all_reduce(x := x * 2, group=group)
        return x + 1

    assert torch.compile(doubled_sum, backend="aot_eager", fullgraph=True)(x).tolist() == [[3, 3]] * 2


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_dtensor_and_compiled_code_work_unchanged(device):
    on_ranks(dtensor_and_compiled_calls, 2, subgroup=True, device=device)


def test_a_gpu_that_cannot_be_opened_is_named_as_the_cause(monkeypatch):
    monkeypatch.setattr("kernvet.verify.ranks.executor._PAUSES", (0,))
    with pytest.raises(UsageError, match=r"could not open the GPU: on .*rank.*(no CUDA device|invalid device ordinal)"):
        on_ranks(plain_calls, 2, device="cuda:99")


def test_a_gpu_that_is_busy_for_a_moment_is_tried_again(monkeypatch):
    refusals = [NoDevice("busy")]

    class BusyAtFirst(Pool):
        def __init__(self, *arguments):
            if refusals:
                raise refusals.pop()
            super().__init__(*arguments)

    monkeypatch.setattr("kernvet.verify.ranks.executor.Pool", BusyAtFirst)
    assert on_ranks(lambda group, mesh, device: dist.barrier(group), 2).passes == 1 and not refusals


def test_many_ranks_are_named_in_runs():
    assert name_ranks({0, 1, *range(3, 128)}, 128) == "ranks 0, 1 and 3..127"


@pytest.mark.parametrize("device", DEVICES[:2])
def test_a_deadlock_in_the_first_collective_is_proved(device):
    def body(group, mesh, device):
        x = torch.zeros(1, device=device)
        dist.recv(x, 1) if group.rank() == 0 else dist.all_gather([x.clone(), x.clone()], x)

    with pytest.raises(CallFailed, match=r"deadlocked: rank 0 is in recv .*; rank 1 is in all_gather #1"):
        on_ranks(body, 2, device=device, timeout=60)

"""Ranks: what they are handed, and what becomes of a crash or a hang."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from kernvet.verify import Unsupported, UsageError, check, kernel


@pytest.fixture
def cp(small):
    return small | {"sizes": {**small["sizes"], "heads": [2, 4]}}


@pytest.fixture
def gathered():
    """Attention of a rank's queries over all keys, with `positions` in the padded sequence for each rank."""

    class Gather(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, group):
            ctx.group, shares = group, [torch.empty_like(x) for _ in range(group.size())]
            dist.all_gather(shares, x, group=group)
            return torch.cat(shares, 1)

        @staticmethod
        def backward(ctx, grad):
            dist.all_reduce(grad := grad.clone(memory_format=torch.contiguous_format), group=ctx.group)
            return grad.chunk(ctx.group.size(), 1)[ctx.group.rank()], None

    def gathered(q, k, v, group, positions, causal=False, bias=None, sinks=None, real=None):
        keys, values = (
            Gather.apply(x.contiguous(), group).repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v)
        )
        own, everyone = positions[group.rank()], torch.cat(positions)
        s = torch.einsum("bqhd,bkhd->bhqk", q, keys) * q.shape[-1] ** -0.5
        s = s if bias is None else s + bias.expand(-1, -1, len(everyone), len(everyone))[:, :, own][..., everyone]
        s = s.masked_fill((everyone > own[:, None]) & causal | (everyone >= (real or len(everyone))), -torch.inf)
        s = s if sinks is None else torch.cat([s, sinks.view(-1, 1, 1).expand(*s.shape[:3], 1)], -1)
        return torch.einsum("bhqk,bkhd->bqhd", s.softmax(-1)[..., : len(everyone)], values), s.logsumexp(-1)

    return gathered


def test_stripes_with_replicated_inputs_and_padding_that_the_kernel_hides(cp, gathered):
    @kernel("attention", partition="striped", **cp)
    def striped(q, k, v, *, group, seqlens, causal, bias, sinks):
        positions = list(torch.arange(q.shape[1] * group.size()).view(-1, group.size()).T)
        return gathered(q, k, v, group, positions, causal, bias, sinks, real=int(seqlens[0]))

    report = check(striped, cases=25, ranks=[2, 3])
    assert report.verdict == "pass" and set(report.ranks) == {2, 3}


def test_a_partition_function_and_a_mesh(cp, gathered):
    def backwards(cu_seqlens, ranks, rank):
        return torch.arange(int(cu_seqlens[-1])).flip(0).chunk(ranks)[rank].tolist()

    @kernel("attention", partition=backwards, mesh=lambda ranks: {"ring": ranks // 2, "ulysses": 2}, **cp)
    def meshed(q, k, v, *, group, mesh, causal):
        total = torch.tensor([float(group.rank())])
        dist.all_reduce(total, group=mesh.get_group("ulysses"))
        if total != 4 * mesh.get_local_rank("ring") + 1 or mesh.get_local_rank("ulysses") != group.rank() % 2:
            raise ValueError("the mesh is not row-major over the group")
        offsets = [0, q.shape[1] * group.size()]
        return gathered(
            q, k, v, group, [torch.tensor(backwards(offsets, group.size(), r)) for r in range(group.size())], causal
        )

    report = check(meshed, cases=5, ranks="3,4")
    assert report.verdict == "pass" and set(report.ranks) == {4}


def test_a_failure_names_its_rank(cp, gathered):
    @kernel("attention", partition="contiguous", backward=False, **cp)
    def off_on_one_rank(q, k, v, *, group):
        out, _ = gathered(q, k, v, group, list(torch.arange(q.shape[1] * group.size()).chunk(group.size())))
        return out + 0.01 * (group.rank() == 2)

    (failure,) = check(off_on_one_rank, ranks=4, exitfirst=True, raises=False).failures
    assert " on rank 2, query 2" in failure.symptom and "only one rank, rank 2 of 4" in failure.patterns


@pytest.mark.parametrize(
    ("misbehave", "kind", "message"),
    [
        (lambda: 1 / 0, "exception", "on rank 1, the kernel raised ZeroDivisionError"),
        (
            lambda: os.kill(os.getpid(), signal.SIGKILL),
            "crash",
            "on rank 1, the process crashed: it was killed by SIGKILL",
        ),
        (lambda: time.sleep(1000), "hang", "rank 0 is in all_gather #1 (test_ranks.py:"),
        (lambda: (_ for _ in ()).throw(Unsupported("no")), "contract", "a refusal must come from every rank"),
    ],
)
def test_one_rank_that_breaks_down_is_one_failure(cp, gathered, misbehave, kind, message):
    @kernel("attention", partition="contiguous", **cp)
    def flaky(q, k, v, *, group):
        if group.rank() == 1:
            misbehave()
        return gathered(q, k, v, group, list(torch.arange(q.shape[1] * 2).chunk(2)))

    limit = 4 if kind == "hang" else 600
    (failure,) = check(flaky, ranks=2, exitfirst=True, timeout=limit, compile_timeout=limit, raises=False).failures
    assert failure.kind == kind and message in failure.symptom


@pytest.mark.parametrize(
    ("wait", "message"),
    [
        (lambda group: dist.barrier(), "in barrier on the default group"),
        (lambda group: group.rank() or dist.recv(torch.zeros(1), group=group, group_src=1), "in recv from rank 1"),
    ],
)
def test_a_wait_that_cannot_end_is_reported_without_a_timeout(cp, gathered, wait, message):
    @kernel("attention", partition="contiguous", backward=False, **cp)
    def waits(q, k, v, *, group):
        results = gathered(q, k, v, group, list(torch.arange(q.shape[1] * 2).chunk(2)))
        wait(group)
        return results

    (failure,) = check(waits, ranks=2, exitfirst=True, raises=False).failures
    assert failure.symptom.startswith("the ranks are deadlocked") and message in failure.symptom


@pytest.mark.parametrize(
    ("ranks", "double_buffered", "verdict"), [(1, True, "pass"), (2, True, "pass"), (2, False, "fail")]
)
def test_a_ring_may_send_to_itself_but_not_receive_into_a_buffer_in_use(cp, attend, ranks, double_buffered, verdict):
    @kernel("attention", partition="contiguous", backward=False, **cp)
    def ring(q, k, v, *, group):
        held, blocks = torch.cat([k, v], -1), []
        for _ in range(ranks):
            arriving = torch.empty_like(held) if double_buffered else held
            send = dist.P2POp(dist.isend, sent := held.clone(), group=group, group_peer=(group.rank() + 1) % ranks)
            receive = dist.P2POp(dist.irecv, arriving, group=group, group_peer=(group.rank() - 1) % ranks)
            works = dist.batch_isend_irecv([send, receive])
            blocks.append(held.clone())
            for work in works:
                work.wait()
            held = arriving.view_as(sent)
        return attend(q, *torch.cat(blocks, 1).split([k.shape[-1], v.shape[-1]], -1))

    assert check(ring, ranks=ranks, cases=2, exitfirst=True, raises=False).verdict == verdict


def test_a_segfault_is_one_failure_with_its_stack_and_the_run_goes_on(small, attend):
    @kernel("attention", **small)
    def crashes(q, k, v):
        if q.shape[2] == 24:
            os.kill(os.getpid(), signal.SIGSEGV)
        return attend(q, k, v)

    report = check(crashes, cases=10, raises=False)
    (failure,) = report.failures
    assert "SIGSEGV" in failure.symptom and "in crashes" in failure.stack
    assert report.cases > 20 and report.failed_cases < 4


def test_a_slow_first_call_gets_the_compile_timeout(attend):
    seen = set()

    @kernel(
        "attention",
        devices=["cpu"],
        dtypes=["float32"],
        sizes={"q_len": [8], "kv_len": [8], "heads": [1], "head_dim": [8]},
    )
    def compiles(q, k, v):
        time.sleep(0 if seen else 7)
        seen.add(q.shape)
        return attend(q, k, v)

    assert check(compiles, cases=1, timeout=5, compile_timeout=60).verdict == "pass"


def test_ranks_need_processes_and_a_padding_that_fits(cp):
    def function(q, k, v, *, group): ...

    with pytest.raises(UsageError, match="needs a process for each rank"):
        check(kernel("attention", partition="zigzag", **cp)(function), isolate=False)
    with pytest.raises(UsageError, match=r"pad_multiple\(\d\) returned 3; this partition needs a multiple of"):
        check(kernel("attention", partition="zigzag", pad_multiple=lambda ranks: 3, **cp)(function))


@pytest.mark.skipif(sys.platform != "linux", reason="processes are found through /proc")
@pytest.mark.parametrize("count", [12, pytest.param(200, marks=pytest.mark.slow)])
@pytest.mark.long
def test_injected_crashes_kills_and_hangs_are_reported_and_leave_nothing(count):
    script = Path(__file__).parents[2] / "ci" / "injections.py"
    result = subprocess.run([sys.executable, script, f"--count={count}"], capture_output=True, text=True)
    assert result.returncode == 0 and f"{count} of {count} were" in result.stdout, result.stdout + result.stderr

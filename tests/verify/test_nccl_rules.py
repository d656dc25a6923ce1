"""What NCCL does not allow fails on gloo, and what it allows passes. On a GPU, NCCL itself bears each one out."""

import re

import pytest
import torch
import torch.distributed as dist

from kernvet.verify import check, kernel

SIZES = {"batch": [1], "q_len": [6], "kv_len": [6], "heads": [1], "kv_heads": [1], "head_dim": [8], "value_dim": [8]}


def ring(exchange):
    """Makes a gather out of `exchange(sent, arriving, to, fro, group)`, which passes two tensors on."""

    def gather(k, v, group):
        to, fro = (dist.get_global_rank(group, (group.rank() + step) % group.size()) for step in (1, -1))
        pairs = [(k.contiguous(), v.contiguous())]
        for _ in range(group.size() - 1):
            pairs.append(tuple(map(torch.empty_like, pairs[-1])))
            for work in exchange(pairs[-2], pairs[-1], to, fro, group):
                work.wait()
        return (torch.cat(xs, 1) for xs in zip(*pairs))

    return gather


def unbatched(sends_first):
    def exchange(sent, arriving, to, fro, group):
        for x, y in zip(sent, arriving):
            calls = [(dist.isend, x, to), (dist.irecv, y, fro)][:: 1 if sends_first(group.rank()) else -1]
            yield from [call(tensor, peer, group) for call, tensor, peer in calls]

    return ring(exchange)


def batched(order, view=lambda x: x):
    def exchange(sent, arriving, to, fro, group):
        receives = [dist.P2POp(dist.irecv, view(x), fro, group, tag) for tag, x in enumerate(arriving)]
        sends = [dist.P2POp(dist.isend, view(x), to, group, tag) for tag, x in enumerate(sent)]
        return dist.batch_isend_irecv(receives[::order] + sends)

    return ring(exchange)


def with_gaps(x):
    return torch.stack([x, x], -1)[..., 0]


def listed(inputs, outputs):
    def gather(k, v, group):
        for x in (k, v):
            shares = [outputs(x) for _ in range(group.size())]
            dist.all_gather(shares, inputs(x), group=group)
            yield torch.cat(shares, 1)

    return gather


def scattered(k, v, group):
    for x in (k, v):
        slots = x.new_zeros(group.size(), group.size(), *x.shape[1:])
        slots[:, group.rank()] = x[0]
        whole = torch.empty_like(slots[0])
        dist.reduce_scatter_tensor(whole, with_gaps(slots.flatten(0, 1)), group=group)
        yield whole.flatten(0, 1)[None]


def dense(x):
    return x.clone(memory_format=torch.contiguous_format)


BROKEN = {
    "both receive first": (unbatched(lambda rank: False), 2, r"rank 0's recv .* rank 1's recv .* wait for each other"),
    "both send first": (unbatched(lambda rank: True), 2, r"rank 0's send .* rank 1's send .* wait for each other"),
    "a circle": (unbatched(lambda rank: False), 3, r"would deadlock: rank 0 in recv from rank 2 \(test_nccl_rules"),
    "tags": (batched(-1), 2, r"with tag 0 would arrive in .* with tag 1"),
    "strided input": (listed(with_gaps, dense), 2, r"all_gather #1 .* not contiguous .*: NCCL would raise"),
    "strided sum": (scattered, 2, r"reduce_scatter #1 \(test_nccl_rules.* not contiguous .*: NCCL would silently"),
}
RIGHT = {
    "odd ranks receive first": (unbatched(lambda rank: rank % 2 == 0), 3),
    "tags in order": (batched(1), 2),
    "both ends transposed": (batched(1, lambda x: x.transpose(1, 3)), 2),
    "strided list of outputs": (listed(dense, with_gaps), 2),
}


def checked(gather, ranks, declared=None, **flags):
    @kernel("attention", partition="contiguous", dtypes=["float32"], backward=False, sizes=SIZES, **declared or {})
    def gathered(q, k, v, *, group):
        k, v = gather(k, v, group)
        return torch.einsum("bhqk,bkhd->bqhd", (torch.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5).softmax(-1), v)

    return check(gathered, ranks=ranks, cases=1, jobs=1, exitfirst=True, raises=False, **flags)


@pytest.mark.parametrize("name", BROKEN)
def test_what_would_break_on_nccl_fails_on_the_cpu(name):
    gather, ranks, expected = BROKEN[name]
    (failure,) = checked(gather, ranks, device="cpu").failures
    assert failure.check == "nccl" and re.search(expected, failure.symptom), failure.symptom


@pytest.mark.parametrize("name", RIGHT)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_what_works_on_nccl_passes(name, device):
    report = checked(*RIGHT[name], device=device)
    assert report.verdict == "pass" and report.checks["nccl"]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_circle_passes_if_the_setup_has_connected_its_ranks(device):
    def connect(group):
        x = torch.zeros(1, 1, device=device)
        list(unbatched(lambda rank: rank % 2 == 0)(x, x, group))

    report = checked(*BROKEN["a circle"][:2], {"setup": connect}, device=device)
    assert report.verdict == "pass" and report.checks["nccl"]


def test_strides_that_gloo_misreads_too_are_the_cause_of_the_wrong_values():
    def summed(k, v, group):
        for x in (k, v):
            whole = with_gaps(x.new_zeros(group.size(), *x.shape[1:]))
            whole[group.rank()] = x[0]
            dist.all_reduce(whole, group=group)
            yield whole.flatten(0, 1)[None]

    (failure,) = checked(summed, 2, device="cpu").failures
    assert failure.check == "values" and re.search(r"all_reduce #1 .* not contiguous", failure.cause)


def test_a_kernel_for_gloo_can_skip_the_rules():
    assert checked(batched(-1), 2, {"skip": {"nccl": "it trains on gloo"}}, device="cpu").verdict == "pass"


@pytest.mark.gpu
@pytest.mark.parametrize("name", BROKEN)
def test_it_does_break_on_nccl(name):
    report = checked(*BROKEN[name][:2], {"skip": {"nccl": "NCCL decides"}}, transport="nccl", compile_timeout=20)
    assert [failure.check for failure in report.failures] == ["values"]

"""Tokens that every rank holds, and results of which every rank has a copy."""

import re
from pathlib import Path

import pytest
import torch

from kernvet.fixtures.attention.family import ATTENTION
from kernvet.kernels import planted
from kernvet.verify import check, kernel
from kernvet.verify.errors import BrokenContract
from kernvet.verify.numerics.oracle import Oracle

SOURCE = """
from torch import nn
from kernvet.verify import Input, define_op, layer

def two_first(cu_seqlens, ranks, rank):
    return [0, 1, *range(2 + rank, int(cu_seqlens[-1]), ranks)]

class Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, in_forward=True):
        ctx.group, x = group, x.clone()
        if in_forward:
            dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad := grad.contiguous().clone(), group=ctx.group)
        return grad, None, None

def total(x, shared, group):
    return x[shared].sum(0) + Reduce.apply(x[~shared].sum(0), group)

SIZES = {"tokens": [14], "hidden": [32]}

@define_op(inputs={"x": "tokens hidden", "y": "tokens hidden"}, outputs={"z": "tokens hidden"}, split="tokens")
def pooled(x, y):
    return y * x.sum(0)

def declared(**keywords):
    keywords |= {"partition": two_first, "pad_multiple": lambda ranks: 1}
    return kernel(pooled, sizes=SIZES, dtypes=["bfloat16"], devices=["cpu"], **keywords)

def right(x, y, *, group, shared_tokens):
    return (y.float() * total(x.float(), shared_tokens, group)).to(x.dtype)

def whole_on_each(x, y, *, group, shared_tokens):
    x, y = (t.float().where(~shared_tokens[:, None], Reduce.apply(t.float(), group, False)) for t in (x, y))
    z = right(x, y, group=group, shared_tokens=shared_tokens)
    once = z.detach() + (z - z.detach()) / group.size()
    return once.where(shared_tokens[:, None], z).bfloat16()

in_parts = declared()(right)
synced = declared(combine="synced")(whole_on_each)
synced_but_undeclared = declared()(whole_on_each)
in_parts_but_declared_synced = declared(combine="synced")(right)

@declared()
def one_copy_is_off(x, y, *, group, shared_tokens):
    off = torch.zeros_like(x)
    off[1, 5] = 8 * (group.rank() == 1)
    return right(x, y, group=group, shared_tokens=shared_tokens) + off

class Pool(nn.Module):
    def __init__(self, group, exchanges):
        super().__init__()
        self.group, self.exchanges = group, exchanges

    def forward(self, x, shared):
        return x + (total(x, shared, self.group) if self.group and self.exchanges else x.sum(0))

class Model(nn.Module):
    def __init__(self, group, exchanges=True, loss=False):
        super().__init__()
        self.first, self.pool, self.last = nn.Linear(8, 8), Pool(group, exchanges), nn.Linear(8, 8)
        self.ranks, self.loss = group.size() if group else 1, loss

    def forward(self, x, positions):
        y = self.last(self.pool(self.first(x), shared := positions < 2))
        return y[shared].square().sum() + self.ranks * y[~shared].square().sum() if self.loss else y

def as_layer(outputs={"y": "tokens 8"}, **keywords):
    return layer(
        inputs={"x": "tokens 8", "positions": Input("tokens", positions_of="tokens")}, outputs=outputs, split="tokens",
        partition=two_first, sizes={"tokens": [12]}, dtypes=["float32"], devices=["cpu"], **keywords
    )

@as_layer()
def block(group):
    return Model(group)

@as_layer({"loss": ""}, combine="mean")
def averaged_loss(group):
    return Model(group, loss=True)

class ToldWhich(Model):
    def forward(self, x, positions, shared_tokens=None):
        return self.last(self.pool(self.first(x), shared_tokens))

@as_layer()
def told_which(group):
    return ToldWhich(group)

@as_layer()
def shifted_backward(group):
    model = Model(group)
    if group:
        model.first.register_full_backward_hook(lambda module, dx, dy: (dx[0] + 1,))
    return model

@as_layer()
def block_without_exchange(group):
    return Model(group, exchanges=False)
"""


def oracle_of(partition, ranks=3, seed=0):
    @kernel("attention", partition=partition, pad_multiple=lambda ranks: 1)
    def unused(q, k, v, *, group): ...

    sizes = {"q_len": 5, "kv_len": 5, "batch": 1, "heads": 1, "kv_heads": 1, "head_dim": 8, "ranks": ranks}
    return Oracle(unused.__kernvet__, ATTENTION.make("float32", sizes, seed=seed), "cpu")


@pytest.mark.parametrize(
    ("shares", "message"),
    [
        ([[0, 1, 2], [0, 3], [4]], "repeats token 0 on some ranks only: token 0 is on ranks 0..1"),
        ([[0, 1, 2], [0, 1, 3], [0, 1]], "loses token 4"),
        ([[0, 0, 2], [0, 1, 3], [4]], "repeats token 0 on rank 0"),
    ],
)
def test_a_token_belongs_to_one_rank_or_to_all(shares, message):
    with pytest.raises(BrokenContract, match=message):
        oracle_of(lambda cu_seqlens, ranks, rank: shares[rank]).sharding.validate()


@pytest.mark.parametrize("culprit", range(3))
def test_one_wrong_element_shows_in_any_ranks_copy_wherever_the_rank_keeps_it(culprit):
    shares = [[1, 0, 4], [4, 2, 1], [3, 1, 4]]
    oracle = oracle_of(lambda cu_seqlens, ranks, rank: shares[rank])
    oracle.sharding.validate()
    expected, inputs = oracle.expected(frozenset()), [oracle.sharding.local(rank) for rank in range(3)]
    assert [x["shared_tokens"].tolist() for x in inputs] == [[n in (1, 4) for n in share] for share in shares]
    assert oracle.sharding.joined([x["grad_out"] for x in inputs], 1, "sum").equal(oracle.inputs["grad_out"])

    results = [{"out": expected["out"].value[:, share].float()} for share in shares]
    assert not oracle.mismatches(oracle.worst_version(results), expected)
    results[culprit]["out"][0, shares[culprit].index(4), 0, 3] += 0.01
    assert [x.index for x in oracle.mismatches(oracle.worst_version(results), expected)] == [(0, 4, 0, 3)]


def test_rounded_parts_are_allowed_only_where_copies_are_added():
    shared = oracle_of(lambda cu_seqlens, ranks, rank: [0, 1, 2 + rank]).expected(frozenset())
    apart = oracle_of(lambda cu_seqlens, ranks, rank: torch.arange(5)[rank::3]).expected(frozenset())
    assert shared["out"].sigma.equal(apart["out"].sigma) and shared["dk"].sigma[:, 2:].equal(apart["dk"].sigma[:, 2:])
    assert (shared["dk"].sigma[:, :2] > apart["dk"].sigma[:, :2]).all()


@pytest.mark.parametrize("ranks", [2, pytest.param([1, 3], marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("name", ["in_parts", "synced", "block", "averaged_loss", "told_which"])
def test_a_right_op_or_layer_passes(kernel_file, name, ranks):
    assert check(f"{kernel_file(SOURCE)}:{name}", cases=0, ranks=ranks, strict=True).verdict == "pass"


@pytest.mark.parametrize(
    ("name", "cause", "advice"),
    [
        ("one_copy_is_off", "copies of z on the shared tokens differ: it is right only on rank 0", ""),
        ("synced_but_undeclared", "each rank returns the whole of dx on the shared tokens", 'combine="synced"'),
        ("in_parts_but_declared_synced", "only its part of dx on the shared tokens", 'combine="sum"'),
        ("shifted_backward", "the backward of first is the first to depart", ""),
        ("block_without_exchange", "does not depend on the other ranks' tokens, but must: the output of pool", ""),
    ],
)
def test_a_fault_is_found_with_its_cause(kernel_file, name, cause, advice):
    (failure,) = check(f"{kernel_file(SOURCE)}:{name}", cases=0, ranks=2, exitfirst=True, raises=False).failures
    assert cause in failure.cause and failure.declaration == advice


def test_keys_that_never_go_round_the_ring_are_found():
    fault = planted.FAULTS["prefix_path_skips_the_ring"]
    target = "kernvet.kernels.planted:prefix_path_skips_the_ring"
    (failure,) = check(target, cases=0, ranks=2, device="cpu", exitfirst=True, raises=False).failures
    assert re.search(fault.cause, failure.cause) and "shared and other tokens" in failure.symptom


def test_a_gradient_that_the_kernel_all_reduces_is_told_to_be_declared(kernel_file):
    source = """
    @define_op(inputs={"x": "tokens hidden", "gain": "hidden"}, outputs={"y": "tokens hidden"}, split="tokens")
    def scaled(x, gain):
        return x * gain

    @kernel(scaled, partition="striped", sizes=SIZES, dtypes=["float32"], devices=["cpu"])
    def reduces(x, gain, *, group):
        return x * Reduce.apply(gain, group, False)
    """
    path = kernel_file(SOURCE + source.replace("\n    ", "\n"))
    (failure,) = check(f"{path}:reduces", cases=0, ranks=2, exitfirst=True, raises=False).failures
    assert "dgain is exactly 2x too large" in failure.cause and failure.declaration == 'combine="synced"'


@pytest.mark.slow
def test_the_manuals_fixed_prefix_works(kernel_file):
    manual = (Path(__file__).parents[2] / "docs" / "context-parallel.md").read_text()
    (example,) = (x for x in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "shared_tokens" in x)
    ring = """
from kernvet.kernels.planted.shared_tokens import PrefixRing

def my_ring(q, k, v, group, num_replicated_prefix):
    return PrefixRing()(q, k, v, num_replicated_prefix, group, q.shape[-1] ** -0.5)
"""
    assert check(f"{kernel_file(ring + example)}:joint", cases=3, ranks=3, device="cpu", strict=True).verdict == "pass"

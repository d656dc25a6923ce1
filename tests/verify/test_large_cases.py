"""What keeps a case of gigabytes within time and memory, tried on small ones."""

import gc
import multiprocessing
import os
import threading
import weakref

import pytest
import torch

from kernvet.fixtures import Space, inputs, pieces
from kernvet.refs import sparse_mla
from kernvet.refs.chunked import slots
from kernvet.verify import check
from kernvet.verify.casefiles.ahead import Draw, DrawnAhead
from kernvet.verify.checks.examine import examine
from kernvet.verify.checks.runner import Runner
from kernvet.verify.checks.trial import Trial
from kernvet.verify.numerics.oracle import Oracle
from kernvet.verify.ops.catalogue import OPS
from kernvet.verify.ranks import transport
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.settings import Settings
from kernvet.verify.spec import size_policy
from kernvet.verify.spec.discovery import resolve_one
from kernvet.verify.spec.recent import Recent

SPARSE = OPS["sparse_mla"]
GLM5 = SPARSE.family.models(Space())["glm5-32k"]
SMALL = GLM5.replace(q_len=50, kv_len=300, heads=2, topk=40, head_dim=16, value_dim=16)


@pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="this Python was built without memfd_create")
def test_large_results_arrive_whole_and_leave_no_descriptor():
    large = torch.randn(2**12 + 1, 2**11).bfloat16()
    message = {"large": large.T, "small": torch.arange(3), "again": large + 1}
    ours, theirs = multiprocessing.Pipe()
    before = set(os.listdir("/proc/self/fd"))
    sender = threading.Thread(target=transport.send, args=(theirs, message))
    sender.start()
    received = transport.receive(ours)
    sender.join()
    assert all(torch.equal(received[name], x) for name, x in message.items())
    assert len(set(os.listdir("/proc/self/fd")) - before) == 2  # one mapping for each large tensor
    del received
    assert set(os.listdir("/proc/self/fd")) == before


def test_a_case_of_gigabytes_evicts_all_others():
    built = []
    recent = Recent(SPARSE, built.append, most=4)
    for case in (SMALL, SMALL, GLM5, GLM5, SMALL):
        recent(case)
    assert built == [SMALL, GLM5, SMALL]


def test_a_case_of_gigabytes_says_that_it_had_no_history_check(monkeypatch):
    monkeypatch.setattr(size_policy, "_GIGABYTES_OF_RESULTS", 1)
    report = check("torch_sparse_mla", cases=0, device="cpu")
    assert report.verdict == "pass" and report.checks["values"] and "gigabytes" in report.not_run["history"]


@pytest.mark.parametrize("name", ["sparse_mla", "compressed_mla"])
def test_inputs_drawn_in_pieces_are_distinct_and_do_not_depend_on_the_cores(name, monkeypatch):
    monkeypatch.setattr(pieces, "_PIECE", 100)
    model = OPS[name].family.models(Space())["glm5-32k"]
    documents = {"q_len": (50,), "kv_len": (300,)} if model.documents else {}
    case = model.replace(q_len=50, kv_len=300, heads=2, topk=40, head_dim=16, documents=documents)
    case = case.replace(value_dim=16) if name == "sparse_mla" else case
    drawn = inputs(case)
    monkeypatch.setattr(os, "cpu_count", lambda: 1)
    torch.testing.assert_close(inputs(case), drawn, rtol=0, atol=0)
    q, indices = drawn["q"].float().view(100, 16), drawn["indices"].view(50, 40)
    assert len(q.unique(dim=0)) == 100 and abs(q.std() - 1) < 0.1 and len(indices.unique(dim=0)) == 50
    assert all(len(row.unique()) == 40 and 0 <= row.min() <= row.max() <= 250 + n for n, row in enumerate(indices))


def test_a_narrow_sigma_is_the_same_sigma(monkeypatch):
    wide = sparse_mla(**inputs(SMALL), scale=0.25)
    monkeypatch.setattr(slots, "_NARROW_SIGMA", 1)
    for name, narrow in sparse_mla(**inputs(SMALL), scale=0.25).items():
        assert torch.equal(narrow.value, wide[name].value)
        torch.testing.assert_close(narrow.sigma.double(), wide[name].sigma, rtol=1e-6, atol=0)


def test_empty_slots_that_the_reference_leaves_out_change_nothing():
    tensors = inputs(SMALL)
    spread = torch.full((*tensors["indices"].shape, 5), -1, dtype=torch.int32)
    spread[..., 3] = tensors["indices"]
    dense = sparse_mla(**tensors, scale=0.25)
    for name, sparse in sparse_mla(**tensors | {"indices": spread.flatten(-2)}, scale=0.25).items():
        torch.testing.assert_close(sparse.value, dense[name].value, rtol=1e-10, atol=1e-12)


def test_large_inputs_are_drawn_once_and_sent_to_the_worker(monkeypatch):
    monkeypatch.setattr(size_policy, "_SLOW_TO_DRAW", 1)
    monkeypatch.setattr(transport, "_MIN_SHARED_BYTES", 1)
    ahead, drawn = DrawnAhead(), []

    def other_values(draw):  # which the worker cannot draw by itself
        drawn.append(draw.case)
        return inputs(draw.case.replace(seed=99))

    monkeypatch.setattr(Draw, "inputs", other_values)
    with Executor(resolve_one("torch_sparse_mla"), "cpu", Settings()) as executor:
        for _ in range(2):
            ahead.expect([Draw(SPARSE, SMALL, executor.declaration.space())])
            outcome = examine(Trial(Runner(executor, draw=ahead.inputs), SMALL), ())
            assert outcome.ran == ["values"] and not outcome.finding
    assert drawn == [SMALL]


@pytest.mark.parametrize("jobs", [1, 2])
def test_the_reference_of_a_case_of_gigabytes_is_freed_before_the_next(jobs, monkeypatch):
    monkeypatch.setattr(size_policy, "_GIGABYTES_OF_RESULTS", 1)
    alive, held, compute = weakref.WeakSet(), [], Oracle.compute

    def counted(oracle, *args, **keywords):
        alive.add(oracle)
        held.append(len({x.case for x in alive}))
        return compute(oracle, *args, **keywords)

    monkeypatch.setattr(Oracle, "compute", counted)
    gc.disable()  # a cycle would keep gigabytes until the next collection
    try:
        report = check("torch_sparse_mla", cases=0, device="cpu", jobs=jobs)
    finally:
        gc.enable()
    assert report.cases > 2 and set(held) == {1}

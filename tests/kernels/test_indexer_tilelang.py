"""What `kernvet check` does not reach of the indexer's library: GPU builds, bad input, budgets and training."""

import shutil

import pytest
import torch

from kernvet.kernels.declared.indexer_tilelang import declare_backend
from kernvet.kernels.tilelang import indexer_programs, target
from kernvet.kernels.tilelang.indexer import BACKENDS, indexer, indexer_loss, indexer_scores
from kernvet.verify import check

needs_tilelang = pytest.mark.skipif(bool(target.missing()), reason=str(target.missing()))
backends = pytest.mark.parametrize(
    "backend", [pytest.param(x, marks=[needs_tilelang] * (x == "tilelang")) for x in BACKENDS]
)


def operands(q_len=12, kv_len=12):
    torch.manual_seed(0)
    return torch.randn(2, q_len, 3, 16), torch.randn(2, kv_len, 16), torch.randn(2, q_len, 3)


@backends
def test_every_backend_trains(backend):
    leaves = [x.requires_grad_() for x in operands()]
    indices = indexer(*leaves, topk=4, causal=True, backend=backend)
    wanted = torch.randn(indices.shape).masked_fill(indices < 0, -torch.inf).softmax(-1)
    optimiser, losses = torch.optim.Adam(leaves, lr=0.05), []
    for _ in range(40):
        optimiser.zero_grad()
        losses.append(indexer_loss(*leaves, indices, wanted, backend=backend))
        losses[-1].backward()
        optimiser.step()
    assert losses[-1] < losses[0] / 10


@backends
def test_keys_come_in_rising_order_and_others_score_minus_infinity(backend):
    q, k, w = operands()
    assert indexer(q, k, w, topk=5, window=2, backend=backend)[0, 4].tolist() == [0, 1, 2, -1, -1]
    scores = indexer_scores(q, k, w, window=2, backend=backend)
    assert torch.equal(scores.isneginf(), torch.ones(2, 12, 12, dtype=torch.bool).triu(-1))


@backends
def test_an_index_past_the_keys_is_empty_and_count_replaces_n(backend):
    indices, wanted = torch.tensor([3, 12, 5]).expand(2, 12, 3), torch.tensor([0.4, 0, 0.6]).expand(2, 12, 3)
    plain = indexer_loss(*operands(), indices[..., ::2], wanted[..., ::2], backend=backend)
    torch.testing.assert_close(indexer_loss(*operands(), indices, wanted, count=48, backend=backend), plain / 2)


@backends
@pytest.mark.parametrize(("q_len", "kv_len"), [(0, 4), (4, 0)])
def test_no_tokens(backend, q_len, kv_len):
    leaves = [x.requires_grad_() for x in operands(q_len, kv_len)]
    indices = indexer(*leaves, topk=2, backend=backend)
    assert indices.shape == (2, q_len, 2) and (indices == -1).all()
    loss = indexer_loss(*leaves, indices, torch.zeros(indices.shape), backend=backend)
    assert loss == 0 and not any(x.any() for x in torch.autograd.grad(loss, leaves))


@needs_tilelang
def test_the_backward_keeps_to_its_budget_whatever_the_batch():
    q, k, w = (x.repeat(4, *[1] * (x.dim() - 1)).requires_grad_() for x in operands(16, 64))
    indices, wanted = torch.arange(64).expand(8, 16, 64), torch.full((8, 16, 64), 1 / 64)

    def largest_allocation(budget):
        loss = indexer_loss(q, k, w, indices, wanted, scratch_bytes=budget)
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            loss.backward()
        return max(event.self_cpu_memory_usage for event in profile.function_events)

    assert largest_allocation(2**19) <= 2**19 < 2**22 <= largest_allocation(2**30)


Q, K, W = operands()
INDICES, WANTED = torch.zeros(2, 12, 1, dtype=torch.int32), torch.ones(2, 12, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: indexer(Q, K, W, topk=2, backend="cudnn"), "backend='cudnn' must be one of"),
        (lambda: indexer(Q, K[:1], W, topk=2), r"got q \[2, 12, 3, 16\], k \[1, 12, 16\]"),
        (lambda: indexer(Q, K.half(), W, topk=2), "q and k must share"),
        (lambda: indexer(Q, K, W, topk=0), "topk=0"),
        (lambda: indexer(Q, K.to("meta"), W, topk=2), "k is on meta"),
        (lambda: indexer_scores(Q, K, W, starts=INDICES), "starts must be integers"),
        (lambda: indexer_scores(Q.repeat(1, 1, 1, 17), K.repeat(1, 1, 17), W), "head_dim=272"),
        (lambda: indexer_loss(Q, K, W[..., :2], INDICES, WANTED), r"w \[2, 12, 2\]"),
        (lambda: indexer_loss(Q, K, W, WANTED, WANTED), "indices must be integers"),
        (lambda: indexer_loss(Q, K, W, INDICES, WANTED[:1]), "target must be"),
        (lambda: indexer_loss(Q, K, W, INDICES, WANTED, loss_mask=WANTED[..., 0]), "loss_mask must be boolean"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


_QUICK = {"all_scores": torch.float16, "chosen_scores": torch.bfloat16, "chosen_gradients": torch.bfloat16}


@needs_tilelang
@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
@pytest.mark.parametrize(
    ("name", "width", "dtype"),
    [
        pytest.param(name, width, dtype, marks=[pytest.mark.slow] * ((width, dtype) != (128, quick)))
        for name, quick in _QUICK.items()
        for width in (128, 256)
        for dtype in target.DTYPES
    ],
    ids=str,
)
@pytest.mark.long
def test_compiles_for_hopper(name, width, dtype):
    build = getattr(indexer_programs, name)(width, dtype).compile_only()
    assert build.shared_bytes <= target.SHARED_BYTES
    assert "Atomic" not in build.source
    if dtype != torch.float32:
        assert "wgmma" in build.source
        assert width > 128 or not build.spilled_bytes


@needs_tilelang
@pytest.mark.slow
def test_wide_heads():
    for declared in declare_backend("tilelang", dtypes=["bfloat16"], sizes={"head_dim": [129, 256]}):
        assert check(declared, cases=10, strict=True).verdict == "pass"

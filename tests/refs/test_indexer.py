"""The references of topk, indexer and indexer_loss on worked examples and bad input."""

import math

import pytest
import torch

from kernvet.refs import plain
from kernvet.refs.chunked.blocks import BLOCK_ELEMENTS
from kernvet.refs.chunked.indexer import indexer
from kernvet.refs.chunked.indexer_loss import indexer_loss
from kernvet.refs.chunked.topk import topk


@pytest.fixture(params=[2**17, 40], ids=["whole", "in blocks"])
def blocks(request, monkeypatch):
    monkeypatch.setitem(BLOCK_ELEMENTS, "cpu", request.param)


def operands(q_len=9, kv_len=9):
    torch.manual_seed(0)
    return [torch.randn(shape, dtype=torch.float64) for shape in ((2, q_len, 3, 4), (2, kv_len, 4), (2, q_len, 3))]


def test_topk_keeps_to_each_range(blocks):
    scores = torch.tensor([[5.0, 1, 4, 2, 3, 9]]).repeat(9, 1)
    scores[8, 1] = -math.inf
    starts, ends = torch.tensor([0, 1, 1, 2, 3, 6, 0, 4, 1]), torch.tensor([6, 5, 4, 4, 3, 6, 1, 2, 3])
    expected = [[5, 0, 2], [2, 4, 3], [2, 3, 1], [2, 3, -1], [-1] * 3, [-1] * 3, [0, -1, -1], [-1] * 3, [2, 1, -1]]
    assert topk(scores, starts, ends, k=3)["indices"].value.tolist() == expected
    assert plain.topk(scores, starts, ends, k=3).tolist() == expected
    assert topk(scores, starts, ends, k=8)["indices"].value[0].tolist() == [5, 0, 2, 4, 3, 1, -1, -1]


@pytest.mark.parametrize(
    ("kv_len", "options", "is_candidate"),
    [
        (9, {}, lambda t, j: True),
        (9, {"causal": True}, lambda t, j: j <= t),
        (12, {"causal": True}, lambda t, j: j <= t + 3),
        (5, {"causal": True}, lambda t, j: j <= t - 4),
        (12, {"causal": True, "causal_align": "top_left"}, lambda t, j: j <= t),
        (9, {"window": 2, "starts": torch.tensor([[0] * 4 + [4] * 5] * 2)}, lambda t, j: 4 * (t >= 4) <= j <= t - 2),
        (4, {"ratio": 2}, lambda t, j: j < (t + 1) // 2),
        (9, {"causal": True, "ends": torch.full((2, 9), 5)}, lambda t, j: j <= min(t, 4)),
    ],
)
def test_the_indexers_candidates(blocks, kv_len, options, is_candidate):
    q, k, w = operands(kv_len=kv_len)
    expected = [[[is_candidate(t, j) for j in range(kv_len)] for t in range(9)]] * 2
    assert indexer(q, k, w, topk=3, **options)["scores"].sigma.isfinite().tolist() == expected
    assert plain.indexer(q, k, w, topk=3, **options)[1].isfinite().tolist() == expected


def loss_inputs():
    q, k, w = operands(q_len=5)
    indices = torch.rand(2, 5, 9).argsort()[..., :4]
    indices[0, 0], indices[0, 1, 1:], indices[1, 2, 1] = -1, -1, -1
    target = torch.randn(2, 5, 4, dtype=torch.float64).masked_fill(indices < 0, -math.inf).softmax(-1).nan_to_num()
    return q, k, w, indices, target


def test_loss_against_finite_differences():
    *leaves, indices, target = loss_inputs()

    class Loss(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return indexer_loss(*inputs, indices, target)["loss"].value

        @staticmethod
        def backward(ctx, grad):
            results = indexer_loss(*ctx.saved_tensors, indices, target, grad_out=grad)
            return tuple(results[name].value for name in ("dq", "dk", "dw"))

    assert torch.autograd.gradcheck(Loss.apply, [x.requires_grad_() for x in leaves], fast_mode=True)


def test_a_mask_that_keeps_no_row_gives_zeros():
    mask = torch.zeros(2, 5, dtype=torch.bool)
    results = indexer_loss(*loss_inputs(), loss_mask=mask, grad_out=torch.tensor(1.0))
    assert not any(x.value.any() for x in results.values())


@pytest.mark.parametrize(("product", "either"), [(0.0, True), (-1e-8, True), (-1e-3, False)])
def test_either_slope_is_correct_only_within_rounding_of_the_kink(product, either):
    q, k = torch.tensor([[[[1.0, 1, 1]]]]), torch.tensor([[[1.0, -1, product], [-1, -1, -1]]])
    indices, target = torch.tensor([[[0, 1]]]), torch.tensor([[[1.0, 0]]])
    dk = indexer_loss(q, k, torch.ones(1, 1, 1), indices, target, scale=1, grad_out=torch.tensor(1.0))["dk"]
    assert not dk.value.any()
    assert bool(dk.sigma[0, 0, 0] > 0.25) == either  # with a slope of 1 it would be -0.5
    assert dk.sigma[0, 1].max() < 1e-20


Q, K, W, INDICES, TARGET = loss_inputs()
ROW = torch.zeros(1, dtype=torch.int32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: topk(torch.zeros(4), ROW, ROW, k=1), r"scores must be floating point \[T,N\]"),
        (lambda: topk(torch.zeros(2, 4), ROW, ROW, k=1), "one for each row"),
        (lambda: topk(torch.zeros(1, 4), ROW, ROW + 5, k=1), "ends holds 5"),
        (lambda: topk(torch.zeros(1, 4), ROW, ROW, k=0), "positive integer"),
        (lambda: topk(torch.full((1, 4), math.nan), ROW, ROW + 1, k=1), "NaN"),
        (lambda: indexer(Q, K[..., :2], W, topk=1), "head size"),
        (lambda: indexer(Q, K, W, topk=1, window=(3, 0)), "window="),
        (lambda: indexer(Q, K, W, topk=1, ratio=0), "ratio=0"),
        (lambda: indexer_loss(Q, K, W, INDICES + 9, TARGET), "one of the 9 keys"),
        (lambda: indexer_loss(Q, K, W, INDICES, TARGET[..., :2]), "shape of indices"),
        (lambda: indexer_loss(Q, K, W, INDICES, -TARGET), "probabilities"),
        (lambda: indexer_loss(Q, K, W, INDICES, TARGET, loss_mask=torch.ones(2, 5)), "boolean"),
        (lambda: indexer_loss(Q, K, W, INDICES, TARGET, grad_out=torch.ones(1)), "scalar"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()

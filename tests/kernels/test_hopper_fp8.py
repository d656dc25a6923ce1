"""Attention on a GPU's FP8 tensor cores, whose sums are shorter than float32's, passes with `quantises`."""

import pytest
import torch

from kernvet.verify import check, kernel

triton = pytest.importorskip("triton")
tl = triton.language
FP8 = dict.fromkeys("qkvp", "float8_e4m3fn")


@triton.jit(do_not_specialize=["q_len", "kv_len"])
def _attend(Q, K, V, Out, Scale, q_len, kv_len, TILE: tl.constexpr, D: tl.constexpr):
    head, rows = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    channels = tl.arange(0, D)[None, :]
    q = tl.load(Q + (head * q_len + rows) * D + channels, rows < q_len, 0.0)
    largest, total, out = (
        tl.full([TILE], -1e30, tl.float32),
        tl.zeros([TILE], tl.float32),
        tl.zeros([TILE, D], tl.float32),
    )
    for start in range(0, kv_len, TILE):
        keys = start + tl.arange(0, TILE)
        places, exist = (head * kv_len + keys[:, None]) * D + channels, keys[:, None] < kv_len
        scores = tl.dot(q, tl.trans(tl.load(K + places, exist, 0.0))) * tl.load(Scale)
        scores = tl.where(keys[None, :] < kv_len, scores, -float("inf"))
        new = tl.maximum(largest, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - new[:, None]), tl.exp(largest - new)
        out = tl.dot((448 * weights).to(tl.float8e4nv), tl.load(V + places, exist, 0.0), out * shrink[:, None])
        largest, total = new, total * shrink + tl.sum(weights, 1)
    tl.store(Out + (head * q_len + rows) * D + channels, out / (448 * total[:, None]), rows < q_len)


def _narrowed(x, heads):
    scale = x.float().abs().max().clamp(min=1e-30) / 448
    return (x.float() / scale).repeat_interleave(heads // x.shape[1], 1).contiguous().to(torch.float8_e4m3fn), scale


def _attention(q, k, v):
    (batch, heads, q_len, size), out = q.shape, q.new_empty(q.shape, dtype=torch.float32)
    (q8, q_scale), (k8, k_scale), (v8, v_scale) = (_narrowed(x, heads) for x in (q, k, v))
    grid = triton.cdiv(q_len, 64), batch * heads
    _attend[grid](q8, k8, v8, out, q_scale * k_scale * size**-0.5, q_len, k.shape[2], 64, size)
    return (out * v_scale).to(q.dtype)


def _declared(**keywords):
    sizes = {"head_dim": [128], "value_dim": [128]}
    declare = kernel("attention", layout="bhsd", dtypes=["bfloat16"], backward=False, sizes=sizes, **keywords)
    return declare(lambda q, k, v: _attention(q, k, v))


@pytest.mark.gpu
def test_it_passes_when_it_says_so_and_fails_when_it_does_not():
    assert check(_declared(quantises=FP8), isolate=False).verdict == "pass"
    assert check(_declared(), cases=0, exitfirst=True, isolate=False, raises=False).verdict == "fail"

"""The stand-ins are right as kernels, and keep the conventions of the real calls that a framework's merge relies on."""

import subprocess
import sys

import pytest
import torch

from kernvet.kernels import stand_ins
from kernvet.kernels.stand_ins import flash_attn, torch_npu
from kernvet.verify import kernel

pytestmark = pytest.mark.kernvet(cases=8, strict=True)

TRIANGLE = torch.ones(2048, 2048, dtype=torch.bool).triu(1)
SIZES = {"q_len": range(1, 300), "kv_len": range(1, 300)}
ANY = {"devices": ["cpu"], "sizes": SIZES, "deterministic": True}
FLASH = ANY | {"dtypes": ["bfloat16", "float16"], "where": lambda c: c.head_dim == c.value_dim <= 256}
AXES = {"BSND": (0, 1, 2, 3), "BSH": (0, 1, 2, 3), "SBH": (1, 0, 2, 3), "BNSD": (0, 2, 1, 3)}


@kernel("attention", **FLASH)
def flash(q, k, v, *, scale, causal, window=(-1, -1), softcap=0.0, alibi_slopes=None):
    out, lse, _ = flash_attn.flash_attn_func(q, k, v, 0.0, scale, causal, window, softcap, alibi_slopes, False, True)
    return (out, lse) if alibi_slopes is None else out  # see test_causal_alibi_moves_lse


@kernel("varlen_attention", **FLASH)
def flash_packed(q, k, v, cu_q, cu_k, *, max_seqlen_q, max_seqlen_k, scale, causal, window=(-1, -1), softcap=0.0):
    documents = cu_q, cu_k, max_seqlen_q, max_seqlen_k
    options = 0.0, scale, causal, window, softcap
    return flash_attn.flash_attn_varlen_func(q, k, v, *documents, *options, return_attn_probs=True)[:2]


def band(causal, window):
    if window is None:
        return {"atten_mask": TRIANGLE, "sparse_mode": 3} if causal else {}
    left, right = (2**31 - 1 if n < 0 else n for n in (window[0], 0 if causal else window[1]))
    return {"atten_mask": TRIANGLE, "sparse_mode": 4, "pre_tockens": left, "next_tockens": right}


@kernel("attention", params={"order": list(AXES)}, **ANY)
def npu(q, k, v, *, scale, causal, order, window=None):
    tensors = (x.permute(AXES[order]).flatten(len(order) - 1) for x in (q, k, v))
    out, largest, total, *_ = torch_npu.npu_fusion_attention(
        *tensors, q.shape[2], order, scale=scale, **band(causal, window)
    )
    out = out.unflatten(2, (q.shape[2], -1)) if len(order) == 3 else out
    return out.permute(AXES[order]), (largest + total.log())[..., 7]


@kernel("varlen_attention", **ANY)
def npu_packed(q, k, v, cu_q, cu_k, *, scale, causal, window=None):
    ends = {"actual_seq_qlen": cu_q[1:].tolist(), "actual_seq_kvlen": cu_k[1:].tolist(), "softmax_layout": "TND"}
    out, largest, total, *_ = torch_npu.npu_fusion_attention(
        q, k, v, q.shape[1], "TND", scale=scale, **ends, **band(causal, window)
    )
    return out, (largest + total.log())[..., 0].T


@pytest.mark.slow
@kernel(
    "attention", causal_align="top_left", params={"mode": [0, 1, 2]}, where=lambda c: c.mode < 2 or not c.mask, **ANY
)
def npu_masked(q, k, v, *, scale, causal, mode, mask=None):
    if mode == 2:
        hidden = TRIANGLE if causal else None
    else:
        hidden = (TRIANGLE[: q.shape[1], : k.shape[1]] & causal) | (False if mask is None else ~mask)
    return torch_npu.npu_fusion_attention(
        q, k, v, q.shape[2], "BSND", atten_mask=hidden, scale=scale, sparse_mode=mode
    )[0]


@pytest.mark.slow
@kernel(
    "attention",
    layout="bhsd",
    setup=lambda: stand_ins.install("aten"),
    **ANY | {"where": lambda c: c.q_len == c.kv_len},
)
def aten(q, k, v, *, scale, causal):
    return torch.ops.aten._scaled_dot_product_flash_attention(q, k, v, is_causal=causal, scale=scale)[:2]


def tensors(*shape, dtype=torch.float16):
    return torch.randn(4, *shape, generator=torch.Generator().manual_seed(0)).to(dtype)


def test_causal_alibi_moves_lse_as_in_flash_attn():
    q, k, v, _ = tensors(1, 5, 2, 8)
    slopes = torch.tensor([0.5, 0.25])
    lse = flash_attn.flash_attn_func(q, k, v, 0.0, 1.0, True, alibi_slopes=slopes, return_attn_probs=True)[1]
    scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), k.float()) + slopes[:, None, None] * torch.arange(5)
    torch.testing.assert_close(lse, scores.masked_fill(TRIANGLE[:5, :5], -torch.inf).logsumexp(-1))


def test_a_row_without_keys_has_an_lse_of_plus_infinity():
    q, k, v, _ = tensors(1, 3, 1, 8)
    out, lse, *_ = flash_attn._flash_attn_forward(q, k[:, :1], v[:, :1], 0.0, 1.0, True, -1, -1, 0.0, None, False)
    assert lse[0, 0, :2].isposinf().all() and not out[0, :2].any() and torch.equal(out[0, 2], v[0, 0])


def test_packed_npu_statistics_lie_head_by_head_in_each_document_and_serve_a_block_of_keys():
    q, k, v, dout = tensors(7, 2, 8, dtype=torch.float32)
    ends = {"actual_seq_qlen": [3, 7, 0], "actual_seq_kvlen": [3, 7, 0]}
    out, largest, total, *_ = torch_npu.npu_fusion_attention(q, k.requires_grad_(), v, 2, "TND", **ends)
    lse = [torch.einsum("qhd,khd->hqk", q[x], k[x]).logsumexp(-1).flatten() for x in (slice(3), slice(3, 7))]
    assert largest.shape == (7, 2, 8)
    torch.testing.assert_close((largest + total.log())[..., 0].flatten(), torch.cat(lse))

    block, saved = [0, 3, 4], {"softmax_max": largest, "softmax_sum": total, "attention_in": out}
    ends["actual_seq_kvlen"] = [1, 3, 0]
    dk = torch_npu.npu_fusion_attention_grad(q, k[block], v[block], dout, 2, "TND", **saved, **ends)[1]
    torch.testing.assert_close(dk, torch.autograd.grad(out, k, dout)[0][block])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: flash_attn.flash_attn_func(x, x, x, 0.1), "does not support dropout"),
        (lambda x: flash_attn.flash_attn_func(*[x.float()] * 3), "all float16 or all bfloat16"),
        (
            lambda x: flash_attn.flash_attn_varlen_func(*[x[0]] * 3, *[torch.tensor([0, 4]).int()] * 2, 3, 4),
            "max_seqlen",
        ),
        (lambda x: torch_npu.npu_fusion_attention(x, x, x, 2, "BSND", pse=x), "does not support pse"),
        (lambda x: torch_npu.npu_fusion_attention(x, x, x, 2, "BSND", sparse_mode=7), "sparse_mode=7"),
        (lambda x: torch_npu.npu_fusion_attention(x, x, x, 2, "BSND", None, None, x, sparse_mode=3), "2048 x 2048"),
        (lambda x: stand_ins.install("flash-attn"), "'flash_attn'"),
    ],
)
def test_what_a_stand_in_cannot_do_is_named(call, message):
    with pytest.raises((RuntimeError, ValueError), match=message):
        call(tensors(1, 4, 2, 8)[0])


@pytest.mark.slow
def test_stand_ins_import_under_the_real_names_but_never_replace_an_import():
    script = """
import importlib.util, sys, types, pytest, torch
from kernvet.kernels.stand_ins import install
sys.modules["torch_npu"] = types.ModuleType("torch_npu")
pytest.raises(RuntimeError, install, "torch_npu").match("imported already")
del sys.modules["torch_npu"]
install("flash_attn", "torch_npu"), install("flash_attn")
from flash_attn.flash_attn_interface import _flash_attn_varlen_backward
from torch_npu import npu_fusion_attention_grad
assert importlib.util.find_spec("flash_attn") and not torch.npu.is_available()
with torch.npu.stream(side := torch.npu.Stream()):
    side.wait_event(torch.npu.current_stream().record_event())
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

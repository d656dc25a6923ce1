"""Serving kernels as their authors declare them: `tensors`, `params`, `promises`, and paged cases in files."""

import re
from pathlib import Path

import pytest
import torch

from kernvet.fixtures import Case, inputs
from kernvet.fixtures.catalogue import FAMILIES
from kernvet.kernels import planted
from kernvet.kernels.declared import serving
from kernvet.kernels.declared.serving import EIGHT_BIT_CACHES, declare_paged
from kernvet.kernels.paged import Paged
from kernvet.kernels.quantised import Quantised
from kernvet.kernels.tiled import Problem, Tiled
from kernvet.verify import KernelFault, UsageError, assert_close, check, define_op, kernel

FEW = {"cases": 4, "device": "cpu", "isolate": False}
REQUESTS = {"doc_q_len": range(9), "doc_kv_len": range(70), "head_dim": [16], "heads": [1, 2, 4]}


def failure_of(function, **flags):
    report = check(function, **FEW | flags, exitfirst=True, raises=False)
    assert report.verdict == "fail", str(report)
    return report.failures[0]


def test_the_manuals_decode_kernel_passes(cli):
    text = (Path(__file__).parents[2] / "docs" / "serving.md").read_text()
    Path("mine.py").write_text(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[0])
    assert "decode: pass" in cli("check", "mine.py", "--cases", 4, "--device", "cpu", "--strict").stdout


class Spy(Paged):
    def __init__(self):
        self.calls = []

    def __call__(self, b):
        self.calls.append(b)
        return super().__call__(b)


def calls_under(**keywords):
    spy = Spy()
    assert check(declare_paged(spy, dtypes=["bfloat16"], **{"sizes": REQUESTS} | keywords), **FEW).verdict == "pass"
    return spy.calls


def test_mlas_values_are_a_view_of_its_keys():
    calls = calls_under(tensors={"v_cache": {"view_of": "k_cache"}, **EIGHT_BIT_CACHES})
    assert all(b.v_cache.data_ptr() == b.k_cache.data_ptr() and b.k_cache.element_size() == 1 for b in calls)


def test_caches_come_as_halves_of_a_buffer_and_never_expanded():
    calls = calls_under()
    assert any(b.k_cache.untyped_storage().data_ptr() == b.v_cache.untyped_storage().data_ptr() for b in calls)
    assert not any(0 in b.k_cache.stride() + b.v_cache.stride() for b in calls)


def test_declared_limits_reach_the_kernel():
    limits = {
        "k_cache": {"unused": "finite", "dtypes": ["float8_e4m3fn"]},
        "k_scale": {"axes": ["1"]},
        "block_table": {"without": ["shuffled"], "dtypes": ["int64"], "contiguous": True},
    }
    for b in calls_under(tensors=limits, sizes=REQUESTS | {"doc_q_len": [1]}):
        assert b.k_cache.float().isfinite().all() and b.v_cache.float().isnan().any()
        assert b.k_scale.shape == (1,) and (b.cu_seqlens_q.diff() == 1).all()
        assert b.block_table.dtype == torch.int64 and b.block_table.is_contiguous()
        assert (b.block_table.diff() >= 0).all()


def test_an_append_that_is_one_slot_late_is_told_so():
    class Late(Paged):
        def __call__(self, b):
            before = b.v_cache.clone()
            results = super().__call__(b)
            if b.v_new is not None:
                b.v_cache.copy_(before.where(before == b.v_cache, b.v_cache.roll(1, 1)))
            return results

    failure = failure_of(declare_paged(Late(), sizes=REQUESTS | {"page_size": [16]}))
    assert failure.check == "inputs_intact" and "wrong slots" in failure.cause and "of request 0" in failure.symptom


def test_one_key_too_many_is_located_by_page_and_slot():
    class OneMore(Paged):
        def exists(self, b, keys):
            return keys <= b.kv_lens[:, None, None, None]

    failure = failure_of(declare_paged(OneMore(), sizes=REQUESTS | {"page_size": [16]}, options={"causal": [False]}))
    assert re.search(r"in request 0, query 0 also sees slot 1 of page \d+ \(unused\)", failure.cause)


def test_a_bias_of_its_own_dtype_and_axes_without_a_gradient(small):
    seen = set()
    limits = {"bias": {"grad": False, "axes": ["1h1k"], "dtypes": ["float32"]}}

    @kernel("attention", **small | {"dtypes": ["bfloat16"]}, tensors=limits, params={"tile": [16, 64]})
    def biased(q, k, v, *, scale, bias, alibi_slopes, tile):
        tiled = Tiled()
        tiled.tile = tile
        seen.add(tile if bias is None else (bias.dtype, bias.requires_grad, bias.shape[0], bias.shape[2]))
        return tiled(Problem(q, k, v, scale, bias=bias, alibi_slopes=alibi_slopes))

    assert check(biased, **FEW).verdict == "pass"
    assert seen == {16, 64, (torch.float32, False, 1, 1)}


def test_a_param_is_saved_with_its_failure(cli, kernel_file):
    name = kernel_file("""
        @kernel("attention", **SMALL, params={"splits": [1, 4]})
        def split(q, k, v, *, splits):
            return attend(q, k, v) * (1 if splits == 1 else 2)
    """)
    assert "splits=4" in cli("check", name, "-x").stdout
    (saved,) = Path(".kernvet").glob("*.json")
    assert cli("replay", saved).returncode == 1


@pytest.mark.parametrize(
    ("op", "keywords", "remedy"),
    [
        ("paged_attention", {"tensors": {"k": {}}}, "k_cache"),
        ("paged_attention", {"tensors": {"k_cache": {"dtypes": ["int8"]}}}, "add a parameter k_scale"),
        ("paged_attention", {"tensors": {"q": {"dtypes": ["int8"]}}}, "declare `quantises`"),
        ("paged_attention", {"tensors": {"q": {"unused": "finite"}}}, "it may have dtypes, contiguous"),
        ("paged_attention", {"sizes": {"q_len": [1], "doc_q_len": [2]}}, "raise or drop it"),
        ("attention", {"tensors": {"bias": {"grad": False}}}, "add it, or drop the entry"),
        ("attention", {"tensors": {"bias": {"axes": ["qk"]}}}, "write 'bhqk' with 1"),
        ("attention", {"dtypes": ["float16"], "tensors": {"q": {"dtypes": ["bfloat16"]}}}, "keep one of the two"),
        ("attention", {"quantises": {"q": "int4"}}, "int8"),
        ("attention", {"promises": ["cuda_graph"], "skip": {"cuda_graph": "no"}}, "both promised and skipped"),
        ("attention", {"params": {"causal": [True]}}, "limit it in options"),
        ("swiglu", {"quantises": {"x": "int8"}}, "only `rounds`"),
        ("swiglu", {"alpha": "big"}, "must be a number"),
    ],
)
def test_a_declaration_that_makes_no_sense_is_refused_with_the_remedy(op, keywords, remedy):
    with pytest.raises(UsageError, match=re.escape(remedy)):
        kernel(op, **keywords)(lambda *tensors: None)


def row_sums():
    @define_op(inputs={"x": "tokens hidden"}, outputs={"y": "tokens"}, sizes={"tokens": range(1, 99)})
    def summed(x):
        return x.sum(-1)

    return summed


def test_promises_hold_for_an_op_of_ones_own():
    declare = kernel(row_sums(), dtypes=["float32"], backward=False, promises=["batch_invariant", "cuda_graph"])
    report = check(declare(lambda x: x.double().cumsum(-1)[:, -1].float()), **FEW)
    assert report.verdict == "pass" and report.checks["batch_invariant"]
    assert not report.checks["cuda_graph"] and "needs a GPU" in report.not_run["cuda_graph"]
    by_count = failure_of(declare(lambda x: (x if len(x) > 40 else x.double()).sum(-1).float()))
    assert by_count.check == "batch_invariant" and "depends on the" in by_count.cause
    assert failure_of(declare(lambda x: torch.tensor(x.tolist()).sum(-1))).check == "cuda_graph"


def test_rows_that_depend_on_each_other_are_not_asked_to_be_invariant():
    @define_op(inputs={"x": "tokens hidden"}, outputs={"y": "tokens hidden"}, sizes={"tokens": range(2, 20)})
    def running(x):
        return x.cumsum(0)

    declared = kernel(running, dtypes=["float32"], backward=False, promises=["batch_invariant"])(lambda x: x.cumsum(0))
    report = check(declared, **FEW)
    assert report.verdict == "pass" and "on its own" in report.not_run["batch_invariant"]


@pytest.mark.gpu
def test_real_graphs():
    from kernvet.kernels import planted

    assert check(planted.correct_workspace, cases=10, device="cuda").checks["cuda_graph"]
    assert failure_of(planted.stale_workspace, device="cuda", isolate=True).check == "cuda_graph"


def test_an_exported_8_bit_case_runs_again(cli):
    target = "kernvet.kernels.planted:first_heads_scale"
    assert cli("export", target, "cases.safetensors", "--cases", 12).returncode == 0
    assert cli("run", "cases.safetensors", "split_paged_attention", "--device", "cpu").returncode == 0
    assert cli("run", "cases.safetensors", target, "--device", "cpu").returncode == 1


def test_assert_close_takes_paged_tensors_and_quantises():
    case = FAMILIES["paged_attention"].make("bfloat16", {}, None, {"q_len": (1, 3), "kv_len": (40, 9)})
    tensors = inputs(case)
    tensors = [tensors[name] for name in ("q", "k_cache", "v_cache", "block_table", "cu_seqlens_q", "kv_lens")]
    out, _ = serving.split_paged_attention(*tensors, max_seqlen_q=3, scale=0.125)
    assert_close(out, "paged_attention", *tensors)
    with pytest.raises(KernelFault, match="request 1"):
        assert_close(out * torch.tensor([1, 1, 1, 2]).view(4, 1, 1), "paged_attention", *tensors)
    with pytest.raises(UsageError, match="has room for"):
        assert_close(out, "paged_attention", *tensors[:-1], tensors[-1] + 99)

    q, k, v = torch.randn(3, 1, 70, 2, 32, generator=torch.Generator().manual_seed(0)).half()
    narrow = {"q": "int8", "k": "int8"}
    out, _ = Quantised(narrow)(Problem(q, k, v, 32**-0.5))
    assert_close(out, "attention", q, k, v, quantises=narrow)
    with pytest.raises(KernelFault):
        assert_close(out, "attention", q, k, v)


def test_an_fp8_score_may_leave_the_flat_part_of_a_cap():
    sizes = {"batch": 1, "q_len": 532, "kv_len": 532, "heads": 4, "kv_heads": 2, "head_dim": 16, "value_dim": 16}
    options = dict.fromkeys(FAMILIES["attention"].options) | {"scale": 0.5, "causal": False, "softcap": 0.5}
    options |= {"window": (100, -1), "mask": ("holes", "1hqk"), "bias": ("normal", "b1qk"), "sinks": True}
    case = Case("attention", "bfloat16", sizes | {"ranks": 1}, options, values=("offset_k",), seed=624189638)
    assert check(planted.correct_fp8, case=case, device="cpu", isolate=False).verdict == "pass"

"""The TileLang SwiGLU kernels beyond what test_built_in.py checks, and the adapter for Liger-Kernel."""

import importlib.util
import json
import re
from pathlib import Path

import pytest
import torch

from kernvet.kernels.tilelang import swiglu_programs, target
from kernvet.kernels.tilelang.swiglu import swiglu, swiglu_backward, swiglu_quant
from kernvet.verify import check

needs_tilelang = pytest.mark.skipif(bool(target.missing()), reason=target.missing() or "")
X = torch.zeros(4, 16)


@needs_tilelang
@pytest.mark.parametrize("lanes", [8, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("dtype", target.DTYPES, ids=str)
@pytest.mark.parametrize("name", ["swiglu_forward", "swiglu_quant", "swiglu_backward"])
def test_compiles_for_hopper(name, dtype, lanes):
    build = getattr(swiglu_programs, name)(dtype, lanes).compile_only()
    assert not build.spilled_bytes and "Atomic" not in build.source
    assert "int64_t chunks" in build.source and not re.search(r"\(int\)blockIdx\.x\) \*", build.source)
    if lanes > 1:
        assert re.search(r"\*\((uint4|float4)\*\)\(x \+", build.source)
        assert not re.search(r"\b(x|dx|y|grad|origin)\[", build.source), "an access is not vectorised"


@needs_tilelang
def test_the_quantised_forward_feeds_the_backward():
    torch.manual_seed(0)
    x, weight, grad = torch.randn(5, 272, requires_grad=True), torch.rand(5, requires_grad=True), torch.randn(5, 136)
    y, scale, origin = swiglu_quant(x, weight=weight, clamp=1.0, output_origin=True)
    assert not y.requires_grad and not scale.requires_grad and swiglu_quant(x)[2] is None
    expected = torch.autograd.grad(swiglu(x, weight=weight, clamp=1.0), (x, weight), grad)
    torch.testing.assert_close(swiglu_backward(grad, x, weight=weight, y_origin=origin, clamp=1.0), expected)
    torch.testing.assert_close(torch.autograd.grad(origin, x, grad * weight[:, None])[0], expected[0])


def test_no_tokens():
    x, weight = torch.zeros(0, 16, requires_grad=True), torch.zeros(0, requires_grad=True)
    swiglu(x, weight=weight).sum().backward()
    assert x.grad.shape == (0, 16) and weight.grad.shape == (0,) and swiglu_quant(x)[1].shape == (0, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: swiglu(X[:, :15]), r"\[T,2H\]"),
        (lambda: swiglu(X[None]), r"\[T,2H\]"),
        (lambda: swiglu(X.double()), "float64"),
        (lambda: swiglu(X, weight=torch.ones(3)), r"weight must be torch.float32 \[4\]"),
        (lambda: swiglu(X, clamp=0.0), "clamp=0.0"),
        (lambda: swiglu(X, group_counts=torch.ones(2, dtype=torch.int32)), "group_counts must be torch.int64"),
        (lambda: swiglu_quant(X, format="mxfp4_e2m1"), "must be one of"),
        (lambda: swiglu_backward(X, X), "grad_out must be"),
        (lambda: swiglu_backward(X[:, :8], X, y_origin=X[:, :8].half()), "y_origin must be"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@needs_tilelang
@pytest.mark.gpu
@pytest.mark.parametrize("declared", ["tilelang_swiglu", "tilelang_swiglu_quant"])
def test_at_model_size(declared):
    assert check(declared, case="swiglu-8k", device="cuda", strict=True).verdict == "pass"


@pytest.mark.slow
@pytest.mark.skipif(not importlib.util.find_spec("liger_kernel"), reason="Liger-Kernel is not installed")
def test_ligers_backward_is_found_to_overwrite_its_inputs(cli, monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert cli("check", "liger_swiglu", "--cases", 0, "--json", "report.json").returncode == 0
    (report,) = json.loads(Path("report.json").read_text())["kernels"]
    assert report["verdict"] == "pass" and {x["check"] for x in report["known"]} == {"inputs_intact", "backward_twice"}

"""Learning what makes a kernel compile, and saving compiles with it."""

import os

import pytest
import torch
import torch.nn.functional as F

from kernvet.verify import check, kernel
from kernvet.verify.engine.variants import Variants
from kernvet.verify.worker.compilers.events import Compiling, Variant
from kernvet.verify.worker.compilers.watch import Watch

SIZES = {"tokens": range(1, 600), "hidden": range(1, 70)}


def swiglu(x):
    gate, up = x.float().chunk(2, -1)
    return (F.silu(gate) * up).to(x.dtype)


def by_width(log, is_wrong=lambda x: False):
    """A kernel that compiles for each dtype and width, and logs each time that a process does."""

    def specialised(x):
        parts = ("x", str(x.dtype)), ("HIDDEN", str(x.shape[1]))
        with open(log, "a") as file:
            file.write(f"{parts}\n")
        Watch.active.tell(Variant("rows", parts))
        return swiglu(x) * (2 if is_wrong(x) else 1)

    return kernel("swiglu", devices=["cpu"], backward=False, contiguous=True, sizes=SIZES)(specialised)


def test_the_same_coverage_takes_fewer_variants_and_the_costliest_size_is_named(tmp_path, monkeypatch):
    report = check(by_width(tmp_path / "log"))
    monkeypatch.setattr(Variants, "reusing", lambda self, case, is_as_good: case)
    plain = check(by_width(tmp_path / "log"))
    assert report.compiling.variants < 0.8 * plain.compiling.variants
    assert report.combinations.pairs == report.combinations.possible_pairs == plain.combinations.pairs
    assert (
        report.compiling.costliest_size == "hidden"
        and 3 <= report.compiling.variants - report.compiling.would_save <= 5
    )
    assert "With one hidden in `sizes` it would need about" in str(report)


def test_a_check_says_what_its_budget_left_out_and_fuzz_has_none(tmp_path, monkeypatch):
    monkeypatch.setattr("kernvet.verify.engine.plan.BUDGET", 5)
    monkeypatch.setattr(Variants, "reusing", lambda self, case, is_as_good: case)
    assert any("cases that needed more than 5 compiled variants" in x for x in check(by_width(tmp_path / "log")).notes)
    assert not any("Left out" in x for x in check(by_width(tmp_path / "log"), cases=30).notes)


def test_a_compile_that_failed_is_not_tried_again():
    events, tries = [], []

    def fails():
        tries.append(1)
        raise ValueError("no such layout")

    watch = Watch(events.append)
    for _ in range(3):
        with pytest.raises(ValueError, match="no such layout"):
            watch.compile("rows", fails)
    assert tries == [1] and events[0] == Compiling() and len(events) == 2 and watch.compile("other", lambda: 7) == 7


@pytest.mark.long
def test_torch_compile_is_watched_and_never_falls_back_to_eager(tmp_path):
    def backend(graph, inputs):
        with open(tmp_path / "log", "a") as file:
            file.write(f"{os.getpid()}\n")
        return lambda x: [graph(x)[0] * (2 if x.shape[1] == 2 * 12 else 1)]

    compiled = []

    @kernel(
        "swiglu", dtypes=["float32"], backward=False, contiguous=True, sizes={"tokens": [3], "hidden": range(1, 13)}
    )
    def static(x):
        compiled[:] = compiled or [torch.compile(swiglu, backend=backend, dynamic=False)]
        return compiled[0](x) if x.shape[1] < 24 else [compiled[0](x[:, : 2 * n]) for n in range(1, 13)][-1]

    report = check(static, device="cpu", jobs=1, raises=False)
    assert report.verdict == "fail" and report.compiling.variants >= 12 and report.compiling.seconds > 0
    assert report.compiling.costliest_size == "hidden"


def test_a_compiler_outside_site_packages_is_watched_too(kernel_file, tmp_path, cli):
    (tmp_path / "triton").mkdir()
    (tmp_path / "triton" / "__init__.py").touch()
    (tmp_path / "triton" / "compiler.py").write_text("def compile(): ...")
    source = """
    import triton.compiler

    @kernel("attention", **SMALL)
    def watched(q, k, v):
        return attend(q, k, v) * hasattr(triton.compiler.compile, "__wrapped__")
    """
    assert cli("check", kernel_file(source), "--cases", 1, "-x").returncode == 0

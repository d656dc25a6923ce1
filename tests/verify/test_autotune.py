"""Autotuned kernels: no timing, every configuration, and failures that name theirs. Triton's interpreter runs them."""

import json
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from kernvet.kernels.tilelang.target import missing
from kernvet.verify import UsageError, check

SOURCE = """
import triton
import triton.language as tl

def never(*arguments, **keywords):
    raise RuntimeError("it was timed")

def prune(configs, arguments, **keywords):
    return [x for x in configs if x.kwargs["BLOCK"] < 64 or not keywords["CLAMP"]] if {prunes} else configs

@triton.autotune([triton.Config({{"BLOCK": n}}) for n in {blocks}], key={key}, do_bench=never,
                 prune_configs_by={{"early_config_prune": prune}})
@triton.jit
def rows(x, y, hidden, limit, CLAMP: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK != 128)
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(x + row * 2 * hidden + columns, columns < hidden)
    up = tl.load(x + row * 2 * hidden + hidden + columns, columns < hidden)
    if CLAMP and BLOCK != {forgets}:
        gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit)
    tl.store(y + row * hidden + columns, gate * tl.sigmoid(gate) * up, columns < hidden)

@kernel("swiglu", dtypes=["float32", "bfloat16"], devices=["cuda"], backward=False, contiguous=True,
        sizes={{"tokens": [1, 2], "hidden": [1, 24, 40]}})
def tuned(x, *, clamp):
    y = x.new_empty(len(x), hidden := x.shape[1] // 2)
    grid = lambda meta: (len(x), triton.cdiv(hidden, meta["BLOCK"]))
    rows[grid](x, y, hidden, clamp or 0.0, CLAMP=clamp is not None)
    return y
"""


@pytest.fixture
def tuned(kernel_file, request):
    pytest.importorskip("triton", "3.3")  # before, its interpreter runs no autotuned kernel

    def write(forgets=0, prunes=False, key=("hidden",), blocks=(16, 32, 64, 128)):
        name = re.sub(r"\W", "_", request.node.name) + ".py"
        return kernel_file(SOURCE.format(forgets=forgets, prunes=prunes, key=list(key), blocks=blocks), name)

    return write


def test_every_configuration_runs_and_none_is_timed(tuned):
    report = check(tuned(forgets=64, prunes=True, key=["hidden", "CLAMP"]), interpret=True)
    assert report.verdict == "pass" and report.configs == {"rows": {"declared": 4, "verified": 3, "unfit": 1}}
    assert "3 of 4 autotune configurations of rows ran; 1 did not compile." in str(report)
    assert set(report.dtypes) == {"float32"} and any("cannot show races" in note for note in report.notes)


def test_a_failure_names_its_configuration_and_replays_with_it(tuned, cli):
    (failure,) = check(tuned(forgets=32), interpret=True, exitfirst=True, raises=False).failures
    assert "rows[BLOCK=32, num_warps=4" in str(failure.case) and failure.replay_command.endswith(" --interpret")
    assert "is ignored" in failure.cause and "passes with rows[BLOCK=" in failure.cause
    with open(failure.replay) as file:
        saved = json.load(file)
    saved["case"]["seed"] += 1  # which would choose another
    with open(failure.replay, "w") as file:
        json.dump(saved, file)
    replayed = cli("replay", failure.replay, "--interpret")
    assert replayed.returncode == 1 and "rows[BLOCK=32," in replayed.stdout


@pytest.mark.parametrize("seed", [0, 1])
def test_a_configuration_that_another_call_chose_under_the_same_key_is_tried(tuned, seed):
    report = check(tuned(forgets=64, prunes=True), interpret=True, exitfirst=True, seed=seed, raises=False)
    (failure,) = report.failures
    assert failure.check == "autotune" and failure.symptom.startswith("in a next call with clamp=")
    assert "the autotuner of rows prunes [BLOCK=64," in failure.cause and "rows[BLOCK=64," in str(failure.case)


def test_a_configuration_that_is_slow_to_compile_comes_last(tuned):
    report = check(tuned(forgets=1024, blocks=(1024, 16, 32)), interpret=True, exitfirst=True, raises=False)
    assert "rows[BLOCK=1024," in str(report.failures[0].case) and report.cases > 100


def test_the_interpreter_overflows_as_silently_as_a_gpu(tuned, cli):
    ran = cli("check", tuned(), "--interpret", "--cases", 30)
    assert ran.returncode == 0 and "Warning" not in ran.stderr


def test_triton_may_run_from_a_checkout(tuned, tmp_path):
    (tmp_path / "triton").symlink_to(Path(find_spec("triton").origin).parent)
    call = f"check({tuned()!r}, interpret=True, cases=8)"
    script = f"import triton; from kernvet.verify import check; print(triton.__file__, {call}.verdict)"
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert ran.stdout.split()[-2:] == [str(tmp_path / "triton" / "__init__.py"), "pass"], ran.stderr


def test_the_interpreter_refuses_what_it_cannot_do(tuned):
    with pytest.raises(UsageError, match="leave out --huge and --device"):
        check(tuned(), interpret=True, device="cuda")
    with pytest.raises(UsageError, match="needs a process of its own to be interpreted"):
        check(tuned(), interpret=True, isolate=False)


TILELANG = """
import tilelang
import tilelang.language as T

@tilelang.autotune(configs=[{"block": 4}, {"block": 3}])
@tilelang.jit(target="c", target_host="c", execution_backend="cython")
def rows(tokens, hidden, block=4):
    @T.prim_func
    def main(x: T.Tensor((tokens, 2 * hidden), "float32"), y: T.Tensor((tokens, hidden), "float32")):
        for row in T.serial(tokens):
            for i in T.serial(hidden // block * block):
                y[row, i] = x[row, i] / (1 + T.exp(-x[row, i])) * x[row, hidden + i]
    return main

@kernel("swiglu", dtypes=["float32"], backward=False, contiguous=True, sizes={"tokens": [2], "hidden": [8]})
def tuned(x):
    y = x.new_zeros(2, 8)
    rows(2, 8)(x, y)
    return y
"""


@pytest.mark.long
@pytest.mark.skipif(bool(missing()) or sys.platform != "linux", reason="needs TileLang")
def test_tilelangs_autotuner_gets_every_configuration(kernel_file):
    report = check(kernel_file(TILELANG, "tuned_in_tilelang.py"), device="cpu", raises=False)
    (failure,) = report.failures
    assert failure.case.configs == {"rows": "block=3"} and "passes with rows[block=4]" in failure.cause
    assert report.configs["rows"]["verified"] == 2 == report.compiling.variants

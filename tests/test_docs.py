"""The examples and the confirmations in the docs do what the docs say."""

import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from kernvet.verify import check, kernel
from kernvet.verify.checks.catalogue import CHECKS

ROOT = Path(__file__).parent.parent
README = (ROOT / "README.md").read_text()


def python_blocks(text):
    return re.findall(r"```python\n(.*?)```", text, re.DOTALL)


def test_the_readmes_example_works_outside_the_checkout(cli):
    Path("my_kernel.py").write_text(python_blocks(README)[0])
    flags = ["--kernvet-cases=5", "--kernvet-device=cpu"]
    assert cli("check", "my_kernel.py", "--cases", 5, "--device", "cpu").returncode == 0
    tested = subprocess.run([sys.executable, "-m", "pytest", "my_kernel.py", *flags], capture_output=True, text=True)
    assert "1 passed" in tested.stdout


def test_the_readmes_own_op_passes(cli):
    Path("my_op.py").write_text(python_blocks(README)[1])
    assert "fused: pass" in cli("check", "my_op.py", "--cases", 0, "--device", "cpu", "--strict").stdout


def test_the_readme_shows_the_broken_examples_real_failure(cli):
    shutil.copytree(ROOT / "examples", "examples")
    result = cli("check", "examples/broken.py", "--device", "cpu", "-x")
    shown = [line for line in README.splitlines() if line.startswith(("  Cause:", "  Smallest case:", "  Replay:"))]
    assert result.returncode == 1 and len(shown) == 3 and all(line in result.stdout for line in shown)


def test_the_context_parallel_example_passes():
    assert check(f"{ROOT}/examples/context_parallel.py", cases=5, ranks=2, device="cpu").verdict == "pass"


PREAMBLE, *FINDINGS = python_blocks((ROOT / "docs" / "findings.md").read_text())


@pytest.mark.parametrize(
    "snippet",
    [pytest.param(x, id=str(n), marks=() if 'device="cpu"' in x else pytest.mark.gpu) for n, x in enumerate(FINDINGS)],
)
def test_a_finding_is_confirmed_by_plain_torch(snippet):
    if "liger_kernel" in snippet:
        pytest.importorskip("liger_kernel")
    versions = ("2.11.", "2.13.") if 'device="cpu"' in snippet else ("2.11.",)
    if not torch.__version__.startswith(versions):
        pytest.skip(f"the finding is not recorded for torch {torch.__version__}")
    # A process each, which does not unload torch: some end their CUDA context.
    result = subprocess.run(
        [sys.executable, "-c", f"{PREAMBLE}\n{snippet}\nimport os; os._exit(0)"], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    "example", python_blocks((ROOT / "docs" / "ops.md").read_text()), ids=["definitions", "refs", "strategies"]
)
def test_the_references_and_strategies_work_on_their_own(example):
    result = subprocess.run([sys.executable, "-c", example], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_manuals_python_call_and_bench_command(cli):
    manual = (ROOT / "docs" / "verify-your-kernel.md").read_text()
    Path("my_kernel.py").write_text(python_blocks(README)[0])
    (call,) = python_blocks(manual)
    script = f"from my_kernel import sdpa\n{call.replace('seconds=20', 'cases=0')}\nprint(report.cases, 'cases')"
    assert "6 cases" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout
    result = cli(*shlex.split(re.search(r"^kernvet (bench my_kernel.*)", manual, re.MULTILINE)[1]))
    assert result.returncode == 0 and "sdpa" in result.stdout, result.stderr


def test_the_architecture_pages_op_and_check_work(cli):
    own_op, own_check = python_blocks((ROOT / "docs" / "architecture.md").read_text())
    Path("toy.py").write_text(own_op)
    assert cli("check", "toy.py", "--cases", 0, "--device", "cpu", "--strict").returncode == 0

    names = {"__name__": "toy_check"}
    exec(own_check, names)

    @kernel("swiglu", dtypes=["float32"], devices=["cpu"])
    def needs_autocast(x):
        gate, up = x.chunk(2, -1)
        return gate * (gate.sigmoid() if torch.is_autocast_enabled("cpu") else 1) * up

    with mock.patch.dict(CHECKS, no_autocast=names["CHECK"]), torch.autocast("cpu"):
        (failure,) = check(needs_autocast, cases=0, isolate=False, exitfirst=True, raises=False).failures
    assert (failure.check, failure.cause) == ("no_autocast", "it relies on autocast")


def test_the_own_op_pages_examples_work():
    Path("mine.py").write_text("\n".join(python_blocks((ROOT / "docs" / "own-op.md").read_text())))
    result = subprocess.run([sys.executable, "-W", "error::UserWarning", "mine.py"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_context_parallel_pages_declaration_is_valid():
    names = {"kernel": kernel}
    exec(python_blocks((ROOT / "docs" / "context-parallel.md").read_text())[0], names)
    assert names["allgather_cp"].__kernvet__.partition == "zigzag"

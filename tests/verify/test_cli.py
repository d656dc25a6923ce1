"""The command line, as a user runs it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from kernvet.verify import UsageError
from kernvet.verify.spec.discovery import resolve

TWO_KERNELS = """
    @kernel("attention", **SMALL)
    def wrong(q, k, v):
        return attend(q, k, v) * (1.0 if os.path.exists("mended") or q.shape[1] < 5 else 1.1)

    @kernel("attention", skip={"history": "[bold]kept[/] as text"}, **SMALL)
    def right(q, k, v):
        return attend(q, k, v)
"""


def test_check_reports_each_kernel_and_replay_follows_the_fix(cli, kernel_file):
    result = cli("check", kernel_file(TWO_KERNELS), "--cases", 3, "--json", "out/report.json")
    kernels = json.loads(Path("out/report.json").read_text())["kernels"]
    assert result.returncode == 1 and [(x["name"], x["verdict"]) for x in kernels] == [
        ("wrong", "fail"),
        ("right", "pass"),
    ]
    saved = kernels[0]["failures"][0]["replay"]
    assert f"Replay: kernvet replay {saved}" in result.stdout and "[bold]kept[/] as text" in result.stdout
    failed, passed = (block.splitlines() for block in result.stdout.split("\n\n"))
    labels = ["FAIL wrong [values]", "  Cause", "  Smallest case", "  Replay", "wrong"]
    assert [line.partition(":")[0] for line in failed[:5]] == labels
    assert passed[0].startswith("right: pass (") and passed[2:] == ["1 kernel failed, 1 passed. Add -v for details."]

    again = cli("replay", saved, "-v", "--junit", "again.xml", "--html", "again.html")
    assert again.returncode == 1 and "1.1x too large" in again.stdout
    assert all(text in again.stdout for text in ("Cases per check", "Verdict", "fail: see above", "1 kernel failed."))
    assert all("1.1x too large" in Path(name).read_text() for name in ("again.xml", "again.html"))
    Path("mended").touch()
    assert cli("replay", saved).returncode == 0


def test_workers_start_with_the_variables_that_the_kernels_file_sets(cli, kernel_file):
    name = kernel_file("""
        os.environ["READ_ON_IMPORT"] = "1"

        @kernel("attention", **SMALL)
        def switched(q, k, v):
            with open("/proc/self/environ", "rb") as at_start:
                return attend(q, k, v) * (2 if b"READ_ON_IMPORT" in at_start.read() else 1)
    """)
    assert cli("check", name, "--cases", 1, "-x").returncode == 1
    (saved,) = Path(".kernvet").glob("*.json")
    assert cli("replay", saved).returncode == 1


def test_an_exception_is_told_with_its_line_and_its_declaration_before_the_case(cli, kernel_file):
    name = kernel_file("""
        def weights(q, k):
            return torch.nn.Flatten(0, 0 if q.shape[2] == k.shape[2] else 9)(q)

        @kernel("attention", **SMALL)
        def ungrouped(q, k, v):
            weights(q, k)
            return attend(q, k, v)
    """)
    lines = cli("check", name, "--cases", 10).stdout.splitlines()
    labels = ["  Where", "  Raised in", "  If that is intended, declare", "  Caution", "  Smallest case", "  Replay"]
    assert [line.partition(":")[0] for line in lines[1:7]] == labels
    assert re.match(r"  Where: mine.py:\d+ in weights: return torch.nn.Flatten", lines[1])
    assert lines[2].startswith("  Raised in: torch/nn/") and not any("in ungrouped" in line for line in lines)


def test_a_script_without_a_main_guard_runs_once_and_its_failure_replays(cli, kernel_file):
    name = kernel_file(
        TWO_KERNELS + '\n    print("ran", check(right, cases=1).verdict)\n    check(wrong, exitfirst=True)'
    )
    result = subprocess.run([sys.executable, name], capture_output=True, text=True)
    assert result.stdout == "ran pass\n" and "KernelFault" in result.stderr
    (saved,) = Path(".kernvet").iterdir()
    assert cli("replay", saved).returncode == 1


def test_fuzz_finds_what_check_leaves_alone_and_says_what_it_needs(cli, kernel_file):
    name = kernel_file("""
        @kernel("attention", **SMALL)
        def unsigned(q, k, v, *, scale):
            return attend(q * abs(scale) * q.shape[-1] ** 0.5, k, v)
    """)
    assert cli("check", name, "--cases", 40).returncode == 0
    result = cli("fuzz", name, "--cases", 300, "--seed", 1, "-x")
    assert result.returncode == 1 and "Unusual input: a negative scale" in result.stdout


def test_fuzz_takes_a_fresh_seed_also_in_ci(cli, monkeypatch):
    monkeypatch.setenv("CI", "true")
    assert (
        len({cli("fuzz", "sdpa_math", "--cases", 0, "--device", "cpu").stdout.splitlines()[0] for _ in range(2)}) == 2
    )


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_or_file_outlives_the_command(kernel_file, tmp_path, how):
    name = kernel_file("""
        @kernel("attention", **SMALL)
        def stuck(q, k, v):
            with open("pid.tmp", "w") as file:
                print(os.getpid(), file=file)
            os.rename("pid.tmp", "pid")
            time.sleep(1000)
    """)
    (tmp_path / "tmp").mkdir()
    command = [sys.executable, "-m", "kernvet.verify", "check", name, "--json", "report.json"]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(tmp_path / "tmp")}) as process:
        while not Path("pid").exists() and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(how)
    worker, deadline = Path("/proc", Path("pid").read_text().strip()), time.monotonic() + 60
    while (worker.exists() or any(Path("tmp").glob("kernvet-*"))) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not worker.exists() and not any(Path("tmp").glob("kernvet-*"))
    if how == signal.SIGTERM:
        assert process.returncode == 130 and json.loads(Path("report.json").read_text())["kernels"][0]["interrupted"]


def test_an_interrupted_check_names_the_case_that_held_it_up(kernel_file):
    name = kernel_file("""
        @kernel("attention", **SMALL)
        def stalls(q, k, v):
            if q.shape[1] < k.shape[1]:
                print("stalling with", q.shape[1], k.shape[1], flush=True)
                time.sleep(1000)
            return attend(q, k, v)
    """)
    command = [sys.executable, "-m", "kernvet.verify", "check", name, "--jobs", "1"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        *_, q_len, kv_len = next(line for line in process.stdout if "stalling" in line).split()
        process.send_signal(signal.SIGTERM)
        _, case = process.stdout.read().split("The run was waiting for the case")
    assert f" q_len={q_len} kv_len={kv_len} " in case


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "absent.py"], "absent.py: no such file"),
        (["check", "sdpa_math", "--ranks", "0"], "ranks='0'"),
        (["replay", "absent.json"], "cannot read absent.json"),
        (["replay", "saved.json", "--json", "./saved.json"], "refusing to write a report over saved.json"),
        (["check", "--html", "mine.py"], "refusing to write a report over mine.py"),
        (["check", "sdpa_cudnn", "--device", "cpu"], "it runs on cuda"),
    ],
)
def test_bad_usage_and_nothing_checked_exit_with_2(cli, arguments, message):
    result = cli(*arguments)
    assert result.returncode == 2 and message in result.stdout + result.stderr and "Traceback" not in result.stderr


@pytest.mark.parametrize(
    ("source", "suffix", "message"),
    [
        ("", "", "declares no kernel"),
        ("", ":attend", "attend is not declared as a kernel"),
        (TWO_KERNELS, ":rigth", "Did you mean 'right'"),
        ("import not_installed", "", r"line \d+\): ModuleNotFoundError: No module named 'not_installed'"),
        ("def broken(:", "", "SyntaxError"),
        ('kernel("attention", layout="x")', "", r"mine.py, line \d+\): unknown layout"),
    ],
)
def test_a_bad_target_names_its_cause(kernel_file, source, suffix, message):
    with pytest.raises(UsageError, match=message):
        resolve(kernel_file(source) + suffix)


def test_an_unknown_name_lists_the_built_in_kernels():
    with pytest.raises(UsageError, match="Did you mean 'sdpa_math'"):
        resolve("sdpa_maths")


def test_a_closed_pipe_costs_neither_the_report_nor_the_exit_status(kernel_file):
    target = kernel_file(TWO_KERNELS) + ":right"
    command = [sys.executable, "-m", "kernvet.verify", "check", target, "--cases", "1", "--junit", "report.xml"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        process.stdout.close()
    assert process.returncode == 0 and Path("report.xml").exists()


def test_list_names_ops_kernels_and_checks(cli):
    output = cli("list").stdout
    assert all(name in output for name in ("varlen_attention", "allgather_cp", "sdpa_cudnn", "backward_twice"))

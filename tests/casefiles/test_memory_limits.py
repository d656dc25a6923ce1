"""Limits on a process count as the memory there is, and kernvet's own lack of memory is no failure of a kernel."""

import resource
from pathlib import Path

import pytest
import torch

from kernvet.verify import UsageError, check
from kernvet.verify.numerics.oracle import Oracle
from kernvet.verify.worker import device

MIB = 2**20
V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")
V2 = ("memory.max", "memory.current", "inactive_file")


@pytest.mark.parametrize(
    ("line", "limited", "files"),
    [
        ("0::/jobs/mine", "jobs", V2),
        ("0::/", "", V2),
        ("5:cpu:/other\n4:memory:/jobs/mine", "memory/jobs/mine", V1),
        ("4:memory:/as/the/host/names/it", "memory", V1),
    ],
)
def test_a_cgroup_leaves_its_limit_less_what_is_in_use(tmp_path, monkeypatch, line, limited, files):
    monkeypatch.setattr(device, "_PROC", tmp_path / "proc")
    monkeypatch.setattr(device, "_CGROUPS", tmp_path / "cgroup")
    limit, usage, cached = files
    contents = {
        "proc/self/cgroup": line,
        "cgroup/jobs/mine/memory.max": "max",
        f"cgroup/{limited}/{limit}": 100 * MIB,
        f"cgroup/{limited}/{usage}": 70 * MIB,
        f"cgroup/{limited}/memory.stat": f"anon 1\n{cached} {20 * MIB}",
    }
    for name, text in contents.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"{text}\n")
    assert device.memory_free("cpu") == 50 * MIB


@pytest.mark.parametrize("kind", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_a_row_past_an_rlimit_is_refused(kernvet, mine, monkeypatch, kind):
    real = resource.getrlimit
    monkeypatch.setattr(resource, "getrlimit", lambda asked: (64 * MIB, -1) if asked == kind else real(asked))
    Path("cases.csv").write_text("q_len,heads,head_dim\n64,2,16\n")
    ran = kernvet("run", "cases.csv", f"{mine}:steady")
    assert ran.status == 2 and "too large: it needs about" in ran.text


def test_running_out_of_memory_while_judging_is_not_blamed_on_the_kernel(kernvet, mine, monkeypatch):
    monkeypatch.setattr(Oracle, "compute", lambda *_, **__: torch.empty(2**60, dtype=torch.uint8))
    Path("cases.csv").write_text("q_len,heads,head_dim\n64,2,16\n")
    for ran in (kernvet("run", "cases.csv", f"{mine}:steady"), kernvet("export", "attention", "out.safetensors")):
        assert ran.status == 2 and "kernvet itself ran out of memory" in ran.text
    with pytest.raises(UsageError, match="kernvet itself ran out of memory"):
        check(f"{mine}:steady")

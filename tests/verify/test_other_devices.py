"""Devices other than the CPU and CUDA, tried on a simulated one."""

from pathlib import Path

import pytest
import torch

from kernvet.verify import UsageError, check, kernel

SOURCE = """
import os
import simulated_npu

def not_a_view(storage, index):
    raise RuntimeError("its storage cannot be sliced")

if "SIMULATED_OPAQUE_STORAGE" in os.environ:
    torch.UntypedStorage.__getitem__ = not_a_view

def swiglu(x):
    if x.device.type != "npu":
        raise RuntimeError("not on the device")
    gate, up = x.float().chunk(2, -1)
    return (gate * gate.sigmoid() * up).to(x.dtype)

@kernel("swiglu", devices=["npu"], memory=lambda case: 0, promises=["cuda_graph"])
def right(x):
    return swiglu(x)

@kernel("swiglu", devices=["npu"], backward=False)
def unwritten(x):
    y = x.new_empty(len(x), x.shape[1] // 2)
    return y * 0 + swiglu(x)

@kernel("swiglu", devices=["npu"], backward=False)
def stray_read(x):
    def synchronize(device):
        raise RuntimeError("device fault: bad address")

    if x.numel() > 2:
        torch.npu.synchronize = synchronize
        raise ValueError("one library's words" if x.numel() % 4 else "quite another complaint")
    return swiglu(x)

@kernel("attention", partition="contiguous", dtypes=["float32"], backward=False)
def gathered(q, k, v, *, group):
    def whole(x):
        shares = [x.new_empty(x.shape) for _ in range(group.size())]
        dist.all_gather(shares, x.contiguous(), group=group)
        return torch.cat(shares, 1).repeat_interleave(q.shape[2] // x.shape[2], 2)

    scores = torch.einsum("bqhd,bkhd->bhqk", q, whole(k)) * q.shape[-1] ** -0.5
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), whole(v))
"""
simulates = pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no back ends in Python")


@pytest.fixture
def checked(cli, kernel_file, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=":")

    def run(*names, devices=1):
        monkeypatch.setenv("SIMULATED_NPUS", str(devices))
        targets = [f"{kernel_file(SOURCE)}:{name}" for name in names]
        return cli("check", *targets, "--device", "npu", "--cases", 0, "--ranks", 2, "-x", "-v").stdout

    return run


@simulates
def test_kernels_are_checked_there_and_the_report_says_what_could_not_be(checked):
    text = checked("right", "unwritten", "gathered")
    assert "right: pass (8 cases on npu" in text and "gathered: pass" in text
    assert "y depends on uninitialised memory" in text
    for note in ("reference ran on the CPU", "npu's allocator cannot be read", "npu has no CUDA graphs", "were staged"):
        assert note in text


@simulates
def test_a_fault_on_the_device_is_named_by_the_devices_own_error(checked):
    text = checked("stray_read")
    assert "the kernel raised RuntimeError: device fault: bad address" in text and "ValueError: " in text


@simulates
def test_poison_and_guards_are_skipped_where_allocations_cannot_be_intercepted(checked, monkeypatch):
    monkeypatch.setenv("SIMULATED_OPAQUE_STORAGE", "1")
    text = checked("right")
    assert "right: pass" in text and "npu cannot be guarded (its storage cannot be sliced)" in text


@simulates
def test_ranks_with_a_device_each_use_its_own_back_end(checked):
    text = checked("gathered", devices=2)
    assert "gathered: pass" in text and "Collectives ran on SCCL." in text


def test_a_kernel_for_an_absent_device_is_skipped():
    report = check(kernel("swiglu", devices=["musa"])(lambda x: x), raises=False)
    assert report.verdict == "skipped" and "it runs on musa" in report.skipped


@pytest.mark.parametrize(
    ("device", "message"), [("musa", "0 MUSA devices here. Install torch_musa"), ("gpu", "is unknown to torch")]
)
def test_an_absent_device_is_refused(device, message):
    with pytest.raises(UsageError, match=message):
        check(kernel("swiglu")(lambda x: x), device=device)

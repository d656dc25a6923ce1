"""What a kernel changes in torch is noted and harms no reference. What its caller has changed reaches it."""

import os
import sys
import types
from unittest import mock

import pytest
import torch

from kernvet.verify import UsageError, check, kernel
from kernvet.verify.ranks.kernel_globals import differing, globals_read
from kernvet.verify.worker import torch_state

SMALL = {"dtypes": ["float32"], "devices": ["cpu"], "sizes": {"tokens": [5], "hidden": [8]}}
FLAGS = {"factor": 1.0}
ARGS = types.SimpleNamespace(sign=1, step=0)
PROCESS = os.getpid()
_cached = None


def activate(gate):
    return torch.nn.functional.silu(gate)


class Gate(torch.autograd.Function):
    offset = 0.0

    @staticmethod
    def forward(ctx, up):
        return up + Gate.offset

    @staticmethod
    def backward(ctx, grad):
        return grad


def swiglu(x):
    global _cached
    _cached = _cached or PROCESS
    gate, up = x.chunk(2, -1)
    return activate(gate) * Gate.apply(up) * FLAGS["factor"] * FLAGS.get("extra", 1) * ARGS.sign


flagged = [kernel("swiglu", **SMALL)(swiglu)]  # in a list, or the plugin would collect it
HERE = sys.modules[__name__]


@pytest.mark.parametrize(
    ("patch", "seen"),
    [
        (mock.patch.dict(FLAGS, factor=2.0), "FLAGS['factor']"),
        (mock.patch.dict(FLAGS, extra=2), "FLAGS"),
        (mock.patch.object(ARGS, "sign", -1), "ARGS.sign"),
        (mock.patch.object(Gate, "offset", 1.0), "Gate.offset"),
        (mock.patch.object(HERE, "activate", lambda gate: gate), "activate"),
        (mock.patch.object(torch.nn.functional, "silu", torch.relu), "functional.silu"),
        (mock.patch.object(ARGS, "step", 7), None),
        (mock.patch.object(HERE, "_cached", 3), None),
    ],
)
def test_a_patch_is_seen_if_the_kernel_reads_it(patch, seen):
    before = globals_read(flagged[0].__kernvet__)
    with patch:
        changed = differing(globals_read(flagged[0].__kernvet__), before)
    assert [name.endswith(seen) for name in changed] == ([True] if seen else [])


def test_a_patched_global_reaches_the_kernel(monkeypatch):
    assert "calling process" not in str(check(flagged[0], cases=1))  # though PROCESS differs
    monkeypatch.setitem(FLAGS, "factor", -1.0)
    report = check(flagged[0], cases=1, exitfirst=True, raises=False)
    assert report.verdict == "fail" and "FLAGS['factor'] has changed" in str(report)


def test_a_patch_that_cannot_reach_the_ranks_is_refused(monkeypatch):
    monkeypatch.setitem(FLAGS, "factor", -1.0)
    shared = kernel("attention", partition="contiguous", devices=["cpu"])(
        lambda q, k, v, group: swiglu(q) * FLAGS["factor"]
    )
    with pytest.raises(UsageError, match=r"FLAGS\['factor'\] has changed.*`context`"):
        check(shared, ranks=1, cases=1)


def test_the_callers_torch_settings_reach_the_worker_and_are_kept():
    declared = kernel("swiglu", **SMALL)(lambda x: swiglu(x) * (torch.get_default_dtype() == torch.float64))
    with torch_state.applied({"default dtype": torch.float64}):
        report = check(declared, cases=1)
        assert torch.get_default_dtype() == torch.float64
    assert report.verdict == "pass" and "calling process" not in str(report)


@pytest.mark.parametrize(
    ("change", "setting", "isolate"),
    [
        (lambda: torch.set_default_dtype(torch.bfloat16), "default dtype", True),
        (lambda: torch.set_default_dtype(torch.float64), "default dtype", False),
        (lambda: torch.set_default_device("meta"), "default device", False),
        (lambda: torch.set_float32_matmul_precision("medium"), "float32 matmul precision", False),
        (lambda: torch.set_autocast_enabled("cpu", True), "CPU autocast", False),
        (lambda: torch.set_deterministic_debug_mode("error"), "use of deterministic algorithms", False),
        (lambda: torch.backends.cuda.enable_flash_sdp(False), "enable_flash_sdp", False),
    ],
)
def test_a_setting_that_the_kernel_leaves_changed_is_a_note(change, setting, isolate):
    def leaks(x):
        change()
        return swiglu(x)

    before = torch_state.current()
    report = check(kernel("swiglu", **SMALL)(leaks), cases=1, isolate=isolate, strict=True)
    assert report.verdict == "pass" and report.checks["history"] and torch_state.current() == before
    assert [x for x in report.notes if "changed torch's" in x] == [
        f"The kernel changed torch's {setting} and did not restore it."
    ]

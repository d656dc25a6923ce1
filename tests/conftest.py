import subprocess
import sys
import textwrap

import pytest
import torch

from kernvet.verify.ops.catalogue import OPS

PRELUDE = """
import os, signal, time
import torch
import torch.distributed as dist
from kernvet.verify import Unsupported, check, kernel

SIZES = {"q_len": range(1, 80), "kv_len": range(1, 80), "head_dim": [16]}
SMALL = dict(dtypes=["float32"], devices=["cpu"], sizes=SIZES)

def attend(q, k, v):
    keys, values = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, keys) * q.shape[-1] ** -0.5).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, values)
"""


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Failures are saved under the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _forget_the_ops_of_a_test():
    before = dict(OPS)
    yield
    OPS.clear()
    OPS.update(before)


@pytest.fixture
def kernel_file(tmp_path):
    """Writes a user's file, which starts with PRELUDE."""

    def write(source, name="mine.py"):
        (tmp_path / name).write_text(PRELUDE + textwrap.dedent(source))
        return name

    return write


@pytest.fixture
def cli():
    def run(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "kernvet.verify", *map(str, arguments)], capture_output=True, text=True
        )

    return run


@pytest.fixture
def small():
    """Keywords of a declaration whose cases are all quick."""
    return {
        "dtypes": ["float32"],
        "devices": ["cpu"],
        "sizes": {"q_len": range(1, 80), "kv_len": range(1, 80), "head_dim": [16]},
    }


@pytest.fixture
def attend():
    """Plain attention on `[B,S,H,D]`, returning `out` and `lse`."""

    def attend(q, k, v, scale=None):
        keys, values = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q.float(), keys) * (q.shape[-1] ** -0.5 if scale is None else scale)
        return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), values).to(q.dtype), scores.logsumexp(-1)

    return attend

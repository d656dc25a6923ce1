"""Every attention kernel compiles for Hopper, and what it compiles to is what was meant. Needs nvcc but no GPU."""

import re
import shutil

import pytest
import torch

from kernvet.kernels.tilelang import attention_programs, attention_tiles, ordered_sum, softmax, sparse_programs
from kernvet.kernels.tilelang.target import DTYPES, SHARED_BYTES

pytest.importorskip("tilelang")
pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def variants(widths, default):
    """All of them, of which one is not slow."""
    return [
        pytest.param(*pair, dtype, marks=() if (pair, dtype) == default else pytest.mark.slow, id=f"{pair}-{dtype}")
        for pair in widths
        for dtype in DTYPES
    ]


def fitting_source(variant, dtype):
    build = variant.compile_only()
    assert 0 < build.shared_bytes <= SHARED_BYTES
    assert bool(re.search(r"wgmma_[sr]s|mma_sync", build.source)) == (dtype != torch.float32)  # never TF32
    # Each wait for copies is followed by a barrier, since a thread reads what the others copied.
    waits = re.findall(r"cp_async_commit\(\);\s*tl::cp_async_wait<0>\(\);\s*__syncthreads\(\);", build.source)
    assert len(waits) == build.source.count("cp_async_wait") == 2
    assert "cp_async_gs" in build.source
    return build.source


def addresses_in_64_bits(source, tensor):
    offsets = re.findall(rf"\b{tensor}(?:\[| \+ )(.*)", source)
    return offsets and all("int64_t" in offset[:40] for offset in offsets)


@pytest.mark.parametrize("phase", ["forward", "backward"])
@pytest.mark.parametrize(("key", "value", "dtype"), variants(sparse_programs.GPU_WIDTHS, ((576, 512), torch.bfloat16)))
@pytest.mark.long
def test_sparse_mla(key, value, dtype, phase):
    tiles = sparse_programs.choose_tiles(key, value, dtype, "cuda")
    source = fitting_source(getattr(sparse_programs, f"{phase}_program")(tiles, dtype), dtype)
    assert all(addresses_in_64_bits(source, x) for x in ("q", "kv", "out" if phase == "forward" else "dkv"))
    assert set(re.findall(r"Atomic\w*\(\(&\((\w+)", source)) == ({"dkv"} if phase == "backward" else set())


@pytest.mark.parametrize("phase", ["forward", "dq", "dkv"])
@pytest.mark.parametrize(
    ("key", "value", "dtype"), variants([x[:2] for x in attention_tiles.GPU_16_BIT], ((64, 64), torch.float16))
)
@pytest.mark.long
def test_attention(key, value, dtype, phase):
    tiles = attention_tiles.choose_tiles(key, value, dtype, "cuda")
    source = fitting_source(getattr(attention_programs, f"{phase}_program")(tiles, dtype), dtype)
    assert all(addresses_in_64_bits(source, x) for x in "qkv")
    assert "Atomic" not in source


@pytest.mark.long
def test_the_small_kernels():
    for variant in (softmax.row_dots_program(torch.bfloat16), ordered_sum.add_spilled_program(576)):
        build = variant.compile_only()
        assert "__global__" in build.source and "Atomic" not in build.source and not build.spilled_bytes

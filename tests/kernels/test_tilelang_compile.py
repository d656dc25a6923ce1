"""Every attention kernel compiles for Hopper, and what it compiles to is what was meant. Needs nvcc but no GPU."""

import re
import shutil

import pytest
import torch

from kernvet.kernels.tilelang import attention_programs, attention_tiles, ordered_sum, softmax, sparse_programs
from kernvet.kernels.tilelang.slot_gradients import Layout, in_channel_order_program
from kernvet.kernels.tilelang.slot_lists import add_lists_program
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
    waits = re.findall(r"cp_async_commit\(\);\s*tl::cp_async_wait<0>\(\);\s*(\w+\(\);\s*)?__syncthreads", build.source)
    assert len(waits) == build.source.count("cp_async_wait") >= 2
    assert "cp_async_gs" in build.source
    return build.source


def addresses_in_64_bits(source, tensor):
    offsets = re.findall(rf"\b{tensor}(?:\[| \+ )(.*)", source)
    return offsets and all("int64_t" in offset[:60] for offset in offsets)


@pytest.mark.parametrize("phase", ["forward", "atomic", "ordered"])
@pytest.mark.parametrize(("key", "value", "dtype"), variants(sparse_programs.GPU_WIDTHS, ((576, 512), torch.bfloat16)))
@pytest.mark.long
def test_sparse_mla(key, value, dtype, phase):
    tiles = sparse_programs.choose_tiles(key, value, dtype, "cuda")
    if phase == "forward":
        variant = sparse_programs.forward_program(tiles, dtype)
    else:
        layout = Layout.of(key, dtype, tiles.heads == 64)
        variant = sparse_programs.backward_program(tiles, dtype, layout, phase == "ordered")
    source = fitting_source(variant, dtype)
    written = {"forward": "out", "atomic": "dkv", "ordered": "spill"}[phase]
    assert all(addresses_in_64_bits(source, x) for x in ("q", "kv", written))
    assert ("dkv[" in source) == (phase == "atomic")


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
    dtype = torch.bfloat16
    for variant in (
        softmax.row_dots_program(dtype),
        ordered_sum.add_spilled_program(256),
        in_channel_order_program(dtype),
        add_lists_program(Layout.of(512, dtype, True), dtype),
    ):
        build = variant.compile_only()
        assert "__global__" in build.source and "Atomic" not in build.source and not build.spilled_bytes

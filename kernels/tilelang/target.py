"""One TileLang source for two targets: it runs on CUDA or the CPU, and compiles for a GPU that is not there.

    @program()
    def row_sums(T, width, dtype):                  # static parameters; a torch dtype arrives as its name
        rows = T.dynamic("rows")

        @T.prim_func
        def main(x: T.Tensor((rows, width), dtype), sums: T.Tensor((rows,), "float32"), scale: T.float32):
            with T.Kernel(T.ceildiv(rows, 16), threads=128) as block:
                tile, total = T.alloc_fragment((16, width), "float32"), T.alloc_fragment((16,), "float32")
                T.copy(x[block * 16 : block * 16 + 16, :], tile)
                T.reduce_sum(tile, total, dim=1)
                for i in T.Parallel(16):
                    sums[block * 16 + i] = total[i] * scale

        return main

    row_sums(64, x.dtype)(dense(x), sums, 0.5)      # compiles once, for the device of the first tensor
    row_sums(64, torch.bfloat16).compile_only()     # for sm_90a: the CUDA source, shared memory, registers

Write for the GPU. On the CPU, shared memory and fragments become arrays and blocks run one after another, so it shows
no race. All of float32, float16 and bfloat16 run there, rounding where the GPU does; one program cannot mix the last
two. `T.on_gpu` tells the targets apart. The caller allocates the results and must not launch an empty grid. Unless a
program is `UNGUARDED`, TileLang guards each access to a tensor: out of bounds, a read gives 0 and a write is dropped.

`dialect.py` adds `T.Prefetch`, code for single threads and products that run in the background, and keeps float32
products out of TF32. `T.abs` does not compile for the CPU.

TileLang evaluates the annotations, so a file of kernels cannot use `from __future__ import annotations`, and needs
`# mypy: disable-error-code="valid-type, name-defined"`.
"""

import contextlib
import functools
import importlib.util
import logging
import re
import subprocess
import tempfile
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SHARED_BYTES = 227 * 1024  # the most that a block may use on Hopper
_HOPPER = "sm_90a"

# Plain barriers and cp.async: what the compiler then emits can be checked by reading it.
_GPU_PASSES = {"tl.disable_warp_specialized": True, "tl.disable_tma_lower": True}
# For a program that places every barrier itself. TileLang's own would stand between the copies of one tile.
BY_HAND = {"tl.disable_thread_storage_sync": True, "tl.disable_shared_memory_reuse": True}
UNGUARDED = {"tl.disable_safe_memory_legalize": True}  # for a program that stays within its tensors by itself
_CPU_PASSES = {"tirx.disable_vectorize": True}  # the C back end has no casts between vectors; g++ vectorises instead
_CPU_FLAGS = ["-O2", "-ftree-vectorize", "-fno-strict-aliasing", "-ffp-contract=off", "-funswitch-loops"]
_VECTOR_FLAGS = {"AVX2": ["-mavx2", "-mf16c"], "AVX512": ["-mavx512bw", "-mavx512vl", "-mf16c"]}


def missing() -> str | None:
    """Returns why these kernels cannot run here, or None if they can. It does not import TileLang."""
    if importlib.util.find_spec("tilelang") is None:
        return "TileLang is not installed; install kernvet's `tilelang` extra"
    return None


def dense(x: Tensor) -> Tensor:
    """Returns `x` as a kernel takes it: contiguous and 16-byte aligned. Copies only if it must."""
    if x.is_contiguous() and not x.data_ptr() % 16:
        return x.detach() if x.requires_grad and torch.is_grad_enabled() else x
    return x.detach().clone(memory_format=torch.contiguous_format)


def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and _architecture(device.index) == _HOPPER


@dataclass(frozen=True)
class Build:
    """What a program compiles to. The figures are the largest over its kernels."""

    source: str
    shared_bytes: int
    registers: int
    spilled_bytes: int


@dataclass(frozen=True, eq=False)  # `program` makes each once
class Variant:
    """A program with its static parameters fixed."""

    write: Callable[..., Any]
    passes: tuple[tuple[str, Hashable], ...]
    args: tuple[Hashable, ...]
    keywords: tuple[tuple[str, Hashable], ...]

    def __call__(self, first: Tensor, *others: Tensor | float) -> None:
        """Launches the program on the device of its first tensor, and compiles it on first use."""
        if first.is_cuda:
            index = first.get_device()
            if index == torch.cuda.current_device():
                _compiled(self, _architecture(index))(first, *others)
            else:
                with torch.cuda.device(index):
                    self(first, *others)
        elif first.is_cpu:
            _compiled(self, None)(*map(_bfloat16_as_float16, (first, *others)))
        else:
            raise ValueError(f"TileLang kernels run on cuda or cpu, not on {first.device.type}")

    def compile_only(self, arch: str = _HOPPER) -> Build:
        """Compiles for `arch`, and returns the CUDA source and what it uses. Needs nvcc, but no GPU."""
        with _tilelang() as tilelang, tempfile.TemporaryDirectory() as folder:
            from tilelang.contrib import nvcc

            target = tilelang.tvm.target.Target({"kind": "cuda", "arch": arch})
            passes = _GPU_PASSES | dict(self.passes)
            function = self._function(arch)
            with tilelang.tvm.transform.PassContext(opt_level=3, config=passes), target:
                lowered = tilelang.lower(function, target=target)
            (file := Path(folder, "kernel.cu")).write_text(lowered.kernel_source)
            flags = nvcc.default_compile_options(["--use_fast_math"] if passes.get("tl.enable_fast_math") else None)
            command = [nvcc.get_nvcc_compiler(), "--cubin", "-O3", f"-arch={arch}", "-Xptxas=-v", *flags, file]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(f"nvcc rejects {self.write.__name__}:\n{done.stderr}")

        def most(pattern: str) -> int:
            return max(map(int, re.findall(pattern, done.stderr)), default=0)

        dynamic = max(int(f.attrs.get("dyn_shared_memory_buf", 0)) for f in lowered.device_mod.functions.values())
        shared = dynamic + most(r"(\d+) bytes smem")
        return Build(lowered.kernel_source, shared, most(r"Used (\d+) registers"), most(r"(\d+) bytes spill stores"))

    def _function(self, arch: str | None) -> Any:
        from .dialect import Cpu, Gpu

        dtypes = {*self.args, *dict(self.keywords).values()}
        if not arch and {torch.bfloat16, torch.float16} <= dtypes:
            raise ValueError(f"on the CPU, {self.write.__name__} cannot take both bfloat16 and float16")

        def named(x: Hashable) -> Hashable:
            x = torch.float16 if x is torch.bfloat16 and not arch else x
            return str(x).removeprefix("torch.") if isinstance(x, torch.dtype) else x

        language = Gpu(arch == _HOPPER, BY_HAND.items() <= set(self.passes)) if arch else Cpu(torch.bfloat16 in dtypes)
        function = self.write(language, *map(named, self.args), **{key: named(x) for key, x in self.keywords})
        return function.with_attr("global_symbol", self.write.__name__)


def program(passes: Mapping[str, Hashable] | None = None) -> Callable[[Callable[..., Any]], Callable[..., Variant]]:
    """Decorates `write(T, *static) -> T.prim_func`. `passes` is TileLang's `pass_configs`, for the GPU."""

    def decorate(write: Callable[..., Any]) -> Callable[..., Variant]:
        @functools.wraps(write)
        @functools.cache
        def variant(*args: Hashable, **keywords: Hashable) -> Variant:
            return Variant(write, tuple((passes or {}).items()), args, tuple(keywords.items()))

        return variant

    return decorate


@functools.cache
def _architecture(device: int) -> str:
    major, minor = torch.cuda.get_device_capability(device)
    return f"sm_{major}{minor}{'a' if major >= 9 else ''}"


@functools.cache
def _compiled(variant: Variant, arch: str | None) -> Callable[..., None]:
    with _tilelang() as tilelang:
        if arch:
            how = {"target": {"kind": "cuda", "arch": arch}, "pass_configs": _GPU_PASSES | dict(variant.passes)}
            kernel = tilelang.compile(variant._function(arch), **how)
            # TileLang's wrapper goes over the arguments in Python, to allocate results, which no program here needs.
            executable = kernel.adapter.get_exportable_executable()
            kernel.torch_function = (executable.jit() if hasattr(executable, "jit") else executable).main
            return kernel
        return tilelang.compile(
            variant._function(None),
            target="c",
            target_host="c",
            execution_backend="cython",
            pass_configs=dict(_CPU_PASSES),
            compile_flags=_CPU_FLAGS + _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), []),
        )


@contextlib.contextmanager
def _tilelang() -> Iterator[Any]:
    """Imports TileLang, and silences the two lines that it logs for each kernel."""
    if reason := missing():
        raise ImportError(reason)
    import tilelang

    log = logging.getLogger("tilelang")
    level = log.level
    log.setLevel(max(level, logging.WARNING))
    try:
        yield tilelang
    finally:
        log.setLevel(level)


def _bfloat16_as_float16(x: Tensor | float) -> Tensor | float:
    return x.view(torch.float16) if isinstance(x, Tensor) and x.dtype == torch.bfloat16 else x

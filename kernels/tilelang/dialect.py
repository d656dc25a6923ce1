"""`tilelang.language` as a kernel's source sees it: itself on a GPU, and with serial stand-ins on the CPU."""

from typing import Any

from tilelang import language, tvm

# TileLang's C back end has no bfloat16, so such a program is built as float16, with this type in the place of `half`.
_HALF_IS_BFLOAT16 = """
struct bfloat16 {
  uint16_t bits;
  bfloat16() = default;
  bfloat16(float x) {
    uint32_t word;
    memcpy(&word, &x, 4);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
  }
  operator float() const {
    uint32_t word = uint32_t(bits) << 16;
    float x;
    memcpy(&x, &word, 4);
    return x;
  }
};
#define half bfloat16
"""


class Gpu:
    on_gpu = True

    def __getattr__(self, name: str) -> Any:
        return getattr(language, name)


class Cpu(Gpu):
    on_gpu = False

    def __init__(self, bfloat16: bool) -> None:
        self._prelude = _HALF_IS_BFLOAT16 if bfloat16 else ""

    def Kernel(self, *blocks: Any, threads: int | None = None, prelude: str = "") -> Any:
        return language.Kernel(*blocks, prelude=self._prelude + prelude or None)

    def Parallel(self, *extents: Any, **hints: Any) -> Any:
        return language.grid(*extents) if len(extents) > 1 else language.serial(*extents)

    def alloc_shared(self, shape: Any, dtype: Any) -> Any:
        return language.alloc_local(shape, dtype)

    def gemm(self, a: Any, b: Any, c: Any, transpose_A: bool = False, transpose_B: bool = False, **more: Any) -> Any:
        whole = all(isinstance(x, tvm.tirx.Buffer) for x in (a, b, c))
        multiply = _multiply if whole else language.gemm
        return multiply(a, b, c, transpose_A, transpose_B, clear_accum=more.get("clear_accum", False))

    def _nothing(self, *args: Any, **keywords: Any) -> None:
        pass

    alloc_fragment = alloc_shared
    sync_threads = use_swizzle = annotate_layout = annotate_min_blocks_per_sm = _nothing


@language.macro
def _multiply(a: Any, b: Any, c: Any, transpose_a: bool, transpose_b: bool, clear_accum: bool) -> None:
    """In a loop order that a C compiler vectorises. A tile's product is summed before it is added to `c`."""
    rows, columns = c.shape
    depth = a.shape[0 if transpose_a else 1]
    wide = language.alloc_local((depth, columns), "float32")
    row = language.alloc_local((columns,), "float32")
    for k, j in language.grid(depth, columns):
        wide[k, j] = b[j, k] if transpose_b else b[k, j]
    for i in language.serial(rows):
        for j in language.serial(columns):
            row[j] = 0.0
        for k in language.serial(depth):
            factor = language.cast(a[k, i] if transpose_a else a[i, k], "float32")
            for j in language.serial(columns):
                row[j] += factor * wide[k, j]
        for j in language.serial(columns):
            c[i, j] = row[j] if clear_accum else c[i, j] + row[j]

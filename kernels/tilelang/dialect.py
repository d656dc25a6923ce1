"""`tilelang.language` as a kernel's source sees it: itself on a GPU, and with serial stand-ins on the CPU."""

from typing import Any

from tilelang import language
from tilelang.utils.language import to_buffer_region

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

# TileLang's own product on the CPU is three scalar loops. Here a tile's product is summed before it is added to c.
_MULTIPLY = """
template <int ROWS, int LANES>
static void multiply_by(int m, int n, int depth, int stride, int clear, float* a, float* b, float* c) {
  typedef float Lanes __attribute__((vector_size(4 * LANES), aligned(4)));
  for (int i = 0; i < m; i += ROWS) for (int j = 0; j < n; j += LANES) {
    Lanes sums[ROWS] = {};
    for (int k = 0; k < depth; ++k)
      _Pragma("GCC unroll 8") for (int r = 0; r < ROWS; ++r)
        sums[r] += a[(i + r) * depth + k] * *(Lanes*)(b + k * n + j);
    _Pragma("GCC unroll 8") for (int r = 0; r < ROWS; ++r) {
      Lanes* total = (Lanes*)(c + (i + r) * stride + j);
      *total = clear ? sums[r] : *total + sums[r];
    }
  }
}
extern "C" __attribute__((noinline, visibility("hidden")))
int32_t multiply(int32_t m, int32_t n, int32_t depth, int32_t stride, int32_t clear, float* a, float* b, float* c) {
  auto chosen = m % 8 || n % 16 ? multiply_by<1, 1> : multiply_by<8, __BIGGEST_ALIGNMENT__ / 4>;
  chosen(m, n, depth, stride, clear, a, b, c);
  return 0;
}
"""

# A program that places its barriers by hand gets a fence with each. TileLang would add one before most products, and a
# fence waits for all of the thread's stores.
_OWN_FENCES = """
#include <tl_templates/cuda/barrier.h>
TL_DEVICE void fence_for_tensor_cores() { tl::fence_proxy_async(); }
namespace tl { TL_DEVICE void no_fence() {} }
#define fence_proxy_async no_fence
"""

_ATOMICS = """
extern "C" __attribute__((visibility("hidden"))) int32_t atomicExch(int32_t* at, int32_t x) {
  int32_t before = *at;
  *at = x;
  return before;
}
extern "C" __attribute__((visibility("hidden"))) int32_t atomicAdd(int32_t* at, int32_t x) {
  return atomicExch(at, *at + x);
}
"""


class Gpu:
    """TileLang's language, plus prefetching by hand: `T.Pipelined` makes three copies of its body, slow to compile."""

    on_gpu = True

    def __init__(self, hopper: bool = False, by_hand: bool = False) -> None:
        self.on_hopper, self._by_hand = hopper, by_hand

    def __getattr__(self, name: str) -> Any:
        return getattr(language, name)

    def Kernel(self, *blocks: Any, threads: int | None = None, prelude: str = "") -> Any:
        own = _OWN_FENCES if self.on_hopper and self._by_hand else ""
        return language.Kernel(*blocks, threads=threads, prelude=own + prelude or None)

    def Prefetch(self, *extents: Any) -> Any:
        """Opens a parallel loop whose copies into shared memory may be under way until `wait_for_prefetches`."""
        return language.Parallel(*extents, annotations={"parallel_async_without_async_commit_wait": True})

    def wait_for_prefetches(self) -> None:
        _wait_for_prefetches(self.on_hopper and self._by_hand)

    def publish(self) -> None:
        """Waits for all threads, after which a product may read what they have written to shared memory."""
        _publish(self.on_hopper and self._by_hand)

    def turns(self, threads: int) -> Any:
        """Opens a loop whose body each of `threads` threads runs once. `thread(turn)` is the thread's number."""
        return language.serial(1)

    def thread(self, turn: Any) -> Any:
        return language.get_thread_binding()

    def exchange(self, target: Any, value: Any) -> Any:
        """Stores an int32 atomically, and returns what was there."""
        return language.call_extern("int32", "atomicExch", language.access_ptr(target, "rw"), value)

    def count(self, target: Any, step: Any = 1) -> Any:
        """Adds to an int32 atomically, and returns what was there."""
        return language.call_extern("int32", "atomicAdd", language.access_ptr(target, "rw"), step)

    def gemm(self, a: Any, b: Any, c: Any, transpose_A: bool = False, transpose_B: bool = False, **more: Any) -> Any:
        """Runs `T.gemm`, but multiplies float32 in shared memory without tensor cores, which would cut it to TF32."""
        left, right = _Matrix(a, transpose_A), _Matrix(b, transpose_B)
        if all(x.buffer.dtype == "float32" and "shared" in x.buffer.scope() for x in (left, right)):
            return _multiply_in_float32(left, right, _Matrix(c), more.get("clear_accum", False))
        return language.gemm(a, b, c, transpose_A, transpose_B, **more)


class Cpu(Gpu):
    """The same language for the CPU: parallel loops run serially, and shared memory and fragments are local arrays."""

    on_gpu = False

    def __init__(self, bfloat16: bool) -> None:
        super().__init__()
        self._prelude = _MULTIPLY + _ATOMICS + (_HALF_IS_BFLOAT16 if bfloat16 else "")

    def Kernel(self, *blocks: Any, threads: int | None = None, prelude: str = "") -> Any:
        return language.Kernel(*blocks, prelude=self._prelude + prelude)

    def Parallel(self, *extents: Any, **hints: Any) -> Any:
        return language.grid(*extents) if len(extents) > 1 else language.serial(*extents)

    def turns(self, threads: int) -> Any:
        return language.serial(threads)

    def thread(self, turn: Any) -> Any:
        return turn

    def alloc_shared(self, shape: Any, dtype: Any) -> Any:
        return language.alloc_local(shape, dtype)

    def gemm(self, a: Any, b: Any, c: Any, transpose_A: bool = False, transpose_B: bool = False, **more: Any) -> Any:
        left, right = _Matrix(a, transpose_A), _Matrix(b, transpose_B)
        return _multiply_serially(left, right, _Matrix(c), more.get("clear_accum", False))

    def _nothing(self, *args: Any, **keywords: Any) -> None:
        pass

    Prefetch, alloc_fragment = Parallel, alloc_shared
    wait_for_prefetches = publish = sync_threads = _nothing
    use_swizzle = annotate_layout = annotate_min_blocks_per_sm = _nothing


class Products:
    """Matrix products that, if `overlapped` and on Hopper, run on while the threads do other work."""

    def __init__(self, T: Any, overlapped: bool) -> None:
        self._overlapped = overlapped and T.on_hopper
        self.start = language.wgmma_gemm if self._overlapped else T.gemm

    def finish(self, *fragments: Any, pending: int = 0) -> None:
        """Waits for all but the `pending` products that started last. Only then may `fragments` be touched."""
        if self._overlapped:
            _finish(fragments, pending)


class _Matrix:
    """An operand of a product: the last two axes of a buffer or of a region of one."""

    def __init__(self, x: Any, transposed: bool = False) -> None:
        region = to_buffer_region(x)
        self.buffer, self.transposed, self._order = region.buffer, transposed, -1 if transposed else 1
        self._corner = [r.min for r in region.region]
        self.rows, self.columns = [int(r.extent) for r in region.region[-2:]][:: self._order]

    def index(self, i: Any, j: Any) -> tuple[Any, ...]:
        return *self._corner[:-2], *(start + step for start, step in zip(self._corner[-2:], (i, j)[:: self._order]))

    def at(self, i: Any, j: Any) -> Any:
        return language.cast(self.buffer[self.index(i, j)], "float32")


@language.macro
def _wait_for_prefetches(fence: bool) -> None:
    language.ptx_commit_group()
    language.ptx_wait_group(0)
    _publish(fence)


@language.macro
def _publish(fence: bool) -> None:
    if fence:
        language.call_extern("handle", "fence_for_tensor_cores")
    language.sync_threads()


@language.macro
def _finish(fragments: Any, pending: int) -> None:
    language.wait_wgmma(pending)
    for x in fragments:  # or the compiler may move their next use above the wait
        bits = int(x.shape[0]) * int(x.shape[1]) * x.dtype.bits
        language.warpgroup_fence_operand(x, num_regs=bits // (32 * language.get_thread_extent()))


@language.macro
def _multiply_serially(a: _Matrix, b: _Matrix, c: _Matrix, clear: bool) -> None:
    left = language.alloc_local((a.rows, a.columns), "float32")
    right = language.alloc_local((b.rows, b.columns), "float32")
    for wide, x in ((left, a), (right, b)):
        for i, j in language.grid(x.rows, x.columns):
            wide[i, j] = x.at(i, j)
    sizes = c.rows, c.columns, b.rows, int(c.buffer.shape[-1]), int(clear)
    pointers = left.access_ptr("r"), right.access_ptr("r"), language.access_ptr(c.buffer[c.index(0, 0)], "rw")
    language.call_extern("int32", "multiply", *sizes, *pointers)


@language.macro
def _multiply_in_float32(a: _Matrix, b: _Matrix, c: _Matrix, clear: bool) -> None:
    if clear:
        for i, j in language.Parallel(c.rows, c.columns):
            c.buffer[c.index(i, j)] = 0.0
    for turn in language.unroll(b.rows, unroll_factor=2):  # unrolled in full, it spills
        for i, j in language.Parallel(c.rows, c.columns):
            k = (turn + j) % b.rows if b.transposed else turn  # or a warp would read from one bank
            c.buffer[c.index(i, j)] = c.at(i, j) + a.at(i, k) * b.at(k, j)

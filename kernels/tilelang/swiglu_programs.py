# mypy: disable-error-code="valid-type, name-defined"
"""The TileLang sources of SwiGLU. A block walks along one row, and each thread moves `lanes` adjacent channels at once.

Only the dtype and `lanes` are compiled in. A row arrives as `[chunks, lanes]`, so the compiler knows its alignment
without knowing its length. A tensor that is switched off by its flag may have any length.
"""

from typing import Any

from .target import program

THREADS = 128
STEP = 1024  # channels that a block holds at once
GROUP = 128  # channels that share a scale
_PASSES = {"tl.enable_fast_math": True}
_AMAX_FLOOR = 1e-4

# TileLang's C back end has no FP8. This rounds to nearest even, as the GPU's instruction does; nothing overflows.
_FP8_ON_THE_CPU = """
extern "C" inline uint8_t fp8_byte(float x, int fraction_bits) {
  if (x != x) return 0x7f;
  int least = 2 - (1 << (6 - fraction_bits));
  int exponent = x == 0 || ilogbf(x) < least ? least : ilogbf(x);
  int steps = (int)nearbyintf(ldexpf(fabsf(x), fraction_bits - exponent));
  return (x < 0) << 7 | (((exponent - least) << fraction_bits) + steps);
}
"""


def _lengths(T: Any, *names: str) -> list[Any]:
    return [T.dynamic(name, "int64") for name in names]


def _clamped(T: Any, gate: Any, up: Any, limit: Any) -> tuple[Any, Any]:
    """Clamps the gate and the value, in float32. It selects, since a minimum would swallow NaN."""
    gate, up = T.cast(gate, "float32"), T.cast(up, "float32")
    return T.Select(gate > limit, limit, gate), T.Select(up > limit, limit, T.Select(up < -limit, -limit, up))


def _sigmoid(T: Any, a: Any) -> Any:
    return 1.0 / (1.0 + T.exp(-a))


def _activation(T: Any, gate: Any, up: Any, limit: Any) -> Any:
    a, b = _clamped(T, gate, up, limit)
    return a * _sigmoid(T, a) * b


def _fp8_byte(T: Any, x: Any, element: str) -> Any:
    if T.on_gpu:
        return T.reinterpret(T.cast(x, f"float8_{element}"), "uint8")
    return T.call_extern("uint8", "fp8_byte", x, int(element[3]))


@program(_PASSES)
def swiglu_forward(T: Any, dtype: str, lanes: int) -> Any:
    """Builds the forward, which also writes the unweighted activation if `keeps_origin`."""
    tokens, chunks, weights, kept = _lengths(T, "tokens", "chunks", "weights", "kept")
    tile = STEP // lanes

    @T.prim_func
    def main(
        x: T.Tensor((tokens, 2, chunks, lanes), dtype),
        weight: T.Tensor((weights,), "float32"),
        live: T.Tensor((1,), "int64"),
        y: T.Tensor((tokens, chunks, lanes), dtype),
        origin: T.Tensor((kept, chunks, lanes), dtype),
        limit: T.float32,
        weighted: T.int32,
        grouped: T.int32,
        keeps_origin: T.int32,
    ) -> None:
        with T.Kernel(tokens, threads=THREADS) as row:
            gate, up = T.alloc_fragment((tile, lanes), dtype), T.alloc_fragment((tile, lanes), dtype)
            u = T.alloc_fragment((tile, lanes), "float32")
            if grouped == 0 or row < live[0]:
                factor = T.if_then_else(weighted != 0, weight[row], 1.0)
                for step in T.serial(T.ceildiv(chunks, tile)):
                    for i, j in T.Parallel(tile, lanes):
                        gate[i, j] = x[row, 0, step * tile + i, j]
                        up[i, j] = x[row, 1, step * tile + i, j]
                    for i, j in T.Parallel(tile, lanes):
                        u[i, j] = _activation(T, gate[i, j], up[i, j], limit)
                        gate[i, j] = u[i, j] * factor
                        up[i, j] = u[i, j]
                    for i, j in T.Parallel(tile, lanes):
                        y[row, step * tile + i, j] = gate[i, j]
                    if keeps_origin != 0:
                        for i, j in T.Parallel(tile, lanes):
                            origin[row, step * tile + i, j] = up[i, j]

    return main


@program(_PASSES)
def swiglu_backward(T: Any, dtype: str, lanes: int) -> Any:
    """Builds the backward: dx, with zeros in the rows not in use, and dweight if `has_origin`."""
    tokens, chunks, weights, kept, sums = _lengths(T, "tokens", "chunks", "weights", "kept", "sums")
    tile = STEP // lanes

    @T.prim_func
    def main(
        grad: T.Tensor((tokens, chunks, lanes), dtype),
        x: T.Tensor((tokens, 2, chunks, lanes), dtype),
        weight: T.Tensor((weights,), "float32"),
        origin: T.Tensor((kept, chunks, lanes), dtype),
        live: T.Tensor((1,), "int64"),
        dx: T.Tensor((tokens, 2, chunks, lanes), dtype),
        dweight: T.Tensor((sums,), "float32"),
        limit: T.float32,
        weighted: T.int32,
        grouped: T.int32,
        has_origin: T.int32,
    ) -> None:
        with T.Kernel(tokens, threads=THREADS) as row:
            gate, up = T.alloc_fragment((tile, lanes), dtype), T.alloc_fragment((tile, lanes), dtype)
            dy, u = T.alloc_fragment((tile, lanes), dtype), T.alloc_fragment((tile, lanes), dtype)
            products = T.alloc_fragment((tile, lanes), "float32")
            by_chunk, total = T.alloc_fragment((tile,), "float32"), T.alloc_fragment((1,), "float32")
            T.clear(products)
            T.clear(u)
            if grouped == 0 or row < live[0]:
                factor = T.if_then_else(weighted != 0, weight[row], 1.0)
                for step in T.serial(T.ceildiv(chunks, tile)):
                    for i, j in T.Parallel(tile, lanes):
                        gate[i, j] = x[row, 0, step * tile + i, j]
                        up[i, j] = x[row, 1, step * tile + i, j]
                        dy[i, j] = grad[row, step * tile + i, j]
                    if has_origin != 0:
                        for i, j in T.Parallel(tile, lanes):
                            u[i, j] = origin[row, step * tile + i, j]
                    for i, j in T.Parallel(tile, lanes):
                        a, b = _clamped(T, gate[i, j], up[i, j], limit)
                        s = _sigmoid(T, a)
                        incoming = T.cast(dy[i, j], "float32")
                        g = incoming * factor * s
                        products[i, j] += incoming * T.cast(u[i, j], "float32")
                        gate[i, j] = T.Select(a >= limit, 0.0, g * b * (1.0 + a * (1.0 - s)))
                        up[i, j] = T.Select(T.max(b, -b) >= limit, 0.0, g * a)
                    for i, j in T.Parallel(tile, lanes):
                        dx[row, 0, step * tile + i, j] = gate[i, j]
                        dx[row, 1, step * tile + i, j] = up[i, j]
            else:
                for step in T.serial(T.ceildiv(chunks, tile)):
                    for i, j in T.Parallel(tile, lanes):
                        dx[row, 0, step * tile + i, j] = u[i, j]
                        dx[row, 1, step * tile + i, j] = u[i, j]
            T.reduce_sum(products, by_chunk, dim=1)
            T.reduce_sum(by_chunk, total, dim=0)
            if has_origin != 0:
                for i in T.Parallel(1):
                    dweight[row + i] = total[i]

    return main


@program(_PASSES)
def swiglu_quant(T: Any, dtype: str, lanes: int) -> Any:
    """Builds the forward that quantises to FP8, with a scale for every `GROUP` channels."""
    tokens, chunks, weights, kept, groups = _lengths(T, "tokens", "chunks", "weights", "kept", "groups")
    tile, shape = STEP // GROUP, (STEP // GROUP, GROUP // lanes, lanes)

    @T.prim_func
    def main(
        x: T.Tensor((tokens, 2, chunks, lanes), dtype),
        weight: T.Tensor((weights,), "float32"),
        live: T.Tensor((1,), "int64"),
        y: T.Tensor((tokens, chunks, lanes), "uint8"),
        y_scale: T.Tensor((tokens, groups), "float32"),
        origin: T.Tensor((kept, chunks, lanes), dtype),
        limit: T.float32,
        weighted: T.int32,
        grouped: T.int32,
        keeps_origin: T.int32,
        e5m2: T.int32,
        round_scale: T.int32,
    ) -> None:
        with T.Kernel(tokens, threads=THREADS, prelude="" if T.on_gpu else _FP8_ON_THE_CPU) as row:
            gate, up = T.alloc_fragment(shape, dtype), T.alloc_fragment(shape, dtype)
            value, data = T.alloc_fragment(shape, "float32"), T.alloc_fragment(shape, "uint8")
            size = T.alloc_fragment(shape, "float32")
            by_chunk, scale = T.alloc_fragment(shape[:2], "float32"), T.alloc_fragment((tile,), "float32")
            if grouped == 0 or row < live[0]:
                factor = T.if_then_else(weighted != 0, weight[row], 1.0)
                for step in T.serial(T.ceildiv(groups, tile)):
                    for g, i, j in T.Parallel(*shape):
                        gate[g, i, j] = x[row, 0, (step * tile + g) * shape[1] + i, j]
                        up[g, i, j] = x[row, 1, (step * tile + g) * shape[1] + i, j]
                    for g, i, j in T.Parallel(*shape):
                        u = _activation(T, gate[g, i, j], up[g, i, j], limit)
                        up[g, i, j] = u
                        value[g, i, j] = u * factor
                        size[g, i, j] = T.max(value[g, i, j], -value[g, i, j])
                    if keeps_origin != 0:
                        for g, i, j in T.Parallel(*shape):
                            origin[row, (step * tile + g) * shape[1] + i, j] = up[g, i, j]
                    T.reduce_max(size, by_chunk, dim=2)
                    T.reduce_max(by_chunk, scale, dim=1)
                    for g in T.Parallel(tile):
                        exact = T.max(scale[g], _AMAX_FLOOR) * T.Select(e5m2 != 0, 1 / 57344, 1 / 448)
                        power = T.reinterpret((T.reinterpret(exact, "int32") + 0x7FFFFF) & 0x7F800000, "float32")
                        scale[g] = T.Select(round_scale != 0, power, exact)
                    for g in T.Parallel(tile):
                        y_scale[row, step * tile + g] = scale[g]
                    if e5m2 != 0:
                        for g, i, j in T.Parallel(*shape):
                            data[g, i, j] = _fp8_byte(T, value[g, i, j] / scale[g], "e5m2")
                    else:
                        for g, i, j in T.Parallel(*shape):
                            data[g, i, j] = _fp8_byte(T, value[g, i, j] / scale[g], "e4m3fn")
                    for g, i, j in T.Parallel(*shape):
                        y[row, (step * tile + g) * shape[1] + i, j] = data[g, i, j]

    return main

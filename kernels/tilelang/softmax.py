# mypy: disable-error-code="valid-type, name-defined"
"""What the dense and the sparse attention kernels share."""

import math
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .target import DTYPES, dense, program

LOG2_E = math.log2(math.e)
FAST_MATH = {"tl.enable_fast_math": True}


def online_softmax(T: Any, rows: int, columns: int) -> Any:
    """Returns a macro that turns a tile of `scores` into weights, and sets `shrink`, which rescales the sums.

    A positive `factor` makes the scores base-2 logits. It is applied within the exponent, where it costs nothing.
    """

    @T.macro
    def step(scores: Any, peak: Any, total: Any, shrink: Any, factor: Any = 1.0) -> None:
        offset = T.alloc_fragment((rows,), "float32")
        added = T.alloc_fragment((rows,), "float32")
        T.reduce_max(scores, offset, dim=1)
        for i in T.Parallel(rows):
            shrink[i] = peak[i]
            peak[i] = T.max(peak[i], offset[i] * factor)
            offset[i] = T.if_then_else(peak[i] == -T.infinity("float32"), 0.0, peak[i])  # no key so far
            shrink[i] = T.exp2(shrink[i] - offset[i])
        for i, j in T.Parallel(rows, columns):
            scores[i, j] = T.exp2(scores[i, j] * factor - offset[i])
        T.reduce_sum(scores, added, dim=1)
        for i in T.Parallel(rows):
            total[i] = total[i] * shrink[i] + added[i]

    return step


@program()
def row_dots_program(T: Any, dtype: str) -> Any:
    rows, pieces = T.dynamic("rows"), T.dynamic("pieces")

    @T.prim_func
    def main(
        x: T.Tensor((rows, pieces, 64), dtype),
        y: T.Tensor((rows, pieces, 64), dtype),
        dots: T.Tensor((rows,), "float32"),
    ) -> None:
        with T.Kernel(T.ceildiv(rows, 32), threads=256) as block:
            products = T.alloc_fragment((32, 64), "float32")
            sums = T.alloc_fragment((32,), "float32")
            T.clear(products)
            for piece in T.serial(pieces):
                for i, j in T.Parallel(32, 64):
                    row = block * 32 + i
                    products[i, j] += T.cast(x[row, piece, j], "float32") * T.cast(y[row, piece, j], "float32")
            T.reduce_sum(products, sums, dim=1)
            for i in T.Parallel(32):
                dots[block * 32 + i] = sums[i]

    return main


def row_dots(x: Tensor, y: Tensor) -> Tensor:
    """Returns `(x * y).sum(-1)` in float32, with no temporary. Both are dense, and 64 divides their last axis."""
    dots = x.new_empty(x.shape[:-1], dtype=torch.float32)
    shape = (dots.numel(), -1, 64)
    row_dots_program(x.dtype)(x.view(shape), y.view(shape), dots.view(-1))
    return dots


def widened(x: Tensor, width: int) -> Tensor:
    """Returns `x` dense, with its channels padded with zeros to `width`."""
    return dense(x if x.shape[-1] == width else F.pad(x.detach(), (0, width - x.shape[-1])))


def cropped(x: Tensor, width: int) -> Tensor:
    """Undoes `widened`."""
    return x if x.shape[-1] == width else x[..., :width].clone(memory_format=torch.contiguous_format)


class Form(Protocol):
    """What the checks read of a tensor."""

    @property
    def shape(self) -> torch.Size: ...
    @property
    def dtype(self) -> torch.dtype: ...
    @property
    def device(self) -> torch.device: ...


def require_alike(**tensors: Form) -> None:
    """Checks that the tensors share one device, and one dtype that the kernels take."""
    (first, like), *others = tensors.items()
    if like.dtype not in DTYPES:
        raise ValueError(f"{first} has dtype {like.dtype}; use float32, bfloat16 or float16")
    for name, x in others:
        require(name, x, None, like.dtype, like.device)


def require(name: str, x: Form, shape: tuple[int, ...] | None, dtype: torch.dtype, device: torch.device) -> None:
    """Raises `ValueError` unless `x` has this dtype and device, and this shape if one is given."""
    if shape is not None:
        require_shape(name, x, shape)
    if x.dtype != dtype:
        raise ValueError(f"{name} has dtype {x.dtype}, expected {dtype}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, expected {device}")


def require_shape(name: str, x: Form, shape: tuple[int, ...]) -> None:
    if x.shape != shape:
        raise ValueError(f"{name} has shape {list(x.shape)}, expected {list(shape)}")

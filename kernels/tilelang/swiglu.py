"""SwiGLU in TileLang: the forward, the forward quantised to block FP8, and the backward.

`x [T,2H]` holds the gate, then the value. `weight [T]` is float32. Rows past the sum of `group_counts` (int64, on x's
device) are left unwritten by the forwards and get zero gradients. Nothing here waits for the device.
"""

import math
from typing import Any

import torch
from torch import Tensor

from . import swiglu_programs as programs
from .target import DTYPES, dense

FORMATS = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}
_LANES = 8  # 16 bytes of a 16-bit dtype


def swiglu(
    x: Tensor, *, weight: Tensor | None = None, clamp: float | None = None, group_counts: Tensor | None = None
) -> Tensor:
    """Returns `silu(min(gate, clamp)) * clip(up, -clamp, clamp) * weight`, differentiable in `x` and `weight`."""
    wants_dweight = weight is not None and weight.requires_grad and torch.is_grad_enabled()
    return _SwiGLU.apply(x, weight, clamp, group_counts, wants_dweight)


def swiglu_quant(
    x: Tensor,
    *,
    weight: Tensor | None = None,
    clamp: float | None = None,
    group_counts: Tensor | None = None,
    format: str = "fp8_e4m3",
    round_scale: bool = False,
    output_origin: bool = False,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns `y [T,H]` in FP8, `y_scale [T,ceil(H/128)]` and, if asked for, the unweighted activation `y_origin`.

    Autograd reaches `x` only through `y_origin`, since it would hold the gradient of `y` in FP8. Whatever consumes `y`
    passes its gradient to `swiglu_backward`.
    """
    if format not in FORMATS:
        raise ValueError(f"format={format!r} must be one of {', '.join(FORMATS)}")
    return _Quantised.apply(x, weight, clamp, group_counts, format, round_scale, output_origin)


def swiglu_backward(
    grad_out: Tensor,
    x: Tensor,
    *,
    weight: Tensor | None = None,
    y_origin: Tensor | None = None,
    clamp: float | None = None,
    group_counts: Tensor | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Returns `dx`, and `dweight` if given `y_origin`: the activation **without** the weight.

    At the clamp's limit `dx` is 0.
    """
    call = _Call(x, weight, clamp, group_counts)
    for name, given in (("grad_out", grad_out), ("y_origin", y_origin)):
        _check(name, given, call.shape, x.dtype, x.device)
    dx = x.new_empty(x.shape)
    dweight = None if y_origin is None else x.new_empty(len(x), dtype=torch.float32)
    if len(x):
        tensors = call.rows(dense(grad_out)), call.x, call.weight, call.rows(y_origin), call.live, call.halves(dx)
        sums = x.new_empty(1, dtype=torch.float32) if dweight is None else dweight
        programs.swiglu_backward(x.dtype, call.lanes)(*tensors, sums, *call.scalars, int(y_origin is not None))
    return dx, dweight


class _Call:
    """Checks the inputs, and holds them as the programs take them."""

    def __init__(self, x: Tensor, weight: Tensor | None, clamp: float | None, group_counts: Tensor | None) -> None:
        if x.dim() != 2 or x.shape[1] % 2 or not x.shape[1] or x.dtype not in DTYPES:
            raise ValueError(f"x must be [T,2H] in float32, bfloat16 or float16; got {x.dtype} {list(x.shape)}")
        if clamp is not None and not clamp > 0:
            raise ValueError(f"clamp={clamp!r} must be positive, or None for no clamp")
        _check("weight", weight, (len(x),), torch.float32, x.device)
        if group_counts is not None:
            _check("group_counts", group_counts, (group_counts.numel(),), torch.int64, x.device)
        self.shape = len(x), x.shape[1] // 2
        self.lanes = 1 if self.shape[1] % _LANES else _LANES
        self._row = self.shape[1] // self.lanes, self.lanes
        self.x = self.halves(dense(x))
        self.weight = x.new_empty(1, dtype=torch.float32) if weight is None else dense(weight)
        self.live = x.new_empty(1, dtype=torch.int64) if group_counts is None else group_counts.sum(0, keepdim=True)
        self.scalars = float(clamp or math.inf), int(weight is not None), int(group_counts is not None)

    def halves(self, x: Tensor) -> Tensor:
        return x.view(len(x), 2, *self._row)

    def rows(self, y: Tensor | None) -> Tensor:
        return self.x.new_empty(1, *self._row) if y is None else dense(y).view(len(y), *self._row)


def _check(name: str, x: Tensor | None, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> None:
    if x is not None and (x.shape, x.dtype, x.device) != (shape, dtype, device):
        raise ValueError(
            f"{name} must be {dtype} {list(shape)} on {device}; got {x.dtype} {list(x.shape)} on {x.device}"
        )


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, clamp: float | None, counts: Tensor | None, keeps_origin: bool
    ) -> Tensor:
        call = _Call(x, weight, clamp, counts)
        y, origin = x.new_empty(call.shape), x.new_empty(call.shape) if keeps_origin else None
        if len(x):
            tensors = call.x, call.weight, call.live, call.rows(y), call.rows(origin)
            programs.swiglu_forward(x.dtype, call.lanes)(*tensors, *call.scalars, int(keeps_origin))
        ctx.save_for_backward(x, weight, counts, origin)
        ctx.clamp = clamp
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, counts, origin = ctx.saved_tensors
        dx, dweight = swiglu_backward(grad, x, weight=weight, y_origin=origin, clamp=ctx.clamp, group_counts=counts)
        return dx, dweight, None, None, None


class _Quantised(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        clamp: float | None,
        counts: Tensor | None,
        format: str,
        round_scale: bool,
        keeps_origin: bool,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        call = _Call(x, weight, clamp, counts)
        y = x.new_empty(call.shape, dtype=FORMATS[format])
        scale = x.new_empty(len(x), -(-call.shape[1] // programs.GROUP), dtype=torch.float32)
        origin = x.new_empty(call.shape) if keeps_origin else None
        if len(x):
            tensors = call.x, call.weight, call.live, call.rows(y.view(torch.uint8)), scale, call.rows(origin)
            flags = map(int, (keeps_origin, format == "fp8_e5m2", round_scale))
            programs.swiglu_quant(x.dtype, call.lanes)(*tensors, *call.scalars, *flags)
        ctx.mark_non_differentiable(y, scale)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(x, counts)
        ctx.clamp = clamp
        return y, scale, origin

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, _y: None, _scale: None, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        x, counts = ctx.saved_tensors
        dx = None if grad is None else swiglu_backward(grad, x, clamp=ctx.clamp, group_counts=counts)[0]
        return dx, *[None] * 6

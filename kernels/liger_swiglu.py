"""Liger-Kernel's two SwiGLU functions, called on one `x [T,2H]`."""

import functools
import importlib
import os
from typing import Any

import numpy
import torch
from torch import Tensor

SPLIT, FUSED = "LigerSiLUMulFunction", "LigerFusedGateUpSiLUMulFunction"


def why_unsupported(function: str, x: Tensor) -> str | None:
    """Returns why Liger's `function` cannot run on `x`, or None if it can."""
    if _interpreted() and x.dtype == torch.bfloat16:
        return "Triton's interpreter has no bfloat16 arithmetic"
    return None if hasattr(_module(), function) else f"this version of Liger-Kernel has no {function}"


def split(x: Tensor) -> Tensor:
    return getattr(_module(), SPLIT).apply(*_Halves.apply(x))


def fused(x: Tensor) -> Tensor:
    return getattr(_module(), FUSED).apply(x)


@functools.cache
def _module() -> Any:
    if _interpreted():
        _pass_floats_as_tensors()
    return importlib.import_module("liger_kernel.ops.swiglu")


def _interpreted() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


def _pass_floats_as_tensors() -> None:
    """Makes Triton's interpreter pass a float as a float32 tensor, as its compiler does and Liger expects."""
    from triton import language
    from triton.runtime import interpreter

    convert = interpreter._implicit_cvt

    def converted(argument: object) -> Any:
        if not isinstance(argument, float):
            return convert(argument)
        handle = interpreter.TensorHandle(numpy.array([argument], dtype=numpy.float32), language.float32)
        return language.tensor(handle, language.float32)

    interpreter._implicit_cvt = converted


class _Halves(torch.autograd.Function):
    """Splits x into the gate and the value as two dense tensors, as a model's two projections give them.

    Liger would copy views of x, and then whatever it does to its inputs would be done to the copies, unseen. So the
    backward puts the two tensors back into x as Liger has left them.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, ...]:
        halves = tuple(half.clone(memory_format=torch.contiguous_format) for half in x.chunk(2, -1))
        ctx.x, ctx.halves = x.data, [half.data for half in halves]
        return halves

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        if 0 not in ctx.x.stride():  # an expanded x has no room for them
            ctx.x.copy_(torch.cat(ctx.halves, -1))
        return torch.cat(gradients, -1)

"""Casts inside a reference. They leave its values exact, and allow a kernel to round at that place."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .arithmetic import is_float

_TO_A_GIVEN_DTYPE = (Tensor.to, Tensor.type, Tensor.type_as)
_TO_ITS_OWN_DTYPE = {Tensor.half: torch.float16, Tensor.bfloat16: torch.bfloat16}


class _Cast(torch.autograd.Function):
    """Under `Steps` both casts return float64. A kernel that holds a value in `dtype` holds its gradient so too."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dtype: torch.dtype) -> Tensor:
        ctx.dtype = dtype
        return x.to(dtype, copy=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad.to(ctx.dtype), None


class Casts(TorchFunctionMode):
    """The function's inputs are float64, so a cast to that, as in `y.to(x.dtype)`, stands for one to `dtype`."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        self._made: list[tuple[Tensor, Tensor]] = []  # each result of a cast, with its operand

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        target = _TO_ITS_OWN_DTYPE.get(func)
        if func in _TO_A_GIVEN_DTYPE:
            named = (x.dtype if isinstance(x, Tensor) else x for x in (*args[1:], *(kwargs or {}).values()))
            target = next((x for x in named if isinstance(x, torch.dtype)), None)
        target = self.dtype if target == torch.float64 else target
        if target is None or not target.is_floating_point or target.itemsize >= 4 or not is_float(args[0]):
            return func(*args, **kwargs or {})
        self._made.append((result := _Cast.apply(args[0], target), args[0]))
        return result

    def undone(self, output: Tensor) -> Tensor:
        """Returns an output as it was before a last cast, whose error is known and need not be sampled."""
        return next((x for result, x in self._made if result is output and not output._version), output)

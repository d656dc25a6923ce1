"""Autograd for kernels with a hand-written backward: attention's takes `out` and `lse`, the others only the inputs."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def with_backward(kernel: Any, problem: Any, inputs: Sequence[str]) -> tuple[Tensor, Tensor]:
    """Returns `kernel.forward(problem)`, which is `out` and `lse`, with `out` differentiable in the fields `inputs`.

    `kernel.backward(problem, out, lse, grad_out)` must return the gradients by those fields' names.
    """
    return _SavingOutputs.apply(kernel, problem, inputs, *(getattr(problem, name) for name in inputs))


class _SavingOutputs(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Any, problem: Any, inputs: Sequence[str], *tensors: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        out, lse = kernel.forward(problem)
        ctx.kernel, ctx.problem, ctx.inputs = kernel, problem, inputs
        ctx.save_for_backward(out, lse)
        ctx.mark_non_differentiable(lse)
        return out, lse

    @staticmethod
    def backward(ctx: Any, grad_out: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        gradients = ctx.kernel.backward(ctx.problem, *ctx.saved_tensors, grad_out)
        return None, None, None, *(gradients.get(name) for name in ctx.inputs)


def differentiable(kernel: Any, problem: Any, inputs: Sequence[str]) -> tuple[Tensor, ...]:
    """Returns `kernel.forward(problem)`, a tuple, with every output differentiable in the fields `inputs`.

    `kernel.backward(problem, *incoming)` must return the gradients by those fields' names. Autograd casts them.
    """
    return _Recomputing.apply(kernel, problem, inputs, *(getattr(problem, name) for name in inputs))


class _Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: Any, problem: Any, inputs: Sequence[str], *_: Tensor | None) -> tuple[Tensor, ...]:
        ctx.kernel, ctx.problem, ctx.inputs = kernel, problem, inputs
        return kernel.forward(problem)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        gradients, wanted = ctx.kernel.backward(ctx.problem, *incoming), ctx.needs_input_grad[3:]
        return None, None, None, *(gradients[name] if needed else None for name, needed in zip(ctx.inputs, wanted))

"""SwiGLU in plain PyTorch, as a fused kernel does it: float32 inside, one cast, and a hand-written backward."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor


@dataclass(frozen=True)
class Rows:
    """The inputs of one call: `x [T,2H]`, gate first, and `weight [T]`."""

    x: Tensor
    weight: Tensor | None = None
    clamp: float | None = None
    group_counts: Tensor | None = None


class Fused:
    """The kernel. Each step is a method, so that a variant can change one."""

    def __call__(self, p: Rows) -> Tensor:
        return _Function.apply(self, p.x, p.weight, p.clamp, p.group_counts)

    def live(self, p: Rows) -> int:
        """Returns how many rows are in use: the sum of `group_counts`, or all of them."""
        return len(p.x) if p.group_counts is None else min(len(p.x), int(p.group_counts.sum()))

    def widened(self, x: Tensor) -> Tensor:
        return x.float()

    def narrowed(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        return x.to(dtype)

    def halves(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Returns views of the gate and of the value that it multiplies."""
        return x[:, : x.shape[1] // 2], x[:, x.shape[1] // 2 :]

    def clamped(self, gate: Tensor, up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
        return gate.clamp(max=limit), up.clamp(-limit, limit)

    def blocked(self, gate: Tensor, up: Tensor, limit: float) -> tuple[Tensor, Tensor]:
        """Returns where the clamp stops the gradient, for the gate and for the value."""
        return gate >= limit, up.abs() >= limit

    def sigmoid(self, a: Tensor) -> Tensor:
        return a.sigmoid()

    def slope(self, a: Tensor, s: Tensor) -> Tensor:
        """Returns the derivative of silu at `a`, given `s = sigmoid(a)`."""
        return s * (1 + a * (1 - s))

    def weighted(self, p: Rows, rows: Tensor) -> Tensor:
        return rows if p.weight is None else rows * p.weight[: len(rows), None]

    def activation(self, p: Rows) -> Tensor:
        """Returns `silu(gate) * up` for the rows in use, unweighted and in float32."""
        a, b = self.halves(p.x[: self.live(p)].float())
        a, b = self.clamped(a, b, p.clamp) if p.clamp else (a, b)
        return a * self.sigmoid(a) * b

    def forward(self, p: Rows) -> tuple[Tensor, Tensor]:
        """Returns `y`, and the `y_origin` that the backward needs for the weight's gradient."""
        u = self.activation(p)
        y = p.x.new_empty(len(p.x), u.shape[1])
        y[: len(u)] = self.narrowed(self.weighted(p, u), y.dtype)
        return y, u.to(y.dtype)

    def zero_fill(self, gradient: Tensor, live: int) -> None:
        gradient[live:] = 0

    def dx(self, p: Rows, grad: Tensor) -> Tensor:
        """Returns the gradient of x, with zeros in the rows that are not in use."""
        live, dx = self.live(p), p.x.new_empty(p.x.shape)
        gate, up = self.halves(self.widened(p.x[:live]))
        a, b = self.clamped(gate, up, p.clamp) if p.clamp else (gate, up)
        s, g = self.sigmoid(a), self.weighted(p, self.widened(grad[:live]))
        gradients = [g * b * self.slope(a, s), g * a * s]
        if p.clamp:
            gradients = [x.masked_fill(stop, 0) for x, stop in zip(gradients, self.blocked(gate, up, p.clamp))]
        for half, gradient in zip(self.halves(dx[:live]), gradients):
            half.copy_(self.narrowed(gradient, dx.dtype))
        self.zero_fill(dx, live)
        return dx

    def row_sums(self, p: Rows, x: Tensor) -> Tensor:
        return x.sum(-1)

    def dweight(self, p: Rows, grad: Tensor, y_origin: Tensor) -> Tensor:
        live, dweight = len(y_origin), grad.new_empty(len(grad), dtype=torch.float32)
        dweight[:live] = self.row_sums(p, grad[:live].float() * y_origin.float())
        self.zero_fill(dweight, live)
        return dweight

    def backward(self, p: Rows, grad: Tensor, y_origin: Tensor) -> tuple[Tensor, Tensor | None]:
        return self.dx(p, grad), None if p.weight is None else self.dweight(p, grad, y_origin)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Fused, x: Tensor, weight: Tensor | None, clamp: float | None, group_counts: Tensor | None
    ) -> Tensor:
        y, y_origin = kernel.forward(Rows(x, weight, clamp, group_counts))
        ctx.save_for_backward(x, weight, group_counts, y_origin)
        ctx.kernel, ctx.clamp = kernel, clamp
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, group_counts, y_origin = ctx.saved_tensors
        return None, *ctx.kernel.backward(Rows(x, weight, ctx.clamp, group_counts), grad, y_origin), None, None

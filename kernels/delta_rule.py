"""The gated delta rule in plain PyTorch, chunk by chunk with a float32 state. Autograd gives the backward."""

import math

import torch
from torch import Tensor


class ChunkedDeltaRule:
    """The kernel. Inside it tensors are `[B,H,T,D]`, and g and beta have a last axis of 1."""

    chunk = 64

    def __call__(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        initial_state: Tensor | None,
        scale: float | None,
    ) -> tuple[Tensor, Tensor]:
        scale = q.shape[3] ** -0.5 if scale is None else scale
        rows = [x.transpose(1, 2).float() for x in (q.float() * scale, k, v, g[..., None], beta[..., None])]
        state, outs = rows[1].new_zeros(len(k), k.shape[2], k.shape[3], v.shape[3]), []
        if initial_state is not None:
            state = state + initial_state
        for start in range(0, q.shape[1], self.chunk):
            out, state = self.step(state, *(x[:, :, start : start + self.chunk] for x in rows))
            outs.append(out)
        return torch.cat(outs, 2).transpose(1, 2).to(v.dtype), state

    def factor(self, x: Tensor) -> Tensor:
        """Returns an operand of a matrix product."""
        return x

    def decays(self, elapsed: Tensor) -> Tensor:
        """Returns what is left at each token of what each earlier one wrote."""
        tokens = torch.arange(elapsed.shape[2], device=elapsed.device)
        return (elapsed - elapsed.mT).masked_fill(tokens[:, None] < tokens, -math.inf).exp()

    def carried(self, state: Tensor, elapsed: Tensor) -> Tensor:
        return state * elapsed[:, :, -1:].exp()

    def step(self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> tuple[Tensor, Tensor]:
        def product(a: Tensor, b: Tensor) -> Tensor:
            return self.factor(a) @ self.factor(b)

        elapsed, identity = g.cumsum(2), torch.eye(g.shape[2], device=g.device)
        decays = self.decays(elapsed)
        overlap = (beta * product(k, k.mT) * decays).tril(-1)
        inverse = torch.linalg.solve_triangular(identity + overlap, identity, upper=False)
        written = product(inverse, beta * v) - product(product(inverse, beta * k * elapsed.exp()), state)
        out = product(q, state) * elapsed.exp() + product(product(q, k.mT) * decays, written)
        return out, self.carried(state, elapsed) + product(k.mT, written * decays[:, :, -1:].mT)

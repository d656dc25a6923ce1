"""The gated delta rule, the linear attention of Gated DeltaNet and Qwen3-Next."""

import math

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.defined.inputs import Input
from ..defined.formula import define_op


def _unit_keys(case: Case, generator: torch.Generator) -> Tensor:
    """Longer keys would make the state grow without bound."""
    k = torch.randn(case.batch, case.tokens, case.heads, case.key_dim, generator=generator)
    if "repeated_rows" in case.values:
        k = k[:, torch.randint(min(3, case.tokens), (case.tokens,), generator=generator)]
    return torch.nn.functional.normalize(k.abs() if "positive" in case.values else k, dim=-1)


def _log_decays(case: Case, generator: torch.Generator) -> Tensor:
    """Each head forgets at its own rate, within one token to a thousand."""
    fastest = 8 if "large" in case.values else 1
    rates = fastest * 10 ** (-3 * torch.rand(case.batch, 1, case.heads, generator=generator))
    return -2 * rates * torch.rand(case.batch, case.tokens, case.heads, generator=generator)


def _strengths(case: Case, generator: torch.Generator) -> Tensor:
    return torch.rand(case.batch, case.tokens, case.heads, generator=generator)


@define_op(
    inputs={
        "q": "batch tokens heads key_dim",
        "k": Input("batch tokens heads key_dim", values=_unit_keys),
        "v": "batch tokens heads value_dim",
        "g": Input("batch tokens heads", dtype=torch.float32, values=_log_decays),
        "beta": Input("batch tokens heads", values=_strengths),
        "initial_state": Input("batch heads key_dim value_dim", dtype=torch.float32),
    },
    outputs={"out": "batch tokens heads value_dim", "final_state": "batch heads key_dim value_dim"},
    options={"scale": [None, 0.2]},
    split="tokens",
)
def gated_delta_rule(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    initial_state: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor]:
    """Linear attention whose state decays, and is corrected towards each new value.

    For each token: S *= exp(g); u = beta (v - k S); S += outer(k, u); out = scale q S.
    All the `u` come from one triangular matrix's inverse, in the steps that chunked kernels take and round.
    `scale` is key_dim ** -0.5 if None.
    """
    q, k, v, g, beta = (x.transpose(1, 2) for x in (q, k, v, g[..., None], beta[..., None]))
    q, elapsed = q * (scale or q.shape[-1] ** -0.5), g.cumsum(-2)
    future = torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool, device=q.device).triu(1)
    decay = (elapsed - elapsed.mT).masked_fill(future, -math.inf).exp()
    state = k.new_zeros(*k.shape[:2], k.shape[-1], v.shape[-1]) if initial_state is None else initial_state
    overlap, identity = (beta * k) @ k.mT * decay, torch.eye(q.shape[-2], dtype=q.dtype, device=q.device)
    inverse = torch.linalg.solve_triangular(overlap, identity, upper=False, unitriangular=True)
    u = inverse @ (beta * v) - (inverse @ (beta * elapsed.exp() * k)) @ state
    out = (elapsed.exp() * q) @ state + (q @ k.mT * decay) @ u
    return out.transpose(1, 2), elapsed[..., -1:, :].exp() * state + (decay[..., -1:, :] * k.mT) @ u

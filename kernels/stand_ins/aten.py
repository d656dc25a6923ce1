"""torch's own flash attention operator, which rings call for its lse, and which has no kernel for the CPU."""

from typing import Any

import torch
from torch import Tensor

from . import softmax
from .notes import note_use, refuse

_libraries: list[torch.library.Library] = []  # kept alive


def _rule(q: Tensor, dropout_p: float, is_causal: bool, scale: float | None) -> softmax.Scores:
    note_use("aten's flash attention")
    refuse("aten's flash attention", dropout=dropout_p)
    return softmax.Scores(q.shape[-1] ** -0.5 if scale is None else scale, right=0 if is_causal else None)


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    return_debug_mask: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    """Takes `[B,H,S,D]`. After out and lse come offsets, lengths, the generator's state and a mask for debugging."""
    refuse("aten's flash attention", **{"is_causal on unequal lengths": is_causal and q.shape[2] != k.shape[2]})
    rule = _rule(q, dropout_p, is_causal, scale)
    out, *statistics = softmax.forward(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), rule)
    state = (q.new_zeros(shape, dtype=torch.uint64) for shape in ((2,) if torch.__version__ >= "2.7" else (), ()))
    return out.transpose(1, 2), softmax.lse_of(*statistics), None, None, q.shape[2], k.shape[2], *state, q.new_zeros(0)


def backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor, ...]:
    """Takes the incoming gradient, q, k, v, the forward's first six results, its two options and the state."""
    dout, q, k, v, out = (x.transpose(1, 2) for x in arguments[:5])
    lse, dropout_p, is_causal = arguments[5], arguments[10], arguments[11]
    gradients = softmax.backward(dout, q, k, v, out, lse, _rule(q, dropout_p, is_causal, scale))
    return tuple(x.transpose(1, 2) for x in gradients)


def new_library() -> torch.library.Library:
    """Gives the operator and its backward their CPU kernels, for as long as the returned library lives."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_scaled_dot_product_flash_attention", forward, "CPU")
    library.impl("_scaled_dot_product_flash_attention_backward", backward, "CPU")
    return library


def register() -> None:
    _libraries.append(new_library())

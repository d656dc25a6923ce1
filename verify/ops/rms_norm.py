"""RMSNorm, alone or fused with the addition of a residual."""

import torch
from torch import Tensor

from ..defined.formula import define_op


@define_op(
    inputs={"x": "tokens hidden", "weight": "hidden", "residual": "tokens hidden"},
    outputs={"y": "tokens hidden", "total": "tokens hidden"},
    options={"eps": [1e-6, 1e-5], "zero_centered": [False, True]},
    split="tokens",
)
def rms_norm(
    x: Tensor, weight: Tensor, *, residual: Tensor | None = None, eps: float = 1e-6, zero_centered: bool = False
) -> tuple[Tensor, Tensor]:
    """Each token of x + residual over its root mean square, times a weight for each channel.

    The casts are those of Llama's own code, which a kernel may make or leave out. Gemma's weight is `zero_centered`.
    """
    total = x if residual is None else (x + residual).to(x.dtype)
    normed = total * torch.rsqrt(total.square().mean(-1, keepdim=True) + eps)
    return normed.to(x.dtype) * (1 + weight if zero_centered else weight), total

"""An op of your own, and a kernel for it: kernvet check examples/own_op.py"""

import torch

from kernvet.verify import define_op, kernel


@define_op(
    inputs={"x": "tokens hidden", "weight": "hidden"},
    outputs={"y": "tokens hidden"},
    options={"eps": [1e-6, 1e-5]},
    split="tokens",
)
def my_norm(x, weight, *, eps):
    """Each token over its root mean square, times a weight for each channel."""
    return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight


@kernel(my_norm)
def fused(x, weight, *, eps):
    return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(x.dtype)

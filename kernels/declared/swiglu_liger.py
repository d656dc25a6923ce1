"""Liger-Kernel's SwiGLU. docs/findings.md has the known bug."""

import os
from typing import Any

from torch import Tensor

from ...verify import Unsupported, kernel
from .. import liger_swiglu as liger

# Only Triton's interpreter runs on the CPU.
_DEVICES = None if os.environ.get("TRITON_INTERPRET") == "1" else ["cuda"]
_NEEDS: dict[str, Any] = {"requires": ["liger_kernel", "triton"], "devices": _DEVICES}


@kernel(
    "swiglu",
    rounds=["intermediates"],  # silu(gate) is cast to the input's dtype before the product
    deterministic=True,
    known=[
        (lambda case: True, "inputs_intact", "the backward writes the gradients over its inputs"),
        (lambda case: True, "backward_twice", "a second backward takes the first one's gradients for its inputs"),
    ],
    **_NEEDS,
)
def liger_swiglu(x: Tensor) -> Tensor:
    """Liger-Kernel's SwiGLU on separate gate and up tensors"""
    if reason := liger.why_unsupported(liger.SPLIT, x):
        raise Unsupported(reason)
    return liger.split(x)


@kernel("swiglu", deterministic=True, **_NEEDS)
def liger_fused_swiglu(x: Tensor) -> Tensor:
    """Liger-Kernel's SwiGLU on one fused tensor"""
    if reason := liger.why_unsupported(liger.FUSED, x):
        raise Unsupported(reason)
    return liger.fused(x)

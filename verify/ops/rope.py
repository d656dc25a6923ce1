"""Rotary position embedding on packed documents."""

import torch
from torch import Tensor

from ...fixtures.defined.inputs import Input
from ..defined.formula import define_op


@define_op(
    inputs={
        "x": "tokens heads head_dim",
        "positions": Input("tokens", positions_of="tokens"),
        "cu_seqlens": Input("documents+1", offsets_of="tokens"),
    },
    outputs={"y": "tokens heads head_dim"},
    options={
        "theta": [10_000.0, 500_000.0],
        "interleaved": [False, True],
        "fraction": [1.0, 0.25, 0.5],
        "offset": [0, 1_000, 100_000],
    },
    sizes={"head_dim": range(8, 513, 8)},
    split="tokens",
    causal=True,
)
def rope(
    x: Tensor,
    positions: Tensor,
    cu_seqlens: Tensor,
    *,
    theta: float = 10_000.0,
    interleaved: bool = False,
    fraction: float = 1.0,
    offset: int = 0,
) -> Tensor:
    """Turns pairs of the first `fraction` of the channels by an angle that grows with `positions + offset`.

    A pair is two neighbours if `interleaved`, and else one channel from each half. Positions restart in every document,
    so a kernel may read them or `cu_seqlens`. It may hold the cosines and sines in the dtype of `x`.
    """
    width = int(x.shape[-1] * fraction)
    angles = (positions + offset)[:, None, None] * theta ** (-torch.arange(0, width, 2) / width)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    pair_axis = -1 if interleaved else -2
    a, b = x[..., :width].unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    turned = torch.stack([a * cos - b * sin, a * sin + b * cos], pair_axis).flatten(-2)
    return torch.cat([turned, x[..., width:]], -1)

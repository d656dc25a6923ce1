"""SwiGLU quantised to int8 with a scale for each row, a block of channels at a time, in plain PyTorch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

CONVENTIONS: dict[str, Any] = {"clamp_after_silu": True, "amax_floor": 1e-10}


class RowInt8:
    """It clamps after the SiLU. Each step is a method, so that a variant can change one."""

    block = 1024

    def __call__(self, x: Tensor, clamp: float | None, empty: Callable[..., Tensor]) -> tuple[Tensor, Tensor]:
        gate, up = x.float().chunk(2, -1)
        limit = self.limit(clamp)
        y = torch.nn.functional.silu(gate).clamp(max=limit) * up.clamp(-limit, limit)
        scale = y.abs().amax(-1, keepdim=True).clamp(min=CONVENTIONS["amax_floor"]) / 127
        values, out = (y / scale).round().to(torch.int8), empty(y.shape, torch.int8)
        for start in range(0, y.shape[1], self.block):
            self.store(out, start, values[:, start : start + self.block])
        return out, scale

    def limit(self, clamp: float | None) -> float:
        return clamp or torch.inf

    def store(self, out: Tensor, start: int, block: Tensor) -> None:
        out[:, start : start + self.block] = block

"""Finds tokens that resemble each other. They round alike, so their errors add up instead of averaging out."""

import torch
from torch import Tensor

from .rounding import FLOOR, Rounding

# The channels by which rows are compared. Chosen: two independent normal rows agree in one channel about one time in
# seven, so in all twelve about once in 1e10.
CHANNELS = 12
# The variance of scores, in roundings, below which they count as flat. Chosen: one step of the dtype is 12 ** 0.5
# sigmas of a rounding, so 16 is a spread of just over one step.
_FLAT = 16


def lookalikes(*tensors: Tensor) -> Tensor:
    """Returns `[..., G, S, 1]`: how many of the G x S rows of `[..., G, S, D]` tensors resemble each row in them all.

    Rows resemble each other when their first channels agree to half of the channels' root mean square. That half is
    chosen: coarse enough to find clustered tokens as well as repeated ones.
    """
    channels = []
    for x in tensors:
        x = x[..., :CHANNELS]
        unit = (x * x).mean((-3, -2), keepdim=True).sqrt().clamp(min=FLOOR)
        channels.append((2 * x / unit).round().long())
    digits = torch.cat(channels, -1)
    # Powers of any large odd number, which wrap round: an exact hash, which a floating-point projection would not be.
    weights = torch.full(digits.shape[-1:], 0x2545F4914F6CDD1D, device=digits.device).cumprod(0)
    return occurrences((digits * weights).sum(-1).flatten(-2)).view(*digits.shape[:-1], 1)


def sketch(x: Tensor) -> Tensor:
    """Mixes all channels into `CHANNELS`, so that rows which differ only in later channels do not look alike."""
    mixing = torch.randn(x.shape[-1], CHANNELS, generator=torch.Generator().manual_seed(0)).to(x.device)
    x = x.to(torch.float32, copy=True).nan_to_num_(0, 0, 0)
    unit = torch.linalg.vector_norm(x.flatten(0, -2), dim=0).clamp(min=FLOOR)
    return (x @ (mixing / unit[:, None])).double()


def scores_vary(q: Tensor, key_size: Tensor, scale: float, rounding: Rounding) -> Tensor:
    """Returns `[..., 1]`: whether each query's scores lie more than a few roundings apart.

    Queries with flat scores all get the same probabilities, however much they differ themselves.
    """
    norm = torch.linalg.vector_norm(q, dim=-1, keepdim=True, dtype=torch.promote_types(q.dtype, torch.float32))
    spread = norm * key_size * abs(scale)
    return spread * spread > _FLAT * rounding.operand


def occurrences(x: Tensor) -> Tensor:
    """Returns how often each integer occurs along the last axis."""
    x = x.contiguous()
    ordered = x.sort().values
    return (torch.searchsorted(ordered, x, right=True) - torch.searchsorted(ordered, x)).double()

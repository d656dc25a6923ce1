"""SwiGLU quantised to block FP8, MX FP8, MX FP4 or HiFloat8, in plain float32 PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .swiglu import Fused, Rows

_FLOAT8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


@dataclass(frozen=True)
class Scheme:
    """The options that say how to quantise."""

    format: str = "fp8_e4m3"
    round_scale: bool = False
    static_scale: Tensor | None = None
    target_amax: float = 15.0
    weighted_origin: bool = False

    @property
    def element(self) -> str:
        return self.format.rpartition("_")[2]


class Quantising:
    """The kernel. Each step is a method, so that a variant can change one."""

    def __init__(self, swiglu: Fused | None = None) -> None:
        self.swiglu = swiglu or Fused()

    def __call__(self, p: Rows, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor]:
        """Returns `y`, `y_scale` and `y_origin`. Rows past the sum of the counts are left unwritten."""
        u, y = self.activations(p)
        quantise = self.hifloat8 if scheme.format == "hifloat8" else self.fp4 if "fp4" in scheme.format else self.fp8
        data, scale = quantise(p, scheme, y)
        data, scale, origin = (_with_spare_rows(x, len(p.x)) for x in (data, scale, self.origin(p, scheme, u, y)))
        return data, scale, origin

    def activations(self, p: Rows) -> tuple[Tensor, Tensor]:
        """Returns the rows in use in float32, without the weight and with it."""
        u = self.swiglu.activation(p)
        return u, self.swiglu.weighted(p, u)

    def origin(self, p: Rows, scheme: Scheme, u: Tensor, y: Tensor) -> Tensor:
        return (y if scheme.weighted_origin else u).to(p.x.dtype)

    def blocks(self, y: Tensor, width: int) -> Tensor:
        return torch.nn.functional.pad(y, (0, -y.shape[1] % width)).unflatten(1, (-1, width))

    def amax(self, p: Rows, blocks: Tensor) -> Tensor:
        return blocks.abs().amax(-1)

    def floored(self, amax: Tensor) -> Tensor:
        return amax.clamp(min=1e-4)

    def exponent(self, scale: Tensor) -> Tensor:
        """Returns the biased exponent of `scale` rounded up to a power of two."""
        return (scale.view(torch.int32) + 0x7FFFFF) >> 23

    def scaled(self, blocks: Tensor, scale: Tensor) -> Tensor:
        return blocks * scale.reciprocal()[..., None]

    def cast(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        return y.to(dtype)

    def fp8(self, p: Rows, scheme: Scheme, y: Tensor) -> tuple[Tensor, Tensor]:
        """Quantises with a scale for every 128 channels, or in the MX formats for every 32."""
        dtype, mx = _FLOAT8[scheme.element], scheme.format.startswith("mx")
        blocks = self.blocks(y, 32 if mx else 128)
        scale = self.floored(self.amax(p, blocks)) * (1 / torch.finfo(dtype).max)
        exponent = self.exponent(scale)
        if mx or scheme.round_scale:
            scale = (exponent << 23).view(torch.float32)
        data = self.cast(self.scaled(blocks, scale).flatten(1)[:, : y.shape[1]], dtype)
        return data, exponent.byte().view(getattr(torch, "float8_e8m0fnu", torch.uint8)) if mx else scale

    def fp4(self, p: Rows, scheme: Scheme, y: Tensor) -> tuple[Tensor, Tensor]:
        """Quantises to two values a byte, with a power-of-two scale for every 32 channels."""
        blocks, wide = self.blocks(y, 32), scheme.element == "e2m1"
        exponent = (self.fp4_exponent(self.amax(p, blocks)) - 2 * wide).clamp(min=0)
        size = (blocks.abs() * (127.0 - exponent[..., None]).exp2()).flatten(1)[:, : y.shape[1]]
        # e2m1 has steps of 1/2 up to 2, of 1 up to 4, then of 2.
        steps = (2 * size).minimum(size + 2).minimum(size / 2 + 4) if wide else 4 * size
        return self.packed(self.fp4_codes(steps) | y.signbit().byte() << 3), exponent.byte()

    def fp4_exponent(self, amax: Tensor) -> Tensor:
        return amax.bfloat16().view(torch.int16) >> 7

    def fp4_codes(self, steps: Tensor) -> Tensor:
        return steps.round().clamp(max=7).byte()

    def packed(self, codes: Tensor) -> Tensor:
        return codes[:, 0::2] | codes[:, 1::2] << 4

    def groups(self, p: Rows, live: int) -> Tensor:
        """Returns the group of each row."""
        counts = p.group_counts if p.group_counts is not None else torch.tensor([live], device=p.x.device)
        return torch.repeat_interleave(counts.contiguous())[:live]

    def hifloat8(self, p: Rows, scheme: Scheme, y: Tensor) -> tuple[Tensor, Tensor]:
        """Quantises with a scale for each group of rows: the given one, or else one from the group's amax."""
        groups = self.groups(p, len(y))
        if scheme.static_scale is None:
            floor = y.new_full((1 if p.group_counts is None else len(p.group_counts),), 1e-8)
            factor = scheme.target_amax / floor.scatter_reduce(0, groups, self.amax(p, y), "amax")
        else:
            factor = scheme.static_scale
        return _to_hifloat8(y * factor[groups, None]), 1 / factor[groups, None]


def _to_hifloat8(y: Tensor) -> Tensor:
    """Encodes as HiFloat8, whose fraction has fewer bits the further the exponent is from 0. Ties round away from 0."""

    def split(size: Tensor) -> tuple[Tensor, Tensor]:
        exponent = (size.frexp().exponent - 1).clamp(min=-22)
        return exponent, torch.stack([exponent.abs() < limit for limit in (4, 8, 16)]).sum(0)

    exponent, bits = split(y.abs())
    step = (exponent - bits).float().exp2()
    size = ((y.abs() / step + 0.5).floor() * step).clamp(max=2**15)
    exponent, bits = split(size)
    fraction = (size * (bits - exponent).float().exp2()).int() - (1 << bits)
    distance, below = exponent.abs(), (exponent < 0).int()
    # The first code of each width of exponent, then the exponent's sign and its size without the leading one.
    leading = 1 << (distance.float().frexp().exponent - 1).clamp(min=0)
    first = torch.where(distance < 2, 8 + 8 * distance, 32 * (4 - bits))
    code = first + ((below * leading + (distance - leading).clamp(min=0)) << bits) + fraction
    code = torch.where(exponent < -15, exponent + 23, code) + 128 * (y < 0)
    return (code * (size > 0)).byte()


def _with_spare_rows(x: Tensor, tokens: int) -> Tensor:
    whole = x.new_empty(tokens, x.shape[1])
    whole[: len(x)] = x
    return whole

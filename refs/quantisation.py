"""Number formats of 8 and 4 bits, and the rules by which a block of values gets its scale."""

import dataclasses
import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Element:
    """A number format: a sign bit, followed by a code whose value is `magnitudes[code]`."""

    magnitudes: tuple[float, ...]
    dtype: torch.dtype = torch.uint8  # torch's own, if it has one
    symmetric: bool = True  # HiFloat8 is not: its negative zero is NaN, and its ties round away from zero

    @property
    def packed(self) -> bool:
        """Whether two elements share a byte, with the even element in the low nibble."""
        return len(self.magnitudes) == 8

    @functools.cached_property
    def largest(self) -> float:
        return max(filter(math.isfinite, self.magnitudes))

    @functools.cached_property
    def _rising(self) -> tuple[Tensor, Tensor]:
        """The finite magnitudes, and their codes."""
        magnitudes, codes = torch.tensor(self.magnitudes, dtype=torch.float64).sort()
        return magnitudes[magnitudes.isfinite()], codes[magnitudes.isfinite()]

    @functools.cached_property
    def _values(self) -> Tensor:
        """The value of each code, the sign bit included."""
        negatives = (-0.0 if self.symmetric else math.nan, *(-x for x in self.magnitudes[1:]))
        return torch.tensor([*self.magnitudes, *negatives], dtype=torch.float64)

    @functools.cached_property
    def _cells(self) -> Tensor:
        """For each code, the least and the greatest number that may round to it; NaN where none may."""
        finite = self._values.isfinite()
        line = self._values[finite].unique()
        edges = torch.cat([line[:1] * math.inf, (line[1:] + line[:-1]) / 2, line[-1:] * math.inf])
        place = torch.bucketize(self._values.where(finite, 0), line)
        return torch.stack([edges[place], edges[place + 1]]).where(finite, math.nan)

    def _codes(self, data: Tensor) -> Tensor:
        codes = data.view(torch.uint8).long()
        return torch.stack([codes & 15, codes >> 4], -1).flatten(-2) if self.packed else codes

    def decode(self, data: Tensor) -> Tensor:
        """Returns the float64 values of the bytes in `data`."""
        return self._values.to(data.device).take(self._codes(data))

    def may_come_from(self, data: Tensor, low: Tensor, high: Tensor) -> Tensor:
        """Whether some number from `low` to `high` rounds to each value, with ties going either way."""
        codes, (least, greatest) = self._codes(data), self._cells.to(data.device)
        return (least.take(codes) <= high) & (low <= greatest.take(codes))

    def encode(self, x: Tensor) -> Tensor:
        """Returns the bytes of the nearest values. Those past the largest saturate."""
        magnitudes, codes = (table.to(x.device) for table in self._rising)
        size, middles = x.abs().contiguous(), (magnitudes[1:] + magnitudes[:-1]) / 2
        place = torch.bucketize(size, middles, right=True)
        if self.symmetric:
            place -= place & (middles.take(place - 1) == size)  # a tie goes to the even code
        negative = x.signbit() if self.symmetric else (x < 0) & (place > 0)
        data = (codes.take(place) + negative * len(self.magnitudes)).byte()
        return data[..., 0::2] | data[..., 1::2] << 4 if self.packed else data

    def nearest(self, x: Tensor) -> Tensor:
        """Rounds to the nearest value of the format."""
        return self.decode(self.encode(x))

    def truncated(self, x: Tensor) -> Tensor:
        """Rounds towards zero."""
        magnitudes = self._rising[0].to(x.device)
        return magnitudes[torch.bucketize(x.abs().contiguous(), magnitudes, right=True) - 1].copysign(x)


class _Int8(Element):
    """Two's complement, with ties going to even. No value is scaled to -128."""

    @functools.cached_property
    def _values(self) -> Tensor:
        values = torch.arange(256, dtype=torch.uint8).view(torch.int8).double()
        return values.where(values > -128, math.nan)

    def encode(self, x: Tensor) -> Tensor:
        return x.nan_to_num().round().clamp(-127, 127).to(torch.int8).view(torch.uint8)


def _float8(dtype: torch.dtype) -> Element:
    return Element(tuple(torch.arange(128, dtype=torch.uint8).view(dtype).double().tolist()), dtype)


def _hifloat8(code: int) -> float:
    """Returns the magnitude of a 7-bit code.

    A prefix says how many bits the exponent has: its sign, then its size without the leading one.
    """
    if code < 8:
        return 2.0 ** (code - 23) if code else 0.0
    if code == 0x6F:
        return math.inf
    bits = f"{code:07b}"
    prefix, width = next(x for x in (("11", 4), ("10", 3), ("01", 2), ("001", 1), ("0001", 0)) if bits.startswith(x[0]))
    field, fraction = bits[len(prefix) :][:width], bits[len(prefix) + width :]
    exponent = int(f"{'+-'[int(field[0])]}1{field[1:]}", 2) if width else 0
    return 2.0**exponent * (1 + int(fraction, 2) / 2 ** len(fraction))


_E4M3, _E5M2 = _float8(torch.float8_e4m3fn), _float8(torch.float8_e5m2)
_E2M1 = Element((0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0), getattr(torch, "float4_e2m1fn_x2", torch.uint8))
_E1M2 = Element(tuple(code / 4 for code in range(8)))
_HIFLOAT8 = Element(tuple(map(_hifloat8, range(128))), symmetric=False)
_INT8 = _Int8(tuple(map(float, range(128))), torch.int8)


@dataclass(frozen=True)
class Format:
    """A quantisation scheme, in which a value is its element times its block's scale."""

    element: Element
    block: int | None  # channels that share a scale; None for all
    floor: float  # under a block's largest magnitude, its amax
    target: float  # what that magnitude is scaled to
    power_of_two: bool = False
    e8m0: bool = False  # the scale is stored as a byte, its exponent plus 127
    rows: str = "row"  # that share a scale: one, those of a "group", or those of the "tensor"

    def blocks(self, hidden: int) -> int:
        return -(-hidden // (self.block or hidden))

    def largest_of_blocks(self, x: Tensor) -> Tensor:
        """Returns the largest entry of each block of `x [T,H]`, as `[T,blocks]`."""
        width = self.block or x.shape[-1]
        return torch.nn.functional.pad(x, (0, -x.shape[-1] % width)).unflatten(-1, (-1, width)).amax(-1)

    def per_channel(self, x: Tensor, hidden: int) -> Tensor:
        """Repeats `x [T,blocks]` over each block's channels."""
        return x.repeat_interleave(self.block or hidden, -1)[..., :hidden]

    def scale(self, amax: Tensor, error: float = 0.0) -> Tensor:
        """Returns the scale of blocks whose largest magnitude is `amax`, computed with a relative `error`."""
        amax = amax.clamp(min=self.floor) * (1 + error)
        if self.element.packed:  # amax's exponent becomes the largest element's, so a few values saturate
            # Taken from a bfloat16, the exponent is one higher just below a power of two. Kernels differ in that.
            rounded = amax.bfloat16().double()
            amax = amax if error < 0 else amax.maximum(rounded)
            return (amax.log2().floor() - math.floor(math.log2(self.target))).clamp(min=-127).exp2()
        return (amax / self.target).log2().ceil().exp2() if self.power_of_two else amax / self.target

    def decode_scale(self, data: Tensor) -> Tensor:
        """Returns stored scales as float64 numbers."""
        if not self.e8m0:
            return data.double()
        exponent = data.view(torch.uint8).double()
        return (exponent - 127).exp2().where(exponent < 255, math.nan)


FORMATS = {
    "fp8_e4m3": Format(_E4M3, 128, 1e-4, _E4M3.largest),
    "fp8_e5m2": Format(_E5M2, 128, 1e-4, _E5M2.largest),
    "mxfp8_e4m3": Format(_E4M3, 32, 1e-4, _E4M3.largest, power_of_two=True, e8m0=True),
    "mxfp8_e5m2": Format(_E5M2, 32, 1e-4, _E5M2.largest, power_of_two=True, e8m0=True),
    "mxfp4_e2m1": Format(_E2M1, 32, 0.0, _E2M1.largest, power_of_two=True, e8m0=True),
    "mxfp4_e1m2": Format(_E1M2, 32, 0.0, _E1M2.largest, power_of_two=True, e8m0=True),
    "hifloat8": Format(_HIFLOAT8, None, 1e-8, 15.0, rows="group"),
    "int8": Format(_INT8, None, 1e-4, _INT8.largest),
}


def is_granularity(value: object) -> bool:
    """Tells whether `scale_per` may have this value."""
    return value in ("row", "tensor") or (type(value) is int and value > 0)


def format_of(
    name: str,
    round_scale: bool = False,
    target_amax: float | None = None,
    scale_per: int | str | None = None,
    amax_floor: float | None = None,
) -> Format:
    """Returns the scheme `name`.

    `round_scale` and `scale_per` matter only to FP8 and int8 with float32 scales, and `target_amax` only to HiFloat8.
    """
    if name not in FORMATS:
        raise ValueError(f"format={name!r} must be one of {', '.join(FORMATS)}")
    if target_amax is not None and not 0 < target_amax <= _HIFLOAT8.largest:
        raise ValueError(f"target_amax={target_amax!r} must be above 0 and at most {_HIFLOAT8.largest:.0f}")
    if scale_per is not None and not is_granularity(scale_per):
        raise ValueError(f'scale_per={scale_per!r} must be "row", "tensor" or a number of channels')
    plain = FORMATS[name] if amax_floor is None else dataclasses.replace(FORMATS[name], floor=amax_floor)
    if plain.rows == "group":
        return dataclasses.replace(plain, target=target_amax or plain.target)
    if scale_per and not plain.e8m0:
        block, rows = (None, scale_per) if isinstance(scale_per, str) else (scale_per, "row")
        plain = dataclasses.replace(plain, block=block, rows=rows)
    return dataclasses.replace(plain, power_of_two=plain.power_of_two or bool(round_scale))

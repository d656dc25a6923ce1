"""Faults of quantised SwiGLU, and correct kernels in several styles."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from .. import swiglu_styles as styles
from ..declared.swiglu import declare_int8, declare_quant, fused_swiglu_quant
from ..swiglu import Rows
from ..swiglu_int8 import RowInt8
from ..swiglu_quant import Quantising, Scheme
from .catalogue import CORRECT, plant

CORRECT |= {
    "fused_swiglu_quant": fused_swiglu_quant,
    "correct_quant_dividing": declare_quant(styles.Dividing(styles.FastExp())),
    "correct_quant_unfused": declare_quant(styles.Unfused(), rounds=["intermediates"]),
    "correct_row_int8": declare_int8(RowInt8()),
}

_plant: Callable[..., Callable[[type[Quantising]], type[Quantising]]]
_plant = functools.partial(plant, "quantisation", using=declare_quant)


@_plant(r"amax has no floor")
class QuantScaleHasNoFloor(Quantising):
    """An all-zero block gets a scale of zero, and its values are 0 / 0."""

    def floored(self, amax: Tensor) -> Tensor:
        return amax


@_plant(r"y_origin includes the weight")
class QuantOriginIsWeighted(Quantising):
    """y_origin is saved after the weight is applied."""

    def origin(self, p: Rows, scheme: Scheme, u: Tensor, y: Tensor) -> Tensor:
        return y.to(p.x.dtype)


@_plant(r"the cast truncates")
class QuantCastTruncates(Quantising):
    """Values become FP8 by losing their low bits."""

    def cast(self, y: Tensor, dtype: torch.dtype) -> Tensor:
        dropped = 20 if dtype == torch.float8_e4m3fn else 21
        return (y.view(torch.int32) >> dropped << dropped).view(torch.float32).to(dtype)


@_plant(r"nibbles are swapped")
class QuantNibblesSwapped(Quantising):
    """The even channel goes into the high nibble."""

    def packed(self, codes: Tensor) -> Tensor:
        return codes[:, 0::2] << 4 | codes[:, 1::2]


@_plant(r"must saturate")
class QuantFourBitsOverflow(Quantising):
    """An FP4 value that rounds past the largest carries into the sign bit."""

    def fp4_codes(self, steps: Tensor) -> Tensor:
        return steps.round().byte()


@_plant(r"exponent is rounded down")
class QuantExponentRoundedDown(Quantising):
    """A power-of-two scale keeps its exponent and drops its fraction, so the largest values overflow."""

    def exponent(self, scale: Tensor) -> Tensor:
        return scale.view(torch.int32) >> 23


@_plant(r"must be the largest magnitude")
class QuantAmaxWithoutAbs(Quantising):
    """A block's amax is its largest value, not its largest magnitude."""

    def amax(self, p: Rows, blocks: Tensor) -> Tensor:
        return blocks.amax(-1).clamp(min=0)


@_plant(r"y_scale is inverted")
class QuantScaleInverted(Quantising):
    """Block FP8 returns the factor that it multiplied by, not the one that undoes it."""

    def fp8(self, p: Rows, scheme: Scheme, y: Tensor) -> tuple[Tensor, Tensor]:
        data, scale = super().fp8(p, scheme, y)
        return data, 1 / scale if scale.dtype == torch.float32 else scale


@_plant(r"written block by block")
class QuantScalesTransposed(Quantising):
    """The scales are written in the order that a matrix product reads them, into a tensor of the other order."""

    def __call__(self, p: Rows, scheme: Scheme) -> tuple[Tensor, Tensor, Tensor]:
        data, scale, origin = super().__call__(p, scheme)
        return data, scale.T.reshape(scale.shape), origin


@_plant(r"the tail is mishandled")
class QuantTailSeesTheNextRow(Quantising):
    """A row's last block is loaded whole, so its amax takes in the start of the next row."""

    def blocks(self, y: Tensor, width: int) -> Tensor:
        following = torch.nn.functional.pad(y[1:], (0, width, 0, min(len(y), 1)))
        return torch.cat([y, following[:, : -y.shape[1] % width]], 1).unflatten(1, (-1, width))


@_plant(r"one scale serves the whole tensor")
class QuantGroupsShareAScale(Quantising):
    """HiFloat8 takes one amax over all groups."""

    def groups(self, p: Rows, live: int) -> Tensor:
        return torch.zeros_like(super().groups(p, live))


@plant("quantisation", r"clamp is ignored", using=declare_int8)
class ClampOnlyWithMultiplier(RowInt8):
    """The clamp is applied only in the branch for a gate multiplier, which this call does not have."""

    def limit(self, clamp: float | None) -> float:
        return torch.inf


@plant("quantisation", r"past the end of|runs on into the next row", using=declare_int8)
class LastBlockStoredWhole(RowInt8):
    """The last block of a long row is stored without a mask, so it runs on into the next row or past the tensor."""

    def store(self, out: Tensor, start: int, block: Tensor) -> None:
        super().store(out, start, block)
        if start and (extra := self.block - block.shape[1]):
            out.as_strided((len(out), extra), out.stride(), out.storage_offset() + out.shape[1]).zero_()

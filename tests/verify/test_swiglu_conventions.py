"""SwiGLU under other libraries' rules: each passes once it is declared, and is named when it is not."""

import pytest
import torch

from kernvet.verify import check, kernel

FEW = {"cases": 6, "device": "cpu", "isolate": False}
SIZES = {"tokens": range(1, 20), "hidden": range(1, 300)}


def activation(x, clamp, clamp_after_silu=False, alpha=1.0, up_offset=0.0, interleaved=False):
    gate, up = (x[:, ::2].float(), x[:, 1::2].float()) if interleaved else x.float().chunk(2, -1)
    limit = clamp or torch.inf
    gate = gate if clamp_after_silu else gate.clamp(max=limit)
    return (gate * (alpha * gate).sigmoid()).clamp(max=limit) * (up.clamp(-limit, limit) + up_offset)


def advice_for(function):
    return check(function, **FEW, exitfirst=True, raises=False).failures[0].declaration


@pytest.mark.parametrize(
    "rules",
    [
        {"clamp_after_silu": True},
        {"interleaved": True},
        {"alpha": 1.702, "up_offset": 1.0},
        {"alpha": 1.702, "up_offset": 1.0, "interleaved": True},
    ],
    ids=str,
)
def test_a_rule_of_the_activation(rules):
    def swiglu(x, *, clamp):
        return activation(x, clamp, **rules).to(x.dtype)

    assert check(kernel("swiglu", sizes=SIZES, **rules)(swiglu), **FEW).verdict == "pass"
    assert advice_for(kernel("swiglu", sizes=SIZES)(swiglu)) == ", ".join(f"{x}={y}" for x, y in rules.items())


def quantising(per, floor):
    def int8(x, *, clamp):
        y = activation(x, clamp)
        amax = y.abs().amax(-1, keepdim=True) if per == "row" else y.abs().max().repeat(len(y), 1)
        scale = amax.clamp(min=floor) / 127
        return (y / scale).nan_to_num().round().to(torch.int8), scale

    return int8


@pytest.mark.parametrize(("per", "floor"), [("row", 1e-10), ("row", 0), ("tensor", 1e-4)])
def test_int8_with_its_granularity_and_floor(per, floor):
    declare = kernel("swiglu_quant", sizes=SIZES, options={"format": ["int8"], "scale_per": [per]}, amax_floor=floor)
    assert check(declare(quantising(per, floor)), **FEW).verdict == "pass"


@pytest.mark.parametrize(
    ("per", "floor", "advice"),
    [("row", 1e-10, "amax_floor=1e-10"), ("tensor", 1e-4, 'options={"scale_per": ["tensor"]}')],
)
def test_another_granularity_or_floor_is_named(per, floor, advice):
    declare = kernel("swiglu_quant", sizes=SIZES, options={"format": ["int8"]})
    assert advice_for(declare(quantising(per, floor))) == advice

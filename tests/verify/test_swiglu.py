"""Verdicts and causes for the SwiGLU ops."""

import re

import pytest
import torch

from kernvet.kernels import planted, swiglu_styles
from kernvet.kernels.declared.swiglu import declare, declare_quant
from kernvet.verify import check, kernel

ALWAYS = [
    "swiglu_widened_in_place",
    "swiglu_zero_fill_skips_rows",
    "swiglu_backward_overwrites_x",
    "swiglu_weighted_origin",
    "swiglu_gate_clamped_from_below",
    "swiglu_exp_overflows",
    "quant_scale_has_no_floor",
    "quant_origin_is_weighted",
    "quant_cast_truncates",
    "quant_nibbles_swapped",
    "quant_exponent_rounded_down",
]


@pytest.mark.parametrize("name", ALWAYS)
def test_a_planted_fault_is_caught_and_its_cause_named(name):
    fault = planted.FAULTS[name]
    (failure,) = check(fault.kernel, device="cpu", exitfirst=True, raises=False).failures
    assert re.search(fault.cause, failure.cause)


@pytest.mark.parametrize(
    "declared", [declare(swiglu_styles.eager), declare_quant(swiglu_styles.Unfused())], ids=["swiglu", "swiglu_quant"]
)
def test_sixteen_bit_intermediates_are_imprecise_and_never_fail(declared):
    report = check(declared, cases=5, device="cpu")
    assert (report.verdict, report.rounds) == ("imprecise", ["intermediates"])


def test_a_kernel_that_names_no_option_gets_e4m3_in_blocks_of_128():
    @kernel("swiglu_quant", sizes={"hidden": range(128, 1025, 128)})
    def minimal(x):
        gate, up = x.float().chunk(2, -1)
        blocks = (torch.nn.functional.silu(gate) * up).unflatten(-1, (-1, 128))
        scale = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-4) / 448
        return (blocks / scale).flatten(1).to(torch.float8_e4m3fn), scale[..., 0]

    assert check(minimal, cases=5, device="cpu", strict=True).verdict == "pass"

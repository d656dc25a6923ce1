"""The records of `swiglu` and `swiglu_quant`."""

from typing import Any

import torch

from ....fixtures import Case, Space
from ....fixtures.swiglu.inputs import group_count
from ....fixtures.swiglu.quant import SwiGLUQuant, scheme_of
from ....fixtures.swiglu.swiglu import SwiGLU, shaped
from ....refs.chunked.swiglu import swiglu
from ....refs.chunked.swiglu_quant import swiglu_quant
from ...spec.op import Op
from ...spec.registry import register
from ...spec.slot import GRAD_OUT, Slot, Tensors
from . import quantisation, quantisation_diagnosis
from .conventions import AMAX_FLOOR, BOTH_HALVES, OF_THE_ACTIVATION
from .diagnosis import mix_ups, probe

_CHANNEL = ("channel", "channels")
_OTHER_SCALES = (
    'for one scale to a row declare options={"scale_per": ["row"]}, or give a number of channels there. With "tensor", '
    "repeat the one scale for every row"
)


def _sizes(case: Case) -> dict[str, int]:
    return {BOTH_HALVES: 2 * case.hidden, "groups": group_count(case)}


def _quantised_sizes(case: Case) -> dict[str, int]:
    scheme = scheme_of(case)
    return _sizes(case) | {"bytes": case.hidden // (1 + scheme.element.packed), "blocks": scheme.blocks(case.hidden)}


def _element_dtypes(case: Case) -> list[torch.dtype]:
    return [scheme_of(case).element.dtype, torch.uint8]


def _scale_dtypes(case: Case) -> list[torch.dtype]:
    return [getattr(torch, "float8_e8m0fnu", torch.uint8), torch.uint8] if scheme_of(case).e8m0 else [torch.float32]


def _shared(family: SwiGLU, differentiable: bool, **inputs: Slot) -> dict[str, Any]:
    return {
        "family": family,
        "inputs": {
            "x": Slot(("tokens", BOTH_HALVES), differentiable),
            "weight": Slot(("tokens",), differentiable, keyword=True, float32=True),
            "group_counts": Slot(("groups",), keyword=True, replicated=True),
            **inputs,
        },
        "axis_words": {
            "tokens": ("token", "tokens"),
            "hidden": _CHANNEL,
            BOTH_HALVES: _CHANNEL,
            "groups": ("group", "groups"),
            "bytes": ("byte", "bytes"),
            "blocks": ("block", "blocks"),
        },
        "independent_axes": (("tokens",),),
        "plain_values": (("positive",), ()),
    }


def _eager(case: Case, space: Space, inputs: Tensors) -> Tensors:
    leaves = {name: inputs[name].clone().requires_grad_() for name in ("x", "weight") if name in inputs}
    gate, up = leaves["x"].chunk(2, -1)
    if case.clamp:
        gate, up = gate.clamp(max=case.clamp), up.clamp(-case.clamp, case.clamp)
    y = torch.nn.functional.silu(gate) * up
    if case.weight:
        y = (y * leaves["weight"][:, None]).to(y.dtype)
    gradients = torch.autograd.grad(y, list(leaves.values()), inputs[GRAD_OUT])
    return {"y": y.detach()} | {f"d{name}": x.to(y.dtype) for name, x in zip(leaves, gradients)}


_PLAIN = SwiGLU()

SWIGLU = Op(
    **_shared(_PLAIN, differentiable=True),
    summary="silu(gate) * up, with a clamp, routing weights and group counts",
    outputs={"y": Slot(("tokens", "hidden"), differentiable=True)},
    derived_sizes=_sizes,
    reference=swiglu,
    conventions=OF_THE_ACTIVATION,
    mix_ups=mix_ups,
    probe=probe,
    may_hide_nan=lambda case, source, result: bool(case.clamp) and (source, result) == ("x", "dx"),
    round_case=lambda space: _PLAIN.fit(space, shaped(512, 128, turn=0, weight="routing"), 0),
    eager=_eager,
)

SWIGLU_QUANT = Op(
    **_shared(
        SwiGLUQuant(), differentiable=False, static_scale=Slot(("groups",), keyword=True, replicated=True, float32=True)
    ),
    summary="its forward, quantised to FP8, int8, MX FP8, MX FP4 or HiFloat8",
    outputs={
        "y": Slot(
            ("tokens", "bytes"),
            discrete=True,
            dtypes=_element_dtypes,
            hint='for another format, declare it, as in options={"format": ["int8"]}',
        ),
        "y_scale": Slot(("tokens", "blocks"), discrete=True, dtypes=_scale_dtypes, required=True, hint=_OTHER_SCALES),
        "y_origin": Slot(("tokens", "hidden")),
    },
    derived_sizes=_quantised_sizes,
    reference=swiglu_quant,
    conventions=(*OF_THE_ACTIVATION, AMAX_FLOOR),
    judge=quantisation.judge,
    mix_ups=quantisation_diagnosis.mix_ups,
    probe=quantisation_diagnosis.probe,
)

register(SWIGLU)
register(SWIGLU_QUANT)

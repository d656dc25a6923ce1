"""The record of `swiglu`."""

from typing import Any

import torch

from ...fixtures import Case, Space
from ...fixtures.swiglu import SwiGLU, shaped
from ...fixtures.swiglu_inputs import group_count
from ...refs.swiglu import swiglu
from ..op import GRAD_OUT, Op, Slot, Tensors, cases_of, option_traits
from .swiglu_diagnosis import mix_ups, probe

_CHANNEL = ("channel", "channels")


def _sizes(case: Case) -> dict[str, int]:
    return {"2 * hidden": 2 * case.hidden, "groups": group_count(case)}


def _shared(family: SwiGLU, differentiable: bool) -> dict[str, Any]:
    return cases_of(family) | {
        "inputs": {
            "x": Slot(("tokens", "2 * hidden"), differentiable),
            "weight": Slot(("tokens",), differentiable, keyword=True, float32=True),
            "group_counts": Slot(("groups",), keyword=True, replicated=True),
        },
        "axis_words": {
            "tokens": ("token", "tokens"),
            "hidden": _CHANNEL,
            "2 * hidden": _CHANNEL,
            "groups": ("group", "groups"),
        },
        "token_axes": ("tokens",),
        "independent_axes": (("tokens",),),
        "plain_values": (("positive",), ()),
        "traits": option_traits(family),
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
    return {"y": y.detach()} | {f"d{name}": x for name, x in zip(leaves, gradients)}


_PLAIN = SwiGLU()

SWIGLU = Op(
    **_shared(_PLAIN, differentiable=True),
    summary="silu(gate) * up, with a clamp, routing weights and group counts",
    outputs={"y": Slot(("tokens", "hidden"), differentiable=True)},
    derived_sizes=_sizes,
    reference=swiglu,
    mix_ups=mix_ups,
    probe=probe,
    round_case=lambda space: _PLAIN.fit(space, shaped(256, 1024, turn=0, weight="routing"), 0),
    eager=_eager,
)

RECORDS = [SWIGLU]

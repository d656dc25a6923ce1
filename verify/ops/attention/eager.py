"""Attention as a usual test suite checks it, for the scorecard's other pass rules."""

import math

import torch

from ....fixtures import Case, Space
from ....fixtures.attention.inputs import bands
from ....fixtures.attention.recipes import shaped
from ....fixtures.catalogue import FAMILIES
from ...spec.slot import GRAD_OUT, Tensors


def round_case(op: str, space: Space) -> Case | None:
    """Returns the case that a usual suite runs: causal GQA at round sizes, as near as `space` allows."""
    family = FAMILIES[op]
    lengths = (128, 128, 256) if family.packed else (512,)
    recipe = shaped(family.packed, lengths, batch=2, heads=(8, 2), dims=(128, 128), options={"causal": True}, turn=0)
    return family.fit(space, recipe, seed=0)


def eager(case: Case, space: Space, inputs: Tensors) -> Tensors:
    """Computes the output and the gradients with plain PyTorch, in the case's dtype."""
    leaves = [inputs[name].clone().requires_grad_() for name in "qkv"]
    q, k, v = (x.repeat_interleave(case.heads // x.shape[-2], -2).transpose(-2, -3) for x in leaves)
    visible = torch.block_diag(
        *(band.visible(slice(0, band.q_len), slice(0, band.kv_len)).int() for band in bands(case, space))
    )
    visible = visible.bool() & inputs.get("mask", torch.tensor(True))
    weights = (q * case.scale @ k.mT).masked_fill(~visible, -math.inf).softmax(-1).masked_fill(~visible, 0)
    out = (weights @ v).transpose(-2, -3)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *torch.autograd.grad(out, leaves, inputs[GRAD_OUT]))))

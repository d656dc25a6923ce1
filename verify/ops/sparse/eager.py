"""Sparse MLA as a usual test suite checks it, for the scorecard's other pass rules."""

import math

import torch

from ....fixtures import Case, Space
from ....fixtures.recipe import Recipe
from ....fixtures.sparse.sparse_mla import SPARSE_MLA
from ....refs.chunked.sparse import slots_in_use
from ...spec.slot import GRAD_OUT, Tensors


def round_case(space: Space) -> Case | None:
    sizes = {"batch": 1, "q_len": 32, "kv_len": 512, "topk": 128, "heads": 16, "head_dim": 576, "value_dim": 512}
    return SPARSE_MLA.fit(space, Recipe(sizes, {"causal": True}, values=("full",), turn=0), seed=0)


def eager(case: Case, space: Space, inputs: Tensors) -> Tensors:
    q, kv = (inputs[name].clone().requires_grad_() for name in ("q", "kv"))
    slots = slots_in_use(
        inputs["indices"], case.kv_len, inputs.get("topk_length"), case.causal, space.causal_align, space.slots_read
    )
    keys, hidden = kv[torch.arange(case.batch).view(-1, 1, 1), slots], (slots < 0)[:, :, None]
    weights = (q * case.scale @ keys.mT).masked_fill(hidden, -math.inf).softmax(-1).masked_fill(hidden, 0)
    out = weights @ keys[..., : case.value_dim]
    return dict(zip(("out", "dq", "dkv"), (out.detach(), *torch.autograd.grad(out, (q, kv), inputs[GRAD_OUT]))))

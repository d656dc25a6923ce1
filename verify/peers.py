"""The pass rules of other test suites, applied as those suites apply them: to one round case of `randn` values."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..fixtures import Case
from ..fixtures.attention_inputs import bands
from ..fixtures.attention_named import fit
from .errors import Breakdown, BrokenContract, Unsupported
from .op import GRAD_OUT, Tensors
from .precision import NONE, Precision
from .ranks.crew import Crew
from .stage import Setup
from .trial import Trial


def _allclose(name: str, got: Tensor, exact: Tensor, eager: Tensor) -> bool:
    tolerance = 2.5e-2 if eager.dtype == torch.bfloat16 else 5e-3
    return torch.allclose(got, exact, rtol=tolerance, atol=tolerance)


def _relative_to_eager(name: str, got: Tensor, exact: Tensor, eager: Tensor) -> bool:
    return bool((got - exact).abs().max() <= (2 if name == "out" else 3) * (eager - exact).abs().max())


def _similarity(name: str, got: Tensor, exact: Tensor, eager: Tensor) -> bool:
    return bool(1 - 2 * (got * exact).sum() / (got * got + exact * exact).sum() < (1e-2 if name == "out" else 1e-4))


RULES: dict[str, Callable[[str, Tensor, Tensor, Tensor], bool]] = {
    "allclose": _allclose,  # MindSpeed, TransformerEngine
    "2x eager": _relative_to_eager,  # FlashAttention
    "similarity": _similarity,  # TileLang
}


def rejections(crew: Crew, baselines: dict[Any, Any]) -> dict[str, bool]:
    """Whether each rule rejects the kernel. An exception, a crash or a hang counts for all.

    `baselines` keeps the reference and the eager results from one kernel to the next.
    """
    declaration = crew.declaration
    space = declaration.space([2])
    lengths = (128, 128, 256) if declaration.op.name == "varlen_attention" else (512,)
    recipe = {
        "q_lens": lengths,
        "batch": 2,
        "heads": (8, 2),
        "dims": (128, 128),
        "options": {"causal": True},
        "turn": 0,
    }
    if (case := fit(declaration.op.name, space, recipe, seed=0)) is None:
        return dict.fromkeys(RULES, False)
    trial = Trial(crew, Precision(), case)
    try:
        results = trial.open(Setup()).results
    except (Breakdown, BrokenContract, Unsupported) as error:
        return dict.fromkeys(RULES, not isinstance(error, Unsupported))
    if (key := (case, declaration.causal_align, bool(declaration.backward))) not in baselines:
        baselines[key] = trial.oracle.expected(NONE), _eager(trial, case)
    exact, eager = baselines[key]
    names = [name for name in eager if name in results]
    return {
        title: not all(accepts(name, results[name].double(), exact[name].value.cpu(), eager[name]) for name in names)
        for title, accepts in RULES.items()
    }


def _eager(trial: Trial, case: Case) -> Tensors:
    """Plain PyTorch in the case's own dtype."""
    inputs = trial.oracle.inputs
    leaves = [inputs[name].clone().requires_grad_() for name in "qkv"]
    q, k, v = (x.repeat_interleave(case.heads // x.shape[-2], -2).transpose(-2, -3) for x in leaves)
    visible = torch.block_diag(
        *(band.visible(slice(0, band.q_len), slice(0, band.kv_len)).int() for band in bands(case, trial.space))
    )
    visible = visible.bool() & inputs.get("mask", torch.tensor(True))
    weights = (q * case.scale @ k.mT).masked_fill(~visible, -math.inf).softmax(-1).masked_fill(~visible, 0)
    out = (weights @ v).transpose(-2, -3)
    return dict(zip(("out", "dq", "dk", "dv"), (out.detach(), *torch.autograd.grad(out, leaves, inputs[GRAD_OUT]))))

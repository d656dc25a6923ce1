"""The pass rules of other test suites, applied as those suites apply them: to one round case of `randn` values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..checks.runner import Runner
from ..checks.trial import Trial
from ..errors import CallFailed, Unsupported
from ..numerics.precision import NONE
from ..ranks.executor import Executor
from ..worker.call import Setup


def _allclose(is_output: bool, got: Tensor, exact: Tensor, eager: Tensor) -> bool:
    tolerance = 2.5e-2 if eager.dtype == torch.bfloat16 else 5e-3
    return torch.allclose(got, exact, rtol=tolerance, atol=tolerance)


def _relative_to_eager(is_output: bool, got: Tensor, exact: Tensor, eager: Tensor) -> bool:
    return bool((got - exact).abs().max() <= (2 if is_output else 3) * (eager - exact).abs().max())


def _similarity(is_output: bool, got: Tensor, exact: Tensor, eager: Tensor) -> bool:
    return bool(1 - 2 * (got * exact).sum() / (got * got + exact * exact).sum() < (1e-2 if is_output else 1e-4))


RULES: dict[str, Callable[[bool, Tensor, Tensor, Tensor], bool]] = {
    "allclose": _allclose,  # MindSpeed, TransformerEngine
    "2x eager": _relative_to_eager,  # FlashAttention
    "similarity": _similarity,  # TileLang
}


def rejections(executor: Executor, baselines: dict[Any, Any]) -> dict[str, bool]:
    """Whether each rule rejects the kernel; empty for an op that they cannot judge. A crash or a hang counts for all.

    `baselines` keeps the reference and the eager results from one kernel to the next.
    """
    declaration, op = executor.declaration, executor.declaration.op
    if op.round_case is None or op.eager is None:
        return {}
    if (case := op.round_case(declaration.space([2]))) is None:
        return dict.fromkeys(RULES, False)
    trial = Trial(Runner(executor), case)
    try:
        results = trial.open(Setup()).results
    except (CallFailed, Unsupported) as error:
        return dict.fromkeys(RULES, not isinstance(error, Unsupported))
    if (key := (case, *declaration.conventions.values(), bool(declaration.backward))) not in baselines:
        baselines[key] = trial.oracle.expected(NONE), op.eager(case, trial.space, trial.oracle.inputs)
    exact, eager = baselines[key]
    compared = [
        (name in op.outputs, results[name].double(), exact[name].value.cpu(), eager[name])
        for name in eager
        if name in results
    ]
    return {title: not all(accepts(*result) for result in compared) for title, accepts in RULES.items()}

"""Gradients must be right whichever inputs want one, and whichever outputs receive one."""

import dataclasses
import itertools
import random

import torch

from ..errors import CallFailed
from ..numerics.oracle import Oracle
from ..spec.slot import incoming_gradient
from .check import Check
from .finding import Finding
from .trial import Trial


def run(trial: Trial) -> Finding | None:
    return _with_fewer_inputs(trial) or _through_other_outputs(trial)


def _with_fewer_inputs(trial: Trial) -> Finding | None:
    names = [name for name in trial.declaration.differentiated if name in trial.oracle.inputs]
    subsets = [subset for size in range(len(names)) for subset in itertools.combinations(names, size)]
    if trial.thorough:  # none, each alone, and all but each
        subsets = [subset for subset in subsets if len(subset) in (0, 1, len(names) - 1)]
    else:
        subsets = random.Random(trial.case.seed).sample(subsets, min(2, len(subsets)))
    for subset in subsets:
        verb = "require" if len(subset) > 1 else "requires"
        wanting = f"only {' and '.join(subset)} {verb}" if subset else "no input requires"
        when = f"when {wanting} grad"
        cause = f"it is right when every input requires grad, and fails when {wanting} it"
        try:
            results = trial.run(dataclasses.replace(trial.memory.plain, needs_grad=subset), may_compile=True).results
        except CallFailed as error:
            return Finding.of_failed_call("requires_grad", trial.case, error, when=when, cause=cause)
        if finding := trial.judge("requires_grad", results, when=when, cause=cause):
            return finding
    return None


def _through_other_outputs(trial: Trial) -> Finding | None:
    """An output that is returned with autograd history must pass its gradient on."""
    op, generator = trial.op, torch.Generator().manual_seed(trial.case.seed + 1)
    for name in trial.first.by_rank[0].with_history:
        if name == op.main_output or not op.outputs[name].differentiable:
            continue
        grad = torch.randn(trial.first.results[name].shape, generator=generator).to(trial.case.torch_dtype)
        inputs = trial.oracle.inputs | {incoming_gradient(name): grad}
        oracle = Oracle(trial.declaration, trial.case, trial.runner.executor.device, inputs)
        when, results = f"when {name} receives a gradient too", trial.run_on(inputs)
        cause = f"it is right as long as only {op.main_output} receives a gradient"
        if finding := trial.judge("requires_grad", results, oracle, when=when, cause=cause):
            if not trial.oracle.mismatches(results, trial.oracle.expected(trial.runner.precision.needed)):
                cause = f"the backward drops the gradient of {name}; if {name} is to have none, return it detached"
            return dataclasses.replace(finding, cause=cause)
    return None


def why_not(trial: Trial) -> str | None:
    if option := trial.op.random_option(trial.case):
        return f"under {option}, other inputs may legitimately lead to another pattern"
    return None if trial.declaration.backward is True else "the backward does not go through autograd"


CHECK = Check(
    "requires_grad",
    "subsets of the inputs require gradients; other outputs receive one",
    run,
    why_not,
    takes_turns=True,
)

"""The same values as slices, transposes, expanded views and offset storage must give the same results."""

import dataclasses

from ...fixtures.strides import STRIDE_KINDS, allowed_strides
from ..errors import CallFailed
from ..spec.slot import GRAD_OUT
from ..worker.call import Setup
from .check import Check
from .finding import Finding
from .inputs_intact import overwritten
from .trial import Run, Trial


def _strides(trial: Trial) -> dict[str, str]:
    """The case's strides of the tensors that the kernel gets, as far as it takes them."""
    allowed = allowed_strides(trial.space, trial.case.strides)
    return {name: kind for name, kind in allowed.items() if trial.declaration.backward or name != GRAD_OUT}


def _setup(trial: Trial) -> Setup:
    return dataclasses.replace(trial.memory.plain, strided=True)


def strided_run(trial: Trial) -> Run:
    return trial.run(_setup(trial), may_compile=True, inspect=True)


def run(trial: Trial) -> Finding | None:
    strides, setup = _strides(trial), _setup(trial)
    when = "when " + " and ".join(f"{name} is {STRIDE_KINDS[kind]}" for name, kind in strides.items())
    needs_dense_rows = set(strides.values()) <= {"offset", "scattered"}
    declaration = 'contiguous="last"' if needs_dense_rows else "contiguous=True"
    if (
        all(name != GRAD_OUT and trial.op.slot(name).keyword for name in strides)
        or trial.declaration.tensors.keys() & strides
    ):
        entries = (f'"{name}": {{"contiguous": True}}' for name in strides)
        declaration = f"tensors={{{', '.join(entries)}}}"
    cause = f"it fails only on strided inputs: it mishandles the layout of {' or '.join(strides)}"
    try:
        strided = strided_run(trial)
    except CallFailed as error:
        return Finding.of_failed_call("strides", trial.case, error, when=when, cause=cause, declaration=declaration)
    finding = trial.judge("strides", strided.results, when=when, cause=cause, declaration=declaration, setup=setup)
    if finding or "inputs_intact" in trial.declaration.skip or overwritten(trial, trial.first):
        return finding
    return overwritten(trial, strided, "strides", when)


def why_not(trial: Trial) -> str | None:
    if option := trial.op.random_option(trial.case):
        return f"under {option}, other strides may legitimately lead to another pattern"
    if _strides(trial):
        return None
    return "contiguous=True is declared" if trial.declaration.contiguous is True else "no case had strides"


CHECK = Check(
    "strides", "slices, transposes, expanded views and offset storage, of the incoming gradient too", run, why_not
)

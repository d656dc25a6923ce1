"""The same values as slices, transposes, expanded views and offset storage must give the same results."""

import dataclasses

from ...fixtures.strides import STRIDE_KINDS
from ..errors import CallFailed
from .inputs_intact import overwritten
from .trial import Check, Finding, Trial


def run(trial: Trial) -> Finding | None:
    strides = trial.case.strides
    setup = dataclasses.replace(trial.plain, strided=True)
    when = "when " + " and ".join(f"{name} is {STRIDE_KINDS[kind]}" for name, kind in strides.items()) + ", "
    needs_dense_rows = set(strides.values()) <= {"offset", "scattered"}
    declaration = 'contiguous="last"' if needs_dense_rows else "contiguous=True"
    cause = f"it fails only on strided inputs: it mishandles the layout of {', '.join(strides)}"
    try:
        strided = trial.run(setup, may_compile=True, inspect=True)
    except CallFailed as error:
        return Finding.of("strides", trial.case, error, when, cause=cause, declaration=declaration)
    finding = trial.judge("strides", strided.results, when=when, cause=cause, declaration=declaration, setup=setup)
    if finding or "inputs_intact" in trial.declaration.skip or overwritten(trial, trial.first):
        return finding
    return overwritten(trial, strided, "strides", when)


def idle(trial: Trial) -> str | None:
    if trial.oracle.pattern:
        return "under dropout, other strides may legitimately lead to another pattern"
    return (
        None
        if trial.case.strides
        else "contiguous=True is declared"
        if trial.declaration.contiguous is True
        else "no case had strides"
    )


CHECK = Check(
    "strides", "slices, transposes, expanded views and offset storage, of the incoming gradient too", run, idle
)

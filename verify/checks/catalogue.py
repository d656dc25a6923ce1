"""The checks, in the order in which they run: each may rely on those before it having passed."""

from ..spec.declaration import Declaration
from . import (
    autotune,
    backward_twice,
    batch_invariant,
    cuda_graph,
    determinism,
    history,
    inputs_intact,
    memory,
    nan,
    nccl,
    poison,
    requires_grad,
    streams,
    strides,
    values,
)
from .check import Check

CHECKS = {
    check.name: check
    for check in (
        values.CHECK,
        streams.CHECK,
        inputs_intact.CHECK,
        poison.POISON,
        poison.GUARDS,
        determinism.CHECK,
        strides.CHECK,
        nccl.CHECK,
        memory.CHECK,
        autotune.CHECK,
        backward_twice.CHECK,
        requires_grad.CHECK,
        history.CHECK,
        nan.CHECK,
        batch_invariant.CHECK,
        cuda_graph.CHECK,
    )
}


def checks_of(declaration: Declaration) -> dict[str, Check]:
    """The checks without the promises that the kernel does not make."""
    return {name: check for name, check in CHECKS.items() if not check.is_promise or name in declaration.promises}

"""The checks, in the order in which they run: each may rely on those before it having passed."""

from . import backward_twice, determinism, history, inputs_intact, memory, nan, poison, requires_grad, strides, values

CHECKS = {
    check.name: check
    for check in (
        values.CHECK,
        inputs_intact.CHECK,
        poison.POISON,
        poison.GUARDS,
        determinism.CHECK,
        strides.CHECK,
        memory.CHECK,
        backward_twice.CHECK,
        requires_grad.CHECK,
        history.CHECK,
        nan.CHECK,
    )
}

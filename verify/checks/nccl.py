"""What passes on gloo must not break on NCCL."""

from ..ranks.trace.nccl_rules import broken_rule
from . import strides
from .check import Check
from .finding import Finding
from .trial import Trial


def run(trial: Trial) -> Finding | None:
    if breach := broken_rule(trial.first.journals):
        return Finding("nccl", trial.case, breach.symptom, cause=breach.cause)
    declaration = trial.declaration
    if strides.why_not(trial) or "strides" in declaration.skip or declaration.known_bug(trial.case, "strides"):
        return None
    if breach := broken_rule(strides.strided_run(trial).journals):
        return Finding("nccl", trial.case, breach.symptom, when="on strided inputs", cause=breach.cause)
    return None


CHECK = Check(
    "nccl",
    "collectives and messages keep to NCCL's rules for order, tags and contiguity",
    run,
    concerns=lambda trial: trial.has_results and trial.case.ranks > 1,
)

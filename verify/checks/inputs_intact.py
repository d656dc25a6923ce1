"""A kernel must leave its inputs as it found them, and its backward the forward's outputs too."""

from .trial import Check, Finding, Run, Trial


def overwritten(trial: Trial, run: Run, check: str = "inputs_intact", when: str = "") -> Finding | None:
    changed = list(dict.fromkeys(change for evidence in run.evidence for change in evidence.changed))
    if not changed:
        return None
    name = changed[0].split()[-1]
    cause = f"the kernel writes to {name} in place, though its caller may still need it"
    return Finding(check, trial.case, when + "; ".join(changed), output=name, cause=cause)


CHECK = Check(
    "inputs_intact", "inputs and the incoming gradient keep their bits", lambda trial: overwritten(trial, trial.first)
)

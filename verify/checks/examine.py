"""Putting one case through the checks."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

from ..errors import CallFailed, Unsupported
from ..spec.declaration import Known
from . import streams
from .catalogue import CHECKS, checks_of
from .check import NotRun
from .finding import Finding
from .runner import Runner
from .trial import Trial


@dataclass
class Outcome:
    """What the checks made of one case."""

    finding: Finding | None = None  # the first that is not known
    known: list[tuple[Known, Finding]] = field(default_factory=list)
    ran: list[str] = field(default_factory=list)
    not_run: dict[str, str] = field(default_factory=dict)  # checks, with the reason
    refusal: str | None = None  # of the first call; a later one only ends its own check


def runner_for(runner: Runner, check: str) -> Runner:
    """A runner under which `check` applies, even if it needs unusual inputs."""
    return runner.with_unusual_inputs() if CHECKS[check].unusual_input else runner


def examine(trial: Trial, checks: Collection[str] = CHECKS) -> Outcome:
    """Runs `values` and those of `checks` that apply, up to the first failure."""
    outcome, declaration = Outcome(), trial.declaration
    if "poison" not in checks and "guards" not in checks:
        trial.opening = trial.memory.zeroed
    for name, check in checks_of(declaration).items():
        if name != "values" and (name not in checks or name in declaration.skip or trial.case.period):
            continue
        if check.concerns and not check.concerns(trial):
            continue
        if reason := check.why_not(trial):
            outcome.not_run[name] = reason
            continue
        try:
            finding = check.run(trial)
        except NotRun as why:
            outcome.not_run[name] = str(why)
            continue
        except Unsupported as refusal:
            outcome.not_run[name] = f"the kernel refused: {refusal}"
            if name == "values":
                outcome.refusal = str(refusal)
                break
            continue
        except CallFailed as error:
            finding = Finding.of_failed_call(name, trial.case, error)
        if name in declaration.skip and (finding is None or finding.mismatches):
            trial.comparable = finding is None
            continue
        outcome.ran.append(name)
        if finding is None:
            continue
        if not (known := declaration.known_bug(finding.case, finding.check)):
            outcome.finding = _with_configs(streams.instead_of(trial, finding), trial)
            break
        outcome.known.append((known, finding))
        if finding.check == "values" or finding.kind not in ("wrong", "nonfinite"):
            break  # every later check would only repeat it
    return outcome


def _with_configs(finding: Finding, trial: Trial) -> Finding:
    """Names the autotune configurations in the finding's case, which then keeps them as it is shrunk and replayed."""
    if finding.case != trial.case or not trial.configs:
        return finding
    return replace(finding, case=finding.case.replace(configs={**finding.case.configs, **trial.configs}))

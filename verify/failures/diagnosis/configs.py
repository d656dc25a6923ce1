"""Whether a failure needs its autotune configuration."""

import dataclasses

from ...checks.examine import examine, runner_for
from ...checks.finding import Finding
from ...checks.trial import Trial
from ..shrink import Shrinker

_MOST_OTHERS = 3  # of one autotuner; each may cost a compile


def with_config_that_passes(shrinker: Shrinker, finding: Finding) -> Finding:
    """Adds to the cause a configuration with which the same case passes, if one is found."""
    case = finding.case
    if not case.configs or case.period or finding.kind == "hang":
        return finding
    runner = runner_for(shrinker.runner, finding.check)
    examine(first := Trial(runner, case), ())
    for tuner, offered in {x.tuner: x.offered for x in first.choices}.items():
        others = [config for config in offered if config != case.configs.get(tuner)]
        for config in others[:: -(-len(others) // _MOST_OTHERS) or 1]:
            trial = Trial(runner, case.replace(configs={**case.configs, tuner: config}))
            outcome = examine(trial, [finding.check])
            passes = finding.check in outcome.ran and not (outcome.finding or outcome.known)
            if passes and trial.configs.get(tuner) == config:
                seen = f"it depends on the autotune configuration: the case passes with {tuner}[{config}]"
                return dataclasses.replace(finding, cause="; ".join(filter(None, [finding.cause, seen])))
    return finding

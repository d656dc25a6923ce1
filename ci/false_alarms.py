"""Counts false alarms: correct kernels, in many rounding styles, judged by the pass rule on freshly drawn cases.

Every second case of a kernel is judged with its `rounds` undeclared. Then it may be imprecise, but must never fail.

    python ci/false_alarms.py --cases 20000
"""

import argparse
import dataclasses
import itertools
import multiprocessing
import secrets
import sys
import types
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from kernvet.fixtures.sampling import examples
from kernvet.kernels import planted
from kernvet.refs.noise import quantised
from kernvet.verify.checks.examine import examine
from kernvet.verify.checks.runner import Runner
from kernvet.verify.checks.trial import Trial
from kernvet.verify.engine.devices import choose_device
from kernvet.verify.engine.run import WORK
from kernvet.verify.numerics.compare import excess, z_scores
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.settings import Settings, cores
from kernvet.verify.spec.discovery import Target, built_in
from kernvet.verify.spec.marker import MARKER

_CHUNK = 250


@dataclass
class Summary:
    counts: Counter[str] = field(default_factory=Counter)
    closest: float = 0.0  # the largest statistic over its limit, with `rounds` declared
    alarms: list[str] = field(default_factory=list)


def correct_kernels(device: str, names: Sequence[str] = ()) -> dict[str, Target]:
    """Those named. By default, on the CPU the scorecard's, and on a GPU the quick set, which has torch's own."""
    scorecard = [Target(name, kernel, planted) for name, kernel in planted.CORRECT.items()]
    if names:
        return {target.name: target for target in (*built_in(quick=True), *scorecard) if target.name in names}
    targets = scorecard if device == "cpu" else built_in(quick=True)
    return {target.name: target for target in targets if choose_device(target.declaration, device)}


def without_rounds(target: Target) -> Target:
    twin = types.FunctionType(
        target.function.__code__, target.function.__globals__, closure=target.function.__closure__
    )
    narrowed = target.declaration.rounds.intersection(quantised.TERMS)  # `quantises` is never found out, so it stays
    setattr(twin, MARKER, dataclasses.replace(target.declaration, rounds=narrowed))
    return Target(target.name, twin, None)


def judge(name: str, count: int, seed: int, device: str) -> tuple[str, Summary]:
    torch.set_num_threads(1)
    target, summary = correct_kernels(device, [name])[name], Summary()
    declaration, op = target.declaration, target.declaration.op
    space = declaration.space((2, 3, 4), work=WORK[device])
    drawn = (case for case in examples(op.family.strategy(space), seed) if op.family.admits(space, case))
    cases = (case for case in drawn if not declaration.known_bug(case, "values"))
    settings = Settings(isolate=declaration.partition is not None)
    with (
        Executor(target, device, settings) as declared,
        Executor(without_rounds(target), device, settings) as undeclared,
    ):
        for case, executor in zip(cases, itertools.cycle((declared, undeclared))):
            trial = Trial(Runner(executor), case)
            outcome = examine(trial, ())
            if outcome.refusal or not (outcome.finding or trial.pass_rule.is_evidence()):
                summary.counts["not counted"] += 1
                continue
            summary.counts.update(["cases", str(case.dtype)])
            if outcome.finding:
                summary.counts["false fail"] += 1
                summary.alarms.append(f"FAIL {name}: {outcome.finding.sentence()} | {case}")
            elif executor is declared:
                results, expected = trial.first.results, trial.oracle.roughly_expected()
                closest, output = max(
                    ((max(excess(z_scores(results[key], expected[key]))), key) for key in op.numeric(results)),
                    default=(0.0, op.main_output),
                )
                summary.closest = max(summary.closest, closest)
                if trial.pass_rule.terms:
                    summary.counts["false imprecise"] += 1
                    summary.alarms.append(f"IMPRECISE {name}: {output} at {closest:.2f}x its limit | {case}")
            if summary.counts["cases"] == count:
                break
    return name, summary


def _judge(job: tuple[str, int, int, str]) -> tuple[str, Summary]:
    return judge(*job)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", type=int, default=20_000, help="in all, shared evenly among the kernels")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(10**9), help="by default a fresh one")
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--jobs", type=int, default=cores())
    parser.add_argument("kernels", nargs="*", help="by default all")
    arguments = parser.parse_args()
    names = arguments.kernels or list(correct_kernels(arguments.device))
    each = -(-arguments.cases // len(names))
    shares = [(name, min(_CHUNK, each - done)) for done in range(0, each, _CHUNK) for name in names]
    jobs = [(name, count, arguments.seed + index, arguments.device) for index, (name, count) in enumerate(shares)]

    print(f"--seed {arguments.seed}", flush=True)
    totals = {name: Summary() for name in names}
    with multiprocessing.get_context("spawn").Pool(arguments.jobs) as pool:
        for name, summary in pool.imap_unordered(_judge, jobs):
            totals[name].counts += summary.counts
            totals[name].closest = max(totals[name].closest, summary.closest)
            print(f"{sum(x.counts['cases'] for x in totals.values())} cases", end="\r", file=sys.stderr, flush=True)
            for alarm in summary.alarms:
                print(alarm, flush=True)
    columns = ("cases", "float32", "bfloat16", "float16", "not counted", "false imprecise", "false fail")
    totals["all"] = Summary(
        sum((x.counts for x in totals.values()), Counter()), max(x.closest for x in totals.values())
    )
    print(f"{'kernel':28}", *columns, "closest", sep="  ")
    for name, summary in totals.items():
        print(
            f"{name:28}",
            *(f"{summary.counts[column]:{len(column)}}" for column in columns),
            f"{summary.closest:7.2f}",
            sep="  ",
        )
    return 1 if totals["all"].counts["false fail"] else 0


if __name__ == "__main__":
    sys.exit(main())

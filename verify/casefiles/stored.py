"""A case whose tensors are in a file, and judging what the file itself holds: its answers, and a kernel's results."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor

from ...fixtures import Case
from ...fixtures.casefiles.files import BadFile
from ...refs import ROUNDING_TERMS, Estimate
from ..checks.runner import Runner
from ..checks.trial import Trial
from ..declare import kernel
from ..errors import Unsupported
from ..failures.shrink import Shrinker
from ..failures.triage import Failures
from ..numerics.compare import compare_values
from ..numerics.locations import describe
from ..numerics.precision import NONE
from ..ranks.executor import Executor
from ..report.model import KernelReport
from ..settings import Settings
from ..spec.declaration import Declaration
from ..spec.discovery import Target
from ..spec.op import Op
from ..spec.slot import GRAD_OUT, Tensors
from ..worker.state import Given
from .file_run import Form

CAPTURED = "captured"


@dataclass(frozen=True)
class Stored:
    """All tensors are in the reference's layout and base. `conventions` are keywords of a declaration."""

    name: str
    case: Case
    inputs: Tensors
    forms: Callable[[Declaration], Iterable[Form | str]]
    conventions: Mapping[str, Any] = field(default_factory=dict)
    answers: Tensors = field(default_factory=dict)  # what the file says is right
    results: Tensors = field(default_factory=dict)  # what someone's kernel gave
    notes: list[str] = field(default_factory=list)
    needs_backward: bool = False


def known_only_to_kernel(op: Op, case: Case) -> str | None:
    """Why no file can hold the answers."""
    option = op.random_option(case)
    return f"with {option} the right answers depend on the kernel's own random pattern" if option else None


def stand_in(op: Op, **conventions: Any) -> Target:
    """A declaration with the options of the op, for results whose kernel is not at hand."""

    def captured(*tensors: Any, **options: Any) -> None:
        raise Unsupported("only its results are at hand")

    random = op.randomness and op.randomness.option
    names = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in op.keywords if name != random]
    tensors = inspect.Parameter("tensors", inspect.Parameter.VAR_POSITIONAL)
    captured.__signature__ = inspect.Signature([tensors, *names])  # type: ignore[attr-defined]
    return Target(CAPTURED, kernel(op, **conventions)(captured), None)


class Reference:
    """kernvet's answers for a stored case, in the file's conventions. Raises `BadFile` if its inputs have none."""

    def __init__(self, op: Op, stored: Stored, device: str, settings: Settings) -> None:
        if reason := known_only_to_kernel(op, stored.case):
            raise BadFile(reason)
        self.stored, self.case = stored, stored.case.replace(ranks=1, subgroup=False)
        self.target = stand_in(op, backward=GRAD_OUT in stored.inputs, **stored.conventions)
        executor = Executor(self.target, device, dataclasses.replace(settings, isolate=False))
        self.runner = Runner(executor, Given(self.case, stored.inputs, GRAD_OUT in stored.inputs), has_kernel=False)
        self.oracle = self.runner.oracle(self.case)
        try:
            self.expected = self.oracle.expected(NONE)
        except (ValueError, IndexError, RuntimeError, TypeError, AttributeError) as error:
            raise BadFile(f"its tensors do not fit {op.name}: {error}") from error
        if any((x.value.isnan() & ~x.sigma.isinf()).any() for x in self.expected.values()):
            odd = [name for name, x in stored.inputs.items() if not x.isfinite().all()]
            raise BadFile(f"there is NaN or infinity in {' and '.join(odd) or 'its results'}, so no result is right")

    def cross_check(self) -> tuple[bool, str]:
        """Whether the file's answers pass as a kernel's results would, and a sentence that says so."""
        largest, left_out = 0.0, 0
        has_empty_rows = any(x.or_infinite is not None and x.or_infinite.any() for x in self.expected.values())
        for name, answer in self.stored.answers.items():
            expected = self.expected.get(name)
            if expected is None or expected.value.shape != answer.shape:
                return False, f"the file's answer {name} {list(answer.shape)} is no result of this case"
            answer = answer.to(expected.value.device).double()
            if has_empty_rows:  # plain softmax gives NaN there
                left_out += int(answer.isnan().sum())
                answer = answer.where(~answer.isnan(), expected.value)
            if mismatch := compare_values(name, answer, expected):
                sentence = f"{name}{list(mismatch.index)} is wrong"
                if self.oracle.op.numeric([name]):
                    sentence = describe(self.oracle.sharding, mismatch)
                return False, f"the file's answers differ from kernvet's reference: {sentence}"
            largest = max(largest, _largest_difference(answer, expected))
        excuse = f", apart from {left_out:,} NaN from rows that see no key" if left_out else ""
        return True, f"the file's answers are within {largest:.1g} of the reference{excuse}"

    def judge(self, report: KernelReport) -> None:
        """Applies the pass rule to the captured results."""
        trial = Trial(self.runner, self.case, learns=True)
        failures = Failures(Shrinker(self.runner, trial.space), report, lambda failure: None)
        if finding := trial.judge("values", self.stored.results):
            failures.add_replayed(finding)
            report.failed_cases = 1
            report.notes.append(
                "If these results were computed with other options or conventions, state them in the metadata or "
                "with --set, such as causal=true or layout=bhsd."
            )
        elif imprecise := trial.pass_rule.imprecise:
            report.rounds = [term for term in ROUNDING_TERMS if term in self.runner.precision.needed]
            report.imprecision = failures.describe_imprecision(*imprecise)
            places = "; ".join(ROUNDING_TERMS[x] for x in report.rounds)
            report.imprecision.cause = f"it rounds more than it needs to: {places}"
            if doubt := trial.pass_rule.doubt:
                report.notes.append(f"{doubt} To settle that, name the kernel as TARGET.")
        elif trial.pass_rule.undecided:
            report.skipped = (
                "nothing was checked: on such extreme values the error may be rounding or a fault; "
                "name the kernel as TARGET to settle that"
            )
            return
        elif not self.oracle.is_informative(NONE):
            report.skipped = "nothing was checked: a result of all zeros would have passed"
            return
        report.count(self.case)
        report.checks["values"] += 1


def _largest_difference(answer: Tensor, expected: Estimate) -> float:
    difference = (answer - expected.value).abs().where(expected.sigma < math.inf, 0)
    return float(difference.nan_to_num(0, 0).max()) if difference.numel() else 0.0

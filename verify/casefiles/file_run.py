"""Verifying one case at a time, each on the first kernel that takes it."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ...fixtures import Case
from ..checks.catalogue import CHECKS
from ..checks.finding import Finding
from ..checks.runner import Runner
from ..checks.trial import Trial
from ..engine.cost import too_large
from ..engine.run import verify_case
from ..engine.timing import ROUNDS, Timer, Timing
from ..errors import CallFailed, DeviceFull, Unsupported
from ..failures.triage import failure_of
from ..numerics.precision import NONE
from ..ranks.executor import Executor
from ..report.exit_status import FAILED, INTERRUPTED, NOT_CHECKED, OK
from ..report.model import Failure, KernelReport, Observer
from ..report.terminal import console, verdict_text
from ..report.wording import case_lines, closing_line, missing_lines
from ..settings import Settings
from ..spec.declaration import Declaration
from ..spec.discovery import Target
from ..spec.slot import GRAD_OUT, Tensors
from ..worker.call import forget
from ..worker.device import refusing_if_out_of_memory
from ..worker.state import Given
from .ahead import Draw, DrawnAhead
from .choose import device_for, exclusion, for_kernel
from .strides import Strides, check_strides, usable_strides

_ON_LARGE_CASES = ("values", "inputs_intact", "determinism", "memory")
_NEED_A_SEED = ("history", "nan", "cuda_graph")  # they build further inputs from it
_TIMING_SECONDS = 0.3


@dataclass(frozen=True)
class Form:
    """One way to put a case to a kernel. Without `inputs`, they are built from the case's seed."""

    case: Case
    inputs: Callable[[], Tensors] | None = None
    strides: Strides = field(default_factory=dict)
    note: str = ""


@dataclass(frozen=True)
class Task:
    name: str
    op: str
    forms: Callable[[Declaration], Iterable[Form | str]]  # best first; a string says why one is not possible
    needs_backward: bool = False
    timed: bool = False


@dataclass
class Result:
    report: KernelReport
    target: Target | None = None  # that ran it
    case: Case | None = None
    timing: Timing | None = None


class FileRun(contextlib.ExitStack):
    """Keeps each kernel's workers from case to case."""

    def __init__(self, settings: Settings, any_size: bool = False, verbose: bool = False) -> None:
        super().__init__()
        self.enter_context(refusing_if_out_of_memory())
        self.settings, self.any_size, self.verbose, self.out = settings, any_size, verbose, console()
        self.reports: list[KernelReport] = []
        self._faults: list[KernelReport] = []
        self._executors: dict[int, Executor] = {}
        self._ahead = self.enter_context(contextlib.closing(DrawnAhead()))

    def expect(self, upcoming: Iterable[tuple[Task, Sequence[Target]]]) -> None:
        """Tells what `run` gets next, so that cores which a GPU leaves idle can draw the inputs meanwhile."""
        self._ahead.expect([draw for task, kernels in upcoming if (draw := self._draw(task, kernels))])

    def _draw(self, task: Task, kernels: Sequence[Target]) -> Draw | None:
        for target in kernels:
            device, declaration = device_for(target, self.settings)[0], target.declaration
            if device and isinstance(form := self._form(task, declaration), Form):
                is_wanted = device != "cpu" and not form.inputs
                return Draw(declaration.op, form.case, declaration.space()) if is_wanted else None
        return None

    def run(self, task: Task, kernels: Sequence[Target]) -> Result:
        reasons = []
        for target in kernels:
            device, why = device_for(target, self.settings)
            form = self._form(task, target.declaration) if device else why
            if isinstance(form, Form) and device:
                if large := not self.any_size and too_large(target.declaration.op, form.case, device):
                    return Result(self.report(task.name, task.op, skipped=f"{large}; --any-size runs it anyway"))
                result = self._verify(task, target, device, form)
                if not result.report.refused:
                    return result
                form = f"it refused the case: {next(iter(result.report.refused))}"
            reasons.append(f"{target.name}: {form}")
        why = "; ".join(reasons[:3]) or f"there is no kernel for {task.op}; name one as TARGET"
        return Result(self.report(task.name, task.op, skipped=why))

    def report(self, name: str, op: str, device: str | None = None, skipped: str | None = None) -> KernelReport:
        return KernelReport(name, op, self.settings.seed, self.settings.strict, device, skipped)

    def _form(self, task: Task, declaration: Declaration) -> Form | str:
        if task.needs_backward and not declaration.backward:
            return "it has no backward"
        reasons = []
        for form in task.forms(declaration):
            if isinstance(form, str):
                reasons.append(form)
                continue
            case = for_kernel(declaration, form.case, self.settings.ranks)
            if not (reason := exclusion(declaration, case)):
                return dataclasses.replace(form, case=case)
            reasons.append(reason)
        return ", and ".join(dict.fromkeys(reasons))

    def _verify(self, task: Task, target: Target, device: str, form: Form) -> Result:
        if id(target.function) not in self._executors:
            self._executors[id(target.function)] = self.enter_context(Executor(target, device, self.settings))
        executor, case, declaration = self._executors[id(target.function)], form.case, target.declaration
        policy, inputs = declaration.op.policy(case), form.inputs() if form.inputs else None
        given = None if inputs is None else Given(case, inputs, GRAD_OUT in inputs)
        affordable = CHECKS if policy.affords_more_references else _ON_LARGE_CASES
        checks = [name for name in affordable if not (given and name in _NEED_A_SEED)]
        result = Result(self.report(f"{target.name}[{task.name}]", declaration.op.name, device), target, case)
        report, runner = result.report, Runner(executor, given, draw=self._ahead.inputs)
        report.skipped_checks, report.notes = dict(declaration.skip), [form.note] if form.note else []
        if given and (reason := _excluded_inputs(runner, case)):
            report.refused[reason] += 1
            return result
        verify_case(runner, report, Observer(), case, checks, shrink=given is None)
        if given and form.strides and report.cases and not report.failures:
            _try_strides(runner, report, given, form.strides)
        if task.timed and report.cases and all(x.check == "determinism" for x in report.failures):
            result.timing = _time(runner, report, case)
        runner.oracle.clear()
        if policy.frees_memory and report.cases and not report.failures:
            executor.ask(forget, case, {})
        elif policy.frees_memory:
            executor.restart()
        return result

    def tell(self, report: KernelReport, title: str, details: str = "") -> None:
        """Prints a finished case, and keeps its report."""
        self.reports.append(report)
        self.say(title, report.verdict, report.skipped or details)
        for line in case_lines(report, self.verbose):
            self.out.print(f"  {line}", soft_wrap=True)

    def say(self, title: str, verdict: str, details: str) -> None:
        """Prints one line: a title, a verdict in its colour, and any details in brackets."""
        self.out.print(verdict_text(title, verdict, f" ({details})" if details else ""), soft_wrap=True)

    def blame_file(self, name: str, op: str, problem: str) -> None:
        """For the report files. Having a device makes it an error there, not a skip."""
        self._faults.append(self.report(name, op, self.settings.device or "cpu", f"the file is wrong: {problem}"))

    def conclude(self, interrupted: bool = False) -> int:
        """Prints the count of each verdict, and returns the exit status."""
        counts, faults_in_file = Counter(report.verdict for report in self.reports), len(self._faults)
        words = [f"{count} {verdict}" for verdict, count in counts.items()]
        if faults_in_file:
            words.append(f"{faults_in_file} wrong in the file itself")
        if interrupted:
            words.append("interrupted")
        unchecked = counts["skipped"] == len(self.reports)
        self.out.print(closing_line(", ".join(words), unchecked, self.verbose), soft_wrap=True)
        self.reports += self._faults
        if any(report.failed for report in self.reports):
            return FAILED
        incomplete = any(report.verdict == "incomplete" and report.unchecked for report in self.reports)
        return INTERRUPTED if interrupted else NOT_CHECKED if faults_in_file or unchecked or incomplete else OK


def notes_of(report: KernelReport) -> list[str]:
    skipped = [f"Check {name} is skipped: {why}." for name, why in report.skipped_checks.items()]
    return [*missing_lines(report), *skipped, *report.notes]


def _excluded_inputs(runner: Runner, case: Case) -> str | None:
    """Why the declaration excludes a file's tensors, which were not built to suit it."""
    for convention, permitted in runner.declaration.followed():
        if (inputs := convention.permits) and not permitted and inputs.occurs_in(runner.oracle(case).expected(NONE)):
            return f"it has {inputs.name}, and the kernel declares {convention.name}=False"
    return None


def _try_strides(runner: Runner, report: KernelReport, given: Given, strides: Strides) -> None:
    usable, notes = usable_strides(runner.declaration, given.inputs, strides)
    report.notes += notes
    if not usable or "strides" in runner.declaration.skip:
        return
    try:
        finding = check_strides(Trial(runner, given.case), usable)
    except Unsupported as refusal:
        report.notes.append(f"The kernel refused the file's strides: {refusal}.")
        return
    report.checks["strides"] += 1
    report.not_run.pop("strides", None)
    if finding:
        fail(report, failure_of(finding))


def _time(runner: Runner, report: KernelReport, case: Case) -> Timing | None:
    try:
        timer = Timer(runner, case, _TIMING_SECONDS)
        for _ in range(ROUNDS):
            timer.round()
    except Unsupported as refusal:
        report.notes.append(f"Not timed: the kernel refused ({refusal}).")
    except DeviceFull as error:
        report.notes.append(f"Not timed: {error}.")
    except CallFailed as error:
        fail(report, failure_of(Finding.of_failed_call("history", case, error, when="while it was timed")))
    else:
        return timer.result()
    return None


def fail(report: KernelReport, failure: Failure) -> None:
    report.failures.append(failure)
    report.failed_cases, report.missing = 1, []

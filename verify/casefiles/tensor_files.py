"""`kernvet run` on a file of tensors: GGUF or safetensors."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from ...fixtures.casefiles.fields import BadField
from ...fixtures.casefiles.files import BadFile
from ..engine.cost import too_large
from ..engine.devices import choose_device
from ..errors import UsageError
from ..ops.catalogue import OPS
from ..spec.discovery import Target
from .choose import default_kernels
from .describe import flag_fields
from .file_run import FileRun, Task
from .stored import CAPTURED, Reference, Stored, stand_in


def _read_gguf(file_run: FileRun, path: Path, overrides: Sequence[str]) -> list[Stored]:
    from ...fixtures.casefiles import infinicore
    from .gguf_cases import to_stored

    if overrides:
        raise UsageError("--set is for sheets and safetensors: a GGUF file states all of each case")
    cases = []
    for number, test in enumerate(infinicore.read(path)):
        try:
            cases.append(to_stored(f"test.{number}", test))
        except NotImplementedError as error:
            file_run.tell(file_run.report(f"test.{number}", test.op, skipped=str(error)), f"test.{number}")
        except BadFile as error:
            raise BadFile(f"test.{number}: {error}") from error
    return cases


def _read_safetensors(path: Path, overrides: Sequence[str], targets: Sequence[Target]) -> list[Stored]:
    from ...fixtures.casefiles import tensors
    from .captured import known_keys, to_stored

    fields, cases = flag_fields(overrides, "--set", known_keys()), []
    for group in tensors.read(path):
        try:
            cases.append(to_stored(group, fields, targets))
        except BadField as problem:
            raise BadFile(f"{group.name}: {problem}" if group.name else str(problem)) from problem
    if not cases:
        raise BadFile("it holds no tensors")
    return cases


def run_tensor_file(
    file_run: FileRun, path: Path, kind: str, targets: Sequence[Target], overrides: Sequence[str]
) -> int:
    cases = _read_gguf(file_run, path, overrides) if kind == "gguf" else _read_safetensors(path, overrides, targets)
    command = ["kernvet", "run", str(path), *(word for text in overrides for word in ("--set", text))]
    interrupted = False
    try:
        for stored in cases:
            _run_case(file_run, stored, stored.name or path.name, targets, command)
    except KeyboardInterrupt:
        interrupted = True
    return file_run.conclude(interrupted)


def _run_case(file_run: FileRun, stored: Stored, name: str, targets: Sequence[Target], command: list[str]) -> None:
    op = OPS[stored.case.op]
    device = choose_device(stand_in(op).declaration, file_run.settings.device) or "cpu"
    for line in (f"{name}: {op.name} {_shown(stored)}", *(f"  {note}" for note in stored.notes)):
        file_run.out.print(line, soft_wrap=True)
    if large := not file_run.any_size and too_large(op, stored.case, device):
        file_run.tell(file_run.report(name, op.name, skipped=f"{large}; --any-size runs it anyway"), "  all")
        return
    try:
        reference = Reference(op, stored, device, file_run.settings)
    except BadFile as error:
        file_run.say("  inputs", "invalid", str(error))
        return file_run.blame_file(name, op.name, str(error))
    if stored.answers:
        sound, sentence = reference.cross_check()
        file_run.say("  answers", "pass" if sound else "wrong", sentence)
        if not sound:
            file_run.blame_file(name, op.name, sentence)
    if stored.results:
        report = file_run.report(f"{CAPTURED}[{name}]", op.name, device)
        reference.judge(report)
        file_run.tell(report, f"  {CAPTURED} {', '.join(stored.results)}")
    del reference

    task = Task(name, op.name, stored.forms, stored.needs_backward)
    fitting = [target for target in targets if target.declaration.op is op]
    if targets and not fitting:
        why = f"{targets[0].name} is a kernel for {targets[0].declaration.op.name}"
        file_run.tell(file_run.report(name, op.name, skipped=why), "  TARGET")
    for kernels in [[x] for x in fitting] if targets or stored.results else [default_kernels(op.name)]:
        result = file_run.run(task, kernels)
        locator = result.target.locator if result.target else None
        for failure in result.report.failures:
            failure.replay_command = shlex.join([*command[:3], *filter(None, [locator]), *command[3:]])
        file_run.tell(result.report, f"  {result.target.name if result.target else 'kernel'}")


def _shown(stored: Stored) -> str:
    """The case without its recipes and its seed, which say nothing of tensors that were not built from them."""
    present = {name: True for name in stored.case.active_options if name in stored.inputs}
    return str(stored.case.replace(values=(), seed=0, **present)).removesuffix(" seed=0")

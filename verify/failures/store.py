"""Saved failures: small JSON files that name a kernel and a case. They hold no code and no tensors."""

import hashlib
import json
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ...fixtures import Case
from ..checks.catalogue import CHECKS
from ..errors import UsageError, unknown
from ..ops.catalogue import OPS
from ..report.atomic import write_json
from ..report.model import Failure
from ..report.versions import FORMAT, environment
from ..settings import MOST_RANKS
from ..spec.declaration import Declaration
from ..spec.discovery import Target, resolve_one, shortest_path

_LARGEST_FILE = 2**24
_MOST_WORK = 2**50


@dataclass(frozen=True)
class Saved:
    target: str | None
    device: str | None
    check: str
    case: Case
    after: list[Case]
    kernel: str | None = None
    first_case: Case | None = None  # before shrinking; older files have none

    def for_kernel(self, declaration: Declaration) -> "Saved":
        """With the params and the inputs' dtypes that the kernel has declared since."""
        complete = declaration.space().completed
        first_case = self.first_case and complete(self.first_case)
        return replace(self, case=complete(self.case), after=[*map(complete, self.after)], first_case=first_case)


def file_stem(target: Target) -> str:
    return re.sub(r"[^\w.-]", "_", target.name)[:80]


def path_for(failure: Failure, target: Target, folder: str) -> Path:
    identity = json.dumps([target.locator, failure.check, failure.case.to_json()], sort_keys=True)
    return Path(folder) / f"{file_stem(target)}-{hashlib.sha256(identity.encode()).hexdigest()[:8]}.json"


def save(failure: Failure, target: Target, device: str, folder: str) -> None:
    """Writes the file, and notes in `failure` where it is and how to replay it."""
    path = path_for(failure, target, folder)
    about = {"format": FORMAT, "kernel": target.name, "target": target.locator, "device": device}
    details = {
        name: value
        for name, value in failure.to_json().items()
        if name in ("check", "output", "message", "case", "after", "first_case")
    }
    write_json(path, about | details | {"versions": environment()})
    failure.replay = shortest_path(path)
    failure.replay_command = f"kernvet replay {shlex.quote(failure.replay)}" + (
        "" if target.locator else " FILE.py:NAME"
    )


def load(path: Path, imports: bool = False, asked: str | None = None) -> Saved:
    """Reads a saved failure. Raises `UsageError`, with the cause, for any file that is not one.

    An op that is not built in is defined by its kernel's file. With `imports` that file, or `asked`, is loaded first.
    """
    try:
        if path.is_file() and path.stat().st_size > _LARGEST_FILE:
            raise UsageError(f"{path} is not a saved failure: it is larger than {_LARGEST_FILE >> 20} MiB")
        data = json.loads(path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not a saved failure: it is not valid JSON ({error})") from error
    if not isinstance(data, dict) or "case" not in data:
        is_report = isinstance(data, dict) and "kernels" in data
        hint = (
            'it is a report; replay the file that one of its failures names under "replay"'
            if is_report
            else "it has no case"
        )
        raise UsageError(f"{path} is not a saved failure: {hint}")
    if type(version := _whole(data.get("format"))) is not int or version < 1:
        raise UsageError(f"{path} is damaged: its format must be a number such as {FORMAT}, not {version!r}")
    if version > FORMAT:
        raise UsageError(f"{path} has format {version}, and this kernvet reads format {FORMAT}; upgrade kernvet")
    op = data["case"].get("op") if isinstance(data["case"], dict) else None
    if imports and isinstance(op, str) and op not in OPS:
        try:
            _kernel(path, data["target"] if isinstance(data.get("target"), str) else None, asked)
        except UsageError as error:
            raise UsageError(f"{path} has the {unknown('op', op, OPS)}\nIts kernel may define it: {error}") from error
    try:
        for name in ("kernel", "target", "device"):
            if not isinstance(data.get(name), str | None):
                raise ValueError(f"its {name} cannot be {data[name]!r}")
        if not isinstance(check := data.get("check"), str) or check not in CHECKS:
            raise unknown("check", check, CHECKS)
        if not isinstance(after := data.get("after", []), list):
            raise ValueError(f"its after cannot be {after!r}")
        case, after = _case(data["case"]), [*map(_case, after)]
        first_case = None if data.get("first_case") is None else _case(data["first_case"])
        if any(other.op != case.op for other in filter(None, [*after, first_case])):
            raise ValueError("its cases are of different ops")
        return Saved(data.get("target"), data.get("device"), check, case, after, data.get("kernel"), first_case)
    except (ValueError, OverflowError, RecursionError) as error:
        raise UsageError(f"{path} is damaged: {error}") from error


def _case(data: Any) -> Case:
    """Reads a case, also from a file that another tool has written again, with sorted keys or 64.0 for 64."""
    if isinstance(data, dict) and isinstance(options := data.get("options", {}), dict):
        kept = {"options": {name: x if type(x) is float else _whole(x) for name, x in options.items()}}
        data = _whole(data) | kept | {"params": data.get("params", {})}
    case = Case.from_json(data)
    if case.op not in OPS:
        raise unknown("op", case.op, OPS)
    op = OPS[case.op]
    if case.period and case.period[0] not in list(case.sizes):
        raise ValueError(f"the case's period cannot be {list(case.period)!r}")
    if problem := op.family.malformed(case):
        raise ValueError(f"the case is not valid: {problem}")
    if case.ranks > MOST_RANKS or max(case.sizes.values()) >= 2**40 or op.family.work(case) > _MOST_WORK:
        raise ValueError(f"no machine could run the case {case}")
    return case.replace(sizes=_in_order(case.sizes, op.sizes), options=_in_order(case.options, op.options))


def _whole(data: Any) -> Any:
    if isinstance(data, dict):
        return {name: _whole(value) for name, value in data.items()}
    if isinstance(data, list):
        return [*map(_whole, data)]
    return int(data) if isinstance(data, float) and data.is_integer() and abs(data) <= 2**53 else data


def _in_order(table: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: table[name] for name in (*names, *table) if name in table}


def _kernel(path: Path, target: str | None, asked: str | None) -> Target:
    """Finds the kernel that was asked for, or else the saved `target`."""
    command = f"kernvet replay {shlex.quote(str(path))} FILE.py:NAME"
    if not (text := asked or target):
        raise UsageError(f"{path} is of a kernel that no file holds by name; name one: {command}")
    # A relative TARGET was written from the folder that holds .kernvet.
    beside = path.resolve().parent.parent / text
    if not asked and not Path(text.rpartition(":")[0]).is_file() and Path(str(beside).rpartition(":")[0]).is_file():
        text = str(beside)
    try:
        return resolve_one(text)
    except UsageError as error:
        if asked:
            raise
        raise UsageError(f"{error}\nIf the kernel is elsewhere now, name it: {command}") from error


def replay_plan(path: Path, saved: Saved, asked: str | None) -> tuple[Target, str | None]:
    """The kernel to replay on, and the saved device if both this machine and the kernel have it."""
    target = _kernel(path, saved.target, asked)
    declaration = target.declaration
    if declaration.op.name != saved.case.op:
        raise UsageError(
            f"{path} holds a case of {saved.case.op}, but {target.name} is a kernel for {declaration.op.name}"
        )
    saved = saved.for_kernel(declaration)
    for case in (saved.case, *saved.after):
        if not declaration.op.family.admits(declaration.space([case.ranks]), case):
            raise UsageError(f"nothing was checked: the declaration of {target.name} excludes the case {case}")
    on_cpu = saved.device == "cpu" and "cpu" in (declaration.devices or ["cpu"])
    return target, "cpu" if on_cpu else None

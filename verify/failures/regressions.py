"""The failures that earlier runs saved for a kernel. A check runs their cases before any other."""

import contextlib
import re
from pathlib import Path

from ...fixtures import Case
from ..errors import UsageError
from ..ranks.executor import Executor
from ..spec.discovery import shortest_path
from ..spec.op import Op
from .store import Saved, file_stem, load

MOST = 20
_MOST_NOTES = 3
_SAVED_NAME = re.compile(r"(.*)-[0-9a-f]{8}\.json")


def earlier_failures(executor: Executor, notes: list[str]) -> dict[str, Saved]:
    """The saved failures to run, by path and newest first. Those left out are named in `notes`, and stop nothing."""
    found: dict[str, Saved] = {}
    problems = []
    for path in _files(Path(executor.settings.failures_folder), file_stem(executor.target)):
        try:
            saved = load(path)
        except UsageError as error:
            problems.append(f"Ignored: {error}.")
            continue
        if (saved.kernel, saved.case.op) != (executor.target.name, executor.declaration.op.name):
            continue
        saved = saved.for_kernel(executor.declaration)
        if reason := _reason_to_leave_out(executor, saved) or (len(found) == MOST and f"only the newest {MOST} run"):
            problems.append(f"The saved failure {path} was not run: {reason}.")
        elif not any((x.case, x.after) == (saved.case, saved.after) for x in found.values()):
            found[shortest_path(path)] = saved
    notes += problems[:_MOST_NOTES]
    if rest := len(problems[_MOST_NOTES:]):
        notes.append(f"{rest} more of the files in {executor.settings.failures_folder} could not be run.")
    return found


def _files(folder: Path, stem: str) -> list[Path]:
    """The files of the folder, newest first, except those that are named after another kernel."""
    times = {}
    with contextlib.suppress(OSError):  # no folder, or nothing to be had from it
        for path in folder.iterdir():
            named = _SAVED_NAME.fullmatch(path.name)
            with contextlib.suppress(OSError):
                if not path.name.startswith(".") and (not named or named[1] == stem) and path.is_file():
                    times[path] = path.stat().st_mtime
    return sorted(times, key=lambda path: (-times[path], path))


def _reason_to_leave_out(executor: Executor, saved: Saved) -> str | None:
    declaration, settings, cases = executor.declaration, executor.settings, (saved.case, *saved.after)
    if declaration.partition and settings.ranks and saved.case.ranks not in settings.ranks:
        return f"it needs --ranks {saved.case.ranks}"
    if saved.case.period and not settings.huge:
        return "it needs --huge"
    if not all(affordable(declaration.op, case.one_period()) for case in cases):
        return "its case is too large to run each time; `kernvet replay` runs it"
    if not all(declaration.op.family.admits(declaration.space([case.ranks]), case) for case in cases):
        return "the declaration excludes its case"
    return None


def affordable(op: Op, case: Case) -> bool:
    return not case.period and op.policy(case).affords_every_run

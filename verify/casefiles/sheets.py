"""`kernvet run` on a sheet: one case a row."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...fixtures import Case
from ...fixtures.casefiles import cann, cells, sheet
from ...fixtures.casefiles.files import BadFile
from ..engine.timing import spread_in_words
from ..report.model import Failure, Measurement
from ..spec.declaration import Declaration
from ..spec.discovery import Target
from .as_sparse import sparse_forms
from .choose import default_kernels, is_compiled, is_deterministic
from .describe import flag_fields
from .file_run import FileRun, Form, Result, Task, fail
from .results import Results, claim, determinism
from .rows import Request, chosen, known_columns, read_rows
from .unread import unread_columns

_MOST_PROBLEMS = 20  # that are printed
_ROWS_IN_VIEW = 5  # whose inputs may be drawn at once


@dataclass(frozen=True)
class SheetFlags:
    sheet: str | None = None
    rows: str | None = None
    output: Path | None = None


def run_sheet(
    file_run: FileRun, path: Path, kind: str, targets: Sequence[Target], overrides: Sequence[str], flags: SheetFlags
) -> tuple[int, list[Measurement]]:
    """Runs the rows and writes the result sheet. Returns the exit status and the times."""
    table = sheet.read(path, kind, set(map(cells.key, known_columns())), flags.sheet)
    requests, notes = read_rows(
        table, flag_fields(overrides, "--set", known_columns()), targets, file_run.settings.seed
    )
    if not requests:
        raise BadFile("none of its rows describes a case")
    requests = chosen(requests, flags.rows)
    invalid = [request for request in requests if request.case is None]
    problems = [f"row {request.row.number}: {request.problem}" for request in invalid[:_MOST_PROBLEMS]]
    problems += [f"and {len(invalid) - _MOST_PROBLEMS} more rows"] if len(invalid) > _MOST_PROBLEMS else []
    if len(invalid) == len(requests):
        raise BadFile("\n  ".join(["no row can be run", *problems, *notes]))
    if table.others:
        notes.append(f"Running the sheet {table.name!r}; --sheet picks another: {', '.join(map(repr, table.others))}.")
    if overrides:
        notes.append(f"In every row, {' '.join(overrides)}.")
    for line in (*notes, *_window_hints(requests), *(f"Invalid: {problem}" for problem in problems)):
        file_run.out.print(line, soft_wrap=True)

    results, interrupted = Results(claim(path, kind, flags.output), table, requests), False
    try:
        results.save()
        valid = [(request, request.case) for request in requests if request.case]
        for place, (request, case) in enumerate(valid):
            file_run.expect(_task(*row, targets) for row in valid[place : place + _ROWS_IN_VIEW])
            result = _run_row(file_run, request, case, targets)
            if not result.report.failures:
                result.report.missing += unread_columns(table, request, case.op)
            results.add(request, result)
            file_run.tell(result.report, request.title, _figures(result))
    except KeyboardInterrupt:
        interrupted = True
    finally:
        results.save()
    _print_overheads(file_run, results)
    for request in invalid:
        file_run.blame_file(request.title, "", request.problem)
    status = file_run.conclude(interrupted)
    file_run.out.print(f"Results: {results.path}", soft_wrap=True)
    if left := [x.row.number for x in requests if x.case and x.row.number not in results.finished]:
        rest = ",".join(map(str, left)) if flags.rows else f"{left[0]}-"
        file_run.out.print(f"To run the rest, use --rows {rest}", soft_wrap=True)
    return status, results.measurements()


def _window_hints(requests: Sequence[Request]) -> list[str]:
    for case in (x.case for x in requests if x.case and x.cann_op and x.case.indices == "full"):
        if case.window and min(case.window) >= 0 and (width := sum(case.window) + 1) < case.topk:
            return [
                f"Under mask mode 4 only slots within the window count, such as {width:,} of {case.topk:,}. To use "
                "every slot, run again with --set ori_mask_mode=3."
            ]
    return []


def _kernels(request: Request, case: Case, targets: Sequence[Target]) -> list[Target]:
    """The kernels to try on a row. Those that declare its kind of determinism come first."""

    def differs(target: Target) -> bool:
        return request.deterministic is not None and is_deterministic(target) != request.deterministic

    if targets:
        return sorted(targets, key=lambda target: (target.declaration.op.name != case.op, differs(target)))
    kernels = default_kernels(case.op, compiled_first=bool(request.cann_op) or request.deterministic is not None)
    compiled = [x for x in kernels if is_compiled(x) and differs(x)]
    return sorted((x for x in kernels if x not in compiled), key=lambda x: bool(request.deterministic) and differs(x))


def _forms(request: Request, case: Case, declaration: Declaration) -> Iterator[Form | str]:
    if declaration.op.name == case.op:
        yield Form(case)
    elif request.cann_op and declaration.op.name == "sparse_mla":
        yield from sparse_forms(case, declaration)
    else:
        wanted = f"{case.op} or sparse_mla" if request.cann_op else case.op
        yield f"it is a kernel for {declaration.op.name}, not {wanted}"


def _task(request: Request, case: Case, targets: Sequence[Target]) -> tuple[Task, list[Target]]:
    forms = functools.partial(_forms, request, case)
    task = Task(request.title, case.op, forms, needs_backward=request.cann_op == cann.GRADIENT, timed=True)
    return task, _kernels(request, case, targets)


def _run_row(file_run: FileRun, request: Request, case: Case, targets: Sequence[Target]) -> Result:
    result = file_run.run(*_task(request, case, targets))
    if request.deterministic and result.timing and (varying := result.timing.varying) and not result.report.failures:
        symptom = f"the row asks for determinism, but the bits of {', '.join(varying)} differ from call to call"
        fail(result.report, Failure("determinism", "wrong", varying[0], symptom, result.case or case))
    return result


def _figures(result: Result) -> str:
    words = [result.target.name] if result.target else []
    if timing := result.timing:
        words += [determinism(timing), f"forward {timing.forward_ms:,.3f} ms"]
        words += [f"backward {timing.backward_ms:,.3f} ms"] if timing.backward_ms else []
        words += [f"{timing.peak_bytes / 2**20:,.1f} MiB"]
    return ", ".join(words)


def _print_overheads(file_run: FileRun, results: Results) -> None:
    if not (overheads := results.overheads()):
        return
    lines = ["", "Overhead of determinism, in the backward's time and in peak memory:"]
    for x in overheads:
        lines.append(f"  {x.row.title} over {x.other.title}: time {x.time:+.1%}, memory {x.memory:+.1%} ({x.kernels})")
    lines.append(f"  Time: {spread_in_words([x.time for x in overheads])}")
    lines.append(f"  Memory: {spread_in_words([x.memory for x in overheads])}")
    file_run.out.print("\n".join(lines), soft_wrap=True)

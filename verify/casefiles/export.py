"""`kernvet export`: cases with their answers, for harnesses in other languages."""

import dataclasses
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ...fixtures import Case
from ...fixtures.sampling import examples
from ...fixtures.search.narrow import steered
from ..engine.cost import too_large
from ..engine.devices import choose_device
from ..errors import UsageError, unknown
from ..failures.store import load, replay_plan
from ..numerics.oracle import Oracle
from ..numerics.precision import NONE
from ..ops.catalogue import OPS
from ..report.atomic import ensure_writable
from ..settings import Settings
from ..spec.declaration import Declaration
from ..spec.discovery import built_in, resolve_one
from ..worker.device import refusing_if_out_of_memory
from .stored import known_only_to_kernel, stand_in

_WORK = 2**21  # of a drawn case, which keeps it to a few MB
_MOST_REJECTIONS, _MOST_NOT_EXPORTED = 2000, 500  # in a row
_BEYOND_ONE_CALL = {"history": "earlier calls", "nan": "NaN that the harness puts into an input"}


class _CannotExport(Exception):
    """The format cannot hold this case, or it is not worth holding."""


@refusing_if_out_of_memory()
def export(source: str, path: Path, settings: Settings, overwrite: bool) -> list[str]:
    """Writes the file, and returns the lines to print."""
    kind = path.suffix.lower().removeprefix(".")
    if kind not in ("gguf", "safetensors"):
        raise UsageError(f"{path} must end in .gguf or .safetensors")
    if path.exists() and not overwrite:
        raise UsageError(f"{path} exists; name another file, or give --overwrite")
    ensure_writable(path)
    notes: list[str] = []
    declaration, cases = _saved(Path(source), notes) if source.endswith(".json") else _drawn(source, kind, settings)
    device = choose_device(stand_in(declaration.op).declaration, settings.device) or "cpu"
    drawing = not source.endswith(".json") and not settings.case
    wanted = settings.cases if drawing else None
    entries, written, reason, rejections = [], list[Case](), "no case lies within the declaration", 0
    for case in cases:
        if large := too_large(declaration.op, case, device):
            raise UsageError(f"the case {case} is {large}")
        try:
            entries += _entries(kind, Oracle(declaration, case, device), len(written), drawing)
            written.append(case)
            rejections = 0
        except _CannotExport as error:
            reason, rejections = f"the case {case} cannot be exported: {error}", rejections + 1
            if not drawing:
                raise UsageError(reason) from error
        if len(written) == wanted or rejections == _MOST_NOT_EXPORTED:
            break
    if not written:
        raise UsageError(f"nothing was exported: {reason}")
    _write(kind, path, entries)
    count = f"{len(written)} {'cases' if len(written) > 1 else 'case'} of {declaration.op.name}"
    tests = f", as {len(entries)} tests" if len(entries) != len(written) else ""
    return [*map(str, written), *notes, f"Wrote {count}{tests}, to {path} ({path.stat().st_size / 2**20:,.2f} MiB)."]


def _saved(file: Path, notes: list[str]) -> tuple[Declaration, Iterator[Case]]:
    saved = load(file, imports=True)
    try:
        declaration = replay_plan(file, saved, None)[0].declaration
    except UsageError as error:
        declaration = stand_in(OPS[saved.case.op]).declaration
        notes.append(f"The answers follow the default conventions, since the kernel is not at hand ({error}).")
    if saved.case.period:
        raise UsageError(f"{file} holds a huge case, whose tensors take gigabytes; it can only be replayed")
    if needs := _BEYOND_ONE_CALL.get(saved.check):
        notes.append(f"This failure needs {needs}, which the file does not hold.")
    return declaration, iter([saved.case])


def _drawn(source: str, kind: str, settings: Settings) -> tuple[Declaration, Iterator[Case]]:
    limits: dict[str, dict[str, Any]] = {}
    if kind == "gguf":
        from .gguf_cases import EXPRESSIBLE as limits
    if source in OPS:
        declaration = stand_in(OPS[source], **limits.get(source, {})).declaration
    elif not any(mark in source for mark in ".:/") and source not in (target.name for target in built_in()):
        raise unknown("op or built-in kernel", source, OPS)
    else:
        declaration = resolve_one(source).declaration
    op, space = declaration.op, declaration.space(work=_WORK)
    barred = limits.get(op.name, {}).get("options", ())  # so that few of a kernel's cases are drawn in vain
    random = op.randomness and op.randomness.option
    if source in OPS:  # few kernels could run the others
        barred = [*barred, *(name for name, option in op.family.options.items() if option.opt_in)]
    drawn_options = {
        name: values
        for name, values in (space.options or {}).items()
        if values is not None or (name not in barred and name != random)
    }
    space = dataclasses.replace(space, options=drawn_options)
    if kind == "gguf" and op.name not in limits:
        raise UsageError(f"GGUF holds only {' and '.join(limits)}; export {op.name} as .safetensors")
    models = op.family.models(space)
    for name in set(settings.case or ()) - set(models):
        raise unknown(f"case of {op.name}", name, models)

    def admitted() -> Iterator[Case]:
        drawn = steered(op.family, space, examples(op.family.strategy(space), settings.seed), settings.seed)
        while case := next((x for x in itertools.islice(drawn, _MOST_REJECTIONS) if op.family.admits(space, x)), None):
            yield case

    return declaration, (models[str(name)] for name in settings.case) if settings.case else admitted()


def _entries(kind: str, oracle: Oracle, number: int, drawn: bool) -> list[Any]:
    if reason := known_only_to_kernel(oracle.op, oracle.case):
        raise _CannotExport(reason)
    if kind == "gguf":
        from .gguf_cases import inexpressible, to_tests

        if reason := inexpressible(oracle):
            raise _CannotExport(f"in InfiniCore's format {reason}. Export it as .safetensors")
        entries: list[Any] = to_tests(oracle)
    else:
        from .captured import to_group

        entries = [to_group(f"test.{number}", oracle)]
    if drawn and not oracle.is_informative(NONE):
        raise _CannotExport("a result of all zeros would pass")
    return entries


def _write(kind: str, path: Path, entries: list[Any]) -> None:
    if kind == "gguf":
        from ...fixtures.casefiles.infinicore import write
    else:
        from ...fixtures.casefiles.tensors import write  # type: ignore[assignment]
    try:
        write(path, entries)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from error

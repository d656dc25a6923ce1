"""The report files that a run was asked for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import UsageError
from .atomic import ensure_writable, json_text, write_text
from .model import KernelReport, Measurement
from .versions import FORMAT, environment

File = str | os.PathLike[str] | None
CASE_FILE_SUFFIXES = (".xlsx", ".csv", ".gguf", ".safetensors")


@dataclass(frozen=True)
class ReportFiles:
    """Where to write each kind of report; None leaves it out."""

    json: File = None
    junit: File = None
    html: File = None

    @property
    def paths(self) -> dict[str, str | os.PathLike[str]]:
        return {kind: path for kind, path in vars(self).items() if path is not None}

    def ensure_writable(self) -> None:
        """Raises `UsageError` for a path that cannot be written, is given twice or looks like a case file."""
        taken: dict[str, str] = {}
        for kind, path in self.paths.items():
            if not isinstance(path, str | os.PathLike):
                raise UsageError(f"{kind}={path!r} must be the path of the file to write")
            if os.fspath(path).lower().endswith(CASE_FILE_SUFFIXES):  # as when the flag's own value was forgotten
                raise UsageError(f"refusing to write the {kind} report over {path}, which is named like a case file")
            if (other := taken.setdefault(os.path.realpath(path), kind)) != kind:
                raise UsageError(f"cannot write both the {other} and the {kind} report to {path}")
            ensure_writable(path)

    def write(self, reports: Sequence[KernelReport], benchmark: Sequence[Measurement] = ()) -> None:
        """Writes every file that it can, and then raises `UsageError` for those that it could not."""
        problems = []
        for kind, path in self.paths.items():
            text = _text(kind, reports, benchmark)
            try:
                write_text(path, text)
            except OSError as error:
                problems.append(f"cannot write {path}: {error.strerror}")
        if problems:
            raise UsageError("; ".join(problems))


def _text(kind: str, reports: Sequence[KernelReport], benchmark: Sequence[Measurement]) -> str:
    """Renders one kind of report. The renderers are imported late, so that `--help` does not wait for them."""
    if kind == "junit":
        from .junit import junit_xml

        return junit_xml(reports)
    if kind == "html":
        from .html.render import render

        return render(reports, benchmark)
    kernels, rows = [report.to_json() for report in reports], [row.to_json() for row in benchmark]
    return json_text({"format": FORMAT, "kernels": kernels, "benchmark": rows, "versions": environment()})

"""The report files that a run was asked for."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from .report import FORMAT, KernelReport, Measurement, ensure_writable, write_json

File = str | os.PathLike[str] | None


@dataclass(frozen=True)
class ReportFiles:
    json: File = None
    junit: File = None
    html: File = None

    def ensure_writable(self) -> None:
        for path in vars(self).values():
            if path is not None:
                ensure_writable(path)

    def write(self, reports: Sequence[KernelReport], benchmark: Sequence[Measurement] = ()) -> None:
        if self.json is not None:
            kernels, rows = [report.to_json() for report in reports], [row.to_json() for row in benchmark]
            write_json(self.json, {"format": FORMAT, "kernels": kernels, "benchmark": rows})

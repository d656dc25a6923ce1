"""Verifies a kernel on model cases, and prints the seconds and the GPU memory of each.

    python ci/model_sizes.py tilelang_sparse_mla glm5-1m glm5-32k

The last case also runs beforehand, to start the worker and compile. Memory is the most that all processes together
held on the device, their CUDA contexts included, so nothing else should use it meanwhile.
"""

import sys
import threading
import time

import torch

from kernvet.verify.engine.run import verify
from kernvet.verify.report.model import KernelReport, Observer
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import resolve_one


class Meter(Observer):
    def __init__(self, names: list[str]) -> None:
        self.names, self.began, self.peak = iter(names), time.monotonic(), 0
        threading.Thread(target=self._watch, daemon=True).start()

    def _watch(self) -> None:
        while True:
            free, total = torch.cuda.mem_get_info()
            self.peak = max(self.peak, total - free)
            time.sleep(0.01)

    def advanced(self, report: KernelReport, doing: str = "") -> None:
        if not doing:
            print(f"{next(self.names):12} {time.monotonic() - self.began:5.1f} s {self.peak / 2**30:5.1f} GiB")
            self.began, self.peak = time.monotonic(), 0


def main(name: str, *cases: str) -> int:
    if len(set(cases)) < 2:
        sys.exit("name at least two cases: the only one would find its reference from the warm-up")
    settings = Settings(case=(cases[-1], *cases), device="cuda", strict=True)
    report = verify(resolve_one(name), settings, Meter(["warm-up", *cases]))
    print(report.verdict, dict(report.checks), *(failure.message for failure in report.failures), sep="\n")
    return report.verdict != "pass"


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))

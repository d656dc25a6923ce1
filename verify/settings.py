"""The flags of a run."""

import math
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .errors import UsageError

if TYPE_CHECKING:
    from ..fixtures import Case

DEFAULT_CASES = 100  # after the fixed ones: the covering cases, then drawn ones
_QUICK_CASES = 20
DEFAULT_TIMEOUT = 60.0
COMPILE_FACTOR = 5
MOST_RANKS = 256
# Kinds of device that a machine may have, each with the package that torch needs for it.
DEVICES = dict.fromkeys(("cpu", "cuda", "xpu", "mps", "hpu", "mtia"), "") | {
    kind: f"torch_{kind}" for kind in ("npu", "musa", "mlu", "gcu", "sdaa", "xla")
}
INTERPRETER = {"TRITON_INTERPRET": "1"}  # the environment in which Triton interprets


@dataclass(frozen=True, kw_only=True)
class Settings:
    cases: int | None = None
    seconds: float | None = None
    case: "tuple[str | Case, ...]" = ()  # cases, or the names of model-sized ones, which then run alone
    timeout: float = DEFAULT_TIMEOUT
    compile_timeout: float | None = None
    seed: int = 0
    ranks: tuple[int, ...] | None = None
    device: str | None = None
    jobs: int | None = None  # by default, as many as there is room for
    interpret: bool = False
    transport: str | None = None  # by default chosen for each rank count
    huge: bool = False
    strict: bool = False
    exitfirst: bool = False
    isolate: bool = True
    inherit: bool = False  # the kernel must see what the caller has changed since its import
    fuzz: bool = False
    quick: bool = False  # the quick set of built-in kernels, which gets little more than its covering cases
    failures_folder: str = ".kernvet"

    def __post_init__(self) -> None:
        for name in ("cases", "seed"):
            value = getattr(self, name)
            if not ((value is None and name == "cases") or (type(value) is int and value >= 0)):
                raise UsageError(f"{name}={value!r} must be a whole number, 0 or more")
        for name in ("seconds", "timeout", "compile_timeout"):
            value = getattr(self, name)
            if not ((value is None and name != "timeout") or (isinstance(value, int | float) and 0 < value < math.inf)):
                raise UsageError(f"{name}={value!r} must be a positive number of seconds")
        if not (self.jobs is None or (type(self.jobs) is int and 1 <= self.jobs <= MOST_RANKS)):
            raise UsageError(f"jobs={self.jobs!r} must be a whole number from 1 to {MOST_RANKS}")
        if self.transport not in (None, "gloo", "nccl"):
            raise UsageError(f"transport={self.transport!r} must be gloo or nccl")
        if self.interpret and (self.huge or self.device not in (None, "cpu")):
            raise UsageError("--interpret runs small cases on the CPU, so leave out --huge and --device")
        if not all(isinstance(x, str) or hasattr(x, "one_period") for x in self.case):  # Case would import torch
            raise UsageError(f"case={self.case!r} must be Case objects or names of cases; `kernvet list` shows them")
        for name in (x for x in self.case if isinstance(x, str) and x.isdigit()):
            raise UsageError(f"case={name!r} must be the name of a case; did you mean --cases {name}?")
        if self.device is not None and not re.fullmatch(r"cpu|(?!cpu:)[a-z_]+(:\d+)?", self.device):
            raise UsageError(f"device={self.device!r} must be a torch device, such as cpu, cuda, cuda:1 or npu")

    @property
    def first_call_timeout(self) -> float:
        return self.compile_timeout or COMPILE_FACTOR * self.timeout

    @property
    def replay_flags(self) -> list[str]:
        """The flags without which a saved failure may not show."""
        return [
            *(["--interpret"] if self.interpret else []),
            *(["--transport", self.transport] if self.transport else []),
        ]

    @property
    def covers(self) -> bool:
        """Whether the run gets covering cases, as a check does unless it is told which or how many to run."""
        return self.cases is None and self.seconds is None and not self.fuzz and not self.case

    @property
    def draws(self) -> int | None:
        """How many cases to draw; None for as many as time, or Ctrl-C, allows."""
        usual = _QUICK_CASES if self.quick else DEFAULT_CASES
        return usual if self.cases is None and self.seconds is None and not self.fuzz else self.cases


def case_names(case: Any) -> "tuple[str | Case, ...]":
    """Reads `case`: one name or `Case`, several, or None."""
    several = isinstance(case, Iterable) and not isinstance(case, str)
    return () if case is None else tuple(case) if several else (case,)


def rank_counts(ranks: Any) -> tuple[int, ...] | None:
    """Reads `ranks`: "2,4", 4 or [2, 4]."""
    if ranks is None:
        return None
    words = (
        ranks.replace(",", " ").split() if isinstance(ranks, str) else ranks if isinstance(ranks, Iterable) else [ranks]
    )
    counts = [int(word) if re.fullmatch(r"[0-9]{1,9}", str(word)) else 0 for word in words]
    if not counts or not all(1 <= n <= MOST_RANKS for n in counts):
        raise UsageError(f"ranks={ranks!r} must be one or more counts from 1 to {MOST_RANKS}, such as 2,4")
    return tuple(sorted(set(counts)))


def cores() -> int:
    """This process's share of the cores, which under `pytest -n` is less than the machine's."""
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, usable // int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 1)))

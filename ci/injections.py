"""Injects crashes, kills and hangs, and checks every report and that nothing is left behind.

    python ci/injections.py [--count 200] [--seed 0] [--nccl] [--jobs 1]

Most are a fault in one rank of a `check` in this process. Every twentieth is a signal to a `kernvet check` command.
With --nccl the ranks run on a GPU, and talk through NCCL.
Linux only: it finds the processes through /proc.
"""

import argparse
import contextlib
import ctypes
import functools
import json
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from kernvet.verify import check, kernel
from kernvet.verify.ranks.server import close_shared_server

PLAN = "KERNVET_INJECTION"
TIMEOUTS = {"cpu": 4, "cuda": 12}  # for the hangs that nothing can prove
SHAPE = {"batch": 1, "q_len": 12, "kv_len": 12, "heads": 1, "kv_heads": 1, "head_dim": 8, "value_dim": 8}
ONE_SIZE = {name: [size] for name, size in SHAPE.items()}
DECLARED: dict[str, Any] = {"partition": "contiguous", "dtypes": ["float32"], "sizes": ONE_SIZE}


def leave_a_child_and_die(group: Any) -> None:
    if os.fork() == 0:  # it keeps the worker's connections open
        time.sleep(3600)
    os._exit(7)


def zeros(size: int) -> Tensor:
    return torch.zeros(size, device="cuda" if dist.get_backend() == "nccl" else "cpu")


def wait_for_a_message(group: Any) -> None:
    dist.recv(zeros(1), group=group, group_src=(group.rank() + 1) % group.size())


CRASH = "(on rank {rank}, |^)the process crashed: it "
HUNG = r"the kernel hung: .* s($|: .*rank {rank} is still running)"
# What one rank does, the fewest ranks for it, and the kind and message of the right report.
FAULTS: dict[str, tuple[Callable[[Any], object], int, str, str]] = {
    "segfault": (lambda group: ctypes.string_at(0), 1, "crash", CRASH + "was killed by SIGSEGV"),
    "abort": (lambda group: os.abort(), 1, "crash", CRASH + "was killed by SIGABRT"),
    "exit": (lambda group: os._exit(0), 1, "crash", CRASH + "exited with status 0"),
    "kill": (lambda group: os.kill(os.getpid(), signal.SIGKILL), 1, "crash", CRASH + "was killed by SIGKILL"),
    "terminate": (lambda group: signal.raise_signal(signal.SIGTERM), 1, "crash", CRASH + "was killed by SIGTERM"),
    "orphan": (leave_a_child_and_die, 1, "crash", CRASH + "exited with status 7"),
    "sleep": (lambda group: time.sleep(3600), 1, "hang", HUNG),
    "hold the GIL": (lambda group: [ctypes.PyDLL(None).sleep(3600) for _ in range(2)], 1, "hang", HUNG),
    "stop": (lambda group: os.kill(os.getpid(), signal.SIGSTOP), 1, "hang", HUNG),
    "deadlock": (wait_for_a_message, 2, "hang", r"deadlocked: .*rank {rank} is in recv from rank \d \(injections.py"),
    "other collective": (dist.barrier, 2, "hang", "do not match: .*rank {rank} calls barrier #"),
    "other size": (
        lambda group: dist.all_reduce(zeros(999), group=group),
        2,
        "hang",
        "do not match: .*rank {rank} calls all_reduce #.* of 999 float32",
    ),
}
# The signal, whether it goes to the command or to its fork server, and whether a report can still be written.
SIGNALS = {
    "Ctrl-C": (signal.SIGINT, "driver", True),
    "driver terminated": (signal.SIGTERM, "driver", True),
    "driver killed": (signal.SIGKILL, "driver", False),
    "fork server killed": (signal.SIGKILL, "server", True),
}


def misbehave(phase: str, group: Any) -> None:
    plan = json.loads(os.environ[PLAN])
    if (plan["phase"], plan["rank"]) == (phase, group.rank()):
        FAULTS[plan["fault"]][0](group)


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, share: Tensor, group: Any) -> Tensor:
        misbehave("forward", group)
        ctx.group, shares = group, [torch.empty_like(share) for _ in range(group.size())]
        dist.all_gather(shares, share, group=group)
        return torch.cat(shares, 1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        misbehave("backward", ctx.group)
        dist.all_reduce(grad := grad.clone(memory_format=torch.contiguous_format), group=ctx.group)
        return grad.chunk(ctx.group.size(), 1)[ctx.group.rank()], None


@kernel("attention", **DECLARED)
def victim(q: Tensor, k: Tensor, v: Tensor, *, group: Any) -> Tensor:
    keys, values = Gather.apply(torch.cat([k, v], -1), group).chunk(2, -1)
    weights = (torch.einsum("bqhd,bkhd->bhqk", q, keys) * q.shape[-1] ** -0.5).softmax(-1)
    return torch.einsum("bhqk,bkhd->bqhd", weights, values)


@kernel("attention", **DECLARED)
def wrong(q: Tensor, k: Tensor, v: Tensor, *, group: Any) -> Tensor:
    return -victim(q, k, v, group=group)


@kernel("attention", **DECLARED)
def stuck(q: Tensor, k: Tensor, v: Tensor, *, group: Any) -> Tensor:
    Path(f"server-{os.getppid()}").touch()
    time.sleep(3600)
    return q


def fault_in_a_rank(fault: str, rng: random.Random, flags: dict[str, Any]) -> list[str]:
    _, fewest, kind, pattern = FAULTS[fault]
    ranks = rng.randint(fewest, 4)
    plan = {"fault": fault, "rank": rng.randrange(ranks), "phase": rng.choice(["forward", "backward"])}
    os.environ[PLAN] = json.dumps(plan)
    limits = dict.fromkeys(("timeout", "compile_timeout"), TIMEOUTS[flags["device"]] if pattern is HUNG else 60)
    report = check(victim, ranks=ranks, exitfirst=True, raises=False, **limits, **flags)
    if len(report.failures) != 1:
        return [f"{len(report.failures)} failures were reported for {plan} on {ranks} ranks"]
    (failure,) = report.failures
    right = failure.kind == kind and re.search(pattern.format(**plan), failure.symptom)
    problems = [] if right else [f"{plan} on {ranks} ranks was reported as a {failure.kind}: {failure.symptom}"]
    if fault in ("segfault", "abort", "sleep", "hold the GIL", "deadlock") and "in misbehave" not in failure.stack:
        problems.append(f"the stack does not show the place: {failure.stack!r}")
    return problems + ([] if failure.replay and Path(failure.replay).is_file() else ["the failure was not saved"])


def signal_a_command(name: str, flags: dict[str, Any]) -> list[str]:
    """One kernel has failed, and the next is stuck, when the signal comes."""
    number, target, reports = SIGNALS[name]
    os.environ[PLAN] = json.dumps({"phase": None, "rank": None})
    command = [sys.executable, "-m", "kernvet.verify", "check", f"{__file__}:wrong", f"{__file__}:stuck"]
    command += [f"--{flag}={value}" for flag, value in flags.items()]
    with subprocess.Popen(
        [*command, "--ranks", "2", "-x", "--json", "report.json"], stdout=subprocess.DEVNULL
    ) as driver:
        while not (flag := next(Path().glob("server-*"), None)):
            if driver.poll() is not None:
                return [f"the command ended early, with status {driver.returncode}"]
            time.sleep(0.05)
        os.kill(driver.pid if target == "driver" else int(flag.name.partition("-")[2]), number)
    problems = [] if list(Path(".kernvet").glob("wrong-*.json")) else ["the failure was not saved"]
    if reports:
        kernels = json.loads(Path("report.json").read_text())["kernels"]
        if (found := (driver.returncode, [x["verdict"] for x in kernels])) != (1, ["fail", "skipped"]):
            problems.append(f"the exit status and the verdicts are {found}")
    return problems


def left_behind(temporary: Path, servers: int) -> list[str]:
    """Every process that was started has `temporary` in its environment. This process's fork server may stay."""
    deadline = time.monotonic() + 20
    while True:
        processes = []
        for folder in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if os.fsencode(f"TMPDIR={temporary}\0") in (folder / "environ").read_bytes():
                    processes.append(folder.name)
        files = [str(x) for x in temporary.rglob("*")]
        problems = [f"{what} are left: {x}" for what, x in (("processes", processes), ("files", files)) if x[servers:]]
        if not problems or time.monotonic() > deadline:
            return problems
        time.sleep(0.05)


def inject(share: list[tuple[int, str]], seed: int, flags: dict[str, Any]) -> Counter[str]:
    """Makes the numbered injections one after another, and counts those that went rightly."""
    right = Counter[str]()
    with tempfile.TemporaryDirectory() as root:
        (temporary := Path(root, "tmp")).mkdir()
        os.environ["TMPDIR"] = tempfile.tempdir = str(temporary)
        for number, name in share:
            os.chdir(tempfile.mkdtemp(dir=root))
            start, rng = time.monotonic(), random.Random(f"{seed}/{number}")
            problems = fault_in_a_rank(name, rng, flags) if name in FAULTS else signal_a_command(name, flags)
            if is_last := number == share[-1][0]:
                close_shared_server()
            problems += left_behind(temporary, servers=not is_last)
            right[name] += not problems
            print(f"{number:3} {name}, {time.monotonic() - start:.0f} s: {'; '.join(problems) or 'right'}", flush=True)
    return right


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--nccl", action="store_true")
    parser.add_argument("--jobs", type=int, default=1, help="injections at once")
    options = parser.parse_args()
    flags = {"device": "cuda", "transport": "nccl", "jobs": 1} if options.nccl else {"device": "cpu"}
    signal.signal(signal.SIGINT, signal.default_int_handler)  # in a background job the commands would ignore it
    rng, numbers = random.Random(options.seed), range(1, options.count + 1)
    faults = (name for _ in numbers for name in rng.sample(list(FAULTS), len(FAULTS)))
    plan = [(n, next(faults) if n % 20 else list(SIGNALS)[n // 20 % len(SIGNALS)]) for n in numbers]
    shares = [plan[job :: options.jobs] for job in range(options.jobs)]
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("fork")) as pool:
        right = sum(pool.map(functools.partial(inject, seed=options.seed, flags=flags), shares), Counter[str]())
    print(f"{right.total()} of {options.count} were reported rightly and left nothing behind: {dict(right)}")
    sys.exit(right.total() != options.count)


if __name__ == "__main__":
    main()

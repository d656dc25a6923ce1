"""What the harness adds to a small 4-rank case once its pool is warm, beside the cost of starting a pool.

The kernel's own time is that of as many bare calls as the checks make, timed on the same ranks.

    python ci/overhead.py
"""

import statistics
import time

from kernvet.fixtures.attention.family import VARLEN_ATTENTION
from kernvet.verify.checks.examine import examine
from kernvet.verify.checks.runner import Runner
from kernvet.verify.checks.trial import Trial
from kernvet.verify.engine.schedule import checks_in_turn
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import resolve_one
from kernvet.verify.worker.call import Call, Setup

CASES, BARE_CALLS = 60, 5


def bare_calls(worker, case, count):
    for _ in range(count):
        Call(worker, case, Setup(), copy=False).forward().backward()


def sample(runner, case, choose):
    """Seconds of a bare call, of the checked case, and of that beyond its calls. Side by side, as speed drifts."""
    from overhead import bare_calls  # by the name that workers can import

    executor = runner.executor
    start, passes = time.perf_counter(), executor.passes
    trial = Trial(runner, case, thorough=False)
    if finding := examine(trial, choose(trial)).finding:
        raise SystemExit(finding.sentence())
    middle, calls = time.perf_counter(), (executor.passes - passes) / 2
    executor.ask(bare_calls, case, {"count": BARE_CALLS})
    call = (time.perf_counter() - middle) / BARE_CALLS
    return call, middle - start, middle - start - calls * call


def main():
    target = resolve_one("allgather_cp")
    documents = dict.fromkeys(("q_len", "kv_len"), (16, 24, 32))
    small = VARLEN_ATTENTION.make("bfloat16", {"heads": 2, "head_dim": 32, "ranks": 4}, {"causal": True}, documents)
    with Executor(target, "cpu", Settings()) as executor:
        for title in ("first case, with the fork server's start", "first case of another pool"):
            start = time.perf_counter()
            executor.restart()
            examine(Trial(Runner(executor), small), ())
            print(f"{title}: {time.perf_counter() - start:.2f} s")

        for title, choose in (("values alone", lambda trial: ()), ("the checks of a drawn case", checks_in_turn)):
            samples = [sample(Runner(executor), small.replace(seed=seed), choose) for seed in range(1, CASES + 1)]
            call, whole, beyond = (1e3 * statistics.median(column) for column in zip(*samples))
            print(f"{title}: {whole:.0f} ms, {beyond:.0f} ms beyond the kernel, whose bare call takes {call:.0f} ms")


if __name__ == "__main__":
    main()

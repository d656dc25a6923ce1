"""What the harness adds to a small 4-rank case once its pool is warm, beside the cost of starting a pool.

The kernel's own time is that of as many bare calls as the checks make, timed on the same ranks.

    python ci/overhead.py
"""

import time

from kernvet.fixtures.attention import make_case
from kernvet.verify.examine import examine
from kernvet.verify.precision import Precision
from kernvet.verify.ranks.crew import Crew
from kernvet.verify.run import checks_in_turn
from kernvet.verify.settings import Settings
from kernvet.verify.stage import Call, Setup
from kernvet.verify.targets import resolve_one
from kernvet.verify.trial import Trial

CASES = 90


def bare_calls(stage, case, count):
    for _ in range(count):
        Call(stage, case, Setup(), copy=False).forward().backward()


def main():
    from overhead import bare_calls  # by the name that workers can import

    target = resolve_one("allgather_cp")
    small = make_case(
        "varlen_attention", target.declaration.space(), "bfloat16", (16, 24, 32), heads=(2, 2), dims=(32, 32), ranks=4
    )
    with Crew(target, "cpu", Settings()) as crew:
        for title in ("first case, with the fork server's start", "first case of another pool"):
            start = time.perf_counter()
            crew.restart()
            examine(Trial(crew, Precision(), small), ())
            print(f"{title}: {time.perf_counter() - start:.2f} s")

        start = time.perf_counter()
        crew.ask(bare_calls, small, count=CASES)
        call = (time.perf_counter() - start) / CASES
        print(f"the kernel alone, forward and backward: {1e3 * call:.1f} ms")
        for title, choose in (("values alone", lambda trial: ()), ("the checks of a drawn case", checks_in_turn)):
            start, calls = time.perf_counter(), crew.passes
            for seed in range(1, CASES + 1):
                trial = Trial(crew, Precision(), small.replace(seed=seed), thorough=False)
                if finding := examine(trial, choose(trial)).finding:
                    raise SystemExit(finding.message)
            each, calls = (time.perf_counter() - start) / CASES, (crew.passes - calls) / 2 / CASES
            print(
                f"{title}: {1e3 * each:.0f} ms for {calls:.1f} calls,",
                f"{1e3 * (each - calls * call):.0f} ms beyond the kernel",
            )


if __name__ == "__main__":
    main()

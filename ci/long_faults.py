"""Eight small faults at 4,096 tokens in bfloat16, where a fixed tolerance sees none: causal, 4 heads of 128.

python ci/long_faults.py [NAME...]
"""

import os
import sys
import tempfile

from kernvet.kernels.declared.tiled import declare
from kernvet.kernels.planted import maths
from kernvet.verify import check

# The mildest verdict that counts as flagged.
FAULTS = {
    maths.KeyDroppedInLastRow: "fail",
    maths.KeyDroppedInLastTile: "fail",
    maths.FutureKeyLeaked: "fail",
    maths.LastKeysGetNoGradient: "fail",
    maths.ScaleSlightlyOff: "imprecise",
    maths.SixteenBitScores: "imprecise",
    maths.SixteenBitAccumulator: "imprecise",
    maths.SixteenBitLse: "imprecise",
}
_SHAPE = {"batch": 1, "q_len": 4096, "kv_len": 4096, "heads": 4, "kv_heads": 4, "head_dim": 128, "value_dim": 128}
_OPTIONS = {"causal": [True], **{name: [None] for name in ("scale", "window", "mask", "bias", "sinks", "softcap")}}


def without_lse(variant):
    """lse would give most of them away, and many kernels do not return it."""

    class OutputOnly(variant):
        def __call__(self, problem):
            return super().__call__(problem)[0]

    return OutputOnly()


def main(names: list[str]) -> int:
    missed = 0
    for variant, mildest in FAULTS.items():
        if names and variant.__name__ not in names:
            continue
        sizes = {name: [size] for name, size in _SHAPE.items()}
        kernel = declare(without_lse(variant), dtypes=["bfloat16"], sizes=sizes, options=_OPTIONS)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)  # where failures are saved
            report = check(kernel, cases=1, exitfirst=True, raises=False)
        first = next(iter(report.faults), None)
        missed += report.verdict not in ("fail", mildest)
        finding = first and (first.cause or first.symptom)
        print(f"{variant.__name__:24} {report.verdict:10} {report.seconds:4.0f} s  {finding}", flush=True)
    return 1 if missed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))

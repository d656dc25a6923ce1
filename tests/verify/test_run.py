"""A run from Python: verdicts, known bugs, skipped checks, shrinking and what it tells the author."""

import json
from pathlib import Path

import pytest
import torch

from kernvet.fixtures.attention.family import ATTENTION
from kernvet.kernels import styles
from kernvet.kernels.declared.tiled import declare
from kernvet.kernels.planted import maths
from kernvet.verify import KernelFault, UsageError, check, kernel
from kernvet.verify.checks.examine import examine
from kernvet.verify.checks.runner import Runner
from kernvet.verify.checks.trial import Trial
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target


@pytest.fixture
def drops_key_32(attend):
    def function(q, k, v):
        kept = torch.arange(k.shape[1]) != 32
        return attend(q, k[:, kept], v[:, kept])[0]

    return function


def test_a_failure_is_shrunk_explained_and_saved(small, drops_key_32):
    with pytest.raises(AssertionError) as caught:
        check(kernel("attention", **small)(drops_key_32), json="report.json")
    (failure,) = caught.value.report.failures
    assert (failure.case.q_len, failure.case.kv_len, failure.case.heads, failure.case.batch) == (1, 33, 1, 1)
    assert (failure.cause, failure.needs) == ("query 0 does not see key 32", [])
    assert failure.count > 1 and f"kernvet replay {failure.replay}" in str(caught.value)
    written = json.loads(Path("report.json").read_text())
    (entry,) = written["kernels"]
    assert (written["format"], entry["op"], entry["verdict"]) == (1, "attention", "fail") and entry["cases"] > 1
    assert {key: entry["failures"][0][key] for key in ("check", "output")} == {"check": "values", "output": "out"}
    assert json.loads(Path(entry["failures"][0]["replay"]).read_text())["case"] == entry["failures"][0]["case"]


def test_a_known_bug_is_listed_and_its_end_is_noticed(small, drops_key_32, attend):
    known = [(lambda c: c.kv_len > 32, "values", "key 32 is lost")]
    report = check(kernel("attention", known=known, **small)(drops_key_32), cases=10)
    assert report.verdict == "pass" and [failure.known for failure in report.known] == ["key 32 is lost"]
    mended = check(kernel("attention", known=known, **small)(lambda q, k, v: attend(q, k, v)), cases=10)
    assert not mended.known and "no longer reproduces" in str(mended)
    too_narrow = [(lambda c: c.kv_len > 40, "values", "key 32 is lost")]
    assert check(kernel("attention", known=too_narrow, **small)(drops_key_32), raises=False).verdict == "fail"


def test_a_skipped_check_is_not_run_and_is_shown(small, attend):
    def overwrites(q, k, v):
        out = attend(q.clone(), k, v)[0]
        q.data.zero_()
        return out

    report = check(kernel("attention", skip={"inputs_intact": "q is scratch"}, **small)(overwrites), cases=5)
    assert "inputs_intact" not in report.checks and "inputs_intact is skipped: q is scratch" in str(report)
    with pytest.raises(KernelFault, match="the forward overwrote q"):
        check(kernel("attention", **small)(overwrites), exitfirst=True)


def test_extra_rounding_is_imprecise_until_declared_and_fails_only_when_strict(small):
    keywords = small | {"dtypes": ["bfloat16"], "sizes": small["sizes"] | {"head_dim": [64]}}
    report = check(declare(styles.NarrowScores(), **keywords), cases=20)
    assert (report.verdict, report.rounds) == ("imprecise", ["scores"]) and 'rounds=["scores"]' in str(report)
    with pytest.raises(KernelFault, match="IMPRECISE"):
        check(declare(styles.NarrowScores(), **keywords), cases=1, strict=True)
    assert check(declare(styles.NarrowScores(), rounds=["scores"], **keywords), cases=20).verdict == "pass"


@pytest.mark.parametrize(
    ("factor", "scale", "cause"), [(1.01, 1, "out is about 1.01"), (1, 1.01, "scale that is 1.01")]
)
def test_a_bias_of_one_percent_is_not_taken_for_rounding(small, attend, factor, scale, cause):
    def biased(q, k, v):
        return (factor * attend(q.float(), k, v, scale * q.shape[-1] ** -0.5)[0]).to(q.dtype)

    report = check(kernel("attention", **small | {"dtypes": ["bfloat16"]})(biased), exitfirst=True, raises=False)
    assert cause in report.failures[0].cause


def test_an_option_whose_value_is_cached_is_caught(small):
    class Remembers(maths.Misread):
        def misread(self, p):
            return p.but(softcap=p.softcap and caps.setdefault(p.q.shape, p.softcap))

    caps = {}
    (failure,) = check(declare(Remembers(), **small), cases=1, exitfirst=True, raises=False).failures
    assert failure.check == "history" and "softcap has changed" in failure.cause


def test_a_reentrant_checkpoint_is_no_false_alarm(small, attend):
    def checkpointed(q, k, v):
        from torch.utils.checkpoint import checkpoint

        return checkpoint(lambda *tensors: attend(*tensors)[0], q, k, v, use_reentrant=True)

    assert check(kernel("attention", **small)(checkpointed), cases=3).verdict == "pass"


def passes_by_its_rounding(declared, case):
    with Executor(Target.of(declared), "cpu", Settings()) as executor:
        trial = Trial(Runner(executor), case)
        return examine(trial, ()).finding is None and trial.pass_rule.terms


def test_real_rounding_that_sparse_results_show_in_few_rows_is_no_fault():
    class OutputOnly(styles.NarrowLse):
        def __call__(self, problem):
            return super().__call__(problem)[0]

    sizes = {"q_len": [3200], "kv_len": [3200], "heads": [1], "head_dim": [128], "value_dim": [128]}
    declared = declare(OutputOnly(), dtypes=["bfloat16"], sizes=sizes, options={"causal": [True]})
    case = ATTENTION.make("bfloat16", {"q_len": 3200, "head_dim": 128}, {"causal": True}, values=("coded",))
    assert passes_by_its_rounding(declared, case)


def test_a_sink_that_is_rounded_in_rows_without_keys_is_no_fault():
    options = {"scale": 1 / 256, "causal": True, "window": (64, 0), "mask": ("middle", "b11k"), "sinks": True}
    sizes = {"batch": 1, "q_len": 255, "kv_len": 255, "heads": 1, "kv_heads": 1, "head_dim": 256, "value_dim": 256}
    case = ATTENTION.make(
        "float16", sizes, options | {"softcap": 50.0}, values=("flat", "zero_blocks"), seed=2007904516
    )
    assert passes_by_its_rounding(declare(styles.Eager()), case)


def test_the_heavy_tail_of_many_short_rows_is_no_fault():
    declared = declare(styles.Eager())
    options = {"causal": True, "scale": 1.0, "window": (32, 64), "softcap": 30.0}
    sizes = {"batch": 17, "q_len": 9, "kv_len": 4, "heads": 65, "head_dim": 3}
    case = ATTENTION.make("float16", sizes, options, seed=2129692658)
    assert passes_by_its_rounding(declared, case)


@pytest.mark.long
def test_a_lost_key_that_rounding_could_hide_still_fails():
    """One key of 2,048 in one row is within all terms together, but no other row shows such rounding."""
    sizes = {"q_len": [2048], "kv_len": [2048], "heads": [1], "head_dim": [16], "value_dim": [16]}
    declared = declare(maths.KeyDroppedInLastRow(), dtypes=["bfloat16"], devices=["cpu"], sizes=sizes)
    (failure,) = check(declared, cases=1, exitfirst=True, raises=False).failures
    assert failure.cause == "query 2047 does not see key 127"


@pytest.mark.parametrize(
    ("unsupported", "declaration"),
    [
        (lambda q, k, v: q.shape[2] != k.shape[2], "where=lambda c: c.heads == c.kv_heads"),
        (lambda q, k, v: q.dtype == torch.float32, 'dtypes=["bfloat16", "float16"]'),
        (lambda q, k, v: q.shape[1] % 8, "where=lambda c: c.q_len % 8 == 0"),
    ],
)
def test_raising_on_a_class_of_cases_gets_the_declaration_that_excludes_it(small, attend, unsupported, declaration):
    def partial(q, k, v):
        if unsupported(q, k, v):
            raise NotImplementedError("not yet")
        return attend(q, k, v)

    (failure,) = check(
        kernel("attention", sizes=small["sizes"], devices=["cpu"])(partial), cases=60, raises=False
    ).failures
    assert failure.declaration == declaration and "in partial" in failure.stack


def test_a_failure_that_needs_an_earlier_case_is_saved_with_it(small, attend):
    widest = []

    def remembers(q, k, v):
        widest.append(q.shape[2])
        return attend(q, k, v)[0] * (2 if 24 in widest and q.shape[2] == 16 else 1)

    (failure,) = check(kernel("attention", **small)(remembers), exitfirst=True, raises=False).failures
    assert failure.check == "history" and [case.heads for case in failure.after] == [24]


def test_a_pattern_is_named(small, attend):
    def last_tile_of_one_head(q, k, v):
        out = attend(q, k, v)[0].clone()
        out[:, max(32, (q.shape[1] - 1) // 32 * 32) :, 1:2] += 0.5
        return out

    (failure,) = check(
        kernel("attention", backward=False, **small)(last_tile_of_one_head), exitfirst=True, raises=False
    ).failures
    assert "only the last tile of" in failure.message and "only one head, head 1 of 2" in failure.message


def test_a_kernel_that_cannot_be_sent_runs_here_and_says_so(small, attend):
    import threading

    lock = threading.Lock()

    def locked(q, k, v):
        with lock:
            return attend(q, k, v)

    report = check(kernel("attention", **small)(locked), cases=2)
    assert report.verdict == "pass" and "Ran in the calling process, because it could not be sent" in str(report)


def test_a_kernel_that_resizes_its_workspace_is_no_false_alarm(small, attend):
    def resizes(q, k, v):
        torch.empty(16).resize_(2**20).zero_()
        torch.empty(16).resize_(64).zero_()
        return attend(q, k, v)

    assert "resizes its own buffers" in str(check(kernel("attention", **small)(resizes), cases=2))


@pytest.mark.parametrize(
    "flags", [{"cases": -1}, {"case": "50"}, {"seconds": 0}, {"ranks": "two"}, {"device": "tpu"}, {"json": "."}]
)
def test_bad_flags_are_refused(flags):
    with pytest.raises(UsageError, match=f"{next(iter(flags))}=|cannot write"):
        check("sdpa_math", **flags)

"""Findings hold data: what was seen can be read from their fields, whatever the sentences say."""

import pickle

import pytest

from kernvet.verify import kernel
from kernvet.verify.checks.examine import examine
from kernvet.verify.checks.runner import Runner
from kernvet.verify.checks.trial import Trial
from kernvet.verify.errors import BrokenContract
from kernvet.verify.failures.shrink import signature
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target
from kernvet.verify.worker.call import Overwrite


@pytest.fixture
def finding_of(small):
    def find(function, q_len=5):
        target = Target.of(kernel("attention", **small)(function))
        case = target.declaration.op.family.make("float32", {"q_len": q_len, "kv_len": 3, "head_dim": 16})
        with Executor(target, "cpu", Settings()) as executor:
            return examine(Trial(Runner(executor), case)).finding

    return find


def raising(error_type, text):
    def function(q, k, v):
        raise error_type(text.format(q.shape[1]))

    return function


def test_an_exception_is_one_bug_whatever_its_sizes_and_another_with_other_words(finding_of):
    first, larger = (finding_of(raising(ValueError, "{} queries"), q_len) for q_len in (5, 70))
    assert (first.failed_call.error_type, first.failed_call.detail) == ("ValueError", "5 queries")
    assert signature(first) == signature(larger) != signature(finding_of(raising(KeyError, "{} queries")))
    # Words of the harness's own sentences, in the kernel's text, confuse nothing.
    texts = ("no heads: the kernel raised x", "no keys: the kernel raised x")
    assert len({signature(finding_of(raising(ValueError, text))) for text in texts}) == 2


def test_an_overwritten_input_is_a_field(finding_of, attend):
    def overwrites(q, k, v):
        out = attend(q, k.clone(), v)[0]
        k.data.zero_()
        return out

    finding = finding_of(overwrites)
    assert (finding.check, finding.output) == ("inputs_intact", "k")
    assert finding.symptom.overwrites == [Overwrite("forward", "k")]


def test_a_broken_contract_keeps_its_fields_on_the_way_from_a_worker():
    error = pickle.loads(pickle.dumps(BrokenContract("shape", "out is too wide", "out")))
    assert (error.kind, error.error_type, error.output, str(error)) == ("contract", "shape", "out", "out is too wide")


def test_other_conditions_leave_the_runner_as_it_was(small, attend):
    target = Target.of(kernel("attention", **small)(attend))
    runner = Runner(Executor(target, "cpu", Settings()))
    other = runner.under(hold_back=False, time_limit=1.0).with_unusual_inputs()
    assert (other.conditions.hold_back, other.conditions.time_limit, other.unusual) == (False, 1.0, True)
    assert (runner.conditions.hold_back, runner.conditions.time_limit, runner.unusual) == (True, None, False)
    assert other.oracle is runner.oracle and other.precision is runner.precision

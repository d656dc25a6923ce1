"""`slots_read` and `empty_lse`: the rules by which CANN's sparse kernels differ from the default."""

import itertools
import math

import pytest
import torch

from kernvet import refs
from kernvet.fixtures import Space, cases, inputs
from kernvet.fixtures.sampling import examples
from kernvet.fixtures.space import TensorLimits
from kernvet.verify import UsageError, assert_close, check, kernel
from kernvet.verify.ops.catalogue import OPS

# Three queries at the positions 1, 2 and 3 of four keys.
INDICES = torch.tensor([[3, 2, 0, 1], [0, -1, 1, 2], [-1, 3, 3, 0]], dtype=torch.int32)
KEYS_READ = {"all": [[0, 1], [0, 1, 2], [3, 3, 0]], "until_empty": [[0, 1], [0], []], "cann": [[], [0], []]}


def call(module, op, **keywords):
    """With zero scores and one-hot keys, `out` holds the share of each key, and `lse` the logarithm of their count."""
    q, kv = torch.zeros(3, 1, 4, dtype=torch.float64), torch.eye(4, dtype=torch.float64)
    if op == "sparse_mla":
        results = module.sparse_mla(q[None], kv[None], INDICES[None], causal=True, **keywords)
    else:
        offsets = torch.tensor([0, 3]), torch.tensor([0, 4])
        results = module.compressed_mla(q, kv, *offsets, indices=INDICES, causal=True, **keywords)
    out, lse = (results["out"].value, results["lse"].value) if module is refs else results
    return out.view(3, 4), lse.flatten().tolist()


@pytest.mark.parametrize("module", [refs, refs.plain], ids=["chunked", "plain"])
@pytest.mark.parametrize("op", ["sparse_mla", "compressed_mla"])
def test_each_rule_reads_its_own_slots(module, op):
    for rule, rows in KEYS_READ.items():
        out, lse = call(module, op, slots_read=rule)
        shares = [[keys.count(j) / max(len(keys), 1) for j in range(4)] for keys in rows]
        torch.testing.assert_close(out, torch.tensor(shares, dtype=torch.float64))
        assert lse == pytest.approx([math.log(len(keys)) if keys else -math.inf for keys in rows])
    # A sink that takes all the weight does not make a row empty.
    assert call(module, op, slots_read="cann", empty_lse=0, sinks=torch.tensor([200.0]))[1] == [0, 200, 0]


def test_an_unknown_rule_is_refused():
    with pytest.raises(ValueError, match="slots_read must be one of all, until_empty, cann"):
        call(refs, "sparse_mla", slots_read="some")
    with pytest.raises(UsageError, match="unknown empty_lse 1"):
        kernel("sparse_mla", empty_lse=1)


def test_a_declared_lse_of_zero_admits_no_infinity():
    q, kv, indices = torch.randn(1, 3, 2, 16), torch.randn(1, 4, 16), INDICES[None]
    out, lse = refs.plain.sparse_mla(q, kv, indices, slots_read="until_empty")
    rules = {"slots_read": "until_empty", "empty_lse": 0}
    assert_close((out, lse.nan_to_num(neginf=0)), "sparse_mla", q, kv, indices, **rules)
    with pytest.raises(AssertionError, match="lse"):
        assert_close((out, lse), "sparse_mla", q, kv, indices, **rules)


@pytest.mark.parametrize("op", ["sparse_mla", "compressed_mla"])
def test_a_kernel_without_empty_rows_gets_none_under_its_own_rule(op):
    space = Space(empty_rows=False, slots_read="cann", work=2**16, sizes={"head_dim": [4], "value_dim": [4]})
    for case, _ in zip(examples(cases(op, space), seed=0), range(25)):
        arguments = {**case.options, **inputs(case, space), "sinks": None, "slots_read": "cann"}
        del arguments["grad_out"]
        assert getattr(refs.plain, op)(**arguments)[1].isfinite().all(), case


def as_cann(q, kv, indices, *, causal):
    out, lse = torch.zeros_like(q), torch.zeros(q.shape[:3])
    for b, i in torch.ones(q.shape[:2]).nonzero().tolist():
        end = max(0, kv.shape[1] - (q.shape[1] - 1 - i if causal else 0))
        row = [*indices[b, i, :end].tolist(), -1]
        if keys := [j for j in row[: row.index(-1)] if j < end]:
            scores = q[b, i] @ kv[b, keys].T * q.shape[-1] ** -0.5
            out[b, i], lse[b, i] = scores.softmax(-1) @ kv[b, keys], scores.logsumexp(-1)
    return out, lse


def checked(**rules):
    sizes = {"q_len": range(1, 12), "kv_len": range(1, 20), "topk": range(1, 20), "head_dim": [16], "batch": [1]}
    declared = kernel("sparse_mla", dtypes=["float32"], backward=False, sizes=sizes, **rules)(as_cann)
    return check(declared, cases=30, device="cpu", isolate=False, exitfirst=True, raises=False)


def test_a_kernel_with_canns_rules_passes_once_they_are_declared():
    assert checked(slots_read="cann", empty_lse=0).verdict == "pass"


@pytest.mark.parametrize(
    ("rules", "advice"),
    [({"slots_read": "cann"}, "empty_lse=0"), ({"slots_read": "until_empty", "empty_lse": 0}, 'slots_read="cann"')],
)
def test_the_rule_that_is_not_declared_is_advised(rules, advice):
    assert checked(**rules).failures[0].declaration == advice


@pytest.mark.parametrize("op", ["sparse_mla", "compressed_mla"])
@pytest.mark.parametrize("rows", [{}, {"empty_rows": False, "slots_read": "until_empty"}])
def test_without_duplicates_no_row_lists_a_key_twice(op, rows):
    family, names = OPS[op].family, ("indices", "cmp_indices")
    space = Space(tensors=dict.fromkeys(names, TensorLimits(without=["duplicates"])), work=2**20, **rows)
    drawn = [*family.directed(space, "cpu"), *itertools.islice(examples(family.cases(space), 0), 60)]
    assert any("hot_key" in (*case.values, *case.options.values()) for case in drawn)
    for case in drawn:
        for keys in (x.sort().values for name, x in family.inputs(case, space).items() if name in names):
            assert not ((keys.diff() == 0) & (keys[..., 1:] >= 0)).any(), case

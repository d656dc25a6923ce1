"""A default check covers the pairs and triples of a call's traits, and reports what the kernel really received."""

import itertools
import json
from pathlib import Path

import pytest
import torch

from kernvet.fixtures import Space, inputs
from kernvet.fixtures.attention.family import ATTENTION
from kernvet.kernels import declared
from kernvet.verify import KernelFault, Unsupported, check, define_op, kernel
from kernvet.verify.engine.coverage import Coverage
from kernvet.verify.engine.plan import Plan
from kernvet.verify.engine.run import verify
from kernvet.verify.report.model import Observer
from kernvet.verify.report.wording import gaps, verdict_lines
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target
from kernvet.verify.spec.registry import OPS

LENGTHS = [1, 5, 31, 32, 40, 520]
NARROW = {"q_len": LENGTHS, "kv_len": LENGTHS, "head_dim": [8], "value_dim": [8]}


def described(q, k, v, scale):
    """Classifies a call by its arguments alone."""
    (batch, queries, heads, width), (_, keys, kv_heads, _) = q.shape, k.shape
    lengths = ({1: "one", 31: "edge", 32: "edge", 520: "long"}.get(n, "between") for n in (queries, keys))
    shape = (queries > keys) - (queries < keys), batch > 1, heads == kv_heads or (kv_heads == 1, "grouped")
    return q.dtype, scale != width**-0.5, *lengths, *shape, *(x.is_contiguous() for x in (q, k, v))


def combinations(calls, size):
    return {x for call in calls for x in itertools.combinations(enumerate(call), size)}


def test_the_figures_are_those_of_the_kernels_own_log(attend):
    calls = set()

    @kernel("attention", dtypes=["float32", "float16"], sizes=NARROW, backward=False, skip={"history": "other calls"})
    def logging(q, k, v, *, scale):
        calls.add(described(q, k, v, scale))
        return attend(q, k, v, scale)[0]

    report = check(logging, device="cpu", isolate=False, json="report.json", html="report.html")
    shapes = {
        described(torch.empty(batch, queries, heads, 1), *[torch.empty(1, keys, kv_heads, 1)] * 2, 1)[2:7]
        for queries, keys, batch, (heads, kv_heads) in itertools.product(
            LENGTHS, LENGTHS, (1, 2), ((1, 1), (2, 1), (4, 2))
        )
    }
    flags = [(False, True)] * 4
    possible = [
        (dtype, scaled, *shape, *dense)
        for dtype, shape, scaled, *dense in itertools.product((torch.float32, torch.float16), shapes, *flags)
    ]
    assert combinations(calls, 2) == combinations(possible, 2)
    assert len(combinations(calls, 3)) >= 0.98 * len(combinations(possible, 3))
    written = json.loads(Path("report.json").read_text())["kernels"][0]["combinations"]
    for name, size in (("pairs", 2), ("triples", 3)):
        assert written[name] == len(combinations(calls, size))
        assert written[f"possible_{name}"] == len(combinations(possible, size))
    shares = f"100% of pairs and {100 * written['triples'] // written['possible_triples']}% of triples"
    assert all(shares in text for text in (verdict_lines(report)[0], str(report), Path("report.html").read_text()))


def quick_report(function):
    return verify(Target.of(function), Settings(device="cpu", isolate=False, quick=True), Observer())


def is_complete(figures):
    return figures.pairs == figures.possible_pairs and figures.triples >= 0.98 * figures.possible_triples


def test_strides_that_the_kernel_refuses_give_way_to_others(small, attend):
    @kernel("attention", **small, backward=False)
    def dense_rows(q, k, v):
        if any(x.stride(-1) != 1 or 0 in x.stride() for x in (q, k, v)):
            raise Unsupported("no such strides")
        return attend(q, k, v)[0]

    figures = quick_report(dense_rows).combinations
    assert is_complete(figures) and figures.traits["k layout"] == ["contiguous", "strided"]


def test_a_shape_whose_only_answer_is_zero_can_be_covered():
    report = quick_report(declared.torch_indexer_loss)  # over one key the loss is zero
    assert report.uninformative and is_complete(report.combinations) and "1" in report.combinations.traits["kv_len"]


def test_refused_calls_are_not_covered(small, attend):
    @kernel("attention", **small, backward=False, contiguous=True)
    def one_entry(q, k, v):
        if len(q) > 1:
            raise Unsupported("no batches")
        return attend(q, k, v)[0]

    report = quick_report(one_entry)
    missing = report.combinations.missing_pairs
    assert missing and all(pair.get("batch") == "over 1" for pair in missing)
    assert "Pairs not covered: q_len 1 with batch over 1;" in "".join(gaps(report))


def covering_cases(function, seed):
    """Returns a kernel's covering cases and their figures, as if every call went as planned."""
    declaration = Target.of(function).declaration
    plan = Plan(declaration.op, declaration.space(work=2**24), "cpu", Settings(seed=seed))
    coverage, cases = Coverage(declaration, plan.space, seed), []
    for case in filter(None, coverage.cases(plan._drawn())):
        assert declaration.op.family.admits(plan.space, case) and not declaration.op.family.malformed(case)
        coverage._array.cover(coverage._traits.expected_row(case))
        cases.append(case)
    return cases, coverage.combinations()


@pytest.mark.parametrize(
    ("name", "traits"),
    [
        ("allgather_cp", {"ranks", "q_len", "head grouping", "grad_out layout"}),
        ("torch_compressed_mla", {"length ratio", "batch", "cmp_indices", "page_size"}),
        ("torch_indexer", {"kv_len", "starts", "w layout"}),
        ("torch_topk", {"tokens", "kv_len", "scores layout"}),
        ("fused_swiglu_quant", {"dtype", "hidden", "format"}),
    ],
)
def test_every_kind_of_op_gets_an_array(name, traits):
    cases, figures = covering_cases(getattr(declared, name), seed=0)
    assert traits <= figures.traits.keys() and len(cases) < 100
    assert is_complete(figures)
    assert len({case.values for case in cases}) > 8


def test_an_op_of_ones_own_gets_an_array(monkeypatch):
    monkeypatch.setitem(OPS, "gained", None)  # so that it is removed afterwards
    del OPS["gained"]

    @define_op(inputs={"x": "batch tokens hidden", "gain": "hidden"}, outputs={"y": "batch tokens hidden"})
    def gained(x, gain):
        return x * gain

    figures = covering_cases(kernel("gained")(lambda x, gain: x * gain), seed=0)[1]
    assert set(figures.traits) == {"dtype", "batch", "tokens", "hidden", "x layout", "gain layout", "grad_out layout"}
    assert is_complete(figures) and len(figures.traits["hidden"]) == 4


def test_the_seed_decides_the_covering_cases():
    first, again, other = (covering_cases(declared.torch_topk, seed)[0] for seed in (1, 1, 2))
    assert first == again and not set(first) & set(other)


def test_the_quick_set_is_spared_only_the_largest_fixed_case():
    declaration = Target.of(declared.sdpa_math).declaration
    space = declaration.space(work=2**24)
    full, quick = (Plan(declaration.op, space, "cpu", Settings(quick=x)).directed for x in (False, True))
    assert [case.q_len for case in full if case not in quick] == [4100]


def test_an_explicit_number_of_cases_is_drawn_and_measured(small, attend):
    function = kernel("attention", **small, backward=False)(lambda q, k, v: attend(q, k, v)[0])
    one, three = (check(function, cases=n, isolate=False) for n in (1, 3))
    assert three.cases + three.uninformative == one.cases + one.uninformative + 2
    assert three.combinations.pairs < three.combinations.possible_pairs


@pytest.mark.parametrize("seed", range(3))
def test_the_middle_mask_hides_both_ends_of_every_row(seed):
    case = ATTENTION.make("float16", {"q_len": 2, "kv_len": 600, "heads": 4}, {"mask": ("middle", "bhqk")}, seed=seed)
    mask = inputs(case, Space())["mask"]
    assert mask.any(-1).all() and not mask[..., :200].any() and not mask[..., 451:].any()


def test_a_decode_path_that_fails_on_hidden_leading_keys_is_caught_by_a_fixed_case():
    @kernel("attention", layout="bhsd", dtypes=["float32"], sizes={"q_len": [1]}, backward=False, empty_rows=False)
    def decode(q, k, v, *, mask):
        out = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        if mask is None or k.shape[2] < 1024:
            return out
        return out.masked_fill(~mask[..., :256].any(-1, keepdim=True), torch.nan)  # exp(-inf - -inf) in a first split

    with pytest.raises(KernelFault) as caught:
        check(decode, device="cpu", cases=1, exitfirst=True, isolate=False)
    first = caught.value.report.failures[0].first_case
    assert (first.kv_len, first.mask[0]) == (1100, "middle")

"""The paged and block-sparse references against their definitions, and the noise of narrowed operands."""

import itertools

import pytest
import torch

from kernvet import refs
from kernvet.fixtures import Space, cases, inputs
from kernvet.fixtures.case import EIGHT_BITS
from kernvet.fixtures.catalogue import FAMILIES
from kernvet.fixtures.sampling import examples
from kernvet.fixtures.space import TensorLimits
from kernvet.kernels.quantised import Quantised
from kernvet.kernels.tiled import Problem
from kernvet.refs import pages, plain
from kernvet.refs.noise import quantised
from kernvet.verify.numerics.compare import compare_values

FP8 = "float8_e4m3fn"


def drawn(op, count, **limits):
    options = [name for name in FAMILIES[op].options if name != "dropout"]
    space = Space(work=2**20, options=dict.fromkeys([*options, "block_size"]), **limits)
    space = FAMILIES[op].narrowed(space)
    for case in itertools.islice(examples(cases(op, space), seed=0), count):
        yield case, {**case.options, **inputs(case, space)}


def widened(arguments):
    return {name: x.double() if torch.is_tensor(x) and x.is_floating_point() else x for name, x in arguments.items()}


def close(estimate, expected):
    return estimate.value.allclose(expected, 1e-9, 1e-9 * float(expected.nan_to_num(0, 0, 0).abs().max()) + 1e-300)


@pytest.mark.parametrize("dtype", [None, *EIGHT_BITS])
def test_the_paged_reference_equals_its_definition(dtype):
    caches = dict.fromkeys(("k_cache", "v_cache"), TensorLimits(dtypes=[dtype] if dtype else []))
    seen = set()
    for case, arguments in drawn("paged_attention", 30, tensors=caches):
        expected, wide = refs.paged_attention(**arguments), widened(arguments)
        for letter in "kv" if case.k_new and dtype else ():  # the definition takes the new tokens as they are stored
            scale = arguments[f"{letter}_scale"]
            stored = pages.stored(arguments[f"{letter}_new"], getattr(torch, dtype), scale)
            wide[f"{letter}_new"] = pages.real(stored, scale)
        out, lse = plain.paged_attention(**wide)
        assert close(expected["out"], out) and close(expected["lse"], lse), case
        assert expected["out"].sigma.isfinite().all()
        seen |= {*case.active_options, *case.values}
    assert seen >= {*FAMILIES["paged_attention"].options, "shared_prefix", "wide_table"}


def test_the_block_sparse_reference_equals_its_definition():
    seen = set()
    for case, arguments in drawn("block_sparse_attention", 40):
        wide = widened(arguments) | {"block_size": case.block_size}
        expected, grad = refs.block_sparse_attention(**wide), wide.pop("grad_out")
        leaves = {name: wide[name].clone().requires_grad_() for name in "qkv"}
        out, lse = plain.block_sparse_attention(**wide | leaves)
        results = {"out": out, **dict(zip(("dq", "dk", "dv"), torch.autograd.grad(out, [*leaves.values()], grad)))}
        assert close(expected["lse"], lse)
        assert all(((x - expected[name].value).abs() <= 8 * expected[name].sigma).all() for name, x in results.items())
        seen |= {*case.active_options, *case.values}
    assert seen >= {*FAMILIES["block_sparse_attention"].options, "unsorted", "empty_lists", "wide_table"}


def test_only_the_keys_of_a_request_are_finite():
    for case, x in drawn("paged_attention", 30):
        requests = zip(x["block_table"], case.q_lens, case.kv_lens)
        stored = [
            pages.slots_of(row, keys, case.page_size)[: keys - new * bool(case.k_new)] for row, new, keys in requests
        ]
        finite = x["k_cache"].isfinite().flatten(0, 1).flatten(1).any(1).nonzero()[:, 0]
        assert finite.tolist() == torch.cat(stored).unique().tolist()


def test_scales_differ_by_head_and_are_far_from_one():
    caches = dict.fromkeys(("k_cache", "v_cache"), TensorLimits(dtypes=[FP8]))
    for case, x in drawn("paged_attention", 10, tensors=caches, sizes={"kv_heads": [2]}):
        assert x["k_scale"][0] != x["k_scale"][1] and not torch.equal(x["k_scale"], x["v_scale"])
        assert case.values or (x["k_scale"] < 0.1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (lambda x: {"kv_lens": x["kv_lens"] + 10**6}, "has room for"),
        (lambda x: {"block_table": x["block_table"] + 10**6}, "but the cache has"),
        (lambda x: {"k_scale": torch.ones(99)}, "by KV head"),
        (lambda x: {"kv_lens": x["kv_lens"][None]}, "one row for each"),
    ],
)
def test_bad_paged_arguments_are_named(changes, message):
    ((_, arguments),) = drawn("paged_attention", 1)
    with pytest.raises(ValueError, match=message):
        refs.paged_attention(**arguments | changes(arguments))


NARROWINGS = [{"q": "int8", "k": "int8"}, dict.fromkeys("qkvp", FP8), {"v": "int8", "p": "int8"}, {"p": "float8_e5m2"}]


def narrowed_results(quantises, arguments):
    leaves = [arguments[name].clone().requires_grad_() for name in "qkv"]
    options = {name: x for name, x in arguments.items() if name not in ("q", "k", "v", "grad_out", "dropout")}
    out, _ = Quantised(quantises)(Problem(*leaves, **options))
    return dict(
        zip(("out", "dq", "dk", "dv"), (out.detach(), *torch.autograd.grad(out, leaves, arguments["grad_out"])))
    )


@pytest.mark.parametrize("quantises", NARROWINGS, ids=str)
def test_a_kernel_that_narrows_passes_with_its_terms(quantises):
    terms = [quantised.term(*entry) for entry in quantises.items()]
    for case, arguments in drawn("attention", 40):
        expected = refs.attention(**arguments, rounds=terms)
        for name, x in narrowed_results(quantises, arguments).items():
            assert compare_values(name, x, expected[name]) is None, (name, case)


@pytest.mark.parametrize("quantises", NARROWINGS, ids=str)
def test_it_fails_without_them_and_with_a_wrong_scale(quantises):
    arguments = inputs(FAMILIES["attention"].make("float16", {"q_len": 100})) | {"scale": 0.125}
    terms, out = [quantised.term(*entry) for entry in quantises.items()], narrowed_results(quantises, arguments)["out"]
    assert compare_values("out", out, refs.attention(**arguments)["out"])
    assert compare_values("out", out, refs.attention(**arguments | {"scale": 0.16}, rounds=terms)["out"])


def test_narrowed_scores_may_lift_a_key_of_no_weight_up_to_the_sink():
    sizes = {"batch": 1, "q_len": 130, "heads": 2, "kv_heads": 2, "head_dim": 192, "value_dim": 128}
    options = {"scale": 0.2, "causal": True, "mask": ("holes", "b11k"), "bias": ("normal", "11qk"), "sinks": True}
    case = FAMILIES["attention"].make("float32", sizes, options, values=("offset_q", "sharp", "low"), seed=465536464)
    arguments = {name: x for name, x in inputs(case).items() if name != "grad_out"} | {"scale": 0.2, "causal": True}
    _, lse = Quantised({"q": "int8", "k": "int8"})(Problem(**arguments))
    assert compare_values("lse", lse, refs.attention(**arguments, rounds=["q_as_int8", "k_as_int8"])["lse"]) is None


@pytest.mark.parametrize(("offset", "least"), [(0, 0), (3, 0.3)])
def test_a_sum_that_keeps_13_bits_is_within_its_term(offset, least):
    """The term is tight for terms of one sign, which are the worst case."""
    terms = torch.randn(4096, 256, generator=torch.Generator().manual_seed(0)).double() + offset
    total = torch.zeros(256).double()
    for tile in terms.split(32):
        step = (torch.maximum(total.abs(), tile.abs().amax(0)).log2().floor() - 13).exp2()
        total = ((total / step).trunc() + (tile / step).trunc().sum(0)) * step
    exact = terms.sum(0)
    z = (total - exact) / quantised.short_sum_variance(exact, terms.square().sum(0), len(terms)).sqrt()
    assert least < z.square().mean().sqrt() < 1

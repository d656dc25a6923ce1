"""The chunked references and the rounding model, held to the plain definitions on drawn cases."""

import dataclasses
import inspect
import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from kernvet import refs
from kernvet.fixtures import Space, cases, inputs
from kernvet.fixtures.sampling import examples
from kernvet.refs import plain
from kernvet.refs.chunked import blocks, dense
from kernvet.refs.quantisation import FORMATS, format_of
from kernvet.verify.numerics.compare import compare_values

OPS = [
    op for op in plain.__all__ if op not in ("paged_attention", "block_sparse_attention")
]  # test_serving.py has those
ATTENTION = ("attention", "varlen_attention")
OUTPUTS = {
    **dict.fromkeys((*ATTENTION, "sparse_mla", "compressed_mla"), ("out", "lse")),
    "topk": ("indices",),
    "indexer": ("indices", "scores"),
    "indexer_loss": ("loss",),
    "swiglu": ("y",),
    "swiglu_quant": ("y", "y_scale", "y_origin"),
}
DIFFERENTIABLE = ("q", "k", "v", "kv", "cmp_kv", "w", "x", "bias", "sinks", "weight")
SIZE_KEYWORDS = {"sparse_mla": {"value_dim": "value_dim"}, "topk": {"k": "topk"}, "indexer": {"topk": "topk"}}
CONVENTIONS = {
    "causal_align": ("bottom_right", "top_left"),
    "lse_includes_sink": (True, False),
    "slots_read": ("all", "until_empty", "cann"),
    "empty_lse": (None, 0),
    "clamp_after_silu": (False, True),
    "alpha": (1.0, 1.702),
    "up_offset": (0.0, 1.0),
    "amax_floor": (None, 1e-10),
}
SIZES = {"head_dim": [3, 8], "value_dim": [2, 8], "topk": [1, 5, 20], "cmp_topk": [4], "hidden": range(1, 301)}


def keywords(op):
    """The arguments of the chunked reference that say what to compute."""
    parameters = inspect.signature(getattr(refs, op)).parameters
    return {name: x.default for name, x in parameters.items() if name not in ("grad_out", "rounds", "ranks")}


@st.composite
def calls(draw, op):
    """A case, with a value for each convention of its op."""
    conventions = {name: draw(st.sampled_from(values)) for name, values in CONVENTIONS.items() if name in keywords(op)}
    offered = dict.fromkeys(keywords(op))  # dropout too, which a plain Space leaves out
    offered |= {"format": list(FORMATS)} if "format" in offered else {}
    align = conventions.get("causal_align", "bottom_right")
    space = Space(work=2**19, unusual=True, sizes=SIZES, options=offered, causal_align=align)
    return draw(cases(op, space)), conventions


def arguments_of(case, conventions):
    space = Space(causal_align=conventions.get("causal_align", "bottom_right"))
    sizes = {name: case.sizes[size] for name, size in SIZE_KEYWORDS.get(case.op, {}).items()}
    arguments = {**case.options, **inputs(case, space), **sizes, **conventions}
    if arguments.get("dropout"):
        shape = (case.batch, case.heads, case.q_len, case.kv_len)[bool(case.documents) :]
        arguments["kept"] = torch.rand(shape, generator=torch.Generator().manual_seed(case.seed)) >= case.dropout
    return arguments


def cast(arguments, dtype):
    return {name: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x for name, x in arguments.items()}


def by_definition(op, arguments):
    """The outputs of the plain definition and autograd's gradients, under the names that the chunked one gives them."""
    arguments = dict(arguments)
    grad_out = arguments.pop("grad_out", None)
    names = [name for name in DIFFERENTIABLE if torch.is_tensor(arguments.get(name))]
    leaves = {name: arguments[name].clone().requires_grad_() for name in names}
    outputs = getattr(plain, op)(**arguments | leaves)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    results = {name: x.detach() for name, x in zip(OUTPUTS[op], outputs, strict=True)}
    if grad_out is not None:
        gradients = torch.autograd.grad(outputs[0], list(leaves.values()), grad_out)
        results |= {f"d{name}": x for name, x in zip(leaves, gradients)}
    return results


def in_blocks(op, arguments):
    """The chunked reference, with blocks so small that a case of a few rows has several."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(blocks.BLOCK_ELEMENTS, "cpu", 2**10)
        patch.setitem(blocks.ELEMENTWISE_BLOCK_ELEMENTS, "cpu", 2**8)
        patch.setattr(dense, "_MIN_ROWS", 7)
        return getattr(refs, op)(**arguments)


def assert_equal(name, expected, estimate):
    """Equal to 1e-9 of the largest element. Where terms cancel, float64's own rounding is allowed on top."""
    assert expected.shape == estimate.value.shape and not expected.isnan().any(), name
    assert (estimate.sigma >= 0).all(), name
    largest = expected.nan_to_num(0, 0, 0).abs().max() if expected.numel() else 0
    close = (expected == estimate.value) | ((expected - estimate.value).abs() <= 1e-9 * largest + 8 * estimate.sigma)
    assert (close | estimate.sigma.isinf()).all(), name


def free_elements(op, arguments, name, expected):
    """Where docs/ops.md lets a result be anything. Only there may its sigma be infinite."""
    row = torch.arange(len(expected)).view(-1, *[1] * (expected.dim() - 1)) if expected.dim() else None
    if op == "varlen_attention" and name in ("out", "lse"):
        return (row if name == "out" else torch.arange(expected.shape[1])) >= arguments["cu_seqlens_q"][-1]
    if op == "compressed_mla" and name == "lse" and arguments["seqused_q"] is not None:
        lengths = arguments["cu_seqlens_q"].diff().tolist()
        return torch.cat([torch.arange(n) >= used for n, used in zip(lengths, arguments["seqused_q"])])[:, None]
    if name in ("y", "y_scale", "y_origin") and arguments["group_counts"] is not None:
        return row >= arguments["group_counts"].sum()
    return expected.isneginf() if name == "scores" else torch.tensor(False)


def assert_same_choice(expected, chosen, scores):
    """Ties may fall either way, so the keys are compared by their scores."""
    chosen = chosen.value.long()
    assert torch.equal(expected < 0, chosen < 0)
    assert (chosen.sort().values.diff() > 0).logical_or(chosen.sort().values[..., 1:] < 0).all()
    assert scores.sigma.gather(-1, chosen.clamp(min=0))[chosen >= 0].isfinite().all()
    ours, theirs = (scores.value.gather(-1, x.clamp(min=0)) for x in (chosen, expected))
    noise = scores.sigma.nan_to_num(posinf=0).amax(-1, keepdim=True)
    assert ((ours == theirs) | ((ours - theirs).abs() <= 16 * noise)).all()


def decoded(results, arguments):
    """The chunked reference's bytes as numbers, and the number that each element was rounded from."""
    scheme = format_of(arguments["format"], scale_per=arguments["scale_per"])
    y, scale = results["y"], results["y_scale"]
    scale = dataclasses.replace(scale, value=(scale.value - 127).exp2() if scheme.e8m0 else scale.value)
    values = scheme.element.decode(y.value.byte())
    scaled = results["unquantised"].value / scheme.per_channel(scale.value, values.shape[1])
    return {"y": refs.Estimate(values, y.sigma[:, :1].expand_as(values)), "y_scale": scale}, scaled


def compare_with_definition(case, conventions):
    op, arguments = case.op, cast(arguments_of(case, conventions), torch.float64)
    if op == "indexer_loss":  # drawn in float32, it sums to 1 only to that precision
        arguments["target"] = arguments["target"] / arguments["target"].sum(-1, keepdim=True).clamp(min=1e-300)
    results, expected = in_blocks(op, arguments), by_definition(op, arguments)
    if op == "indexer_loss":  # the gradients of the chunked reference ignore eps, and their sigmas allow for that
        without_eps = in_blocks(op, arguments | {"eps": 0})
        assert all(torch.equal(results[name].value, without_eps[name].value) for name in ("dq", "dk", "dw"))
        assert_equal("loss", expected["loss"], results["loss"])
        results, expected = without_eps, by_definition(op, arguments | {"eps": 0})
    if "indices" in expected:
        assert_same_choice(expected.pop("indices"), results["indices"], results["scores"])
    elif op == "swiglu_quant":
        numbers, scaled = decoded(results, arguments)
        results |= numbers
        tie = ((expected["y"] + results["y"].value) / 2 - scaled).abs() < 1e-12 * scaled.abs()  # the last bit tips it
        expected["y"] = expected["y"].where(~tie, results["y"].value)
    else:
        assert results.keys() == expected.keys()
    for name, x in expected.items():
        assert_equal(name, x, results[name])
        free = free_elements(op, arguments, name, x)
        assert (results[name].sigma.isinf() == free).all(), name


@pytest.mark.parametrize("op", OPS)
@given(data=st.data())
def test_the_chunked_reference_equals_the_definition(op, data):
    compare_with_definition(*data.draw(calls(op)))


# Arguments that change a result only together.
PAIRS = [
    *itertools.product(["causal_align"], ["causal", "window", "ratio"]),
    ("lse_includes_sink", "sinks"),
    *itertools.product(["slots_read"], ["cmp_indices", "topk_length"]),
    ("weighted_origin", "weight"),
    ("clamp_after_silu", "clamp"),
    *itertools.product(["group_counts"], ["weight", "static_scale", "target_amax"]),
]


@pytest.mark.parametrize("op", OPS)
def test_every_option_and_convention_is_compared_both_on_and_off(op):
    """Hypothesis promises no coverage, so this compares seeded cases until each setting has come up."""
    defaults = {name: x for name, x in keywords(op).items() if x is not inspect.Parameter.empty}
    missing = {(name, on) for name in defaults for on in (False, True)}
    missing |= {pair for pair in PAIRS if defaults.keys() >= set(pair)}
    missing |= {("format", name) for name in FORMATS if "format" in defaults}
    for case, conventions in itertools.islice(examples(calls(op), seed=0), 400):
        arguments = arguments_of(case, conventions)
        sizes = {"scale": case.sizes.get("head_dim", 1) ** -0.5, "value_dim": case.sizes.get("head_dim")}
        off = defaults | {name: x for name, x in sizes.items() if name in defaults}
        on = {name for name, x in arguments.items() if name in off and (torch.is_tensor(x) or x != off[name])}
        settings = {(name, name in on) for name in defaults} | set(itertools.product(on, on))
        settings.add(("format", arguments.get("format")))
        if settings & missing:
            compare_with_definition(case, conventions)
            missing -= settings
        if not missing:
            break
    assert not missing


@pytest.mark.parametrize("op", OPS)
def test_the_two_forms_have_the_same_defaults(op):
    """Only the required arguments are given, so every other one takes its default."""
    required = [name for name, default in keywords(op).items() if default is inspect.Parameter.empty]
    case, conventions = next(x for x in examples(calls(op), seed=0) if not x[0].options.get("page_size"))
    arguments = cast(
        {name: x for name, x in arguments_of(case, conventions).items() if name in required}, torch.float64
    )
    name = OUTPUTS[op][-1]
    assert_equal(name, by_definition(op, arguments)[name].double(), getattr(refs, op)(**arguments)[name])
    forms = ["attention"] if op in ATTENTION else ["swiglu", op] if op == "swiglu_quant" else [op]
    own = {name: x for form in forms for name, x in inspect.signature(getattr(plain, form)).parameters.items()}
    assert all(own[name].default == default for name, default in keywords(op).items() if name not in required)


@pytest.mark.parametrize("name", FORMATS)
def test_the_two_forms_round_every_bfloat16_alike(name):
    x = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).double()
    x = x[x.isfinite()]
    rounded = plain.activation.round_to(x, name[-4:]) if name != "hifloat8" else plain.activation.round_to_hifloat8(x)
    assert torch.equal(rounded, FORMATS[name].element.nearest(x))


def as_a_kernel_stores(name, x, arguments):
    """Outputs have the dtype of the first input and gradients that of their own. The rest is float32."""
    if name in ("lse", "scores", "loss"):
        return x
    return x.to(arguments[name[1:] if name.startswith("d") else "x" if "x" in arguments else "q"].dtype)


@pytest.mark.parametrize("op", [op for op in OPS if op != "topk"])
@given(data=st.data())
def test_the_definition_in_float32_passes_the_pass_rule(op, data):
    arguments = arguments_of(*data.draw(calls(op)))
    expected = getattr(refs, op)(**arguments)
    for name, x in by_definition(op, cast(arguments, torch.float32)).items():
        if name != "indices" and (op != "swiglu_quant" or name == "y_origin"):  # the rest are not judged by a sigma
            assert compare_values(name, as_a_kernel_stores(name, x, arguments), expected[name]) is None


# Relative errors that must not pass: about 13 and 20 steps of the 16-bit dtypes, and one step of TF32 for float32.
NOTICEABLE = {"bfloat16": 0.1, "float16": 0.02, "float32": 1e-3}


@pytest.mark.parametrize("op", [op for op in OPS if op != "topk"])
def test_sigmas_are_tight_enough_to_reject_a_result_that_is_slightly_too_large(op):
    """On normal values. In a few cases a result is all cancellation, so nine in ten must do, for each result."""
    rejected = {}
    for case, conventions in itertools.islice(examples(calls(op), seed=1), 30):
        arguments = arguments_of(case.replace(values=()), conventions)
        expected = getattr(refs, op)(**arguments)
        for name, x in by_definition(op, cast(arguments, torch.float64)).items():
            judged = name != "indices" and (op != "swiglu_quant" or name == "y_origin")
            if judged and x[expected[name].sigma.isfinite()].nan_to_num(0, 0, 0).abs().gt(1e-9).any():
                slack = 10 if name == "dsinks" else 1  # a sum of either sign over all rows, far smaller than its terms
                too_large = x * (1 + slack * NOTICEABLE[case.dtype])
                rejected.setdefault(name, []).append(compare_values(name, too_large, expected[name]) is not None)
    assert rejected and all(sum(x) >= math.floor(0.9 * len(x)) for x in rejected.values()), rejected


def test_a_row_that_sees_no_key_has_a_zero_output_and_no_gradient():
    q, k, v = (torch.randn(1, n, 2, 4, requires_grad=True) for n in (5, 3, 3))
    out, lse = plain.attention(q, k, v, causal=True)
    out.sum().backward()
    assert not out[:, :2].any() and lse[..., :2].isneginf().all() and not q.grad[:, :2].any()
    assert all(x.grad.isfinite().all() and x.grad.any() for x in (q, k, v))


def test_a_coefficient_for_each_row():
    case, conventions = next(x for x in examples(calls("indexer_loss"), seed=0) if x[0].q_len > 4)
    arguments = cast(arguments_of(case.replace(loss_mask=None), conventions), torch.float64)
    arguments["coeff"] = torch.rand(case.batch, case.q_len, dtype=torch.float64)
    assert_equal("loss", by_definition(case.op, arguments)["loss"], refs.indexer_loss(**arguments)["loss"])


def test_dropout_needs_its_pattern():
    with pytest.raises(ValueError, match="needs kept"):
        plain.attention(*torch.zeros(3, 1, 2, 1, 4), dropout=0.5)

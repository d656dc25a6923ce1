"""An op that a user defines in their own file gets all that a built-in one has."""

import json
import random
from pathlib import Path

import pytest
import torch

from kernvet.verify import Input, UsageError, check, define_op, kernel
from kernvet.verify.spec.registry import OPS

EXAMPLE = Path(__file__).parents[2] / "examples" / "own_op.py"

# The replicated input comes first, so that nothing can take the first input for a rank's share of the tokens.
SOURCE = """
from kernvet.verify import define_op

@define_op(
    inputs={"weight": "hidden", "x": "tokens hidden"},
    outputs={"y": "tokens hidden"},
    options={"shift": [0.0, 1.0]},
    split="tokens",
)
def scaled(weight, x, *, shift):
    return x * (weight + shift)

def fused(weight, x, shift=0.0):
    return scaled(weight.float(), x.float(), shift=shift).to(x.dtype)

SIZES = {"tokens": range(1, 70), "hidden": range(1, 800)}
FEW = {"tokens": [4, 8], "hidden": [1, 24]}
declare = kernel("scaled", dtypes=["bfloat16"], devices=["cpu"], sizes=SIZES)
on_ranks = kernel("scaled", dtypes=["bfloat16"], devices=["cpu"], sizes=FEW, contiguous=True, partition="zigzag")

@declare
def eager(weight, x, *, shift):
    return x * weight + x * shift

@declare
def drops_the_tail(weight, x):
    y = fused(weight, x)
    return y * (torch.arange(len(weight)) < 32)

@declare
def reads_whole_tiles(weight, x):
    return fused(weight, x) * (torch.arange(len(x)) < len(x) // 16 * 16)[:, None]

@declare
def ignores_strides(weight, x):
    return fused(weight, x + (x.as_strided(x.shape, (x.shape[1], 1)) - x).detach() if x.stride(0) > x.shape[1] else x)

@declare
def adds_to_a_new_buffer(weight, x):
    return torch.empty_like(x) + fused(weight, x)

@declare
def ignores_shift(weight, x, *, shift):
    return fused(weight, x)

@declare
def dweight_misses_a_token(weight, x):
    weights = weight.float().expand_as(x)
    return fused(weights.where(torch.arange(len(x))[:, None] != 8, weights.detach()), x)

@on_ranks
def split(weight, x, *, shift, group):
    return fused(weight, x, shift)

@on_ranks
def wrong_on_rank_1(weight, x, *, group):
    return fused(weight, x) * (2 if dist.get_rank(group) == 1 else 1)
"""


@pytest.fixture
def mine(kernel_file):
    return kernel_file(SOURCE)


def only_failure(target, **keywords):
    (failure,) = check(target, cases=1, exitfirst=True, raises=False, **keywords).failures
    return failure


def test_the_example_passes_in_three_dtypes():
    report = check(f"{EXAMPLE}:fused", cases=0, device="cpu", strict=True, json="report.json")
    assert report.verdict == "pass" and "my_norm" in Path("report.json").read_text()


def test_a_correct_kernel_passes_on_ranks(mine):
    assert check(f"{mine}:split", cases=1, ranks=[2, 4], strict=True).verdict == "pass"


def test_an_eager_kernel_is_imprecise(mine):
    report = check(f"{mine}:eager", cases=0, isolate=False)
    assert (report.verdict, report.rounds) == ("imprecise", ["intermediates"])


@pytest.mark.parametrize(
    ("name", "failed", "smallest", "cause"),
    [
        ("drops_the_tail", "values", {"tokens": 1, "hidden": 33}, "right up to hidden=32"),
        ("reads_whole_tiles", "values", {"tokens": 1, "hidden": 1}, "tokens is a multiple of 16"),
        ("ignores_strides", "strides", {"tokens": 2, "hidden": 1}, "only on strided inputs"),
        ("adds_to_a_new_buffer", "poison", {"tokens": 1, "hidden": 1}, "memory"),
        ("ignores_shift", "values", {"tokens": 1, "hidden": 1, "shift": 1.0}, "shift is ignored"),
        ("dweight_misses_a_token", "values", {"tokens": 9, "hidden": 1}, "dweight leaves out some tokens: token 8"),
    ],
)
def test_a_wrong_kernel_fails_in_the_right_check_and_is_shrunk_and_diagnosed(mine, name, failed, smallest, cause):
    failure = only_failure(f"{mine}:{name}", isolate=False)
    assert failure.check == failed and cause in failure.cause
    assert {name: getattr(failure.case, name) for name in smallest} == smallest


def test_a_fault_on_one_rank_is_placed_there(mine):
    failure = only_failure(f"{mine}:wrong_on_rank_1", ranks=2)
    assert (failure.check, failure.case.tokens, failure.case.hidden) == ("values", 4, 1)
    assert "rank 1" in failure.symptom


def test_a_saved_failure_replays_in_a_process_that_has_not_seen_the_op(mine, cli):
    failure = only_failure(f"{mine}:drops_the_tail", isolate=False)
    replayed = cli("replay", failure.replay, "--json", "again.json", "--html", "again.html", "--junit", "again.xml")
    assert replayed.returncode == 1, replayed.stderr
    (again,) = json.loads(Path("again.json").read_text())["kernels"][0]["failures"]
    assert again["case"] == failure.case.to_json()
    assert all("drops_the_tail" in Path(name).read_text() for name in ("again.html", "again.xml"))


def test_an_op_travels_by_value_with_its_kernel_and_may_have_scalars():
    @define_op(inputs={"x": "n", "gain": ""}, outputs={"total": "", "y": "n"})
    def gained(x, gain):
        """A sum, and its terms."""
        return {"y": x * gain, "total": (x * gain).sum()}

    @kernel("gained", dtypes=["float32"], devices=["cpu"])
    def factored(x, gain):
        return x.sum() * gain, x * gain

    assert check(factored, cases=0, strict=True).verdict == "pass"
    assert OPS["gained"].summary == "A sum, and its terms." and gained(torch.ones(3), 2)["total"] == 6
    with pytest.raises(UsageError, match="no context-parallel form"):
        kernel("gained", partition="zigzag")(lambda x, gain, group: None)


def test_an_op_may_share_its_name_with_a_built_in_one():
    @define_op(inputs={"x": "tokens 2*hidden"}, outputs={"y": "tokens hidden"})
    def swiglu(x):
        gate, up = x.chunk(2, -1)
        return torch.nn.functional.silu(gate) * up

    report = check(kernel(swiglu)(lambda x: swiglu(x.float()).to(x.dtype)), cases=0, isolate=False, strict=True)
    assert (report.op, report.verdict) == ("own_swiglu", "pass") and "clamp" in OPS["swiglu"].options


STRUCTURED = """
from kernvet.verify import Input, define_op

@define_op(
    inputs={
        "ids": Input("tokens", index_of="vocab"),
        "table": "vocab 2*pairs",
        "positions": Input("tokens", positions_of="tokens"),
        "offsets": Input("documents+1", offsets_of="tokens"),
        "rate": Input("pairs", dtype=torch.float32, grad=False, values=lambda c, g: torch.rand(c.pairs, generator=g)),
    },
    outputs={"y": "tokens 2*pairs"},
    sizes={"vocab": range(2, 40), "pairs": range(1, 9), "tokens": range(1, 200), "documents": range(1, 7)},
    where=lambda c: c.vocab % 2 == 0,
    split="tokens",
)
def embed(ids, table, positions, offsets, rate):
    return table[ids] * (positions[:, None] * rate).cos().repeat(1, 2)

def fused(ids, table, positions, rate):
    if len(table) % 2 or rate.dtype != torch.float32:
        raise ValueError("outside the op")
    return embed(ids, table.float(), positions, None, rate).to(table.dtype)

@kernel(embed, dtypes=["bfloat16"], devices=["cpu"], partition="zigzag", contiguous=True)
def right(ids, table, positions, offsets, rate, *, group):
    return fused(ids, table, positions, rate)

@kernel(embed, dtypes=["bfloat16"], devices=["cpu"])
def positions_run_on(ids, table, positions, offsets, rate):
    return fused(ids, table, torch.arange(len(ids)), rate)

@kernel(embed, dtypes=["bfloat16"], devices=["cpu"])
def misses_the_last_entry(ids, table, positions, offsets, rate):
    return fused(ids.clamp(max=len(table) - 2), table, positions, rate)
"""


def test_indices_documents_and_positions_are_drawn_split_and_shrunk(kernel_file):
    mine = kernel_file(STRUCTURED)
    assert check(f"{mine}:right", cases=2, ranks=2, strict=True).verdict == "pass"
    case = only_failure(f"{mine}:positions_run_on", isolate=False).case
    assert (case.documents, case.vocab, case.pairs) == ({"tokens": (1, 1)}, 2, 1)
    assert only_failure(f"{mine}:misses_the_last_entry", isolate=False).case.vocab == 2


def test_a_result_in_float32_is_held_to_float32():
    @define_op(inputs={"x": "tokens hidden"}, outputs={"total": "tokens"})
    def row_sum(x):
        return x.sum(-1)

    def verdict(function):
        declared = kernel(row_sum, dtypes=["bfloat16"], devices=["cpu"], backward=False)(function)
        return check(declared, cases=0, isolate=False, raises=False).verdict

    assert verdict(lambda x: x.float().sum(-1)) == verdict(lambda x: x.sum(-1)) == "pass"
    assert verdict(lambda x: x.sum(-1).float()) == "imprecise"


def product(x, gate):
    return x * gate


def transposed(x, gate):
    return (x * gate).T


def two_results(x, gate):
    return x, gate


def raises(x, gate):
    return x @ gate


def logarithm(x, gate):
    return x.log() * gate


def sorts(x, gate):
    return x.sort().values * gate


def random_gate(x, gate):
    return x * gate * random.random()


@pytest.mark.parametrize(
    ("function", "changes", "message"),
    [
        (product, {"outputs": {"y": "tokens hiden"}}, r"outputs\['y'\].*Did you mean 'hidden'"),
        (product, {"inputs": {"x": "tokens exit()"}}, r"inputs\['x'\].*'exit\(\)' is no axis"),
        (product, {"inputs": {"x": "tokens 2**hidden"}}, "is no axis"),
        (product, {"inputs": {"x": Input("tokens", index_of="vocab")}}, "index_of='vocab': unknown axis"),
        (product, {"inputs": {"x": Input("tokens", dtype=torch.int32)}}, "so say what it holds"),
        (product, {"inputs": {"x": Input("documents", offsets_of="documents")}}, r'"documents\+1"'),
        (
            product,
            {"inputs": {"x": "tokens hidden", "gate": Input("hidden", values=lambda c, g: 1)}},
            "must be a tensor",
        ),
        (product, {"sizes": {"hiden": [8]}}, "Did you mean 'hidden'"),
        (product, {"where": lambda c: c.hidden < 0}, "no case of product was found"),
        (random_gate, {}, "gives other results each time"),
        (product, {"inputs": {"gate": "tokens hidden", "x": "tokens hidden"}}, r"make them \(gate, x\)"),
        (product, {"options": {"eps": [0.1]}}, r"make them \(x, gate, \*, eps\)"),
        (product, {"options": {"eps": 0.1}}, r"options\['eps'\]=0.1 must be a list"),
        (product, {"options": {"seed": [1]}}, "options uses the name 'seed', which is taken"),
        (product, {"split": "token"}, "axis for split 'token'. Did you mean 'tokens'"),
        (transposed, {}, r"outputs\['y'\].*means the shape \[37, 40\], but transposed returns \[40, 37\]"),
        (two_results, {}, "one floating-point tensor for each of outputs: y"),
        (raises, {}, r"raises raised RuntimeError.*x=\[37, 40\]"),
        (logarithm, {}, "gives NaN or infinity in y"),
        (sorts, {}, "sorts cannot be a reference: sort picks positions"),
    ],
)
def test_a_bad_definition_is_refused_with_its_remedy(function, changes, message):
    keywords = {"inputs": {"x": "tokens hidden", "gate": "tokens hidden"}, "outputs": {"y": "tokens hidden"}}
    with pytest.raises(UsageError, match=message):
        define_op(**keywords | changes)(function)


def test_a_function_that_is_wrong_at_one_size_is_blamed_and_not_the_kernel():
    @define_op(inputs={"x": "tokens hidden"}, outputs={"y": "tokens"})
    def squeezed(x):
        return x.sum(-1, keepdim=True).squeeze()

    declared = kernel("squeezed", devices=["cpu"], sizes={"tokens": [1]})(lambda x: x.sum(-1))
    with pytest.raises(UsageError, match=r"means the shape \[1\], but squeezed returns \[\]"):
        check(declared, cases=1, isolate=False, raises=False)

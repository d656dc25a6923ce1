"""A module on several ranks against itself on one."""

from pathlib import Path

import pytest
import torch

from kernvet.fixtures.sampling import examples
from kernvet.verify import Input, UsageError, check, layer
from kernvet.verify.engine.coverage import Coverage

EXAMPLE = Path(__file__).parents[2] / "examples" / "layer.py"

SOURCE = """
from torch import nn
from kernvet.verify import Input, layer

class Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, summed_backward):
        ctx.group = group if summed_backward else None
        dist.all_reduce(x := x.clone(), group=group)
        return x

    @staticmethod
    def backward(ctx, grad):
        if ctx.group:
            dist.all_reduce(grad := grad.contiguous().clone(), group=ctx.group)
        return grad, None, None

class Pool(nn.Module):
    def __init__(self, group, fault):
        super().__init__()
        self.group, self.fault = group, fault

    def forward(self, x, positions):
        positions = torch.arange(len(x)) if self.fault == "positions" and self.group else positions
        total = (x * positions[:, None].cos().to(x.dtype)).sum(0)
        return x + (Sum.apply(total, self.group, self.fault != "backward") if self.group else total)

class Model(nn.Module):
    def __init__(self, group, fault="", loss=False):
        super().__init__()
        self.first, self.pool, self.last, self.loss = nn.Linear(8, 8), Pool(group, fault), nn.Linear(8, 8), loss
        if group and fault == "synced":
            self.last.weight.register_hook(lambda grad: Sum.apply(grad, group, False))

    def forward(self, x, positions):
        y = self.last(self.pool(self.first(x), positions))
        return y.square().mean() if self.loss else y

class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, group, sums):
        ctx.group, ctx.sums, parts = group, sums, [torch.empty_like(x) for _ in range(group.size())]
        dist.all_gather(parts, x.contiguous(), group)
        return torch.cat(parts)

    @staticmethod
    def backward(ctx, grad):
        if ctx.sums:
            dist.all_reduce(grad := grad.contiguous().clone(), group=ctx.group)
        return grad.chunk(ctx.group.size())[ctx.group.rank()], None, None

class RunningSum(nn.Module):
    def __init__(self, group, sums):
        super().__init__()
        self.group, self.sums = group, sums

    def forward(self, x, offsets):
        x = Gather.apply(x, self.group, self.sums) if self.group else x
        y = torch.cat([document.cumsum(0) for document in x.split(offsets.diff().tolist())])
        return y.chunk(self.group.size())[self.group.rank()] if self.group else y

class Packed(nn.Module):
    def __init__(self, group, sums):
        super().__init__()
        self.mixer = RunningSum(group, sums)

    def forward(self, x, offsets):
        return self.mixer(x=x, offsets=offsets)

packed = layer(
    inputs={"x": "tokens 1 2", "offsets": Input("documents+1", offsets_of="tokens")}, outputs={"y": "tokens 1 2"},
    split="tokens", partition="contiguous", sizes={"documents": [1, 3], "tokens": [2, 4, 18]},
    dtypes=["float32"], devices=["cpu"]
)

@packed
def gather_keeps_its_slice(group):
    return Packed(group, False)

@packed
def gather_sums(group):
    return Packed(group, True)

def declared(outputs={"y": "tokens 8"}, **keywords):
    inputs = {"x": "tokens 8", "positions": Input("tokens", positions_of="tokens")}
    return layer(
        inputs=inputs, outputs=outputs, split="tokens", partition="zigzag", sizes={"tokens": [4, 8]},
        dtypes=["float32"], devices=["cpu"], **keywords
    )

@declared()
def local_positions(group):
    return Model(group, "positions")

@declared()
def backward_keeps_its_slice(group):
    return Model(group, "backward")

@declared()
def summed_twice(group):
    return Model(group, "synced")

@declared(combine={"dlast.weight": "synced"})
def synced(group):
    return Model(group, "synced")

@declared({"loss": ""})
def local_count(group):
    return Model(group, loss=True)

@declared({"loss": ""}, combine="mean")
def averaged(group):
    return Model(group, loss=True)
"""


@pytest.mark.parametrize(
    ("name", "output", "cause"),
    [
        ("local_positions", "y", "the output of pool is the first to depart"),
        ("backward_keeps_its_slice", "dx", "the backward of pool is the first to depart"),
        ("summed_twice", "dlast.weight", "exactly 2x too large: the number of ranks"),
        ("local_count", "loss", "exactly 2x too large: the number of ranks"),
    ],
)
def test_a_fault_round_the_exchange_is_found_and_placed(kernel_file, name, output, cause):
    (failure,) = check(f"{kernel_file(SOURCE)}:{name}", cases=0, ranks=2, exitfirst=True, raises=False).failures
    assert failure.output == output and cause in failure.cause


def test_packed_documents_that_every_rank_gathers(kernel_file):
    path = kernel_file(SOURCE)
    (failure,) = check(f"{path}:gather_keeps_its_slice", cases=0, ranks=2, exitfirst=True, raises=False).failures
    assert failure.output == "dx" and "the backward of mixer is the first" in failure.cause
    assert "tokens_per_document=[2]" in str(failure.case) and "index" not in failure.symptom
    assert check(f"{path}:gather_sums", cases=0, ranks=2, strict=True).verdict == "pass"


def test_covering_cases_vary_the_number_of_documents_under_any_name():
    inputs = {"x": "tokens 2", "offsets": Input("documents+1", offsets_of="tokens")}

    @layer(inputs=inputs, outputs={"y": "tokens 2"}, dtypes=["float32"])
    def doubled():
        return type("Doubled", (torch.nn.Module,), {"forward": lambda self, x, offsets: 2 * x})()

    declaration = doubled.__kernvet__
    space, family = declaration.space(), declaration.op.family
    cases = Coverage(declaration, space, 0).cases(examples(family.strategy(space), 0))
    assert {case.sizes["documents"] > 1 for case in cases if case} == {False, True}


@pytest.mark.parametrize("name", ["synced", "averaged"])
def test_it_passes_once_the_way_to_combine_is_declared(kernel_file, name):
    assert check(f"{kernel_file(SOURCE)}:{name}", cases=0, ranks=2, strict=True).verdict == "pass"


@pytest.mark.parametrize("ranks", [2, pytest.param([3, 4], marks=pytest.mark.slow)], ids=str)
def test_the_examples_transformer_block_passes(ranks):
    report = check(f"{EXAMPLE}:block", cases=0 if ranks == 2 else 20, ranks=ranks, device="cpu", strict=True)
    assert report.verdict == "pass"


@pytest.mark.parametrize(
    ("build", "changes", "message"),
    [
        (lambda group: torch.nn.Linear(8, 8), {"partition": None}, "split and partition go together"),
        (lambda: torch.nn.Linear(8, 8), {}, "must take a parameter group"),
        (lambda group: group.size(), {}, "With group=None it must build the layer for one rank"),
        (lambda group: torch.relu, {}, "must return an nn.Module"),
        (lambda group: torch.nn.Linear(8, 4), {}, r"means the shape \[37, 8\]"),
        (lambda group: torch.nn.Dropout(), {}, "random numbers"),
        (lambda group: torch.nn.Linear(8, 8), {"combine": {"dx": "mean"}}, "Known: dweight, dbias"),
        (lambda group: torch.nn.Linear(8, 8), {"combine": "average"}, "sum, mean, synced"),
    ],
)
def test_a_bad_layer_is_refused_with_its_remedy(build, changes, message):
    keywords = {"inputs": {"x": "tokens 8"}, "outputs": {"y": "tokens 8"}, "split": "tokens", "partition": "zigzag"}
    with pytest.raises(UsageError, match=message):
        layer(**keywords | changes)(build)

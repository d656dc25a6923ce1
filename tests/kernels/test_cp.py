"""Each context-parallel kernel on real ranks, on a few cases. `test_built_in.py` has their full, slow runs."""

import dataclasses
import re
from pathlib import Path

import pytest
import torch

from kernvet.kernels import cp, declared
from kernvet.kernels.cp.fused import Fused
from kernvet.refs.partitions import hybrid_zigzag
from kernvet.verify import KernelFault, check, kernel
from kernvet.verify.checks.runner import Runner
from kernvet.verify.engine.run import verify_case
from kernvet.verify.ranks.executor import Executor
from kernvet.verify.report.model import KernelReport, Observer
from kernvet.verify.report.wording import full_text
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
NAMES = [name for name in declared.__all__ if getattr(declared, name).__module__.endswith((".cp", ".cp_sparse"))]
# MHA, GQA with KV heads that do not divide by the ranks, and MLA: dtype, heads for each rank, KV heads, D, Dv.
SHAPES = [("float32", 1, None, 16, 16), ("bfloat16", 2, 2, 32, 32), ("float16", 1, 1, 192, 128)]
MASKS = [("blocks", "11qk"), ("empty_rows", "bhqk"), None]
EXTRAS = {"sinks": True, "loss_mask": "scattered"}


def cases(declaration, ranks):
    op, space = declaration.op, declaration.space([ranks])
    for turn, (dtype, heads, kv_heads, head_dim, value_dim) in enumerate(SHAPES):
        causal = space.offers("causal") and (turn > 0 or space.choices("causal") == [True])
        lengths = (2 * ranks + causal, 0, 4 * ranks - 3 * causal)
        sizes = {"q_len": sum(lengths), "kv_len": sum(lengths), "ranks": ranks, "batch": 2, "heads": heads * ranks}
        sizes |= {"kv_heads": kv_heads or ranks, "head_dim": head_dim, "value_dim": value_dim, "topk": 5}
        options = {"causal": causal, "mask": MASKS[turn], **(EXTRAS if turn == 1 else {})}
        packed = {"q_len": lengths} if op.name == "varlen_attention" else {}
        sizes = {name: n for name, n in sizes.items() if name in op.sizes} | ({"batch": 3} if packed else {})
        options = {name: x for name, x in options.items() if space.offers(name)}
        case = op.family.make(dtype, sizes, options, packed).replace(subgroup=ranks == 2, seed=ranks + turn)
        assert op.family.admits(space, case), case
        yield case


def passes(function, rank_counts, device="cpu"):
    target = Target.of(function)
    report = KernelReport(target.name, target.declaration.op.name, 0, True, device)
    with Executor(target, device, Settings(strict=True)) as executor:
        for ranks in rank_counts:
            for case in cases(target.declaration, ranks):
                verify_case(
                    Runner(executor), report, Observer(), case, ["values", "inputs_intact", "determinism"], shrink=False
                )
    assert (report.verdict, report.cases) == ("pass", len(SHAPES) * len(rank_counts)), full_text(report)


def repeating_every_result(function):
    def same(*tensors, **options):
        return function(*tensors, **options)

    op = function.__kernvet__.op
    same.__kernvet__ = dataclasses.replace(function.__kernvet__, deterministic=[*op.outputs, *op.gradients])
    return same


@pytest.mark.long
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", NAMES)
def test_an_algorithm_is_right_on_2_3_4_and_8_ranks(name, device):
    function = getattr(declared, name)
    passes(repeating_every_result(function) if device == "cpu" else function, (2, 3, 4, 8), device)


@pytest.mark.parametrize("name", ["torch_context_parallel", "torch_context_parallel_unbalanced"])
def test_torchs_context_parallel_runs_on_the_cpu(name):
    assert check(name, cases=0, ranks=2, device="cpu", strict=True).verdict == "pass"


def test_a_callers_kernel_and_cycles_are_used():
    class Doubling(Fused):
        """Takes twice the scale, and returns 16 bits as a GPU does."""

        def forward(self, q, k, v, *, scale, **options):
            out, lse = super().forward(q, k, v, scale=2 * scale, **options)
            return out.to(q.dtype), lse

        def backward(self, q, *tensors, scale, **options):
            return [x.to(q.dtype) for x in super().backward(q, *tensors, scale=2 * scale, **options)]

    @kernel("attention", partition="striped", rounds=["partials"], deterministic=True)
    def own(q, k, v, *, group, scale):
        return cp.hamilton_attention(q, k, v, group=group, scale=scale / 2, cycles=[[2, 1, 0]], local=Doubling())

    passes(own, [3])


def test_the_hybrid_takes_the_references_split_on_a_wide_mesh():
    def partition(cu_seqlens, ranks, rank):
        return hybrid_zigzag(cu_seqlens, ranks, rank, ulysses=3)

    @kernel("attention", partition=partition, mesh=lambda ranks: {"ring": 2, "ulysses": 3}, deterministic=True)
    def wide(q, k, v, *, mesh, scale, causal):
        k, v = (x.float() for x in (k, v))  # or the copies of a KV head would come back in 16 bits
        out, lse = cp.hybrid_attention(q.float(), k, v, mesh=mesh, scale=scale, causal=causal)
        return out.to(q.dtype), lse

    passes(wide, [6])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("causal", "masked"), [(False, False), (True, False), (False, True)])
@pytest.mark.skipif(torch.__version__ < "2.11", reason="older flash's meta kernel has another lse")
def test_the_calls_of_cudas_kernels_fit_their_signatures(dtype, causal, masked):
    q, k, v = (torch.empty(2, *shape, dtype=dtype, device="meta") for shape in ((5, 4, 20), (9, 2, 20), (9, 2, 12)))
    mask = torch.empty(1, 4, 5, 9, dtype=torch.bool, device="meta") if masked else None
    out, lse = Fused().forward(q, k, v, scale=0.3, causal=causal, mask=mask)
    assert (out.shape, lse.shape, lse.dtype) == ((2, 5, 4, 12), (2, 4, 5), torch.float32)
    gradients = Fused().backward(q, k, v, out.to(dtype), lse, out.to(dtype), scale=0.3, causal=causal, mask=mask)
    assert [x.shape for x in gradients] == [q.shape, k.shape, v.shape]


@pytest.mark.parametrize("source", ["q", "k"])
def test_a_nan_reaches_a_row_that_sees_nothing_else_and_no_other_head(source):
    tensors = {name: torch.randn(1, 3, 2, 8) for name in "qkv"}
    tensors[source][0, 0, 1, 5] = torch.nan
    out, lse = Fused().forward(**tensors, scale=0.3, causal=True, mask=None)
    assert out[0, 0, 1].isnan().all() and lse[0, 1, 0].isnan() and out[0, :, 0].isfinite().all()


def test_the_docs_batch_splitter_passes_and_its_broken_twin_fails_as_shown():
    page = (Path(__file__).parents[2] / "docs" / "cp-algorithms.md").read_text()
    example = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1]
    exec(example, {})
    with pytest.raises(KernelFault) as failure:
        exec(example.replace("-1 - rank", "ranks + rank"), {})
    assert str(failure.value) in page

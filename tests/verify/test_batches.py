import functools

import pytest
import torch
import torch.nn.functional as F

from kernvet.fixtures.attention.family import ATTENTION, VARLEN_ATTENTION
from kernvet.kernels import declared
from kernvet.refs.partitions import hybrid_zigzag
from kernvet.verify import KernelFault, UsageError
from kernvet.verify.engine.batch_split import check_batch_split
from kernvet.verify.engine.workload import work_shares, workload


def splitter(batch, cu_seqlens, ranks, rank, multiple=2, fill=None, second=lambda ranks, rank: 2 * ranks - 1 - rank):
    share = {}
    for name, x in batch.items():
        parts = []
        for document in [x] if cu_seqlens is None else x.split(cu_seqlens.diff().tolist(), 1):
            padded = F.pad(document, (0, -document.shape[1] % (multiple * ranks)), value=(fill or {}).get(name, 0))
            chunks = padded.chunk(2 * ranks, 1)
            parts += [chunks[rank], chunks[second(ranks, rank)]]
        share[name] = torch.cat(parts, 1)
    return share


def changed(**fields):
    def split(batch, cu_seqlens, ranks, rank):
        share = splitter(batch, cu_seqlens, ranks, rank)
        return share | {name: change(share, cu_seqlens) for name, change in fields.items()}

    return split


def test_right_splitters_pass():
    def hybrid(batch, _, ranks, rank):
        return {name: x.chunk(2, 1)[rank % 2] for name, x in splitter(batch, None, ranks // 2, rank // 2).items()}

    def contiguous(batch, _, ranks, rank):
        return {name: F.pad(x, (0, -x.shape[1] % ranks)).chunk(ranks, 1)[rank] for name, x in batch.items()}

    assert check_batch_split(splitter) == 30 * (1 + 2 + 3 + 4 + 8)
    assert check_batch_split(splitter, packed=False, ranks=3)
    assert check_batch_split(functools.partial(splitter, multiple=6), pad_multiple=lambda ranks: 6 * ranks, ranks=2)
    assert check_batch_split(functools.partial(splitter, fill={"labels": -100}), pads=False, ranks=2)
    assert check_batch_split(hybrid, functools.partial(hybrid_zigzag, ulysses=2), packed=False, ranks=[2, 4])
    assert check_batch_split(contiguous, "contiguous", ranks=3)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        (
            functools.partial(splitter, second=lambda ranks, rank: ranks + rank),
            r"rank 0 of 2, given cu_seqlens=\[0, \d+\]: tokens\[0, \d\] is \d+, that of token \d of document 0;",
        ),
        (functools.partial(splitter, fill={"loss_mask": 1}), r"loss_mask\[0, \d+\] is 1.0; .* 0.0, as it is padding"),
        (changed(labels=lambda share, _: share["labels"].roll(1)), r"labels\[0, 0\]"),
        (changed(position_ids=lambda share, _: torch.arange(share["tokens"].numel())[None]), "position_ids"),
        (changed(cu_seqlens=lambda _, given: given), "the padded offsets are"),
        (changed(tokens=lambda share, _: share["tokens"][0]), r"tokens is torch.int64 \[\d+\], and should be"),
        (changed(labels=lambda *_: None), "labels is missing"),
        (lambda *_: [], "returned a list"),
        (lambda *_: 1 / 0, "rank 0 of 2.*raised ZeroDivisionError"),
    ],
)
def test_a_wrong_splitter_is_told_the_rank_field_and_token(wrong, message):
    with pytest.raises(KernelFault, match=message):
        check_batch_split(wrong, ranks=2)


@pytest.mark.parametrize(
    "keywords",
    [{"partition": "zigzg"}, {"cases": 0}, {"ranks": 0}, {"pad_multiple": lambda _: 0}, {"pad_multiple": lambda _: 3}],
)
def test_bad_usage_is_not_blamed_on_the_splitter(keywords):
    with pytest.raises(UsageError):
        check_batch_split(functools.partial(splitter, multiple=4), **{"ranks": 2, **keywords})


def test_shares_of_the_work():
    causal = ATTENTION.make("float32", {"q_len": 8, "ranks": 2}, {"causal": True})
    zigzag, contiguous = declared.ring_cp.__kernvet__, declared.ring_mask_cp.__kernvet__
    assert work_shares(zigzag, causal) == [0.5, 0.5]
    assert work_shares(contiguous, causal) == [10 / 36, 26 / 36]
    assert work_shares(contiguous, causal.replace(causal=False, mask=("causal", "11qk"))) == [10 / 36, 26 / 36]
    assert work_shares(contiguous, causal.replace(window=(1, 0))) == [7 / 15, 8 / 15]
    assert work_shares(zigzag, causal.replace(q_len=5, kv_len=5)) == [3 / 15, 12 / 15]  # rank 0's last chunk is padding
    assert work_shares(declared.tiled_attention.__kernvet__, causal.replace(ranks=1)) is None
    assert (
        "28% 72%. The busiest has 1.44x"
        in workload(contiguous, [causal.replace(causal=False, ranks=4), causal]).summary
    )
    assert (
        "64 causal tokens" in workload(zigzag, [causal.replace(ranks=8), causal.replace(q_len=64, kv_len=64)]).summary
    )


def test_shares_of_packed_and_sparse_work():
    packed = VARLEN_ATTENTION.make("float32", {"ranks": 2}, {"causal": True}, {"q_len": (2, 0, 6)})
    assert work_shares(declared.allgather_contiguous_cp.__kernvet__, packed) == [6 / 24, 18 / 24]
    sparse = declared.sparse_mla_cp.__kernvet__
    case = sparse.op.family.make("float32", {"q_len": 8, "kv_len": 8, "topk": 4, "ranks": 2}, {})
    listed = (sparse.op.family.build(case, sparse.space())["indices"] >= 0).sum((0, 2)).double()
    assert work_shares(sparse, case)[1] == listed[2:6].sum() / listed.sum()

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


def own_padding(batch, cu_seqlens, ranks, rank, tp=1, tail=1, fill=None):
    """Leaves one rank's documents alone, and ends each share with a document of padding, up to a multiple of `tail`."""
    share, lengths = batch, cu_seqlens.diff()
    if ranks > 1:
        share, lengths = splitter(batch, cu_seqlens, ranks, rank, 2 * tp, fill), lengths + -lengths % (2 * tp * ranks)
    spare = -share["tokens"].shape[1] % tail
    offsets = torch.tensor([0, *lengths, *[spare * ranks][:spare]]).cumsum(0)
    return {name: F.pad(x, (0, spare), value=(fill or {}).get(name, 0)) for name, x in share.items()} | {
        "cu_seqlens": offsets
    }


def shifting(batch, *where):
    return own_padding(batch | {"labels": batch["tokens"].roll(-1)}, *where)


def whole_pack(batch, cu_seqlens, ranks, rank):
    spare = -int(cu_seqlens[-1]) % (16 * ranks)
    share = {name: F.pad(x, (0, spare)).chunk(ranks, 1)[rank] for name, x in batch.items()}
    return share | {"cu_seqlens": [*cu_seqlens.tolist(), int(cu_seqlens[-1]) + spare]}


def no_short_documents(batch, cu_seqlens, ranks, rank):
    if cu_seqlens.diff().min() < 4:
        raise ValueError("too short")
    return own_padding(batch, cu_seqlens, ranks, rank)


def then(first, **fields):
    def split(batch, cu_seqlens, ranks, rank):
        share = first(batch, cu_seqlens, ranks, rank)
        return share | {name: change(share, rank) for name, change in fields.items()}

    return split


@pytest.mark.parametrize(
    ("right", "keywords"),
    [
        (own_padding, {}),
        (functools.partial(own_padding, tp=3), {"pad_multiple": lambda ranks: 6 * ranks if ranks > 1 else 1}),
        (functools.partial(splitter, fill={"tokens": 7, "labels": 7, "position_ids": 1}), {}),
        (functools.partial(splitter, fill={"labels": -100}), {"fields": ["tokens", "labels"]}),
        (functools.partial(own_padding, tail=16), {"fields": ["tokens", "loss_mask"], "shifts": True}),
        (shifting, {"shifts": True}),
        (whole_pack, {"partition": "contiguous"}),
        (no_short_documents, {"min_length": 4}),
    ],
)
def test_the_frameworks_conventions_can_be_declared(right, keywords):
    assert check_batch_split(right, ranks=[1, 2, 3], **keywords) == 30 * (1 + 2 + 3)


@pytest.mark.parametrize(
    ("wrong", "keywords", "message"),
    [
        (
            then(shifting, labels=lambda share, _: share["tokens"].roll(-1)),
            {"shifts": True},
            r"labels\[0, 0\] is 100003, token 3 of document 0; it should be 100001, token 1 of document 0",
        ),
        (then(shifting, labels=lambda share, _: share["tokens"]), {"shifts": True}, "is 100000, token 0 of"),
        (then(shifting, loss_mask=lambda share, _: share["loss_mask"].roll(1)), {"shifts": True}, "loss_mask"),
        (shifting, {"shifts": True, "fields": ["tokens", "labels"]}, "negative, .* nothing follows token 3"),
        (splitter, {"fields": ["tokens", "labels"]}, "is 0; it should be negative, .* as it is padding"),
        (functools.partial(own_padding, tail=16, fill={"loss_mask": 1}), {}, "0.0, as it is padding"),
        (then(own_padding, tokens=lambda share, _: share["tokens"].flip(1)), {}, r"tokens\[0, 0\]"),
        (then(own_padding, cu_seqlens=lambda share, _: share["cu_seqlens"] // 2), {}, "no room"),
        (then(own_padding, cu_seqlens=lambda share, _: share["cu_seqlens"][[0, -1]]), {}, "no room"),
        (then(own_padding, cu_seqlens=lambda share, _: share["cu_seqlens"] * 2), {}, r"should be torch.int64 \[1, 4"),
        (then(own_padding, cu_seqlens=lambda share, _: share["cu_seqlens"][1:]), {}, "must start at 0"),
        (then(own_padding, cu_seqlens=lambda share, _: share["cu_seqlens"][None]), {}, "not a row of integers"),
        (then(own_padding, cu_seqlens=lambda share, rank: share["cu_seqlens"] * (1 + rank)), {}, "but on rank 0"),
        (own_padding, {"pad_multiple": lambda ranks: 4 * ranks}, "not padded to 8"),
        (functools.partial(splitter, multiple=6), {}, "have it return its cu_seqlens"),
        (no_short_documents, {"min_length": 3}, "too short"),
    ],
)
def test_no_convention_hides_a_fault(wrong, keywords, message):
    with pytest.raises(KernelFault, match=message):
        check_batch_split(wrong, **{"ranks": 2, **keywords})


def test_a_splitter_that_cuts_documents_to_fit_loses_tokens():
    def cutting(batch, cu_seqlens, ranks, rank):
        kept = cu_seqlens.diff() // (2 * ranks) * (2 * ranks)
        keep = batch["position_ids"][0] < kept.repeat_interleave(cu_seqlens.diff())
        return own_padding({name: x[:, keep] for name, x in batch.items()}, F.pad(kept.cumsum(0), (1, 0)), ranks, rank)

    with pytest.raises(KernelFault, match="no room for the documents"):
        check_batch_split(cutting, ranks=2, min_length=4)


@pytest.mark.parametrize(
    "keywords",
    [
        {"partition": "zigzg"},
        {"cases": 0},
        {"ranks": 0},
        {"pad_multiple": lambda _: 0},
        {"pad_multiple": lambda _: 3},
        {"fields": ["tokens", "label"]},
        {"fields": ["labels"]},
        {"min_length": 0},
    ],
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

"""How chosen keys are judged, and what the generators of the three ops reach."""

import itertools

import pytest
import torch

from kernvet.fixtures import Space
from kernvet.fixtures.sampling import examples
from kernvet.kernels.declared.indexer import declare_indexer, declare_topk, torch_indexer_loss
from kernvet.kernels.indexer import Indexer
from kernvet.kernels.topk import RadixTopK
from kernvet.refs import Estimate
from kernvet.verify import check, kernel
from kernvet.verify.engine.run import verify
from kernvet.verify.ops.catalogue import OPS
from kernvet.verify.report.model import Observer
from kernvet.verify.settings import Settings
from kernvet.verify.spec.discovery import Target

SCORES = [9.0, 3.0, 0.0, -0.0, 5.0, -1.0, 8.0]


def complaint(chosen, start=1, end=6, sigma=0.0):
    op, bounds = OPS["topk"], {"starts": torch.tensor([start]), "ends": torch.tensor([end])}
    expected = op.reference(scores=torch.tensor([SCORES]), **bounds, k=len(chosen), empty_index=-1)
    expected["scores"] = Estimate(expected["scores"].value, expected["scores"].sigma + sigma)
    found = op.judge(None, {"indices": torch.tensor([chosen])}, expected)
    return found[0].detail if found else None


@pytest.mark.parametrize("chosen", [[4, 1, 2], [2, 1, 4], [3, 4, 1], [5, -1, 1, 2, -1, 3, 4]])
def test_any_order_and_either_of_two_ties_is_right(chosen):
    assert complaint(chosen) is None


@pytest.mark.parametrize(
    ("chosen", "sentence"),
    [
        ([4, 2], "lacks key 1 (score 3, rank 2 of 5), but holds key 2 (score 0, rank 3 of 5): lower by 3"),
        ([4, 6], "holds 6, but its candidates are keys 1..5"),
        ([4, 99], "holds 99, but its candidates are keys 1..5"),
        ([4, -2], "holds -2, but its candidates are keys 1..5"),
        ([4, 4], "holds key 4 (score 5, rank 1 of 5) 2 times"),
        ([4, -1], "lacks key 1 (score 3, rank 2 of 5), though 1 of its 2 slots holds -1"),
        ([1, 2, 3, 4, 5, 0], "holds 0, but its candidates are keys 1..5, and a spare slot must hold -1"),
    ],
)
def test_a_wrong_set_is_put_into_words(chosen, sentence):
    assert complaint(chosen) == f"indices[0] {sentence}"


def test_an_empty_range_has_only_empty_slots():
    assert complaint([-1, -1], start=3, end=3) is None
    assert "it has no candidate" in complaint([3, -1], start=3, end=3)


def test_keys_may_change_places_only_within_rounding():
    assert complaint([1], sigma=0.2) is None
    assert complaint([1], sigma=0.1).endswith("lower by 2 (14 sigma)")


def drawn(op, space, count=60):
    return itertools.islice((x for x in examples(op.family.strategy(space), 0) if op.family.admits(space, x)), count)


@pytest.mark.parametrize("name", ["topk", "indexer", "indexer_loss"])
def test_no_row_is_empty_if_so_declared(name):
    op, space = OPS[name], Space(empty_rows=False, work=2**19)
    for case in drawn(op, space):
        assert op.family.malformed(case) is None
        inputs = op.family.build(case, space)
        if name != "indexer_loss":
            width = dict.fromkeys(op.size_keywords, case.topk)
            inputs["indices"] = op.reference(**case.options | inputs, **width, empty_index=-1)["indices"].value
        assert (inputs["indices"] >= 0).any(-1).all(), case


def test_the_loss_gets_distinct_causal_keys_and_a_distribution_over_them():
    op, space = OPS["indexer_loss"], Space(work=2**19)
    for case in drawn(op, space):
        inputs = op.family.build(case, space)
        keys, target = inputs["indices"].sort().values, inputs["target"]
        assert ((keys.diff() > 0) | (keys[..., 1:] < 0)).all(), case
        assert (keys <= torch.arange(case.q_len)[:, None] + max(0, case.kv_len - case.q_len)).all(), case
        torch.testing.assert_close(target.sum(-1), (keys[..., -1] >= 0).float())
        assert not target[inputs["indices"] < 0].any()


def test_a_loss_without_eps_is_told_what_to_declare():
    def by_log_softmax(q, k, w, indices, target):
        scores = (torch.einsum("bshd,btd->bsht", q, k).relu() * w[..., None]).sum(2) * q.shape[-1] ** -0.5
        log_p = scores.gather(-1, indices.long().clamp(min=0)).masked_fill(indices < 0, -1e30).log_softmax(-1)
        return torch.nn.functional.kl_div(log_p, target, reduction="none").sum(-1).mean()

    small = {"dtypes": ["float32"], "sizes": {"head_dim": [16], "heads": [3], "topk": [9]}}
    with pytest.raises(AssertionError, match=r'options=\{"eps": \[0\]\}'):
        check(kernel("indexer_loss", **small)(by_log_softmax), cases=1, exitfirst=True, isolate=False)
    declared = kernel("indexer_loss", options={"eps": [0]}, **small)(by_log_softmax)
    assert check(declared, cases=1, strict=True, isolate=False).verdict == "pass"


def test_a_rank_returns_its_queries_scores_for_all_padded_keys():
    sizes = {"heads": [2], "head_dim": [8], "topk": [1], "q_len": range(1, 12), "kv_len": range(1, 13)}

    @kernel("indexer", partition="contiguous", dtypes=["float32"], sizes=sizes, options={"causal": [True]})
    def gathering(q, k, w, *, scale, group):
        parts = [torch.empty(k.shape) for _ in range(group.size())]
        torch.distributed.all_gather(parts, k.contiguous(), group=group)
        scores = (torch.einsum("bshd,btd->bsht", q * scale, torch.cat(parts, 1)).relu() * w[..., None]).sum(2)
        seen = torch.ones(scores.shape[1:], dtype=torch.bool).tril(group.rank() * q.shape[1])
        return scores.masked_fill(~seen, -torch.inf).argmax(-1, keepdim=True), scores

    assert check(gathering, cases=1, ranks=2, device="cpu").verdict == "pass"


def test_scores_are_judged_even_when_the_right_keys_win():
    @kernel("indexer", dtypes=["float32"], where=lambda c: c.topk <= c.kv_len)
    def unscaled(q, k, w, *, topk):
        scores = (torch.einsum("bshd,btd->bsht", q, k).relu() * w[..., None]).sum(2)
        return scores.topk(topk).indices, scores

    with pytest.raises(AssertionError, match="the products are not scaled"):
        check(unscaled, cases=0, isolate=False)


def test_a_causal_limit_that_is_off_is_named_though_the_first_case_has_a_window():
    class OneMore(Indexer):
        def keys_seen(self, p, query):
            return super().keys_seen(p, query) + 1

    (failure,) = check(declare_indexer(OneMore()), device="cpu", exitfirst=True, raises=False).failures
    assert failure.first_case.window and failure.cause.startswith("the causal limit is off by one")


class TwoMore(Indexer):
    def keys_seen(self, p, query):
        return super().keys_seen(p, query) + 2


class LosesABucket(RadixTopK):
    def stashed(self, in_threshold_bucket):
        return in_threshold_bucket & (in_threshold_bucket.cumsum(-1) > 1)


@pytest.mark.parametrize("wrong", [declare_indexer(TwoMore()), declare_topk(LosesABucket())], ids=["range", "bucket"])
def test_other_faults_are_not_blamed_on_spare_slots_or_on_a_mask_of_zeros(wrong):
    (failure,) = check(wrong, device="cpu", exitfirst=True, raises=False).failures
    assert "spare slots" not in failure.cause and "positive" not in failure.cause


def test_gradients_that_underflow_for_all_keys_near_the_query_are_no_fault():
    sizes = {"batch": 1, "q_len": 2, "kv_len": 3193, "heads": 1, "head_dim": 4, "topk": 2047}
    case = OPS["indexer_loss"].family.make(
        "float16", sizes, {"scale": 0.5, "coeff": 0.01}, values=("empty_rows",), seed=98341370
    )
    report = verify(Target.of(torch_indexer_loss), Settings(device="cpu", isolate=False), Observer(), [case])
    assert report.verdict == "pass"

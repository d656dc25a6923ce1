"""The ops that are built on `define_op`: their definitions are sound, and mean what other statements of them do."""

import pytest
import torch
import torch.nn.functional as F

from kernvet.fixtures import Space
from kernvet.kernels import planted
from kernvet.refs import plain
from kernvet.verify import KernelFault, assert_close, check, define_op, kernel
from kernvet.verify.defined.try_out import tried_out
from kernvet.verify.errors import UsageError
from kernvet.verify.numerics.compare import compare_values
from kernvet.verify.ops.catalogue import OPS
from kernvet.verify.ops.cross_entropy import cross_entropy, token_cross_entropy
from kernvet.verify.ops.gated_delta_rule import gated_delta_rule
from kernvet.verify.ops.indexer_attention_loss import indexer_attention_loss
from kernvet.verify.ops.merge_attention import merge_attention
from kernvet.verify.ops.rms_norm import rms_norm
from kernvet.verify.ops.rope import rope

DEFINED = [name for name, op in OPS.items() if op.loose_reference]


def inputs(op, sizes, **options):
    family = OPS[op].family
    built = family.build(family.make("float32", sizes, options), Space())
    return {name: x.double() if x.is_floating_point() else x for name, x in built.items() if name != "grad_out"}


@pytest.mark.parametrize("name", DEFINED)
def test_a_definition_passes_what_a_users_must(name):
    assert tried_out(OPS[name]).name == name


def test_rms_norm_is_torchs_on_the_sum():
    given = inputs("rms_norm", {}, residual=True)
    y, total = rms_norm(**given, eps=1e-5, zero_centered=True)
    torch.testing.assert_close(total, given["x"] + given["residual"])
    torch.testing.assert_close(y, F.rms_norm(total, total.shape[1:], 1 + given["weight"], 1e-5))


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_multiplies_pairs_as_complex_numbers(interleaved):
    given = inputs("rope", {"head_dim": 16})
    y, x = rope(**given, interleaved=interleaved, fraction=0.5, offset=3), given["x"]
    first, second = (slice(0, 8, 2), slice(1, 8, 2)) if interleaved else (slice(0, 4), slice(4, 8))
    angles = (given["positions"] + 3)[:, None, None] * torch.tensor([1, 0.1, 0.01, 0.001], dtype=torch.float64)
    turned = torch.complex(x[..., first], x[..., second]) * (1j * angles).exp()
    torch.testing.assert_close(torch.complex(y[..., first], y[..., second]), turned, atol=1e-5, rtol=0)
    assert torch.equal(y[..., 8:], x[..., 8:]) and (given["positions"] == 0).sum() > 1


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignore_index", [-100, 1])
def test_cross_entropy_is_torchs_on_capped_logits(reduction, ignore_index):
    logits, labels = inputs("cross_entropy", {}, ignore_index=ignore_index).values()
    options = {"ignore_index": ignore_index, "label_smoothing": 0.1}
    if reduction == "none":
        ours = token_cross_entropy(logits, labels, softcap=3.0, **options)
    else:
        ours = cross_entropy(logits, labels, softcap=3.0, reduction=reduction, **options)
    assert 0 < (labels == ignore_index).sum() < len(labels)
    torch.testing.assert_close(ours, F.cross_entropy(3 * (logits / 3).tanh(), labels, reduction=reduction, **options))


def test_merged_halves_are_attention_over_all_keys():
    q, k, v = torch.randn(3, 1, 9, 2, 4, dtype=torch.float64)
    halves = [x[0] for keys in (slice(4), slice(4, 9)) for x in plain.attention(q, k[:, keys], v[:, keys])]
    for merged, whole in zip(merge_attention(*halves), plain.attention(q, k, v)):
        torch.testing.assert_close(merged, whole[0])


def test_the_delta_rule_is_its_recurrence():
    given = inputs("gated_delta_rule", {"batch": 1, "heads": 1}, initial_state=True)
    out, final = gated_delta_rule(**given, scale=0.2)
    state = given.pop("initial_state")[0, 0]
    for token, (q, k, v, g, beta) in enumerate(zip(*(x[0, :, 0] for x in given.values()))):
        state = state * g.exp()
        state = state + k.outer(beta * (v - k @ state))
        torch.testing.assert_close(out[0, token, 0], 0.2 * q @ state)
    torch.testing.assert_close(final[0, 0], state)


@pytest.mark.parametrize(
    ("dtype", "batch", "tokens", "changes"),
    [
        # The state outweighs the values; and a value nearly cancels what the state predicts.
        ("bfloat16", 32, 48, {"values": ("tiny",)}),
        ("float16", 96, 6, {"values": ("zero_rows",), "strides": {"beta": "expanded"}, "seed": 1856697921}),
    ],
)
def test_the_delta_rule_allows_for_the_roundings_of_a_chunked_kernel(dtype, batch, tokens, changes):
    op, sizes = OPS["gated_delta_rule"], {"batch": batch, "tokens": tokens, "heads": 1, "key_dim": 1, "value_dim": 1}
    given = op.family.build(op.family.make(dtype, sizes, {"initial_state": True}).replace(**changes), Space())
    expected, grad_out = op.reference(**given, rounds=["intermediates"]), given.pop("grad_out")
    leaves = {name: x.requires_grad_() for name, x in given.items()}
    planted.CORRECT["correct_delta_rule_narrow"](**leaves, scale=None)[0].backward(grad_out)
    assert not [name for name, x in leaves.items() if compare_values(name, x.grad, expected[f"d{name}"])]


def test_the_sparse_indexer_loss_is_indexer_loss_with_the_attentions_target():
    given = inputs("indexer_attention_loss", {"topk": 5, "kv_heads": 1}, loss_mask=True)
    q, k, w, indices, attn_q, attn_k, loss_mask = given.values()
    logits = torch.einsum("bthd,bsd->hbts", attn_q, attn_k[:, :, 0]) * 0.2
    chosen = logits.gather(-1, indices.clamp(min=0).expand(len(logits), -1, -1, -1))
    target = chosen.masked_fill(indices < 0, -torch.inf).softmax(-1).mean(0)
    torch.testing.assert_close(
        indexer_attention_loss(**given, sparse=True, scale=0.2, coeff=0.01, eps=1e-10),
        plain.indexer_loss(q, k, w, indices, target, scale=1.0, coeff=0.01, loss_mask=loss_mask),
    )


def test_an_optional_input_goes_by_keyword_and_one_that_is_ignored_is_named():
    x, residual, weight = torch.randn(8, 64), torch.randn(8, 64), torch.randn(64)
    assert_close(F.rms_norm(x + residual, [64], weight, 1e-6), "rms_norm", x, weight, residual=residual)
    with pytest.raises(KernelFault, match="residual is ignored"):
        assert_close(F.rms_norm(x, [64], weight, 1e-6), "rms_norm", x, weight, residual=residual)


def test_a_further_output_may_be_returned_without_history():
    @kernel("rms_norm", dtypes=["float32"], sizes={"tokens": [3], "hidden": [8]})
    def detached(x, weight):
        return F.rms_norm(x, weight.shape, weight, 1e-6), x.detach().clone()

    assert check(detached, cases=0, isolate=False, device="cpu").verdict == "pass"


def test_the_first_input_cannot_be_optional():
    with pytest.raises(UsageError, match="first of inputs by position"):

        @define_op(inputs={"bias": "n", "x": "n"}, outputs={"y": "n"})
        def shifted(x, *, bias):
            return x + bias


def test_a_python_loop_over_tokens_keeps_the_cases_short(monkeypatch):
    monkeypatch.setitem(OPS, "running_sum", None)  # so that it is removed afterwards

    @define_op(inputs={"x": "hidden tokens"}, outputs={"y": "hidden"})
    def running_sum(x):
        total = x[:, 0]
        for token in range(1, x.shape[1]):
            total = 0.5 * total + x[:, token]
        return total

    cases = OPS["running_sum"].family.directed(Space(work=2**24), "cpu")
    assert 257 <= max(case.tokens for case in cases) <= 1100 < max(case.hidden for case in cases)

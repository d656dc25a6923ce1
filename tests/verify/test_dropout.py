import random

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from kernvet import refs
from kernvet.verify import check, kernel
from kernvet.verify.ops.attention.dropout import Pattern, flaw


def pattern(kept):
    return Pattern(kept, torch.ones_like(kept), ("heads", "queries", "keys"))


def test_the_reference_matches_autograd_under_a_given_pattern():
    q, k, v, grad = torch.randn(4, 1, 9, 2, 4, dtype=torch.float64)
    kept, leaves = torch.rand(1, 2, 9, 9) > 0.3, [x.clone().requires_grad_() for x in (q, k, v)]
    weights = (torch.einsum("bqhd,bkhd->bhqk", *leaves[:2]) / 2).softmax(-1) * kept / 0.7
    out = torch.einsum("bhqk,bkhd->bqhd", weights, leaves[2])
    results = refs.attention(q, k, v, grad_out=grad, dropout=0.3, kept=kept)
    for name, x in zip(("out", "dq", "dk", "dv"), (out, *torch.autograd.grad(out, leaves, grad))):
        torch.testing.assert_close(results[name].value, x.detach())
    with pytest.raises(ValueError, match="needs kept"):
        refs.attention(q, k, v, dropout=0.3)


def test_chance_and_a_byte_threshold_pass_but_another_rate_or_a_repeating_tile_does_not():
    first, second = torch.rand(2, 4, 300, 300, generator=torch.Generator().manual_seed(0))
    assert flaw(pattern(first >= 0.1), 0.1, pattern(second >= 0.1)) is None
    assert flaw(pattern(first >= 26 / 256), 0.1, pattern(second >= 26 / 256)) is None
    assert "are dropped" in flaw(pattern(first >= 0.12), 0.1, pattern(second >= 0.12))
    tiled = first[..., torch.arange(300) % 64]
    assert "keys that are 64 apart" in flaw(pattern(tiled >= 0.1), 0.1, pattern(second >= 0.1))


def test_a_kernel_with_a_generator_of_its_own_is_refused_not_failed(small):
    @kernel(
        "attention", layout="bhsd", options={"dropout": [0.5]}, **small | {"sizes": {"q_len": [20], "kv_len": [20]}}
    )
    def own(q, k, v, *, dropout):
        torch.manual_seed(random.SystemRandom().getrandbits(32))
        return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, enable_gqa=True)

    report = check(own, cases=1, raises=False)
    assert not report.failures and "torch.manual_seed" in str(report)


@pytest.mark.gpu
def test_the_flash_back_end_with_dropout():
    sizes = {"head_dim": [64], "value_dim": [64]}

    @kernel(
        "attention",
        layout="bhsd",
        dtypes=["bfloat16"],
        sizes=sizes,
        contiguous=True,
        rounds=["partials"],
        skip={"guards": "see docs/findings.md"},
    )
    def flash(q, k, v, *, dropout=0.0):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, enable_gqa=True)

    assert check(flash, cases=30, device="cuda").verdict == "pass"

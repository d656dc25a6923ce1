import math

import pytest
import torch
from hypothesis import given

from kernvet import refs
from kernvet.fixtures import Space
from kernvet.fixtures.sparse.compressed_mla import COMPRESSED_MLA
from kernvet.fixtures.sparse.sparse_mla import SPARSE_MLA
from kernvet.refs import dense

SMALL = Space(work=2**19, unusual=True, sizes={"head_dim": [3, 8], "topk": [1, 5, 20], "cmp_topk": [4]})


def one_query(q, keys, scale, sinks, value_dim):
    """`[H,D]` against `[K,D]`: the definition."""
    sink = torch.full((len(q), 1), -math.inf, dtype=q.dtype) if sinks is None else sinks[:, None]
    s = torch.cat([q @ keys.T * scale, sink], 1)
    weights = s.softmax(1)[:, :-1] if len(keys) else s[:, :0]
    return weights @ keys[:, :value_dim], s.logsumexp(1).detach()


def assert_agree(results, rows, leaves, grad_out):
    out, lse = (torch.stack(x) for x in zip(*rows))
    gradients = torch.autograd.grad(out, list(leaves.values()), grad_out.double().view_as(out), materialize_grads=True)
    expected = {"out": out.detach(), "lse": lse, **{f"d{name}": x for name, x in zip(leaves, gradients)}}
    assert results.keys() == expected.keys()
    for name, x in expected.items():
        torch.testing.assert_close(results[name].value.view_as(x), x, rtol=1e-8, atol=1e-8, msg=name)
        assert (results[name].sigma > 0).all() and (name == "lse" or results[name].sigma.isfinite().all())


def leaves_of(inputs):
    return {name: inputs[name].double().requires_grad_() for name in ("q", "kv", "cmp_kv", "sinks") if name in inputs}


@given(SPARSE_MLA.cases(SMALL))
def test_sparse_mla_matches_autograd(case):
    inputs = SPARSE_MLA.build(case, SMALL)
    x, rows = leaves_of(inputs), []
    for b in range(case.batch):
        for i in range(case.q_len):
            listed = inputs["indices"][b, i, : inputs["topk_length"][b, i] if case.topk_length else None].tolist()
            last = i + case.kv_len - case.q_len if case.causal else case.kv_len
            keys = x["kv"][b, [j for j in listed if 0 <= j <= last]]
            rows.append(one_query(x["q"][b, i], keys, case.scale, x.get("sinks"), case.value_dim))
    results = refs.sparse_mla(**{**case.options, **inputs}, value_dim=case.value_dim)
    assert_agree(results, rows, x, inputs["grad_out"])


@given(COMPRESSED_MLA.cases(SMALL))
def test_compressed_mla_matches_autograd(case):
    inputs = COMPRESSED_MLA.build(case, SMALL)
    x, rows, lists = leaves_of(inputs), [], {name: y.tolist() for name, y in inputs.items() if y.dtype == torch.int32}

    def keys(prefix, offsets, b, token, allowed):
        if f"{prefix}indices" in lists:
            length = lists[f"{prefix}topk_length"][token] if f"{prefix}topk_length" in lists else None
            allowed = [j for j in lists[f"{prefix}indices"][token][:length] if j in allowed]
        size, table = case.page_size, lists.get(f"{prefix}block_table")
        return x[f"{prefix}kv"][[table[b][j // size] * size + j % size if size else offsets[b] + j for j in allowed]]

    for b in range(case.batch):
        q_len, kv_len = lists.get("seqused_q", case.q_lens)[b], lists.get("seqused_kv", case.kv_lens)[b]
        for i in range(case.q_lens[b]):
            p, token = i + kv_len - q_len, len(rows)
            left, right = (math.inf if n < 0 else n for n in case.window or (-1, -1))
            allowed = [j for j in range(kv_len) if p - left <= j <= (p if case.causal else p + right) and i < q_len]
            seen = [keys("", lists["cu_seqlens_kv"], b, token, allowed)]
            if case.cmp_ratio:
                ends = range(case.cmp_ratio, kv_len + 1, case.cmp_ratio)
                allowed = [j for j, end in enumerate(ends) if (end <= p + 1 or not case.cmp_causal) and i < q_len]
                seen.append(keys("cmp_", lists["cu_seqlens_cmp"], b, token, allowed))
            rows.append(one_query(x["q"][token], torch.cat(seen), case.scale, x.get("sinks"), case.head_dim))
    assert_agree(refs.compressed_mla(**{**case.options, **inputs}), rows, x, inputs["grad_out"])


def test_a_worked_example_with_a_sink_and_a_hole():
    q, kv = torch.tensor([[[[0.0, 1]]]]).double(), torch.tensor([[[4, 0], [8, math.log(2)]]], dtype=torch.float64)
    options = {"scale": 1.0, "value_dim": 1, "sinks": torch.zeros(1), "grad_out": torch.ones(1, 1, 1, 1)}
    results = refs.sparse_mla(q, kv, torch.tensor([[[0, -1, 1]]]), lse_includes_sink=False, **options)
    expected = {"out": [5], "lse": [math.log(3)], "dq": [11, 1.0397], "dkv": [0.25, -0.25, 0.5, 1.5], "dsinks": [-1.25]}
    for name, values in expected.items():
        assert results[name].value.flatten().tolist() == pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize(("indices", "raw"), [(None, [4, 5, 6]), ([1, 5, 6, -1], [5, 6])])
def test_a_worked_example_of_a_window_beside_compressed_keys(indices, raw):
    keys, offsets = torch.eye(10), lambda n: torch.tensor([0, n])
    options = {"window": (2, 0), "cmp_ratio": 4, "cmp_causal": True, "cmp_kv": keys[8:], "cu_seqlens_cmp": offsets(2)}
    listed = indices and torch.tensor([indices] * 2)
    out = refs.compressed_mla(torch.zeros(2, 1, 10), keys[:8], offsets(2), offsets(8), indices=listed, **options)["out"]
    assert out.value[0, 0].nonzero().flatten().tolist() == [*raw, 8]


def test_results_do_not_depend_on_the_block_size(monkeypatch):
    case = SPARSE_MLA.make("bfloat16", {}, {"sinks": True}, values=("duplicates",))
    arguments = {**case.options, **SPARSE_MLA.build(case, Space()), "value_dim": case.value_dim}
    whole = refs.sparse_mla(**arguments)
    monkeypatch.setitem(dense.BLOCK_ELEMENTS, "cpu", 1)
    for name, x in refs.sparse_mla(**arguments).items():
        torch.testing.assert_close((x.value, x.sigma), (whole[name].value, whole[name].sigma), rtol=0.02, atol=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"indices": torch.full((1, 2, 3), 5)}, "holds 5, but there are 5 keys"),
        ({"indices": torch.full((1, 2, 3), -2)}, "an empty slot is -1"),
        ({"indices": torch.zeros(1, 2, 3)}, "int32 or int64"),
        ({"kv": torch.zeros(1, 5, 1, 4)}, r"kv \[B,Skv,D\]"),
        ({"value_dim": 5}, "value_dim=5"),
        ({"topk_length": torch.zeros(2, dtype=torch.int32)}, "one length for each row"),
    ],
)
def test_bad_input_names_its_cause(change, message):
    good = {
        "q": torch.zeros(1, 2, 1, 4),
        "kv": torch.zeros(1, 5, 4),
        "indices": torch.zeros(1, 2, 3, dtype=torch.int32),
    }
    with pytest.raises(ValueError, match=message):
        refs.sparse_mla(**good | change)


def test_the_glm5_cases_use_every_slot():
    models = SPARSE_MLA.models(Space())
    assert [(x.q_len, x.kv_len >> 10) for x in models.values()] == [*((4096, 32 << n) for n in range(5)), (8192, 1024)]
    narrow = models["glm5-32k"].replace(heads=1, head_dim=1, value_dim=1, q_len=64)
    indices = SPARSE_MLA.build(narrow, Space())["indices"][0].sort().values
    assert indices.shape == (64, 2048) and (indices >= 0).all() and (indices.diff() > 0).all()
    assert (indices[:, -1] <= torch.arange(64) + narrow.kv_len - 64).all()

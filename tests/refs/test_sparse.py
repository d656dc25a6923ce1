import math

import pytest
import torch

from kernvet import refs
from kernvet.fixtures import Space
from kernvet.fixtures.sparse.sparse_mla import SPARSE_MLA
from kernvet.refs.chunked import blocks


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
    monkeypatch.setitem(blocks.BLOCK_ELEMENTS, "cpu", 1)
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

"""Captured tensors, and exports."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from kernvet.verify.ops.catalogue import OPS


@pytest.fixture
def step():
    """One step of causal attention, as a training run has it: heads before tokens."""
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 24, 16, requires_grad=True) for heads in (4, 2, 2))
    out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    grad_out = torch.randn(out.shape)
    out.backward(grad_out)
    tensors = {"q": q, "k": k, "v": v, "out": out, "grad_out": grad_out, "dq": q.grad, "dk": k.grad, "grad_v": v.grad}
    return {name: x.detach().contiguous() for name, x in tensors.items()}


METADATA = {"op": "attention", "causal": "true", "layout": "bhsd"}


def test_captured_results_are_judged_without_a_kernel(kernvet, step):
    save_file(step, "step.safetensors", METADATA)
    ran = kernvet("run", "step.safetensors")
    assert ran.status == 0 and "captured out, dq, dk, dv: pass" in ran.text
    step["dk"][1, 0, 20:] = 0
    save_file(step, "step.safetensors", METADATA)
    ran = kernvet("run", "step.safetensors", "--html", "r.html")
    assert ran.status == 1 and "dk is wrong" in ran.text and "batch entry 1, keys 20..23, KV head 0" in ran.text


def test_flags_stand_in_for_metadata_and_a_forgotten_option_is_diagnosed(kernvet, step):
    save_file(step, "step.safetensors")
    assert kernvet("run", "step.safetensors", "--set", "layout=bhsd causal").status == 0
    ran = kernvet("run", "step.safetensors", "--set", "layout=bhsd")
    assert ran.status == 1 and "causal even when not asked" in ran.text


def test_results_that_round_more_are_imprecise(kernvet):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 2, 64, 32).mul(3).bfloat16() for _ in "qkv")
    out = (q @ k.mT).float().mul(32**-0.5).softmax(-1).bfloat16() @ v
    save_file({"q": q, "k": k, "v": v, "out": out}, "step.safetensors", {"layout": "bhsd"})
    ran = kernvet("run", "step.safetensors", "--strict")
    assert ran.status == 1 and "out: imprecise" in ran.text
    assert kernvet("run", "step.safetensors", "--strict", "--set", "rounds=scores").status == 0


def test_inputs_alone_are_run_on_the_target(kernvet, kernel_file, step):
    file = kernel_file(
        """
        @kernel("attention", layout="bhsd")
        def trips_on_a_spike(q, k, v):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v.clamp(max=50), enable_gqa=True)
        """
    )
    inputs = {name: step[name] for name in "qkv"}
    spiked = inputs | {"v": inputs["v"].index_fill(2, torch.tensor([3]), 90.0)}
    layers = {f"layer.{n}.{name}": x.clone() for n, held in enumerate((inputs, spiked)) for name, x in held.items()}
    save_file(layers, "step.safetensors")
    assert kernvet("run", "step.safetensors", file, "--json", "r.json").status == 1
    assert [x["verdict"] for x in json.loads(Path("r.json").read_text())["kernels"]] == ["pass", "fail"]


def test_a_context_parallel_kernel_gets_shares_of_the_tensors(kernvet):
    tensors = {name: torch.randn(24, 2, 16) for name in ("q", "k", "v", "grad_out")}
    tensors |= {name: torch.tensor([0, 8, 24]) for name in ("cu_seqlens_q", "cu_seqlens_k")}
    save_file(tensors, "step.safetensors", {"causal": "1"})
    assert kernvet("run", "step.safetensors", "allgather_cp", "--json", "r.json").status == 0
    assert json.loads(Path("r.json").read_text())["kernels"][0]["ranks"] == {"2": 1}


@pytest.mark.parametrize(
    ("change", "flags", "message"),
    [
        ({"v": None}, [], "it has no tensor v"),
        ({"grad_out": None}, [], "no tensor grad_out, which dv needs"),
        ({"v": torch.ones(2, 2, 23, 16)}, [], "v is [2, 23, 2, 16], but [batch, kv_len, kv_heads, value_dim] is"),
        ({"k": torch.ones(2, 24, 32)}, [], "k has shape [2, 24, 32]"),
        ({"k": torch.randn(2, 2, 24, 16, dtype=torch.float64)}, [], "k is float64; it must be float32"),
        ({"mask": torch.zeros(24, 24)}, [], "mask is float32; it must be bool"),
        ({"v": torch.full((2, 2, 24, 16), torch.nan)}, [], "NaN or infinity in v"),
        ({}, ["--set", "scale=big"], "--set scale holds 'big'"),
        ({}, ["--set", "casual"], "Did you mean 'causal'?"),
        ({}, ["--set", "dropout=0.1"], "the kernel's own random pattern"),
    ],
)
def test_tensors_that_do_not_fit_blame_no_kernel(kernvet, step, change, flags, message):
    save_file({name: x for name, x in (step | change).items() if x is not None}, "step.safetensors", METADATA)
    ran = kernvet("run", "step.safetensors", *flags)
    assert ran.status == 2 and message in ran.text


def test_indices_outside_the_keys_are_refused(kernvet):
    tensors = {"q": torch.randn(1, 2, 2, 8), "kv": torch.randn(1, 5, 8), "indices": torch.tensor([[[0, 5], [1, 3]]])}
    save_file(tensors, "step.safetensors")
    ran = kernvet("run", "step.safetensors")
    assert ran.status == 2 and "indices holds 5, outside -1..4" in ran.text
    assert kernvet("run", "step.safetensors", "--set", "empty_index=kv_len").status == 0


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("loaded"),)


@pytest.mark.parametrize("name", ["step.pt", "step.safetensors", "step.csv"])
@pytest.mark.parametrize("save", [torch.save, lambda x, name: Path(name).write_bytes(pickle.dumps(x))])
def test_a_pickle_is_never_loaded(kernvet, name, save):
    save({"q": Marker()}, name)
    ran = kernvet("run", name)
    assert ran.status == 2 and "never loads" in ran.text and not Path("loaded").exists()


def test_a_file_that_is_cut_short_or_holds_weights(kernvet, step):
    save_file(step, "step.safetensors")
    data = Path("step.safetensors").read_bytes()
    for length in (5, 9, 100, len(data) - 1):
        Path("cut.safetensors").write_bytes(data[:length])
        ran = kernvet("run", "cut.safetensors")
        assert ran.status == 2 and "cut short" in ran.text
    save_file({"embed.weight": torch.ones(3, 3)}, "model.safetensors")
    ran = kernvet("run", "model.safetensors")
    assert ran.status == 2 and "do not tell the op" in ran.text


@pytest.mark.parametrize("op", OPS)
def test_an_export_of_any_op_runs_again(kernvet, op):
    assert kernvet("export", op, "cases.safetensors", "--cases", 3).status == 0
    ran = kernvet("run", "cases.safetensors")
    assert ran.status == 0 and ran.text.count("answers: pass") == 3 and "3 pass" in ran.text


def test_exported_sigmas_tell_right_from_wrong(kernvet, mine, attend):
    assert kernvet("export", f"{mine}:steady", "cases.safetensors", "--cases", 1).status == 0
    held = {name.removeprefix("test.0."): x for name, x in load_file("cases.safetensors").items()}
    right, wrong = (attend(held["q"], held["k"], held["v"] * factor)[0] for factor in (1, 1.01))
    right, wrong = (((x - held["expected_out"]) / held["sigma_out"]).abs().max() for x in (right, wrong))
    assert right < 7 < wrong


def test_a_saved_failure_fails_again_from_either_format(kernvet, mine):
    assert kernvet("check", f"{mine}:blind_to_strides", "-x").status == 1
    (saved,) = Path(".kernvet").glob("*.json")
    for name in ("bug.gguf", "bug.safetensors"):
        assert kernvet("export", saved, name).status == 0
        assert [kernvet("run", name, f"{mine}:{x}").status for x in ("blind_to_strides", "steady")] == [1, 0]
    data = json.loads(saved.read_text())
    data["case"]["options"]["softcap"] = 5.0
    saved.write_text(json.dumps(data))
    ran = kernvet("export", saved, "capped.gguf")
    assert ran.status == 2 and "there is no softcap" in ran.text and not Path("capped.gguf").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["sparse_mla", "a.gguf"], "export sparse_mla as .safetensors"),
        (["atention", "a.gguf"], "Did you mean 'attention'?"),
        (["swiglu", "a.npz"], "must end in .gguf or .safetensors"),
        (["swiglu", "kept.gguf"], "give --overwrite"),
    ],
)
def test_export_refuses(kernvet, arguments, message):
    Path("kept.gguf").write_text("mine")
    ran = kernvet("export", *arguments)
    assert ran.status == 2 and message in ran.text and Path("kept.gguf").read_text() == "mine"


def test_captured_sets_and_halves_tell_their_own_sizes(kernvet):
    torch.manual_seed(0)
    scores, x = torch.randn(3, 40), torch.randn(5, 24)
    top = {"scores": scores, "starts": torch.zeros(3).long(), "ends": torch.full((3,), 40)}
    top["indices"] = scores.topk(7).indices.int()
    save_file(top, "topk.safetensors")
    save_file({"x": x, "y": F.silu(x[:, :12]) * x[:, 12:]}, "swiglu.safetensors", {"op": "swiglu"})
    assert kernvet("run", "topk.safetensors").status == kernvet("run", "swiglu.safetensors").status == 0
    top["indices"][1, 2] = scores[1].argmin()
    save_file(top, "topk.safetensors")
    ran = kernvet("run", "topk.safetensors")
    assert ran.status == 1 and "indices is wrong on row 1" in ran.text


def test_a_misnamed_result_is_not_taken_for_a_pass(kernvet):
    from safetensors.torch import save_file

    save_file({name: torch.randn(1, 4, 1, 8) for name in ("q", "k", "v", "output")}, "step.safetensors")
    ran = kernvet("run", "step.safetensors")
    assert ran.status == 2 and "no result to judge" in ran.text and "output" in ran.text

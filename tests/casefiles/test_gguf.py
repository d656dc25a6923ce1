"""InfiniCore's format. Files are written and read here with the gguf package alone, and answered by plain torch."""

import math
from pathlib import Path

import gguf
import numpy
import pytest
import torch
import torch.nn.functional as F

Type = gguf.GGMLQuantizationType


def write(name, op, tensors, mask_type=None, strides=None, architecture="infiniop-test"):
    writer = gguf.GGUFWriter(name, architecture)
    writer.add_uint64("test_count", 1)
    writer.add_string("test.0.op_name", op)
    if mask_type is not None:
        writer.add_int32("test.0.mask_type", mask_type)
    for key, x in tensors.items():
        writer.add_array(f"test.0.{key}.shape", list(x.shape))
        if steps := (strides or {}).get(key):
            writer.add_array(f"test.0.{key}.strides", steps[::-1])
            x = x[tuple(slice(0, None if step else 1) for step in steps)]
        view, label = {torch.bfloat16: (torch.int16, Type.BF16), torch.bool: (torch.int8, Type.Q8_K)}.get(
            x.dtype, (x.dtype, None)
        )
        writer.add_tensor(f"test.0.{key}", x.contiguous().view(view).numpy(), raw_dtype=label)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return name


def attention(mask, dtype=torch.float32, backward=False):
    torch.manual_seed(0)
    rows, keys = mask.shape
    tensors = {"q": torch.randn(rows, 4, 8), "k": torch.randn(keys, 2, 8), "v": torch.randn(keys, 2, 8)}
    tensors = {name: x.to(dtype) for name, x in tensors.items()}
    leaves = [x.double().requires_grad_() for x in tensors.values()]
    out = F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in leaves), mask, enable_gqa=True).transpose(0, 1)
    tensors["mask"] = torch.zeros(mask.shape).masked_fill(~mask, -math.inf)
    if not backward:
        return tensors | {"out": torch.zeros_like(tensors["q"]), "ans": out.detach()}
    tensors["grad_out"] = torch.randn(out.shape).to(dtype)
    gradients = torch.autograd.grad(out, leaves, tensors["grad_out"].double())
    return tensors | {f"ans_grad_{name}": x for name, x in zip("qkv", gradients)}


ALL = torch.ones(6, 9, dtype=torch.bool)
HOLES = (torch.arange(54).view(6, 9) % 4 > 0) | torch.eye(6, 9, dtype=torch.bool)


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    ("mask_type", "mask", "dtype"),
    [(0, ALL, torch.float32), (1, HOLES, torch.bfloat16), (2, ALL.tril(), torch.float16)],
)
def test_each_mask_type_passes(kernvet, mask_type, mask, dtype, backward):
    ran = kernvet(
        "run", write("a.gguf", "flash_attention" + "_backward" * backward, attention(mask, dtype, backward), mask_type)
    )
    assert ran.status == 0 and "answers: pass" in ran.text and "1 pass" in ran.text


def test_a_boolean_mask_under_its_wrong_label(kernvet):
    ran = kernvet("run", write("a.gguf", "flash_attention", attention(HOLES) | {"mask": HOLES}, 1))
    assert ran.status == 0 and "answers: pass" in ran.text


def test_wrong_answers_are_the_files_fault(kernvet):
    tensors = attention(ALL)
    tensors["ans"][4, 1] += 0.01
    ran = kernvet("run", write("a.gguf", "flash_attention", tensors, 0))
    assert (
        ran.status == 2
        and "differ from kernvet's reference: out is wrong" in ran.text
        and "query 4, head 1" in ran.text
    )


def test_a_wrong_kernel_fails_with_its_cause(kernvet, mine):
    ran = kernvet("run", write("a.gguf", "flash_attention", attention(ALL), 0), f"{mine}:unscaled")
    assert (
        ran.status == 1
        and "the scores are not scaled" in ran.text
        and "kernvet run a.gguf mine.py:unscaled" in ran.text
    )


def test_causal_means_top_left_whatever_the_kernel_declares(kernvet, mine):
    top_left = write("top.gguf", "flash_attention", attention(ALL.tril()), 2)
    bottom_right = write("bottom.gguf", "flash_attention", attention(ALL.tril(3)), 1)
    assert kernvet("run", top_left, "tiled_attention").status == 0
    ran = kernvet("run", top_left, f"{mine}:bottom_right")
    assert ran.status == 2 and "it does not take mask" in ran.text
    assert kernvet("run", bottom_right, f"{mine}:bottom_right").status == 0


def test_the_kernel_gets_the_files_strides(kernvet, mine):
    assert kernvet("run", write("a.gguf", "flash_attention", attention(ALL), 0), f"{mine}:blind_to_strides").status == 0
    strided = write("b.gguf", "flash_attention", attention(ALL), 0, {"k": [8, 72, 1]})
    ran = kernvet("run", strided, f"{mine}:blind_to_strides")
    assert ran.status == 1 and "when k has strides [144, 8, 72, 1]" in ran.text
    assert kernvet("run", strided, f"{mine}:steady").status == 0


@pytest.mark.parametrize("steps", [None, [1, 5], [0, 1], [20, 1]])
def test_swiglu_has_its_gate_second(kernvet, steps):
    a, b = (torch.randn(1 if steps == [0, 1] else 5, 12).expand(5, 12) for _ in "ab")
    tensors = {"a": a, "b": b, "ans": a.double() * F.silu(b.double())}
    ran = kernvet("run", write("a.gguf", "swiglu", tensors, strides=dict.fromkeys("ab", steps)))
    assert ran.status == 0 and "answers: pass" in ran.text and "not tried" not in ran.text


def test_a_file_cut_anywhere_gets_an_error(kernvet):
    data = Path(write("a.gguf", "flash_attention", attention(ALL), 0)).read_bytes()
    for length in (3, 4, 10, 24, *range(40, len(data) - 32, 211)):
        Path("cut.gguf").write_bytes(data[:length])
        ran = kernvet("run", "cut.gguf")
        assert ran.status == 2 and "cut.gguf: " in ran.text and "cut short" in ran.text


def test_foreign_files(kernvet):
    ran = kernvet("run", write("model.gguf", "", {}, architecture="llama"))
    assert ran.status == 2 and "a 'llama' model, not test cases" in ran.text
    ran = kernvet("run", write("gemm.gguf", "gemm", {"a": torch.ones(2)}))
    assert ran.status == 2 and "its op is 'gemm'" in ran.text
    ran = kernvet("run", write("odd.gguf", "flash_attention", attention(ALL) | {"v": torch.ones(3, 2, 8)}, 0))
    assert ran.status == 2 and "v [1, 3, 2, 8]" in ran.text


def test_an_export_is_in_infinicores_format_with_right_answers(kernvet):
    assert kernvet("export", "attention", "a.gguf", "--cases", 6).status == 0
    reader = gguf.GGUFReader("a.gguf")
    value = {name: field.contents() for name, field in reader.fields.items()}
    held = {x.name: torch.from_numpy(numpy.array(x.data)) for x in reader.tensors}
    held = {name: x.view(torch.bfloat16) if x.dtype == torch.uint8 else x for name, x in held.items()}
    assert (value["general.architecture"], value["test_count"]) == ("infiniop-test", 12)
    for prefix in (f"test.{n}." for n in range(0, 12, 2)):
        q, k, v = (held[prefix + name].double().transpose(1, 2) for name in "qkv")
        kind = value[prefix + "mask_type"]
        mask = held[prefix + "mask"].double() if kind == 1 else None
        out = F.scaled_dot_product_attention(q, k, v, mask, is_causal=kind == 2, enable_gqa=True).transpose(1, 2)
        assert value[prefix + "op_name"] == "flash_attention" and held[prefix + "ans"].allclose(out)
        assert value[prefix + "out.shape"] == list(out.shape) and value[prefix + "out.strides"][0] == 1
    assert kernvet("run", "a.gguf").status == 0

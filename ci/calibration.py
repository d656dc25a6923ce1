"""Compares the derived noise model with the hand-derived ones, on attention and SwiGLU written as plain functions.

python ci/calibration.py
"""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from kernvet import refs
from kernvet.refs.noise.sampled import SampledReference


def attention(q: Tensor, k: Tensor, v: Tensor, *, causal: bool) -> Tensor:
    return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in (q, k, v)), is_causal=causal).transpose(1, 2)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def compare(
    by_hand: Callable[..., Any], derived: SampledReference, shapes: dict[str, list[int]], **options: Any
) -> None:
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        torch.manual_seed(0)
        arguments = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()} | options
        found, seconds = [], []
        for reference in (by_hand, derived):
            start = time.process_time()
            found.append(reference(**arguments))
            seconds.append(time.process_time() - start)
        ratios = (f"{name} {(x.sigma / found[0][name].sigma).median():.2f}" for name, x in found[1].items())
        print(f"{derived.function.__name__} {dtype}: sigma x {', '.join(ratios)}; time x {seconds[1] / seconds[0]:.0f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    heads = dict.fromkeys(("q", "k", "v", "grad_out"), [1, 256, 2, 64])  # noqa: RUF024
    compare(refs.attention, SampledReference(attention, ("q", "k", "v"), ("out",)), heads, causal=True)
    compare(refs.swiglu, SampledReference(swiglu, ("x",), ("y",)), {"x": [256, 1024], "grad_out": [256, 512]})

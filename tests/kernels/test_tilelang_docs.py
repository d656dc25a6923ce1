"""The examples of docs/kernels.md run, and train."""

import re
from pathlib import Path

import pytest
import torch

pytest.importorskip("tilelang")

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[2] / "docs/kernels.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=range(len(EXAMPLES)))
def test_an_example_gives_gradients(example):
    names = {}
    exec(example, names)
    leaves = [x for x in names.values() if isinstance(x, torch.Tensor) and x.is_leaf and x.requires_grad]
    assert leaves and all(x.grad.isfinite().all() and x.grad.any() for x in leaves)

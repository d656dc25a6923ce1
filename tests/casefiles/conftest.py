import csv
from dataclasses import dataclass
from pathlib import Path

import pytest

from kernvet.verify import UsageError
from kernvet.verify.cli.main import app


@dataclass
class Ran:
    status: int
    text: str


@pytest.fixture
def kernvet(capsys):
    """Runs a command in this process, which spares each test the import of torch."""

    def run(*arguments):
        capsys.readouterr()
        device = [] if "--device" in arguments else ["--device", "cpu"]
        try:
            status = app([*map(str, arguments), *device], standalone_mode=False)
        except UsageError as error:
            return Ran(2, capsys.readouterr().out + str(error))
        return Ran(status or 0, capsys.readouterr().out)

    return run


@pytest.fixture
def results():
    """The rows of a CSV result sheet."""
    return lambda name: list(csv.DictReader(Path(name).read_text("utf-8-sig").splitlines()))


@pytest.fixture
def mine(kernel_file):
    """A user's file of attention kernels, right and wrong."""
    return kernel_file(
        """
        FP32 = dict(dtypes=["float32"], devices=["cpu"])

        @kernel("attention", deterministic=True, **FP32)
        def steady(q, k, v):
            return attend(q, k, v)

        @kernel("attention", **FP32)
        def unsteady(q, k, v):
            order = torch.randperm(k.shape[1])
            return attend(q, k[:, order], v[:, order])

        @kernel("attention", **FP32)
        def unscaled(q, k, v):
            return attend(q * q.shape[-1] ** 0.5, k, v)

        @kernel("attention", **FP32)
        def blind_to_strides(q, k, v):
            dense = torch.empty(k.shape).stride()
            return attend(q, k if 0 in k.stride() else k.as_strided(k.shape, dense), v)

        @kernel("attention", **FP32)
        def bottom_right(q, k, v, *, causal):
            rows, keys = q.shape[1], k.shape[1]
            mask = torch.ones(rows, keys, dtype=torch.bool).tril(keys - rows if causal else keys)
            q, k, v = (x.transpose(1, 2) for x in (q, k, v))
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True).transpose(1, 2)
        """
    )

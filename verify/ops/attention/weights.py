"""A row's weights add up to 1, however its scores were rounded."""

from collections.abc import Callable

import torch
from torch import Tensor

from ....refs.noise import quantised
from ...numerics.compare import z_limit
from ...numerics.oracle import Oracle
from ...spec.slot import Tensors

_TERMS_OF_SCORES = frozenset({"scores", "scaled_q", "lse"}) | quantised.TERMS_OF_SCORES
_SLACK = 0.05  # for a difference of scores that is rounded on its way to the weight, and not to the sum
_NO_SINK = -3e4  # well below a row that a bias of -1e4 hides


def _with_ones(oracle: Oracle, channel: int) -> Tensors:
    """The inputs to change. Where keys are values too, the queries ignore that channel."""
    inputs, column = oracle.inputs, torch.tensor(channel)
    changes: Tensors = {x: inputs[x].index_fill(-1, column, 1) for x in ("v", "kv", "cmp_kv") if x in inputs}
    return changes if "v" in inputs else changes | {"q": inputs["q"].index_fill(-1, column, 0)}


def sum_of_weights(
    oracle: Oracle, terms: frozenset[str], with_ones: Callable[[Oracle, int], Tensors] = _with_ones
) -> str | None:
    """Sets the last channel of the values to 1, so that `out` holds the sum of each row's weights there."""
    if oracle.op.random_option(oracle.case):
        return None
    channel = oracle.op.extents(oracle.case)[oracle.op.slot("out").axes[-1]] - 1
    changes = with_ones(oracle, channel)
    if "sinks" in oracle.inputs:
        changes["sinks"] = torch.full_like(oracle.inputs["sinks"], _NO_SINK)
    expected = oracle.without_rounds().compute(terms - _TERMS_OF_SCORES, **changes)
    out = expected["out"].map(lambda x: x[..., channel].cpu())
    got = oracle.kernel_outputs(oracle.inputs | changes)["out"][..., channel].double()
    slack = _SLACK + z_limit(got.numel()) * out.sigma
    factor = _of_rounded_lse(oracle, expected["lse"].value.cpu()) if "lse" in terms else 1.0
    wrong = (out.value > 0.5) & ((got < 1 / factor - slack) | (got > factor + slack))
    if not wrong.any():
        return None
    worst = got[wrong][(got[wrong] - 1).abs().argmax()]
    return f"the weights of a row add up to {worst:.3g}, not to 1, which no rounding of the scores does"


def _of_rounded_lse(oracle: Oracle, lse: Tensor) -> float:
    """The largest factor from rounding lse by half a step, once on each rank and once more."""
    largest = lse.abs().nan_to_num(0, 0, 0).max().clamp(min=1)
    half_step = largest.log2().floor().exp2() * torch.finfo(oracle.case.torch_dtype).eps / 2
    return float((half_step * (oracle.case.ranks + 1)).exp())

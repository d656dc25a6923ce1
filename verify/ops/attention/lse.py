"""The tolerance that kernels have for the lse of a row that sees no key: either infinity, or the sink."""

from collections.abc import Callable
from typing import Any

from ....refs import Estimate

Reference = Callable[..., dict[str, Estimate]]
_OVERFLOWS_IN_BASE_2 = -2e38  # as where the lowest float32 hides a whole row


def with_lse_tolerance(reference: Reference, heads_last: bool) -> Reference:
    def judged(**arguments: Any) -> dict[str, Estimate]:
        results = reference(**arguments)
        lse, sinks = results["lse"], arguments["sinks"]
        empty, value, sigma = lse.value.isneginf(), lse.value, lse.sigma
        if sinks is not None:
            sink = sinks.double() if heads_last else sinks.double().view(-1, 1)
            empty = empty | (value == sink)
            value, sigma = value.where(~empty, sink), sigma.where(~empty, sigma + 1e-6 * (1 + sink.abs()))
        return results | {"lse": Estimate(value, sigma, or_infinite=empty | (value < _OVERFLOWS_IN_BASE_2))}

    return judged

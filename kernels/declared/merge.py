"""The merge of partial attention results in plain PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ...verify import kernel
from ..merge import FusedMerge, Parts


def declare(implementation: Callable[[Parts], Any], summary: str = "", **keywords: Any) -> Callable[..., Any]:
    """Declares a merging kernel."""

    def function(out_a: Tensor, lse_a: Tensor, out_b: Tensor, lse_b: Tensor) -> Any:
        return implementation(Parts(out_a, lse_a, out_b, lse_b))

    function.__doc__ = summary
    return kernel("merge_attention", **keywords)(function)


fused_merge = declare(FusedMerge(), "the merge of two attention results in plain PyTorch", deterministic=True)

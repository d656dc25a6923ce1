"""torch's `torch.distributed.tensor.experimental.context_parallel`. docs/findings.md has the known bugs.

It knows only CUDA's attention operators. On the CPU, flash's operator is given a stand-in, and all the rest
is torch's own: the context manager, DTensor's dispatch, the ring and the merge.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...verify import Unsupported, kernel
from ..stand_ins import aten
from .known import FLASH_BUGS, expanded_along_tokens


@contextlib.contextmanager
def _flash_on_the_cpu() -> Iterator[None]:
    """Registers the stand-in for flash's operator, and makes SDPA call that operator."""

    def scaled_dot_product_attention(*tensors: Tensor, is_causal: bool, scale: float, enable_gqa: bool) -> Tensor:
        return torch.ops.aten._scaled_dot_product_flash_attention(*tensors, 0.0, is_causal, scale=scale)[0]

    library = aten.new_library()
    try:
        with mock.patch.object(F, "scaled_dot_product_attention", scaled_dot_product_attention):
            yield
    finally:
        library._destroy()


@contextlib.contextmanager
def _context(balanced: bool, rotation: str, mesh: Any) -> Iterator[None]:
    """Enters torch's `context_parallel`, with these options and the flash back end."""
    from torch.distributed.tensor.experimental import _attention, context_parallel  # slow to import

    # It insists on a buffer to split, though q, k and v are split already.
    buffer = torch.zeros(2 * mesh.size(), device=mesh.device_type)
    method = _attention._RotateMethod[rotation]
    with (
        mock.patch.multiple(_attention._cp_options, enable_load_balance=balanced, rotate_method=method),
        _flash_on_the_cpu() if mesh.device_type == "cpu" else sdpa_kernel(SDPBackend.FLASH_ATTENTION),
        context_parallel(mesh, buffers=[buffer], buffer_seq_dims=[0]),
    ):
        yield


def _sdpa(q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool) -> Tensor:
    if q.is_cuda and any(x.stride(-1) != 1 for x in (q, k, v)):
        raise Unsupported("torch sends only a dense last axis to flash")
    return F.scaled_dot_product_attention(q, k, v, is_causal=causal, scale=scale, enable_gqa=q.shape[1] != k.shape[1])


_EXPANDED = (expanded_along_tokens, "strides", "an input that is expanded along its tokens raises")
# The limits are those of CUDA's flash kernel.
_FLASH: dict[str, Any] = {
    "layout": "bhsd",
    "dtypes": ["bfloat16", "float16"],
    "where": lambda c: c.head_dim == c.value_dim <= 256 and c.head_dim % 8 == 0,
    "rounds": ["partials"],
    "deterministic": ["out", "dk", "dv"],
    "known": [*FLASH_BUGS, _EXPANDED] if torch.backends.cuda.is_built() else [],
}


@kernel(
    "attention",
    partition="zigzag",
    options={"causal": [True]},
    context=functools.partial(_context, True, "ALL_GATHER"),
    **_FLASH,
)
def torch_context_parallel(q: Tensor, k: Tensor, v: Tensor, *, mesh: Any, scale: float) -> Tensor:
    """torch's context_parallel around flash SDPA, as it is by default: load-balanced, with keys all-gathered"""
    return _sdpa(q, k, v, scale, True)


@kernel("attention", partition="contiguous", context=functools.partial(_context, False, "ALL_TO_ALL"), **_FLASH)
def torch_context_parallel_unbalanced(
    q: Tensor, k: Tensor, v: Tensor, *, mesh: Any, scale: float, causal: bool
) -> Tensor:
    """torch's context_parallel without load balancing, and with keys passed round by all-to-all"""
    return _sdpa(q, k, v, scale, causal)

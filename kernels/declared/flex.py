"""torch's compiled flex_attention. docs/findings.md has the known bugs."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...fixtures import Case
from ...verify import kernel


@functools.cache
def _compiled() -> Callable[..., Any]:
    import torch.fx.experimental._config
    from torch.nn.attention.flex_attention import flex_attention  # slow to import

    # Past its limit dynamo would quietly run the unfused fallback, and that is not the kernel under test.
    torch._dynamo.config.recompile_limit = torch._dynamo.config.accumulated_recompile_limit = 10**6
    torch.fx.experimental._config.use_duck_shape = False  # sizes that happen to be equal need no variant
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


def _capped(score: Tensor, *_: Tensor) -> Tensor:
    return 5.0 * torch.tanh(score / 5.0)


def _partly_transposed(case: Case) -> bool:
    return 0 < [case.strides.get(name) for name in "qkv"].count("transposed") < 3


# Every head count, head size, scale and cap is a compilation of its own, so each has few values.
@kernel(
    "attention",
    devices=["cuda"],
    layout="bhsd",
    sizes={"head_dim": [72, 128], "value_dim": [128], "heads": [4], "kv_heads": [2, 4]},
    options={"softcap": [None, 5.0]},
    deterministic=True,
    known=[(_partly_transposed, "strides", "after a call with q, k and v all transposed, mixed layouts raise")],
)
def flex_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool,
    window: tuple[int, int] | None,
    mask: Tensor | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """torch's flex_attention, compiled, with a block mask"""
    from torch.nn.attention.flex_attention import AuxRequest, create_block_mask

    (batch, heads, q_len, _), kv_len, block_mask = q.shape, k.shape[2], None
    if causal or window or mask is not None:
        left, right = (q_len + kv_len if n < 0 else n for n in window or (-1, -1))
        visible = torch.ones(batch, heads, q_len, kv_len, dtype=torch.bool, device=q.device)
        visible = visible.tril(kv_len - q_len + (0 if causal else right)).triu(kv_len - q_len - left)
        visible = visible if mask is None else visible & mask
        block_mask = create_block_mask(lambda b, h, i, j: visible[b, h, i, j], batch, heads, q_len, kv_len, q.device)
    options: dict[str, Any] = {"enable_gqa": heads != k.shape[1], "return_aux": AuxRequest(lse=True)}
    if q.dtype == torch.float32 and 16 < q_len < 128:
        # The decoding kernel takes all queries as one tile, which for its own two warps takes minutes to compile.
        options["kernel_options"] = {"fwd_num_warps": 8}
    out, aux = _compiled()(q, k, v, _capped if softcap else None, block_mask, **options)
    return out, aux.lse

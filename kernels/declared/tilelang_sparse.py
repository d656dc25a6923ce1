"""The TileLang kernels for sparse and compressed MLA."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ...fixtures import Case
from ..compressed import Lowered
from ..sparse import SparseProblem
from ..tilelang.slot_gradients import Layout
from ..tilelang.slot_lists import least_bytes
from ..tilelang.sparse_mla import SCRATCH_BYTES, sparse_mla
from ..tilelang.sparse_programs import WIDEST, choose_tiles
from .sparse import declare_compressed, declare_sparse

_KEYWORDS: dict[str, Any] = {"sizes": {"head_dim": range(1, WIDEST + 1)}, "requires": ["tilelang"]}
_NOT_ATOMIC = ["out", "lse", "dq", "dsinks"]


def _budget(case: Case, deterministic: bool) -> int:
    """Bounds the scratch memory: padded copies, the slots' keys, a float32 dkv, and what the ordered sum holds."""
    dtype, rows = getattr(torch, str(case.dtype)), case.batch * case.q_len

    def on(device: str) -> int:
        tiles = choose_tiles(case.head_dim, case.value_dim, dtype, device)
        slots, width = case.topk + tiles.slots, tiles.key_width
        per_query = case.heads * (3 * width * dtype.itemsize + 32) + 16 * slots
        ordering = rows * least_bytes(tiles.groups(case.heads), slots, Layout(width)) if deterministic else 0
        per_key = width * (4 + dtype.itemsize)
        return rows * per_query + case.batch * case.kv_len * per_key + min(ordering, SCRATCH_BYTES) + 2**16

    return max(on("cpu"), on("cuda"))


def declare(summary: str, atomic: bool, deterministic: bool | list[str]) -> Callable[..., Any]:
    """Declares `sparse_mla` with its atomic or its ordered backward."""

    def run(p: SparseProblem) -> tuple[Tensor, Tensor]:
        options: dict[str, Any] = {"scale": p.scale, "value_dim": p.value_dim, "topk_length": p.topk_length}
        return sparse_mla(p.q, p.kv, p.indices, sinks=p.sinks, causal=p.causal, deterministic=not atomic, **options)

    memory = functools.partial(_budget, deterministic=not atomic)
    return declare_sparse(run, summary, deterministic=deterministic, memory=memory, **_KEYWORDS)


tilelang_sparse_mla = declare("Sparse MLA in TileLang; repeats bit for bit", atomic=False, deterministic=True)
tilelang_sparse_mla_atomic = declare(
    "Sparse MLA in TileLang, adding dkv with atomics", atomic=True, deterministic=_NOT_ATOMIC
)
tilelang_compressed_mla = declare_compressed(
    Lowered(sparse_mla), "Compressed MLA on top of tilelang_sparse_mla", deterministic=True, **_KEYWORDS
)
tilelang_compressed_mla_atomic = declare_compressed(
    Lowered(functools.partial(sparse_mla, deterministic=False)),
    "Compressed MLA on top of tilelang_sparse_mla_atomic",
    deterministic=_NOT_ATOMIC,
    **_KEYWORDS,
)

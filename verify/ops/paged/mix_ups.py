"""The mistakes that authors of paged attention usually make."""

from collections.abc import Iterator
from typing import Any

import torch

from ....fixtures import Case
from ....fixtures.strides import bits
from ...spec.declaration import Declaration
from ...spec.op import MixUp
from ...spec.slot import Tensors
from ..attention import mix_ups as of_attention
from .cache import appended


def mix_ups(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    yield from of_attention.of_options(declaration, case, inputs)
    stored = {**appended(inputs), "k_new": None, "v_new": None}  # or the append would make the same mistake
    yield from _scales(inputs, stored)
    yield from _lengths(case, inputs["kv_lens"], stored)
    if 1 < case.kv_heads < case.heads:
        heads = torch.arange(case.heads) % case.kv_heads
        by_head = {name: x for name, x in inputs.items() if name[:2] in ("k_", "v_") and x.shape != (1,)}
        moved = {name: bits(x).index_select(max(0, x.dim() - 2), heads).view(x.dtype) for name, x in by_head.items()}
        yield MixUp(of_attention.HEADS_BY_MODULO, moved)


def _scales(inputs: Tensors, stored: dict[str, Any]) -> Iterator[MixUp]:
    scales = {name: inputs[name] for name in ("k_scale", "v_scale") if name in inputs}
    for names in dict.fromkeys([*((name,) for name in scales), tuple(scales)] if scales else ()):
        subject = " and ".join(names) + (" are" if len(names) > 1 else " is")
        yield MixUp(f"{subject} ignored", stored | dict.fromkeys(names))
        yield MixUp(f"{subject} divided by, not multiplied by", stored | {x: 1 / scales[x] for x in names})
        yield MixUp(f"{subject} applied twice", stored | {x: scales[x] ** 2 for x in names})
        if all(len(scales[name]) > 1 for name in names):
            entries = ", ".join(f'"{name}": {{"axes": ["1"]}}' for name in names)
            first = {name: scales[name][:1] for name in names}
            yield MixUp(f"{subject} read for the first KV head only", stored | first, f"tensors={{{entries}}}")
    if len(scales) == 2:
        k, v = scales.values()
        yield MixUp("k_scale and v_scale are swapped", stored | {"k_scale": v, "v_scale": k})
        yield MixUp("the values are multiplied by k_scale, not v_scale", stored | {"v_scale": k})


def _lengths(case: Case, lengths: torch.Tensor, stored: dict[str, Any]) -> Iterator[MixUp]:
    yield MixUp("kv_lens is taken to be one less than it is", stored | {"kv_lens": (lengths - 1).clamp(min=0)})
    if case.page_size > 1:
        whole_pages = lengths // case.page_size * case.page_size
        yield MixUp("a last page that is not full is left out", stored | {"kv_lens": whole_pages})

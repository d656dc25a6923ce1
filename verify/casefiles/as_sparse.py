"""A CANN row, which is a case of `compressed_mla` without compressed keys, put to a kernel for `sparse_mla`."""

import functools
from collections.abc import Iterator

import torch

from ...fixtures import Case, Space
from ...refs.band import Band
from ..ops.catalogue import OPS
from ..spec.declaration import Declaration
from ..spec.slot import GRAD_OUT, Tensors
from .file_run import Form

_REWRITTEN = "Run as sparse_mla: the sequences lie end to end, and each slot that the mask mode hides holds -1."
_EXPRESSIBLE = ("scale", "sinks", "causal", "window", "indices", "topk_length")


def sparse_forms(case: Case, declaration: Declaration) -> Iterator[Form | str]:
    if not case.indices:
        yield "sparse_mla needs indices, and the row has no ori_sparse_size or K1"
        return
    if others := [name for name in case.active_options if name not in _EXPRESSIBLE]:
        yield f"sparse_mla cannot express the row's {', '.join(others)}"
        return
    make = functools.partial(OPS["sparse_mla"].family.make, case.dtype, seed=case.seed)
    shared = {name: case.sizes[name] for name in ("heads", "head_dim", "topk")}
    options = {"scale": case.scale, "sinks": case.sinks}
    aligned = declaration.conventions["causal_align"] == "bottom_right" or case.q_lens == case.kv_lens
    is_plain = case.indices == "full" and not (case.window or case.topk_length or case.values)
    if len({*zip(case.q_lens, case.kv_lens)}) == 1 and is_plain and (aligned or not case.causal):
        sizes = shared | {"batch": case.batch, "q_len": case.q_lens[0], "kv_len": case.kv_lens[0]}
        yield Form(make(sizes, options | {"causal": case.causal}, values=("full",)))
    sizes = shared | {"batch": 1, "q_len": case.q_len, "kv_len": case.kv_len}
    rewritten = functools.partial(_rewritten, case, declaration.conventions["slots_read"] != "all")
    yield Form(make(sizes, options), rewritten, note=_REWRITTEN)
    if case.batch == 1 and aligned and (case.causal or (case.window and case.window[1] == 0)):  # it hides no more
        yield Form(make(sizes, options | {"causal": True}), rewritten, note=_REWRITTEN)


def _rewritten(case: Case, keys_first: bool) -> Tensors:
    """With `keys_first` the hidden slots move to the end of their row, for a kernel that stops at the first."""
    packed, rows = OPS[case.op].family.build(case, Space()), []
    if case.topk_length:
        packed["indices"].masked_fill_(torch.arange(case.topk) >= packed["topk_length"][:, None], -1)
    for indices, length, start in zip(packed["indices"].split(case.q_lens), case.kv_lens, packed["cu_seqlens_kv"]):
        band = Band.of(len(indices), length, case.causal, case.window, "bottom_right")
        distance = indices - torch.arange(len(indices))[:, None]
        rows.append(torch.where((indices >= 0) & (distance >= band.low) & (distance <= band.high), indices + start, -1))
    indices = torch.cat(rows)
    indices = indices.gather(1, (indices < 0).argsort(dim=1, stable=True)) if keys_first else indices
    tensors = {name: packed[name][None] for name in ("q", "kv", GRAD_OUT)} | {"indices": indices[None]}
    return tensors | ({"sinks": packed["sinks"]} if case.sinks else {})

"""What a kernel's results mean, as float64 numbers. Whatever the op leaves open becomes NaN."""

import math

import torch
from torch import Tensor

from kernvet.fixtures import Case
from kernvet.refs import plain
from kernvet.refs.quantisation import format_of

Tensors = dict[str, Tensor]


def meaning(case: Case, inputs: Tensors, results: Tensors) -> Tensors:
    """Returns numbers that are the same for any two right answers, apart from rounding."""
    read = _READERS[case.op](case, inputs, results) if case.op in _READERS else {}
    numbers = {name: x.double() for name, x in (results | read).items()}
    if "lse" in numbers:  # a row without keys may have either infinity
        numbers["lse"] = numbers["lse"].nan_to_num(math.nan, math.inf, math.inf)
    return numbers


def _open(x: Tensor, where: Tensor) -> Tensor:
    return x.double().masked_fill(where, math.nan)


def _varlen(case: Case, inputs: Tensors, results: Tensors) -> Tensors:
    spare = torch.arange(case.q_len) >= inputs["cu_seqlens_q"][-1]
    return {"out": _open(results["out"], spare[:, None, None]), "lse": _open(results["lse"], spare)}


def _compressed(case: Case, inputs: Tensors, results: Tensors) -> Tensors:
    offsets, row = inputs["cu_seqlens_q"], torch.arange(case.q_len)[:, None]
    used = ((offsets[:-1] <= row) & (row < offsets[:-1] + inputs.get("seqused_q", offsets.diff()))).any(1, keepdim=True)
    return {"out": _open(results["out"], row[..., None] >= offsets[-1]), "lse": _open(results["lse"], ~used)}


def _chosen(indices: Tensor, scores: Tensor, candidate: Tensor) -> Tensors:
    """Reads indices as the sorted scores of their keys, since their order and the choice among ties are free."""
    indices = indices.long().sort().values
    key = indices.clamp(0, scores.shape[-1] - 1)
    proper = (key == indices) & candidate.gather(-1, key)
    proper[..., 1:] &= indices.diff() != 0
    return {
        "indices": scores.double().gather(-1, key).where(proper, -math.inf).sort().values,
        "empty slots": (indices == -1).sum(-1).double(),
        "proper slots": proper.sum(-1).double(),
    }


def _topk(case: Case, inputs: Tensors, results: Tensors) -> Tensors:
    key = torch.arange(case.kv_len)
    candidate = (inputs["starts"][:, None] <= key) & (key < inputs["ends"][:, None])
    return _chosen(results["indices"], inputs["scores"], candidate)


def _indexer(case: Case, inputs: Tensors, results: Tensors) -> Tensors:
    wide = {name: x.double() if x.is_floating_point() else x for name, x in inputs.items()}
    _, scores = plain.indexer(**{**case.options, **wide}, topk=1)
    candidate = scores != -math.inf
    return _chosen(results["indices"], scores, candidate) | {"scores": _open(results["scores"], ~candidate)}


def _loss(case: Case, inputs: Tensors, results: Tensors) -> Tensors:
    """Leaves open the gradients that pass through relu at exactly 0, where either slope is right."""
    indices, (q, k) = inputs["indices"].long(), (inputs[name].double() for name in "qk")
    entry, key = torch.arange(case.batch)[:, None, None].expand_as(indices), indices.clamp(min=0)
    kink = (q @ k[entry, key].mT == 0) & (indices >= 0)[:, :, None]  # [B,Sq,H,K]
    of_key = torch.zeros(k.shape[:2]).index_put_((entry, key), kink.any(2).float(), accumulate=True) > 0
    return {"dq": _open(results["dq"], kink.any(-1, keepdim=True)), "dk": _open(results["dk"], of_key[..., None])}


def _spare_rows(case: Case, inputs: Tensors) -> Tensor:
    return torch.arange(case.tokens)[:, None] >= inputs.get("group_counts", torch.tensor(case.tokens)).sum()


def _swiglu(case: Case, inputs: Tensors, results: Tensors) -> Tensors:
    (gate, up), spare = inputs["x"].double().chunk(2, -1), _spare_rows(case, inputs)
    at_limit = torch.cat([gate, up.abs()], -1) == (case.clamp or math.nan)
    return {"y": _open(results["y"], spare), "dx": _open(results["dx"], at_limit & ~spare)}


def _quantised(case: Case, inputs: Tensors, results: Tensors) -> Tensors:
    scheme = format_of(case.format, case.round_scale, case.target_amax)
    decoded = {"y": scheme.element.decode(results["y"]), "y_scale": scheme.decode_scale(results["y_scale"]).log2()}
    return {name: _open(x, _spare_rows(case, inputs)) for name, x in (results | decoded).items()}


_READERS = {
    "varlen_attention": _varlen,
    "paged_attention": _varlen,
    "compressed_mla": _compressed,
    "topk": _topk,
    "indexer": _indexer,
    "indexer_loss": _loss,
    "swiglu": _swiglu,
    "swiglu_quant": _quantised,
}

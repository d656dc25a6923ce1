"""From a call of a `ProcessGroup` method to its entry in the journal."""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..requests import HARNESS
from .deadlock import ANY_SOURCE
from .journal import OUTSIDER, Entry

# Methods of ProcessGroup, in any supported torch, by the name that users know. The first argument is what they fill.
METHODS = {
    "all_reduce": ("allreduce", "allreduce_coalesced"),
    "all_gather": (
        "allgather",
        "_allgather_base",
        "all_gather_single",
        "allgather_coalesced",
        "allgather_into_tensor_coalesced",
        "all_gather_single_coalesced",
    ),
    "reduce_scatter": (
        "reduce_scatter",
        "_reduce_scatter_base",
        "reduce_scatter_single",
        "reduce_scatter_tensor_coalesced",
        "reduce_scatter_single_coalesced",
    ),
    "all_to_all": ("alltoall", "alltoall_base", "all_to_all_single"),
    ANY_SOURCE: ("recv_anysource",),
    **{name: (name,) for name in ("broadcast", "reduce", "gather", "scatter", "barrier", "send", "recv")},
}
_NOT_THE_CALLER = (os.path.dirname(torch.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)


def tensors_in(x: Any) -> list[Tensor]:
    if isinstance(x, list | tuple):
        return [tensor for part in x for tensor in tensors_in(part)]
    return [x] if isinstance(x, Tensor) else []


class Recorder:
    """Numbers one rank's operations as its partners number theirs."""

    def __init__(self, group: dist.ProcessGroup, mesh: DeviceMesh | None, tagged: bool) -> None:
        self._tagged = tagged  # NCCL ignores tags
        self._places = {world_rank: rank for rank, world_rank in enumerate(dist.get_process_group_ranks(group))}
        self._suffixes = {
            mesh.get_group(axis).group_name: f" on the {axis} axis" for axis in mesh.mesh_dim_names or ()
        } if mesh else {}  # fmt: skip
        self._suffixes |= {dist.distributed_c10d._get_default_group().group_name: " on the default group"}
        self._suffixes |= {group.group_name: ""}
        self._members: dict[str, list[int]] = {}
        self._collectives: Counter[str] = Counter()
        self._messages: Counter[str] = Counter()  # never reset: a receive may be posted a call ahead
        self._takes_any_source = False

    def reset(self) -> None:
        self._collectives.clear()

    def entry(self, title: str, group: dist.ProcessGroup, args: Sequence[Any]) -> Entry:
        name, own = group.group_name, group.rank()
        if name not in self._members:
            self._members[name] = [self._places.get(rank, OUTSIDER) for rank in dist.get_process_group_ranks(group)]
        members, place = self._members[name], f"{self._suffixes.get(name, ' on another group')} ({_caller()})"
        if title in ("send", "recv"):
            peer, tag = args[1], args[2] if self._tagged else 0
            source, target = (own, peer) if title == "send" else (peer, own)
            self._messages[channel := f"{name} {members[0]} {source}>{target} {tag}"] += 1
            label = f"{title} {'to' if title == 'send' else 'from'} rank {peer}{place}"
            terms = "" if self._takes_any_source else _in_bytes(args[0])
            partner = members[peer] if 0 <= peer < len(members) else OUTSIDER
            return Entry(channel, self._messages[channel], title, [partner], label, terms)
        if title == ANY_SOURCE:
            self._takes_any_source = True  # from now on, which send meets which receive is not known
            return Entry(f"{name} any>{own}", 0, title, members, title + place, "")
        self._collectives[name] += 1
        number = self._collectives[name]
        label = title + ("" if OUTSIDER in members else f" #{number}") + place
        amounts = _amounts(args, len(members)) if title == "all_to_all" else ()
        return Entry(f"{name} {members[0]}", number, title, members, label, _terms(title, args), amounts)


def _terms(title: str, args: Sequence[Any]) -> str:
    if title in ("barrier", "all_to_all") or not args:
        return ""
    # What has the same size on every rank, even where the shares are uneven.
    tensors = tensors_in(args[1:2] if title in ("reduce_scatter", "gather") else args[0])
    root = f", with root {args[-1].rootRank}" if hasattr(args[-1], "rootRank") else ""
    if "reduce" not in title or not tensors:
        return _in_bytes(tensors) + root
    reduction = f", by {args[-1].reduceOp.op.name}" if hasattr(args[-1], "reduceOp") else ""
    dtype = str(tensors[0].dtype).removeprefix("torch.")
    return f"of {sum(x.numel() for x in tensors)} {dtype} values{reduction}{root}"


def _in_bytes(tensors: Any) -> str:
    return f"of {sum(x.numel() * x.element_size() for x in tensors_in(tensors))} bytes"


def _amounts(args: Sequence[Any], ranks: int) -> list[list[int]]:
    if isinstance(args[0], Tensor):
        amounts = [_split_bytes(args[1], args[3], ranks), _split_bytes(args[0], args[2], ranks)] if args[3:] else []
    else:
        amounts = [[x.nbytes for x in side] for side in (args[1], args[0])]
    return amounts if all(len(side) == ranks for side in amounts) else []  # torch has its own message for that


def _split_bytes(x: Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    return [int(n) * x.shape[1:].numel() * x.element_size() for n in rows] if rows else [x.nbytes // ranks] * ranks


def _caller() -> str:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_NOT_THE_CALLER):
        frame = frame.f_back
    if (file := frame.f_code.co_filename).startswith((HARNESS, *_NOT_THE_CALLER)):
        return "in torch's own backward"
    return f"{os.path.basename(file)}:{frame.f_lineno}"

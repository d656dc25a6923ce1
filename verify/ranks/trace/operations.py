"""Turns a call of a `ProcessGroup` method into an entry of the journal."""

import inspect
import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import typing_extensions
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from ..requests import HARNESS
from .deadlock import ANY_SOURCE
from .journal import OUTSIDER, Entry
from .layouts import on_nccl, tensors_in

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
_LIBRARY_FOLDERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
    inspect.getfile(typing_extensions.deprecated),  # it wraps some of torch's functions
)


class Recorder:
    """Makes one rank's entries, and numbers them so that the ranks' calls of one operation get the same number."""

    def __init__(self, group: dist.ProcessGroup, mesh: DeviceMesh | None, tagged: bool) -> None:
        self._tagged = tagged  # NCCL ignores tags
        self._group_ranks = {world_rank: rank for rank, world_rank in enumerate(dist.get_process_group_ranks(group))}
        self._suffixes = {
            mesh.get_group(axis).group_name: f" on the {axis} axis" for axis in mesh.mesh_dim_names or ()
        } if mesh else {}  # fmt: skip
        self._suffixes |= {dist.distributed_c10d._get_default_group().group_name: " on the default group"}
        self._suffixes |= {group.group_name: ""}
        self._members: dict[str, list[int]] = {}
        self._collectives: Counter[str] = Counter()
        self._messages: Counter[str] = Counter()  # never reset: a receive may be posted a call ahead
        self._takes_any_source = False
        self._unbatched: set[tuple[str, str, int]] = set()  # the group, direction and peer of such messages so far
        self._connected: set[tuple[str, str, int]] = set()  # those of them that the set-up sent

    def reset(self) -> None:
        """Numbers collectives from 1 again, for the next request."""
        self._collectives.clear()

    def end_set_up(self) -> None:
        self._connected = set(self._unbatched)

    def entry(self, kind: str, group: dist.ProcessGroup, args: Sequence[Any]) -> Entry:
        """Describes a call of one of `METHODS[kind]` on `group`, and counts it."""
        name, own = group.group_name, group.rank()
        if name not in self._members:
            self._members[name] = [
                self._group_ranks.get(rank, OUTSIDER) for rank in dist.get_process_group_ranks(group)
            ]
        place, through = _caller()
        members, where = self._members[name], f"{self._suffixes.get(name, ' on another group')} ({place})"
        if kind in ("send", "recv"):
            peer, tag = args[1], args[2] if self._tagged else 0
            source, target = (own, peer) if kind == "send" else (peer, own)
            self._messages[channel := f"{name} {members[0]} {source}>{target} {tag}"] += 1
            label = f"{kind} {'to' if kind == 'send' else 'from'} rank {peer}{where}"
            signature = "" if self._takes_any_source else _in_bytes(args[0])
            peer_in_group = members[peer] if 0 <= peer < len(members) else OUTSIDER
            entry = Entry(channel, self._messages[channel], kind, [peer_in_group], label, signature)
            batched = group in dist.distributed_c10d._world.pg_coalesce_state or "batch_isend_irecv" in through
            if not batched:
                self._unbatched.add((name, kind, peer))
            entry = entry._replace(batched=batched, connected=(name, kind, peer) in self._connected)
            return entry._replace(strided=on_nccl(kind, args), group=f"{name} {members[0]}", tag=tag)
        if kind == ANY_SOURCE:
            self._takes_any_source = True  # from now on, which send matches which receive is not known
            return Entry(f"{name} any>{own}", 0, kind, members, kind + where, "")
        self._collectives[name] += 1
        number = self._collectives[name]
        label = kind + ("" if OUTSIDER in members else f" #{number}") + where
        split_bytes = _all_to_all_bytes(args, len(members)) if kind == "all_to_all" else ()
        signature = _signature(kind, args)
        return Entry(f"{name} {members[0]}", number, kind, members, label, signature, split_bytes, on_nccl(kind, args))


def _signature(kind: str, args: Sequence[Any]) -> str:
    """Describes what every rank's call of a collective must agree on: size, dtype, operator and root."""
    if kind in ("barrier", "all_to_all") or not args:
        return ""
    # Take the argument that has the same size on every rank, even where the shares are uneven.
    tensors = tensors_in(args[1:2] if kind in ("reduce_scatter", "gather") else args[0])
    root = f", with root {args[-1].rootRank}" if hasattr(args[-1], "rootRank") else ""
    if "reduce" not in kind or not tensors:
        return _in_bytes(tensors) + root
    reduction = f", by {args[-1].reduceOp.op.name}" if hasattr(args[-1], "reduceOp") else ""
    dtype = str(tensors[0].dtype).removeprefix("torch.")
    return f"of {sum(x.numel() for x in tensors)} {dtype} values{reduction}{root}"


def _in_bytes(tensors: Any) -> str:
    return f"of {sum(x.numel() * x.element_size() for x in tensors_in(tensors))} bytes"


def _all_to_all_bytes(args: Sequence[Any], ranks: int) -> list[list[int]]:
    """Returns the bytes that an all-to-all sends to each rank and expects from each, or [] if they are not known."""
    if isinstance(args[0], Tensor):
        sizes = [_bytes_per_rank(args[1], args[3], ranks), _bytes_per_rank(args[0], args[2], ranks)] if args[3:] else []
    else:
        sizes = [[x.nbytes for x in side] for side in (args[1], args[0])]
    return sizes if all(len(side) == ranks for side in sizes) else []  # torch has its own message for that


def _bytes_per_rank(x: Tensor, rows: Sequence[int], ranks: int) -> list[int]:
    return [int(n) * x.shape[1:].numel() * x.element_size() for n in rows] if rows else [x.nbytes // ranks] * ranks


def _caller() -> tuple[str, list[str]]:
    """The file and line of the kernel's own code that started the operation, and the functions that lie between."""
    frame, through = sys._getframe(1), []
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARY_FOLDERS):
        through.append(frame.f_code.co_name)
        frame = frame.f_back
    if (file := frame.f_code.co_filename).startswith((HARNESS, *_LIBRARY_FOLDERS)):
        return "in torch's own backward", through
    return f"{os.path.basename(file)}:{frame.f_lineno}", through

"""The communication that the algorithms share."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# torch 2.13 renamed both.
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor


def size_and_rank(group: Any) -> tuple[int, int]:
    """Returns the size of the group, and this process's rank within it."""
    if (rank := dist.get_rank(group)) < 0:
        raise ValueError(f"global rank {dist.get_rank()} is not a member of the context-parallel group")
    return dist.get_world_size(group), rank


def all_gather(share: Tensor, group: Any) -> Tensor:
    """Concatenates all ranks' shares along the first axis, in rank order."""
    gathered = share.new_empty(len(share) * dist.get_world_size(group), *share.shape[1:])
    _all_gather(gathered, share.contiguous(), group=group)
    return gathered


def reduce_scatter(gathered: Tensor, group: Any) -> Tensor:
    """Sums over the ranks, and returns this rank's part of the first axis."""
    share = gathered.new_empty(len(gathered) // dist.get_world_size(group), *gathered.shape[1:])
    _reduce_scatter(share, gathered.contiguous(), group=group)
    return share


def all_to_all(x: Tensor, group: Any, split: int, join: int) -> Tensor:
    """Sends part r of axis `split` to rank r, and joins what arrives in rank order along axis `join`."""
    parts = x.unflatten(split, (dist.get_world_size(group), -1)).movedim(split, 0).contiguous()
    arrived = torch.empty_like(parts)
    dist.all_to_all_single(arrived, parts, group=group)
    return arrived.movedim(0, join).flatten(join, join + 1)


@dataclass(frozen=True)
class Transfer:
    """Communication under way. `read` returns what arrived, and may be called only once every work is waited for."""

    works: Sequence[Any]
    read: Callable[[], list[Tensor]]
    sent: Tensor  # kept alive until then

    def wait(self) -> list[Tensor]:
        for work in self.works:
            work.wait()
        return self.read()


def pack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins tensors that differ only in their dtype and last axis into one message."""
    if len(tensors) == 1:
        return tensors[0].contiguous()
    return torch.cat([_dense(x).view(torch.uint8) for x in tensors], -1)


def unpack(message: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    """Undoes `pack`, into tensors with the shapes and dtypes of `like`."""
    if len(like) == 1:
        return [message]
    parts = message.split([x.shape[-1] * x.element_size() for x in like], -1)
    return [part.clone(memory_format=torch.contiguous_format).view(x.dtype) for part, x in zip(parts, like)]


def _dense(x: Tensor) -> Tensor:
    return x if x.stride(-1) == 1 else x.clone(memory_format=torch.contiguous_format)


def ring_shift(tensors: Sequence[Tensor], group: Any, ranks: int, rank: int) -> Transfer:
    """Starts sending to the next rank, and receiving tensors of the same shapes from the one before."""
    sent, group = pack(tensors), group or dist.group.WORLD
    arriving = torch.empty_like(sent)
    send = dist.P2POp(dist.isend, sent, group=group, group_peer=(rank + 1) % ranks)
    receive = dist.P2POp(dist.irecv, arriving, group=group, group_peer=(rank - 1) % ranks)
    return Transfer(dist.batch_isend_irecv([receive, send]), lambda: unpack(arriving, tensors), sent)


def exchange(
    outgoing: dict[int, Sequence[Tensor]], incoming: dict[int, Sequence[Tensor]], group: Any, device: torch.device
) -> Transfer:
    """Starts sending `outgoing`, and receiving tensors shaped like those of `incoming`, in its order. Keys are ranks.

    Every rank of the group must call it, even one with nothing to send or receive.
    """
    ranks = range(dist.get_world_size(group))
    sizes = [[sum(x.nbytes for x in table.get(rank, ())) for rank in ranks] for table in (incoming, outgoing)]
    flat = [_dense(x.flatten()).view(torch.uint8) for rank in sorted(outgoing) for x in outgoing[rank]]
    sent = torch.cat([torch.empty(0, dtype=torch.uint8, device=device), *flat])
    arriving = sent.new_empty(sum(sizes[0]))

    def read() -> list[Tensor]:
        messages = arriving.split(sizes[0])
        return [
            part.clone().view(x.dtype).view(x.shape)
            for rank, like in incoming.items()
            for part, x in zip(messages[rank].split([x.nbytes for x in like]), like)
        ]

    return Transfer([dist.all_to_all_single(arriving, sent, sizes[0], sizes[1], group, async_op=True)], read, sent)

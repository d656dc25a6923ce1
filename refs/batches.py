"""Padding and splitting a training batch: tokens, labels, loss mask, position ids, or any other fields `[B,S]`.

The offsets of a packed batch run through its rows one after another.
"""

import math
from collections.abc import Callable, Mapping

from torch import Tensor

from .partitions import Offsets, checked_offsets, pad_offsets, real_positions, zigzag

Batch = dict[str, Tensor]
Partition = Callable[[Offsets, int, int], Tensor]


def padding_multiple(ranks: int, tp: int = 1) -> int:
    """Returns what a document must divide by, to split zigzag over `ranks`, then over `tp` sequence-parallel ranks."""
    if ranks < 1 or tp < 1:
        raise ValueError(f"ranks={ranks} and tp={tp} must each be at least 1")
    return math.lcm(2, tp) * ranks


def pad_batch(
    batch: Mapping[str, Tensor], cu_seqlens: Offsets, multiple: int, *, last_only: bool = False
) -> tuple[Batch, list[int]]:
    """Returns each field as `[1,total]` with 0 after each document's end, and the new offsets.

    A batch that needs no padding keeps its shape.
    """
    offsets = _offsets_of(batch, cu_seqlens)
    padded = pad_offsets(offsets, multiple, last_only=last_only)
    if padded == offsets:
        return dict(batch), padded
    real = real_positions(offsets, padded)
    pack = {name: x.new_zeros(padded[-1]).index_copy_(0, real.to(x.device), x.flatten()) for name, x in batch.items()}
    return {name: x[None] for name, x in pack.items()}, padded


def split_batch(
    batch: Mapping[str, Tensor], cu_seqlens: Offsets | None, ranks: int, rank: int, partition: Partition = zigzag
) -> Batch:
    """Returns a rank's share: `[1,total/ranks]` of a padded pack, or without offsets `[B,S/ranks]` of each row."""
    if cu_seqlens is None:
        positions = partition([0, _shape_of(batch)[1]], ranks, rank)
        return {name: x[:, positions] for name, x in batch.items()}
    positions = partition(_offsets_of(batch, cu_seqlens), ranks, rank)
    return {name: x.reshape(1, -1)[:, positions] for name, x in batch.items()}


def _shape_of(batch: Mapping[str, Tensor]) -> tuple[int, ...]:
    shapes = {name: tuple(x.shape) for name, x in batch.items()}
    if len(set(shapes.values())) != 1 or len(shape := next(iter(shapes.values()))) != 2:
        raise ValueError(f"a batch must have fields that are all [B,S]; got {shapes}")
    return shape


def _offsets_of(batch: Mapping[str, Tensor], cu_seqlens: Offsets) -> list[int]:
    offsets, tokens = checked_offsets(cu_seqlens), math.prod(_shape_of(batch))
    if offsets[-1] != tokens:
        raise ValueError(f"cu_seqlens ends at {offsets[-1]}, but the batch holds {tokens} tokens")
    return offsets

"""Checks a training loop's own code for padding a batch and splitting it among context-parallel ranks."""

import bisect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from ...fixtures.space import offsets_of
from ...refs.batches import Batch, Partition, split_batch
from ...refs.partitions import checked_offsets, contiguous, pad_offsets, real_positions
from ..errors import KernelFault, UsageError, unknown
from ..settings import rank_counts
from ..spec import keywords
from ..spec.declaration import DEFAULT_RANKS, PARTITIONS

_FIELDS = ("tokens", "labels", "loss_mask", "position_ids")
# No two tokens or labels are equal, so a wrong one says where it came from.
_FIRST_TOKEN, _FIRST_LABEL = 100_000, 200_000
_PADDING = -1  # in place of a token's index


def check_batch_split(
    splitter: Callable[..., Mapping[str, Any]],
    partition: str | Callable[..., Any] = "zigzag",
    *,
    packed: bool = True,
    pads: bool = True,
    pad_multiple: Callable[[int], int] | None = None,
    fields: Iterable[str] = _FIELDS,
    shifts: bool = False,
    min_length: int = 1,
    ranks: Iterable[int] | int = DEFAULT_RANKS,
    cases: int = 30,
    seed: int = 0,
) -> int:
    """Compares `splitter(batch, cu_seqlens, ranks, rank)` with the reference, and returns how many shares it compared.

    `batch` has the `fields`: `[1,T]` with int32 offsets if `packed`, else `[B,S]` with None. The splitter returns that
    rank's share of each. If it adds its padded `cu_seqlens`, it is held to those, and else to the least padding.
    docs/cp-algorithms.md explains the keywords. The first difference raises `KernelFault`; small batches come first.
    """
    __tracebackhide__ = True
    if not callable(splitter):
        raise UsageError(f"splitter={splitter!r} must be a function of (batch, cu_seqlens, ranks, rank)")
    if not callable(partition) and partition not in PARTITIONS:
        raise unknown("partition", partition, PARTITIONS)
    for keyword, value in (("cases", cases), ("min_length", min_length)):
        if type(value) is not int or value < 1:
            raise UsageError(f"{keyword}={value!r} must be a positive integer")
    if "tokens" not in (fields := list(keywords.some_of("field", fields, _FIELDS))):
        raise UsageError(f"fields={fields} must include tokens")
    rng, compared = random.Random(seed), 0
    for count in rank_counts(ranks) or DEFAULT_RANKS:
        layout = _layout(partition, pad_multiple, count)
        for lengths in itertools.islice(_lengths(layout, packed, pads, min_length, rng), cases):
            batch = _batch(lengths, packed, shifts, rng)
            _Sample({name: batch[name] for name in fields}, offsets_of(lengths), packed, shifts, layout).check(splitter)
            compared += count
    return compared


@dataclass(frozen=True)
class _Layout:
    """How a pack is padded and shared among `ranks`."""

    partition: Partition
    ranks: int
    multiple: int  # of the least padding
    required: int  # of the offsets that a splitter returns
    last_only: bool

    def padded(self, offsets: list[int], multiple: int) -> list[int]:
        return pad_offsets(offsets, multiple, last_only=self.last_only)

    def positions(self, offsets: Any, ranks: int, rank: int) -> Tensor:
        return torch.as_tensor(self.partition(torch.tensor(offsets, dtype=torch.int32), ranks, rank), dtype=torch.int64)


def _layout(partition: str | Partition, pad_multiple: Callable[[int], int] | None, ranks: int) -> _Layout:
    multiple = pad_multiple(ranks) if pad_multiple else ranks * (1 if partition in ("striped", "contiguous") else 2)
    if type(multiple) is not int or multiple < 1:
        raise UsageError(f"pad_multiple({ranks}) returned {multiple!r}; it must be a positive integer")
    # One rank holds every token in order, so frameworks do not pad for it.
    split = partition if callable(partition) else PARTITIONS[partition] if ranks > 1 else contiguous
    return _Layout(split, ranks, multiple, multiple if pad_multiple else 1, partition == "contiguous")


def _lengths(layout: _Layout, packed: bool, pads: bool, min_length: int, rng: random.Random) -> Iterator[list[int]]:
    """Ever larger lists of lengths: of the documents if `packed`, else of the rows."""
    multiple = layout.multiple
    for number in itertools.count():
        count, longest = 1 + number % 4, multiple * (1 + number // 3)
        lengths = [
            rng.choice((1, multiple + 1, longest, *rng.choices(range(1, longest + 1), k=3))) for _ in range(count)
        ]
        lengths = [length + min_length - 1 for length in lengths]
        if not packed:
            lengths = [lengths[0] + -lengths[0] % multiple] * count
        elif (not pads or number % 5 == 0) and layout.last_only:
            lengths[-1] += -sum(lengths) % multiple
        elif not pads or number % 5 == 0:
            lengths = [length + -length % multiple for length in lengths]
        yield lengths


def _batch(lengths: list[int], packed: bool, shifts: bool, rng: random.Random) -> Batch:
    index = torch.arange(sum(lengths))
    batch = {"tokens": _FIRST_TOKEN + index, "labels": (_FIRST_TOKEN + 1 if shifts else _FIRST_LABEL) + index}
    batch["loss_mask"] = torch.tensor([float(rng.random() < 0.7) for _ in range(len(index))])
    if shifts:
        batch["loss_mask"][torch.tensor(lengths).cumsum(0) - 1] = 0
    batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths])
    return {name: x.view(1 if packed else len(lengths), -1) for name, x in batch.items()}


@dataclass(frozen=True)
class _Sample:
    batch: Batch
    offsets: list[int]  # of the documents, or of the rows
    packed: bool
    shifts: bool
    layout: _Layout

    def check(self, splitter: Callable[..., Any]) -> None:
        __tracebackhide__ = True
        least = self.layout.padded(self.offsets, self.layout.multiple)
        for rank in range(self.layout.ranks):
            try:
                held = self.held(least, rank)
            except ValueError as error:
                multiple = self.layout.multiple
                raise UsageError(f"the partition does not take lengths padded to {multiple}: {error}") from error
            share = self.share_from(splitter, rank)
            stated = share.get("cu_seqlens") if self.packed else None
            try:
                padded = least if stated is None else self.stated_offsets(stated)
                held = held if padded == least else self.held(padded, rank)
            except ValueError as error:
                raise self.fault(rank, f"{error}; with the least padding, the padded offsets are {least}") from error
            if rank == 0:
                agreed = padded
            elif padded != agreed:
                raise self.fault(rank, f"cu_seqlens is {padded}, but on rank 0 it is {agreed}")
            if problem := next(filter(None, (self.difference(name, share, held) for name in self.batch)), None):
                raise self.fault(rank, problem)

    def fault(self, rank: int, problem: str) -> KernelFault:
        given = f"cu_seqlens={self.offsets}" if self.packed else f"a batch of {list(self.batch['tokens'].shape)}"
        return KernelFault(f"rank {rank} of {self.layout.ranks}, given {given}: {problem}")

    def token(self, index: int) -> str:
        document = bisect.bisect_right(self.offsets, index) - 1
        return f"token {index - self.offsets[document]} of {'document' if self.packed else 'row'} {document}"

    def share_from(self, splitter: Callable[..., Any], rank: int) -> Mapping[str, Any]:
        cu_seqlens = torch.tensor(self.offsets, dtype=torch.int32) if self.packed else None
        given = {name: x.clone() for name, x in self.batch.items() if not (self.shifts and name == "labels")}
        try:
            share = splitter(given, cu_seqlens, self.layout.ranks, rank)
        except Exception as error:
            raise self.fault(rank, f"the splitter raised {type(error).__name__}: {error}") from error
        if not isinstance(share, Mapping):
            names = ", ".join(self.batch)
            raise self.fault(rank, f"the splitter returned a {type(share).__name__}, not a dict of {names}")
        for name in self.batch:
            if (got := share.get(name)) is None:
                raise self.fault(rank, f"{name} is missing; if the splitter has none, leave it out of fields")
            if not isinstance(got, Tensor):
                raise self.fault(rank, f"{name} is a {type(got).__name__}, not a tensor")
        return share

    def stated_offsets(self, stated: Any) -> list[int]:
        """The splitter's own offsets, which may end in further documents of padding alone."""
        offsets = stated.tolist() if isinstance(stated, Tensor) else stated
        if not isinstance(offsets, list | tuple) or not all(isinstance(x, Integral) for x in offsets):
            raise ValueError(f"cu_seqlens is {offsets!r}, not a row of integers")
        offsets = checked_offsets([int(x) for x in offsets])
        if offsets != self.layout.padded(offsets, self.layout.required):
            raise ValueError(f"cu_seqlens is {offsets}, which is not padded to {self.layout.required}")
        return offsets

    def held(self, padded: list[int], rank: int) -> Tensor:
        """The index, before padding, of the token at each place of a rank's share."""
        index = self.batch["tokens"] - _FIRST_TOKEN
        if self.packed:
            real = real_positions(self.offsets, padded[: len(self.offsets)])
            index = torch.full((1, padded[-1]), _PADDING).index_copy_(1, real, index)
        offsets = padded if self.packed else None
        return split_batch({"index": index}, offsets, self.layout.ranks, rank, self.layout.positions)["index"]

    def difference(self, name: str, share: Mapping[str, Any], held: Tensor) -> str | None:
        got, idle = share[name].cpu(), held == _PADDING
        wanted = self.batch[name].flatten()[held].masked_fill(idle, 0)
        if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
            unstated = self.packed and share.get("cu_seqlens") is None and got.numel() != held.numel()
            advice = ". If it pads in another way, have it return its cu_seqlens" if unstated else ""
            return f"{name} is {got.dtype} {list(got.shape)}, and should be {wanted.dtype} {list(wanted.shape)}{advice}"
        if is_next := self.shifts and name == "labels":
            idle |= torch.isin(held + 1, torch.tensor(self.offsets))
        # Padding may hold anything, so long as it stays out of the loss.
        ignores = name == "labels" and "loss_mask" not in self.batch
        wrong = got != wanted if name == "loss_mask" else torch.where(idle, (got >= 0) & ignores, got != wanted)
        if not wrong.any():
            return None
        at = tuple(wrong.nonzero()[0].tolist())
        value, index = got[at].item(), int(held[at])
        first = {"tokens": _FIRST_TOKEN, "labels": _FIRST_TOKEN if is_next else _FIRST_LABEL}
        source, whose = int(value) - first[name] if name in first else _PADDING, "" if is_next else "that of "
        origin = f", {whose}{self.token(source)}" if 0 <= source < self.offsets[-1] else ""
        if idle[at]:
            reason = "it is padding" if index == _PADDING else f"nothing follows {self.token(index)}"
            right = f"{'negative, with no loss_mask' if ignores else 0.0}, as {reason}"
        else:
            right = f"{wanted[at].item()}, {whose}{self.token(index + is_next)}"
        return f"{name}{list(at)} is {value}{origin}; it should be {right}"

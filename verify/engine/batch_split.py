"""Checks a training loop's own code for padding a batch and splitting it among context-parallel ranks."""

import bisect
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...fixtures.space import offsets_of
from ...refs.batches import Batch, pad_batch, split_batch
from ..errors import KernelFault, UsageError, unknown
from ..settings import rank_counts
from ..spec.declaration import DEFAULT_RANKS, PARTITIONS

# No two tokens or labels are equal, so a wrong one says where it came from.
_FIRST_ID = {"tokens": 100_000, "labels": 200_000}
_PLACE = "place"  # a field of the expected batch: 1 + the token's index before padding, and so 0 for padding


def check_batch_split(
    splitter: Callable[..., Mapping[str, Any]],
    partition: str | Callable[..., Any] = "zigzag",
    *,
    packed: bool = True,
    pads: bool = True,
    pad_multiple: Callable[[int], int] | None = None,
    ranks: Iterable[int] | int = DEFAULT_RANKS,
    cases: int = 30,
    seed: int = 0,
) -> int:
    """Compares `splitter(batch, cu_seqlens, ranks, rank)` with the reference, and returns how many shares it compared.

    `batch` has `tokens`, `labels`, `loss_mask` and `position_ids`: `[1,T]` with int32 offsets if `packed`, else `[B,S]`
    with None. The splitter returns that rank's share of each, and may add the padded `cu_seqlens`. Unless `pads` is
    off, packed documents come unpadded. `partition` and `pad_multiple` are those of `@kernel`; `cases` is for each of
    `ranks`. The first difference raises `KernelFault`, and small batches come first.
    """
    __tracebackhide__ = True
    if not callable(splitter):
        raise UsageError(f"splitter={splitter!r} must be a function of (batch, cu_seqlens, ranks, rank)")
    if not callable(partition) and partition not in PARTITIONS:
        raise unknown("partition", partition, PARTITIONS)
    if type(cases) is not int or cases < 1:
        raise UsageError(f"cases={cases!r} must be a positive integer")
    split = partition if callable(partition) else PARTITIONS[partition]
    last_only, rng, compared = partition == "contiguous", random.Random(seed), 0

    def positions(offsets: Any, count: int, rank: int) -> Tensor:
        return torch.as_tensor(split(torch.tensor(offsets, dtype=torch.int32), count, rank), dtype=torch.int64)

    for count in rank_counts(ranks) or DEFAULT_RANKS:
        multiple = pad_multiple(count) if pad_multiple else count * (1 if partition in ("striped", "contiguous") else 2)
        if type(multiple) is not int or multiple < 1:
            raise UsageError(f"pad_multiple({count}) returned {multiple!r}; it must be a positive integer")
        for lengths in itertools.islice(_lengths(multiple, packed, pads, last_only, rng), cases):
            sample = _Sample(_batch(lengths, packed, rng), offsets_of(lengths), packed, count)
            whole, padded = sample.batch | {_PLACE: sample.batch["tokens"] - _FIRST_ID["tokens"] + 1}, None
            if packed:
                whole, padded = pad_batch(whole, sample.offsets, multiple, last_only=last_only)
            for rank in range(count):
                try:
                    expected = split_batch(whole, padded, count, rank, positions)
                except ValueError as error:
                    raise UsageError(f"the partition does not take lengths padded to {multiple}: {error}") from error
                if problem := sample.difference(sample.share_from(splitter, rank), expected, padded):
                    raise KernelFault(f"{sample.about(rank)}: {problem}")
                compared += 1
    return compared


def _lengths(multiple: int, packed: bool, pads: bool, last_only: bool, rng: random.Random) -> Iterator[list[int]]:
    """Ever larger lists of lengths: of the documents if `packed`, else of the rows."""
    for number in itertools.count():
        count, longest = 1 + number % 4, multiple * (1 + number // 3)
        lengths = [
            rng.choice((1, multiple + 1, longest, *rng.choices(range(1, longest + 1), k=3))) for _ in range(count)
        ]
        if not packed:
            lengths = [lengths[0] + -lengths[0] % multiple] * count
        elif (not pads or number % 5 == 0) and last_only:
            lengths[-1] += -sum(lengths) % multiple
        elif not pads or number % 5 == 0:
            lengths = [length + -length % multiple for length in lengths]
        yield lengths


def _batch(lengths: list[int], packed: bool, rng: random.Random) -> Batch:
    index = torch.arange(sum(lengths))
    batch = {name: first + index for name, first in _FIRST_ID.items()}
    batch["loss_mask"] = torch.tensor([float(rng.random() < 0.7) for _ in range(len(index))])
    batch["position_ids"] = torch.cat([torch.arange(length) for length in lengths])
    return {name: x.view(1 if packed else len(lengths), -1) for name, x in batch.items()}


@dataclass(frozen=True)
class _Sample:
    batch: Batch
    offsets: list[int]  # of the documents, or of the rows
    packed: bool
    ranks: int

    def about(self, rank: int) -> str:
        given = f"cu_seqlens={self.offsets}" if self.packed else f"a batch of {list(self.batch['tokens'].shape)}"
        return f"rank {rank} of {self.ranks}, given {given}"

    def token(self, index: int) -> str:
        document = bisect.bisect_right(self.offsets, index) - 1
        return f"token {index - self.offsets[document]} of {'document' if self.packed else 'row'} {document}"

    def share_from(self, splitter: Callable[..., Any], rank: int) -> Any:
        cu_seqlens = torch.tensor(self.offsets, dtype=torch.int32) if self.packed else None
        try:
            return splitter({name: x.clone() for name, x in self.batch.items()}, cu_seqlens, self.ranks, rank)
        except Exception as error:
            raise KernelFault(f"{self.about(rank)}: the splitter raised {type(error).__name__}: {error}") from error

    def difference(self, share: Any, expected: Batch, padded: list[int] | None) -> str | None:
        if not isinstance(share, Mapping):
            return f"the splitter returned a {type(share).__name__}, not a dict of {', '.join(self.batch)}"
        for name in self.batch:
            if not isinstance(got := share.get(name), Tensor):
                return f"{name} is missing" if got is None else f"{name} is a {type(got).__name__}, not a tensor"
            wanted = expected[name]
            if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
                return f"{name} is {got.dtype} {list(got.shape)}, and should be {wanted.dtype} {list(wanted.shape)}"
            if len(wrong := (got.cpu() != wanted).nonzero()):
                at = tuple(wrong[0].tolist())
                value, place = got[at].item(), int(expected[_PLACE][at])
                source = int(value) - _FIRST_ID[name] if name in _FIRST_ID else -1
                origin = f", that of {self.token(source)}" if 0 <= source < self.offsets[-1] else ""
                belongs = f"that of {self.token(place - 1)}" if place else "as it is padding"
                return f"{name}{list(at)} is {value}{origin}; it should be {wanted[at].item()}, {belongs}"
        if padded and share.get("cu_seqlens") is not None:
            offsets = torch.as_tensor(share["cu_seqlens"]).tolist()
            return None if offsets == padded else f"cu_seqlens is {offsets}; the padded offsets are {padded}"
        return None

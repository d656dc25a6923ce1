"""Which tokens each context-parallel rank holds, and the padding that makes documents divide.

Offsets are cumulative document lengths with a leading 0. A partition returns int64 positions, in the rank's order.
"""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor

Offsets = Tensor | Sequence[int]


def checked_offsets(cu_seqlens: Offsets, name: str = "cu_seqlens", rows: int | None = None) -> list[int]:
    """Returns the offsets as a list. Raises ValueError unless they rise from 0 to at most `rows`."""
    offsets = cu_seqlens.tolist() if isinstance(cu_seqlens, Tensor) else list(cu_seqlens)
    if not offsets or offsets[0] != 0:
        raise ValueError(f"{name}={offsets} must start at 0; put a 0 before a list of document ends")
    if any(end < start for start, end in itertools.pairwise(offsets)):
        raise ValueError(f"{name}={offsets} must not decrease; it holds offsets, not lengths")
    if rows is not None and offsets[-1] > rows:
        raise ValueError(f"{name} ends at {offsets[-1]}, past the {rows} rows that there are")
    return offsets


def pad_offsets(cu_seqlens: Offsets, multiple: int, *, last_only: bool = False) -> list[int]:
    """Returns the offsets after padding each document's end to `multiple`, or with `last_only` the whole pack's."""
    if multiple < 1:
        raise ValueError(f"multiple={multiple} must be at least 1")
    offsets = checked_offsets(cu_seqlens)
    if last_only:
        return [*offsets[:-1], offsets[-1] + -offsets[-1] % multiple]
    lengths = (end - start for start, end in itertools.pairwise(offsets))
    return [0, *itertools.accumulate(length + -length % multiple for length in lengths)]


def real_positions(cu_seqlens: Offsets, padded: Offsets) -> Tensor:
    """Returns where each real token sits in the padded pack."""
    real, starts = torch.tensor(checked_offsets(cu_seqlens)), torch.tensor(checked_offsets(padded, "padded"))
    if len(real) != len(starts) or (starts.diff() < real.diff()).any():
        raise ValueError(f"padded={starts.tolist()} has no room for the documents of cu_seqlens={real.tolist()}")
    return torch.arange(int(real[-1])) + (starts - real)[:-1].repeat_interleave(real.diff())


def contiguous(cu_seqlens: Offsets, ranks: int, rank: int) -> Tensor:
    """Returns part `rank` of `ranks` equal parts of the whole pack."""
    (tokens,) = _documents([0, checked_offsets(cu_seqlens)[-1]], ranks, rank, ranks, "ranks", "equal parts")
    return tokens.view(ranks, len(tokens) // ranks)[rank]


def striped(cu_seqlens: Offsets, ranks: int, rank: int) -> Tensor:
    """Returns every `ranks`-th token of each document."""
    return torch.cat([tokens[rank::ranks] for tokens in _documents(cu_seqlens, ranks, rank, ranks, "ranks", "stripes")])


def zigzag(cu_seqlens: Offsets, ranks: int, rank: int) -> Tensor:
    """Returns chunk `rank` from the front and from the back of each document's 2 x ranks, to balance causal work."""
    chunks = 2 * ranks
    documents = _documents(cu_seqlens, ranks, rank, chunks, "2 * ranks", "zigzag chunks")
    return torch.cat([x.view(chunks, len(x) // chunks)[[rank, chunks - 1 - rank]].flatten() for x in documents])


def hybrid_zigzag(cu_seqlens: Offsets, ranks: int, rank: int, *, ulysses: int) -> Tensor:
    """Zigzag over `ranks / ulysses` ring ranks, then `ulysses` equal parts. `rank` is ring rank x `ulysses` + part."""
    if ulysses < 1 or ranks % ulysses:
        raise ValueError(f"ulysses={ulysses} must divide ranks={ranks}")
    _check_rank(ranks, rank)
    share = zigzag(cu_seqlens, ranks // ulysses, rank // ulysses)
    if len(share) % ulysses:
        raise ValueError(f"a ring rank's {len(share)} tokens do not split into ulysses = {ulysses} parts; pad them")
    return share.view(ulysses, len(share) // ulysses)[rank % ulysses]


def zigzag_2d(cu_seqlens: Offsets, ranks: int, rank: int, *, tp_y: int) -> Tensor:
    """Returns `tp_y` zigzag shares in a row, for 2D tensor parallelism, which cuts a rank's tokens into `tp_y`."""
    if tp_y < 1:
        raise ValueError(f"tp_y={tp_y} must be at least 1")
    chunks = 2 * ranks * tp_y
    own = [chunk for part in range(rank * tp_y, (rank + 1) * tp_y) for chunk in (part, chunks - 1 - part)]
    documents = _documents(cu_seqlens, ranks, rank, chunks, "2 * ranks * tp_y", "zigzag chunks")
    return torch.cat([x.view(chunks, len(x) // chunks)[own].flatten() for x in documents])


def permuted(cu_seqlens: Offsets, ranks: int, rank: int, *, order: Tensor | Sequence[int]) -> Tensor:
    """Returns part `rank` of a permutation of the whole pack, as adaptive context parallelism splits it."""
    order, total = torch.as_tensor(order), checked_offsets(cu_seqlens)[-1]
    if order.shape != (total,) or not order.sort().values.eq(torch.arange(total)).all():
        raise ValueError(f"order must hold each of the positions 0..{total - 1} once")
    return order.long()[contiguous(cu_seqlens, ranks, rank)]


def causal_work(cu_seqlens: Offsets, positions: Tensor) -> int:
    """Counts the query-key pairs that causal attention within each document gives the queries at `positions`."""
    offsets = torch.tensor(checked_offsets(cu_seqlens))
    if len(outside := positions[(positions < 0) | (positions >= offsets[-1])]):
        raise ValueError(f"position {int(outside[0])} lies outside the {int(offsets[-1])} tokens of cu_seqlens")
    starts = offsets[:-1].repeat_interleave(offsets.diff())
    return int((positions - starts[positions] + 1).sum())


def _check_rank(ranks: int, rank: int) -> None:
    if not 0 <= rank < ranks:
        raise ValueError(f"rank={rank} must lie in 0..{ranks - 1}: it is the rank within the group of {ranks}")


def _documents(cu_seqlens: Offsets, ranks: int, rank: int, multiple: int, formula: str, pieces: str) -> list[Tensor]:
    _check_rank(ranks, rank)
    spans = list(itertools.pairwise(checked_offsets(cu_seqlens))) or [(0, 0)]
    for start, end in spans:
        if spare := (end - start) % multiple:
            raise ValueError(
                f"length {end - start} does not split into {formula} = {multiple} {pieces}; "
                f"pad it to {end - start - spare + multiple}"
            )
    return [torch.arange(start, end) for start, end in spans]

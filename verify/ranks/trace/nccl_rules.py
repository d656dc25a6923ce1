"""Reads the journals of a call that has returned, for what gloo allows and NCCL does not."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .journal import Entry, Snapshot
from .layouts import IN_PLACE

_BATCH_THEM = "Post them together with batch_isend_irecv, or have one side receive first"

Messages = dict[tuple[int, int, str], list[Entry]]  # a rank's calls in order, by that rank, its peer and their group


class Breach(NamedTuple):
    symptom: str
    cause: str


def broken_rule(journals: Sequence[Snapshot]) -> Breach | None:
    """The first thing in these journals, which are by rank, that would fail on NCCL."""
    entries = [journal.entries() for journal in journals]
    messages: Messages = defaultdict(list)
    # A receive may be posted a call ahead, and only a message with both ends here can be judged.
    ends = {(x.kind, x.channel, x.number) for x in itertools.chain(*entries)}
    for rank, calls in enumerate(entries):
        for x in calls:
            if {("send", x.channel, x.number), ("recv", x.channel, x.number)} <= ends:
                messages[rank, x.peers[0], x.group].append(x)
    # With a batch on one side, it depends on how the group was made.
    batched = {(*sorted(key[:2]), key[2]) for key, calls in messages.items() if any(x.batched for x in calls)}
    unbatched = {key: calls for key, calls in messages.items() if (*sorted(key[:2]), key[2]) not in batched}
    breaches = itertools.chain(_single_calls(entries), _tags(messages), _pairs(unbatched), _cycles(entries, unbatched))
    return next(breaches, None)


def misread_by_gloo(journals: Sequence[Snapshot]) -> str:
    """Describes a reduction or a broadcast in place whose strides gloo does not follow either, if there is one."""
    calls = (x for journal in journals for x in journal.entries() if x.strided and x.kind in IN_PLACE)
    return next((f"{x.label} {x.strided}, and gloo may take other elements" for x in calls), "")


def _single_calls(entries: Sequence[Sequence[Entry]]) -> Iterator[Breach]:
    for rank, calls in enumerate(entries):
        for x in calls:
            if x.strided:
                cause = "NCCL does not follow a tensor's strides: pass one that is contiguous"
                yield Breach(f"on rank {rank}, {x.label} {x.strided}", cause)


def _tags(messages: Messages) -> Iterator[Breach]:
    for (rank, peer, group), calls in messages.items():
        receives = (x for x in messages.get((peer, rank, group), ()) if x.kind == "recv")
        for send, receive in zip((x for x in calls if x.kind == "send"), receives):
            if send.tag != receive.tag:
                yield Breach(
                    f"on NCCL, rank {rank}'s {send.label} with tag {send.tag} would arrive in rank {peer}'s "
                    f"{receive.label} with tag {receive.tag}",
                    "NCCL ignores tags, and matches messages by their order: post the receives in that of the sends",
                )


def _pairs(unbatched: Messages) -> Iterator[Breach]:
    """The unbatched calls between two ranks run one after another."""
    for (rank, peer, group), calls in unbatched.items():
        for place, (own, other) in enumerate(zip(calls, unbatched.get((peer, rank, group), ()))):
            if own.kind != other.kind:
                continue
            # Once they are connected, a small send may fit NCCL's buffers.
            if own.kind == "recv" or (place == 0 and not own.connected):
                yield Breach(
                    f"on NCCL, rank {rank}'s {own.label} and rank {peer}'s {other.label} would wait for each other, "
                    "and hang or raise",
                    f"NCCL runs the unbatched sends and receives of two ranks one after another. {_BATCH_THEM}",
                )
            break


def _cycles(entries: Sequence[Sequence[Entry]], unbatched: Messages) -> Iterator[Breach]:
    """A rank's first unbatched call with a peer blocks until the peer makes its own first one with that rank."""
    firsts = {id(calls[0]) for calls in unbatched.values() if not calls[0].connected}
    queues = {rank: [x for x in calls if id(x) in firsts] for rank, calls in enumerate(entries)}

    def is_met(rank: int) -> bool:
        own = queues[rank][0]
        return any((x.peers[0], x.group) == (rank, own.group) for x in queues[own.peers[0]][:1])

    while (rank := next((x for x in queues if queues[x] and is_met(x)), None)) is not None:
        queues[queues[rank].pop(0).peers[0]].pop(0)
    if stuck := [f"rank {rank} in {calls[0].label}" for rank, calls in queues.items() if calls]:
        yield Breach(
            f"on NCCL the ranks would deadlock: {'; '.join(stuck[:4])}",
            f"on NCCL an unbatched send or receive waits for its peer, and these do so in a circle. {_BATCH_THEM}",
        )

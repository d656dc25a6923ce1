"""Reads the ranks' journals to prove that their collectives do not match, or that they are deadlocked."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from .journal import NO_ENTRY, OUTSIDER, Entry, Snapshot

ANY_SOURCE = "recv from any rank"
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_MOST_CLAUSES = 8


class Traffic:
    """The operations of all ranks during one request. `snapshots` leaves out the ranks that have not begun it."""

    def __init__(self, ranks: int, snapshots: Mapping[int, Snapshot], returned: Collection[int]) -> None:
        self.ranks, self.snapshots, self.returned = ranks, snapshots, returned
        self.complete = not any(snapshot.status.overflowed for snapshot in snapshots.values())
        self.entries = {rank: snapshot.entries() for rank, snapshot in sorted(snapshots.items())}
        self.operations: defaultdict[tuple[str, int], dict[int, Entry]] = defaultdict(dict)
        for rank, entries in self.entries.items():
            for entry in entries:
                self.operations[entry.channel, entry.number][rank] = entry
        self.waits = {
            rank: self.entries[rank][snapshot.status.waiting]
            for rank, snapshot in snapshots.items()
            if snapshot.status.waiting != NO_ENTRY and rank not in returned
        }

    def mismatch(self) -> str | None:
        """Describes the first operation that the ranks call differently, or that one has returned without calling."""
        for calls in self.operations.values():
            if found := self._disagreement(calls) or self._split_mismatch(calls):
                return f"the ranks' collectives do not match: {found}"
        # A rank that waits for one that has returned is reported as deadlocked instead.
        if self.complete and len(self.returned) == self.ranks:
            for calls in self.operations.values():
                if found := self._missing_ranks(calls):
                    return f"the ranks' collectives do not match: {found}"
        return None

    def deadlocked(self) -> bool:
        """Whether a rank waits for one that has returned, that runs no kernel, or that in turn waits for it."""
        if not self.complete:
            return False
        free = {rank for rank in range(self.ranks) if rank not in self.returned}
        free -= {rank for rank in self.waits if not self.snapshots[rank].status.threaded}
        needs = {rank: self._awaited_ranks(rank, entry) for rank, entry in self.waits.items()}
        while needs:
            unblocked = [
                rank
                for rank, absent in needs.items()
                if absent <= free or (self.waits[rank].kind == ANY_SOURCE and absent & free)
            ]
            if not unblocked:
                return True
            free.update(unblocked)
            needs = {rank: absent for rank, absent in needs.items() if rank not in unblocked}
        return False

    def describe_ranks(self) -> str:
        """Says where each rank is: "rank 2 is in reduce_scatter #3 (ring.py:88); ranks 0, 1 and 3 have returned"."""
        states: defaultdict[str, list[int]] = defaultdict(list)
        for rank in range(self.ranks):
            if rank in self.waits:
                states[f"in {self.waits[rank].label}"].append(rank)
            elif rank not in self.returned:
                last = self.entries.get(rank) if self.complete else None
                states["still running" + (f", after {last[-1].label}" if last else "")].append(rank)
        # If not all fit, prefer the ranks that are still running: the others most likely wait for them.
        shown = sorted(states, key=lambda state: state.startswith("in "))[:_MOST_CLAUSES]
        clauses = [f"{self._clause(ranks, 'is', 'are')} {state}" for state, ranks in states.items() if state in shown]
        if rest := [rank for state, ranks in states.items() if state not in shown for rank in ranks]:
            clauses.append(f"{self._clause(rest, 'is', 'are')} elsewhere")
        if self.returned:
            clauses.append(f"{self._clause(self.returned, 'has', 'have')} returned")
        return "; ".join(clauses)

    def _awaited_ranks(self, rank: int, entry: Entry) -> set[int]:
        """Returns the ranks that must still make a call before `rank` can finish `entry`."""
        if entry.kind == ANY_SOURCE:
            sent = sum(x.kind == "send" and rank in x.peers for xs in self.entries.values() for x in xs)
            asked = sum(
                x.kind in ("recv", ANY_SOURCE) for x in self.entries[rank][: self.snapshots[rank].status.waiting]
            )
            return set() if sent > asked else set(entry.peers) - {rank}
        if entry.kind == "send" and any(x.kind == ANY_SOURCE for x in self.entries.get(entry.peers[0], ())):
            return set()
        absent = set(entry.peers) - set(self.operations[entry.channel, entry.number])
        if entry.kind in _ROOTED and len(entry.peers) > 2:  # a rank may finish before a third one arrives
            return absent & {*self.returned, OUTSIDER}
        return absent

    def _missing_ranks(self, calls: Mapping[int, Entry]) -> str | None:
        """Describes a collective that some of its ranks will never call."""
        if _is_message(entry := next(iter(calls.values()))):
            return None
        calling = f"{self._clause(calls, 'calls', 'call')} {entry.label}"
        if absent := {rank for rank in entry.peers if rank in self.returned and rank not in calls}:
            return f"{calling}; {self._clause(absent, 'has', 'have')} returned without it"
        return f"{calling}, which has ranks outside the kernel's group" if OUTSIDER in entry.peers else None

    def _disagreement(self, calls: Mapping[int, Entry]) -> str | None:
        """Describes an operation whose calls differ in kind or signature."""
        kinds = {entry.kind for entry in calls.values() if not _is_message(entry)}
        if len(kinds) < 2 and len({entry.signature for entry in calls.values() if entry.signature}) < 2:
            return None
        by_call: defaultdict[str, list[int]] = defaultdict(list)
        for rank, entry in calls.items():
            by_call[f"{entry.label} {entry.signature}".rstrip()].append(rank)
        clauses = [f"{self._clause(ranks, 'calls', 'call')} {call}" for call, ranks in by_call.items()]
        return "; ".join(clauses[:_MOST_CLAUSES])

    @staticmethod
    def _split_mismatch(calls: Mapping[int, Entry]) -> str | None:
        """Describes an all-to-all in which a rank sends another number of bytes than its peer expects."""
        places = {rank: entry.peers.index(rank) for rank, entry in calls.items() if entry.split_bytes}
        for source, i in places.items():
            for target, j in places.items():
                if (sent := calls[source].split_bytes[0][j]) != (expected := calls[target].split_bytes[1][i]):
                    return (
                        f"in {calls[source].label}, rank {source} sends {sent} bytes to rank {target}, "
                        f"which expects {expected}"
                    )
        return None

    def _clause(self, ranks: Collection[int], singular: str, plural: str) -> str:
        return f"{name_ranks(ranks, self.ranks)} {plural if 1 < len(ranks) < self.ranks else singular}"


def _is_message(entry: Entry) -> bool:
    return entry.kind in ("send", "recv", ANY_SOURCE)


def name_ranks(ranks: Iterable[int], count: int) -> str:
    """Names some of `count` ranks for a message: "rank 2", "ranks 0, 1 and 4..7" or "every rank"."""
    runs: list[list[int]] = []
    for rank in (chosen := sorted(ranks)):
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    if len(chosen) in (1, count):
        return f"rank {chosen[0]}" if len(chosen) == 1 else "every rank"
    words: Sequence[str] = [x for run in runs for x in ([f"{run[0]}..{run[-1]}"] if len(run) > 3 else map(str, run))]
    return f"ranks {', '.join(words[:-1])} and {words[-1]}" if len(words) > 1 else f"ranks {words[0]}"

"""What the ranks' journals prove: that their collectives do not match, or that some can never go on."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from .journal import NOTHING, OUTSIDER, Entry, Page

ANY_SOURCE = "recv from any rank"
_ROOTED = ("broadcast", "reduce", "gather", "scatter")
_MOST_CLAUSES = 8


class Traffic:
    """The operations of one request. `pages` leaves out the ranks that have not begun it.

    With NCCL no wait shows: it is the GPU that waits.
    """

    def __init__(self, ranks: int, pages: Mapping[int, Page], returned: Collection[int], shows_waits: bool) -> None:
        self.ranks, self.pages, self.returned, self.shows_waits = ranks, pages, returned, shows_waits
        self.whole = not any(page.status.overflowed for page in pages.values())
        self.entries = {rank: page.entries() for rank, page in sorted(pages.items())}
        self.sides: defaultdict[tuple[str, int], dict[int, Entry]] = defaultdict(dict)
        for rank, entries in self.entries.items():
            for entry in entries:
                self.sides[entry.channel, entry.number][rank] = entry
        self.waits = {
            rank: self.entries[rank][page.status.waiting]
            for rank, page in pages.items()
            if page.status.waiting != NOTHING and rank not in returned
        }

    def mismatch(self) -> str | None:
        """The first operation on which its sides disagree, or that a rank has returned without joining."""
        for sides in self.sides.values():
            if found := self._disagreement(sides) or self._uneven_exchange(sides):
                return f"the ranks' collectives do not match: {found}"
        # Where waits show, a rank that is left alone in one is reported as deadlocked.
        if self.whole and (len(self.returned) == self.ranks or not self.shows_waits):
            for sides in self.sides.values():
                if found := self._left_alone(sides):
                    return f"the ranks' collectives do not match: {found}"
        return None

    def deadlocked(self) -> bool:
        """Whether a rank waits for one that has returned, that runs no kernel, or that in turn waits for it."""
        if not self.whole:
            return False
        free = {rank for rank in range(self.ranks) if rank not in self.returned}
        free -= {rank for rank in self.waits if not self.pages[rank].status.threaded}
        needs = {rank: self._absent(rank, entry) for rank, entry in self.waits.items()}
        while needs:
            served = [
                rank
                for rank, absent in needs.items()
                if absent <= free or (self.waits[rank].title == ANY_SOURCE and absent & free)
            ]
            if not served:
                return True
            free.update(served)
            needs = {rank: absent for rank, absent in needs.items() if rank not in served}
        return False

    def whereabouts(self) -> str:
        """Such as "rank 2 is in reduce_scatter #3 (ring.py:88); ranks 0, 1 and 3 have returned"."""
        states: defaultdict[str, list[int]] = defaultdict(list)
        for rank in range(self.ranks):
            if rank in self.waits:
                states[f"in {self.waits[rank].label}"].append(rank)
            elif rank not in self.returned:
                last = self.entries.get(rank) if self.whole else None
                states["still running" + (f", after {last[-1].label}" if last else "")].append(rank)
        # Among many, the ranks that wait for nobody are the ones to look at.
        shown = sorted(states, key=lambda state: state.startswith("in "))[:_MOST_CLAUSES]
        told = [f"{self._clause(ranks, 'is', 'are')} {state}" for state, ranks in states.items() if state in shown]
        if rest := [rank for state, ranks in states.items() if state not in shown for rank in ranks]:
            told.append(f"{self._clause(rest, 'is', 'are')} elsewhere")
        if self.returned:
            told.append(f"{self._clause(self.returned, 'has', 'have')} returned")
        return "; ".join(told)

    def _absent(self, rank: int, entry: Entry) -> set[int]:
        """The ranks that have yet to do their part."""
        if entry.title == ANY_SOURCE:
            sent = sum(x.title == "send" and rank in x.partners for xs in self.entries.values() for x in xs)
            asked = sum(x.title in ("recv", ANY_SOURCE) for x in self.entries[rank][: self.pages[rank].status.waiting])
            return set() if sent > asked else set(entry.partners) - {rank}
        if entry.title == "send" and any(x.title == ANY_SOURCE for x in self.entries.get(entry.partners[0], ())):
            return set()
        absent = set(entry.partners) - set(self.sides[entry.channel, entry.number])
        if entry.title in _ROOTED and len(entry.partners) > 2:  # a rank may be through before a third one has come
            return absent & {*self.returned, OUTSIDER}
        return absent

    def _left_alone(self, sides: Mapping[int, Entry]) -> str | None:
        if _is_message(entry := next(iter(sides.values()))):
            return None
        calling = f"{self._clause(sides, 'calls', 'call')} {entry.label}"
        if absent := {rank for rank in entry.partners if rank in self.returned and rank not in sides}:
            return f"{calling}; {self._clause(absent, 'has', 'have')} returned without it"
        return f"{calling}, which has ranks outside the kernel's group" if OUTSIDER in entry.partners else None

    def _disagreement(self, sides: Mapping[int, Entry]) -> str | None:
        titles = {entry.title for entry in sides.values() if not _is_message(entry)}
        if len(titles) < 2 and len({entry.terms for entry in sides.values() if entry.terms}) < 2:
            return None
        calls: defaultdict[str, list[int]] = defaultdict(list)
        for rank, entry in sides.items():
            calls[f"{entry.label} {entry.terms}".rstrip()].append(rank)
        told = [f"{self._clause(ranks, 'calls', 'call')} {call}" for call, ranks in calls.items()]
        return "; ".join(told[:_MOST_CLAUSES])

    @staticmethod
    def _uneven_exchange(sides: Mapping[int, Entry]) -> str | None:
        places = {rank: entry.partners.index(rank) for rank, entry in sides.items() if entry.amounts}
        for source, i in places.items():
            for target, j in places.items():
                if (sent := sides[source].amounts[0][j]) != (expected := sides[target].amounts[1][i]):
                    return (
                        f"in {sides[source].label}, rank {source} sends {sent} bytes to rank {target}, "
                        f"which expects {expected}"
                    )
        return None

    def _clause(self, ranks: Collection[int], singular: str, plural: str) -> str:
        return f"{name_ranks(ranks, self.ranks)} {plural if 1 < len(ranks) < self.ranks else singular}"


def _is_message(entry: Entry) -> bool:
    return entry.title in ("send", "recv", ANY_SOURCE)


def name_ranks(ranks: Iterable[int], count: int) -> str:
    """Such as "ranks 0, 1 and 4..7"."""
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

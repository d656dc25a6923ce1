"""Cycles through all ranks that share no directed link, so that several rings can run at once."""

import functools
import itertools
import random
from collections.abc import Sequence

Cycles = tuple[tuple[int, ...], ...]

# Four and six ranks do not have ranks - 1 such cycles; these are as many as there can be.
_EXCEPTIONS = {1: "0", 2: "01", 4: "0123 0321", 6: "012345 021354 041532 052431"}


@functools.cache
def hamiltonian_cycles(ranks: int) -> Cycles:
    """Returns `ranks - 1` cycles through all ranks, which use every directed link once; the same in every process.

    Four ranks have only 2 such cycles, and six have 4.
    """
    if ranks < 1:
        raise ValueError(f"ranks={ranks} must be at least 1")
    if ranks in _EXCEPTIONS:
        return tuple(tuple(map(int, cycle)) for cycle in _EXCEPTIONS[ranks].split())
    if ranks % 2:  # Walecki: one rank is the hub, and a zigzag through the others turns round it
        rim = ranks - 1
        zigzag = [(n + 1) // 2 if n % 2 else -n // 2 for n in range(rim)]
        return tuple((rim, *((turn + n) % rim for n in zigzag)) for turn in range(rim))
    # The new rank goes into one link of each cycle. Those links, if they form a path, close into one more cycle.
    cycles, new = hamiltonian_cycles(ranks - 1), ranks - 1
    path, cycle_after = _path_across(cycles)
    grown = []
    for tail in path[:-1]:
        cycle = cycles[cycle_after[tail]]
        grown.append((*cycle[: cycle.index(tail) + 1], new, *cycle[cycle.index(tail) + 1 :]))
    return (*grown, (*path, new))


def successors(cycle: Sequence[int]) -> dict[int, int]:
    """Maps each rank to the next one in the cycle."""
    return dict(itertools.pairwise([*cycle, cycle[0]]))


def _path_across(cycles: Cycles) -> tuple[list[int], dict[int, int]]:
    """Finds a path through all ranks with one link from each cycle, and the cycle of the link that leaves each rank.

    A seeded hill climb: add a link of an unused cycle at a loose end, in place of the one link that is in its way.
    """
    rng, ranks = random.Random(0), range(len(cycles[0]))
    ahead = [successors(cycle) for cycle in cycles]
    behind = [successors(cycle[::-1]) for cycle in cycles]
    after: dict[int, int] = {}
    before: dict[int, int] = {}
    cycle_after: dict[int, int] = {}

    def pick(choices: Sequence[int]) -> int:
        return choices[int(rng.random() * len(choices))]  # only random() is the same in every Python

    def unlink(tail: int) -> None:
        del before[after.pop(tail)], cycle_after[tail]

    def walk(rank: int) -> list[int]:
        path = [rank]
        while path[-1] in after:
            path.append(after[path[-1]])
        return path

    while unused := sorted(set(range(len(cycles))) - set(cycle_after.values())):
        cycle = pick(unused)
        if rng.random() < 0.5:
            tail = pick([rank for rank in ranks if rank not in after])
            head = ahead[cycle][tail]
        else:
            head = pick([rank for rank in ranks if rank not in before])
            tail = behind[cycle][head]
        # To close a loop and displace a link is a step back, taken only now and then, to leave a dead end.
        if (tail in after or head in before) and tail in walk(head) and rng.random() * len(ranks) ** 2 > 1:
            continue
        if tail in after:
            unlink(tail)
        if head in before:
            unlink(before[head])
        if (loop := walk(head))[-1] == tail:  # it would close a loop, so open that elsewhere
            unlink(pick(loop[:-1]))
        after[tail], before[head], cycle_after[tail] = head, tail, cycle
    return walk(next(rank for rank in ranks if rank not in before)), cycle_after


def checked_cycles(cycles: Sequence[Sequence[int]], ranks: int) -> Cycles:
    """Returns a caller's cycles as tuples, after checking that each visits every rank and that none share a link."""
    if not cycles:
        raise ValueError("cycles is empty; give at least one, or None for as many as there are")
    used: dict[tuple[int, int], int] = {}
    for number, cycle in enumerate(cycles):
        if sorted(cycle) != list(range(ranks)):
            raise ValueError(f"cycle {number}, {list(cycle)}, must visit each of the group's ranks 0..{ranks - 1} once")
        for link in successors(cycle).items():
            if used.setdefault(link, number) != number:
                raise ValueError(f"cycles {used[link]} and {number} both go from rank {link[0]} to rank {link[1]}")
    return tuple(map(tuple, cycles))

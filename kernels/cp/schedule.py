"""The plan of adaptive context parallelism: an order of the tokens, and who computes which block when.

Task `a * ranks + b` is rank a's queries against rank b's keys. Either of the two may compute it.
"""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

Rounds = tuple[tuple[int, ...], ...]  # each rank's task in each round, or IDLE
IDLE = -1
_MOST_CELLS = 1024  # along each side of the mask that is clustered
_MOST_LOAD = 6  # of a rank's links in one round, in blocks: K and V count 2, a Q or a result 1
_REFINEMENTS = 4  # iterations of 2-means for each split


@dataclass(frozen=True)
class AdaptivePlan:
    """The order of the tokens and the schedule, from `adaptive_plan`."""

    order: Tensor  # the token at each position; rank r holds part r
    rounds: Rounds
    mask: Tensor  # with its rows and columns in that order
    whole: frozenset[int]  # tasks in which nothing is hidden

    @property
    def ranks(self) -> int:
        return len(self.rounds[0])


def adaptive_plan(mask: Tensor, ranks: int, order: Tensor | None = None) -> AdaptivePlan:
    """Makes the plan for a boolean mask `[B or 1, Hq or 1, S, S]`; every rank gets the same one.

    It serves every layer that has this mask. `order` defaults to `adaptive_order(mask, ranks)`. With `torch.arange(S)`
    the split stays contiguous.
    """
    length = _checked_length(mask, ranks)
    order = adaptive_order(mask, ranks) if order is None else order.cpu()
    if order.is_floating_point() or order.shape != (length,) or not order.sort().values.eq(torch.arange(length)).all():
        raise ValueError(f"order must be an integer tensor that holds each of 0..{length - 1} once")
    places = order.to(mask.device)
    mask = mask[:, :, places][..., places]
    blocks = mask.reshape(-1, ranks, length // ranks, ranks, length // ranks)
    return AdaptivePlan(order, schedule(_tasks(blocks.any((0, 2, 4))), ranks), mask, _tasks(blocks.all((0, 2, 4))))


def adaptive_order(mask: Tensor, ranks: int) -> Tensor:
    """Orders the tokens so that those with similar rows of the mask share a rank, if that saves rounds or tasks."""
    length = _checked_length(mask, ranks)
    visible, size = mask.any((0, 1)), -(-length // _MOST_CELLS)
    cells = F.pad(visible, (0, -length % size) * 2).unflatten(0, (-1, size)).unflatten(2, (-1, size)).any((1, 3))
    kinds = cells.cpu().unique(dim=0, return_inverse=True)[1]  # equal rows start side by side, and ties keep them so
    clustered = _bisected(cells.cpu().double(), kinds.argsort(stable=True), ranks)
    tokens = (clustered[:, None] * size + torch.arange(size)).flatten()

    def cost(order: Tensor) -> tuple[int, int]:
        rows = visible[order.to(mask.device)].unflatten(0, (ranks, -1)).any(1).cpu()
        tasks = _tasks(rows[:, order].unflatten(1, (ranks, -1)).any(2))
        return len(schedule(tasks, ranks)), len(tasks)

    return min(torch.arange(length), tokens[tokens < length], key=cost)


def _bisected(rows: Tensor, members: Tensor, parts: int) -> Tensor:
    """Orders `members` into `parts` equal clusters, by repeated 2-means.

    It computes only with whole numbers, which are exact: principal components could come out differently on two ranks.
    """
    left = len(members) * (parts // 2) // parts
    if not left:
        return members.sort().values
    own = rows[members]
    far = int((own != own[0]).sum(1).argmax())
    direction = own[far] - own[int((own != own[far]).sum(1).argmax())]
    for _ in range(_REFINEMENTS):
        ranking = (own @ direction).argsort(stable=True)
        first, second = ranking[:left].sort().values, ranking[left:].sort().values
        direction = own[second].sum(0) * len(first) - own[first].sum(0) * len(second)
    return torch.cat(
        [_bisected(rows, members[first], parts // 2), _bisected(rows, members[second], parts - parts // 2)]
    )


@functools.lru_cache(maxsize=64)
def schedule(tasks: frozenset[int], ranks: int) -> Rounds:
    """Assigns tasks to ranks in rounds. Ranks first take those of their own queries; idle ones borrow another's."""
    pending, returning = set(tasks), [0] * ranks
    rounds: list[tuple[int, ...]] = []
    while pending or not rounds:
        taken, load, returning, lent = [IDLE] * ranks, returning, [0] * ranks, set()
        for rank in range(ranks):
            others = ((rank - back) % ranks for back in range(1, ranks))
            free = [other for other in others if max(load[rank], load[other]) + 2 <= _MOST_LOAD]
            for owner in ((rank + len(rounds)) % ranks, *free):
                if rank * ranks + owner in pending:
                    taken[rank] = rank * ranks + owner
                    pending.remove(taken[rank])
                    load[rank] += 2
                    load[owner] += 2
                    break
        for rank in (rank for rank in range(ranks) if taken[rank] == IDLE):
            for lender in ((rank + ahead) % ranks for ahead in range(1, ranks)):
                free_to_lend = lender not in lent and max(load[rank], load[lender]) + 1 <= _MOST_LOAD
                if free_to_lend and lender * ranks + rank in pending:
                    taken[rank] = lender * ranks + rank
                    pending.remove(taken[rank])
                    lent.add(lender)
                    for busy in (rank, lender):
                        load[busy] += 1
                        returning[busy] += 1
                    break
        rounds.append(tuple(taken))
    return tuple(rounds)


def _tasks(marked: Tensor) -> frozenset[int]:
    return frozenset(marked.flatten().nonzero().flatten().tolist())


def _checked_length(mask: Tensor, ranks: int) -> int:
    if mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[2] != mask.shape[3] or not mask.numel():
        raise ValueError(f"mask must be boolean and [B or 1, Hq or 1, S, S]; got {mask.dtype} {list(mask.shape)}")
    if ranks < 1 or mask.shape[2] % ranks:
        raise ValueError(f"a mask of {mask.shape[2]} tokens does not split into ranks = {ranks} parts; pad it")
    return mask.shape[2]

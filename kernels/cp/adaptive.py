"""Adaptive attention: only blocks with a visible pair are computed, each on the rank that the plan says."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .algorithm import Algorithm, Block, Job, Queries
from .arguments import check_inputs, whole_mask
from .collectives import Transfer, exchange, size_and_rank
from .local import LocalKernel
from .schedule import IDLE, AdaptivePlan
from .ulysses import axes_of, on_own_heads, own_heads


@dataclasses.dataclass(frozen=True)
class Round:
    """One round, as one rank sees it."""

    block: Block | None  # None if the rank is idle
    queries_from: int | None  # the rank whose queries it borrows
    keys_from: int | None
    queries_to: list[int]  # the ranks that borrow its queries
    keys_to: list[int]


def _round(plan: AdaptivePlan, tasks: Sequence[int], rank: int) -> Round:
    others = {other: divmod(task, plan.ranks) for other, task in enumerate(tasks) if task != IDLE and other != rank}
    borrowers = [[other for other, owners in others.items() if owners[side] == rank] for side in (0, 1)]
    if tasks[rank] == IDLE:
        return Round(None, None, None, *borrowers)
    (a, b), share = divmod(tasks[rank], plan.ranks), len(plan.order) // plan.ranks
    mask = None if tasks[rank] in plan.whole else plan.mask.narrow(2, a * share, share).narrow(3, b * share, share)
    return Round(Block(mask=mask), None if a == rank else a, None if b == rank else b, *borrowers)


def _rounds(
    job: Job[AdaptivePlan], queries: Sequence[Tensor], kv: Tensor
) -> Iterator[tuple[Round, Sequence[Tensor], Tensor]]:
    """Yields each round with the queries and keys of its task, and meanwhile fetches those of the next round."""
    rounds = [_round(job.layout, tasks, job.rank) for tasks in job.layout.rounds]

    def fetch(now: Round) -> Transfer:
        outgoing = dict.fromkeys(now.queries_to, queries) | {rank: [kv] for rank in now.keys_to}
        return exchange(outgoing, _by_rank((now.queries_from, queries), (now.keys_from, [kv])), job.group, kv.device)

    transfer = fetch(rounds[0])
    for number, now in enumerate(rounds, 1):
        arrived = transfer.wait()
        if number < len(rounds):
            transfer = fetch(rounds[number])
        yield now, queries if now.queries_from is None else arrived, kv if now.keys_from is None else arrived[0]


def _by_rank(*pairs: tuple[int | None, Sequence[Tensor]]) -> dict[int, Sequence[Tensor]]:
    return {rank: tensors for rank, tensors in pairs if rank is not None}


class Adaptive(Algorithm[AdaptivePlan]):
    """Runs the plan's rounds. A result or gradient that was computed for another rank is sent back to it."""

    def forward(self, job: Job[AdaptivePlan], q: Tensor, kv: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = job.empty_result(q)
        like = [out, lse.float()]
        for now, queries, keys in _rounds(job, [q], kv):
            result = [x.float() for x in job.forward(now.block, queries[0], keys)] if now.block else []
            returning = _by_rank((now.queries_from, result))
            parts = exchange(returning, dict.fromkeys(now.queries_to, like), job.group, q.device).wait()
            parts += [] if returning else result
            for part, part_lse in zip(parts[::2], parts[1::2]):
                out, lse = self.merge(out, lse, part, part_lse)
        return out, lse

    def backward(self, job: Job[AdaptivePlan], queries: Queries, kv: Tensor) -> tuple[Tensor, Tensor]:
        dq, dkv = (x.new_zeros(x.shape, dtype=torch.float32) for x in (queries.q, kv))
        for now, borrowed, keys in _rounds(job, queries, kv):
            returning: dict[int, Sequence[Tensor]] = {}
            if now.block:
                gradients = job.backward(now.block, Queries(*borrowed), keys)
                for owner, total, part in zip((now.queries_from, now.keys_from), (dq, dkv), gradients):
                    if owner is None:
                        total += part
                    else:
                        returning[owner] = [part.float()]
            incoming = _by_rank(*((rank, [dq]) for rank in now.queries_to), *((rank, [dkv]) for rank in now.keys_to))
            for (total,), part in zip(incoming.values(), exchange(returning, incoming, job.group, kv.device).wait()):
                total += part
        return dq, dkv


def adaptive_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: AdaptivePlan,
    *,
    group: Any = None,
    scale: float | None = None,
    local: LocalKernel | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs attention on `[B,S/ranks,H,D]` by `plan`. Rank r holds part r of `plan.order`."""
    ranks = size_and_rank(group)[0]
    _check(q, k, v, plan, ranks, ranks)
    return Adaptive()(q, k, v, plan, group, scale, local)


def hybrid_adaptive_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: AdaptivePlan,
    *,
    mesh: Any,
    scale: float | None = None,
    local: LocalKernel | None = None,
) -> tuple[Tensor, Tensor]:
    """Runs `adaptive_attention` across a mesh's rows, and Ulysses within each. Make `plan` for the number of rows."""
    across, row = axes_of(mesh)
    _check(q, k, v, plan, size_and_rank(across)[0], mesh.size())
    plan = dataclasses.replace(plan, mask=own_heads(plan.mask, row))
    attend = functools.partial(Adaptive(), layout=plan, group=across, scale=scale, local=local)
    return on_own_heads(attend, q, k, v, row)


def _check(q: Tensor, k: Tensor, v: Tensor, plan: AdaptivePlan, parts: int, ranks: int) -> None:
    check_inputs(q, k, v, "BSHD")
    if (plan.ranks, len(plan.order)) != (parts, q.shape[1] * ranks):
        raise ValueError(
            f"the plan is for {len(plan.order)} tokens in {plan.ranks} parts; "
            f"this call has {q.shape[1] * ranks} in {parts}"
        )
    whole_mask(plan.mask, len(q), q.shape[2], len(plan.order))

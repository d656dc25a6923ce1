"""How evenly a partition shares the work among the ranks."""

from collections.abc import Iterable

import torch

from ...fixtures import Case
from ..numerics.sharding import Sharding
from ..report.model import Workload
from ..spec.declaration import Declaration

_MOST_LISTED = 8
_AMPLE_TOKENS = 32  # of a document on each rank


def work_shares(declaration: Declaration, case: Case) -> list[float] | None:
    """Each rank's fraction of the work, padding left out. None without a partition, or if there is no work."""
    op, space = declaration.op, declaration.space()
    if declaration.partition is None or op.token_work is None:
        return None
    sharding = Sharding(declaration, case, op.family.build(case, space) if declaration.partition_inputs else {})
    work = torch.zeros(case.ranks, dtype=torch.int64).index_add_(0, sharding.owners, op.token_work.count(case, space))
    return (work.double() / work.sum()).tolist() if work.any() else None


def workload(declaration: Declaration, cases: Iterable[Case]) -> Workload | None:
    """The shares on the most informative of `cases`: uneven if any is, then long, then on the most ranks."""
    if (work := declaration.op.token_work) is None:
        return None
    axis = declaration.op.token_axes[0]

    def merit(case: Case) -> tuple[bool, bool, int, int]:
        is_long = case.sizes[axis] >= _AMPLE_TOKENS * case.ranks * len(case.documents.get(axis, [1]))
        return work.uneven_with in case.active_options, is_long, case.ranks, case.sizes[axis]

    case = max((case for case in cases if case.ranks > 1), key=merit, default=None)
    if case is None or (shares := work_shares(declaration, case)) is None:
        return None
    listed = " ".join(f"{share:.0%}" for share in shares)
    listed = listed if case.ranks <= _MOST_LISTED else f"{min(shares):.2%} to {max(shares):.2%}"
    tokens = f"{work.uneven_with} tokens" if work.uneven_with in case.active_options else "tokens"
    summary = (
        f"Each rank's share of {work.unit} ({case.sizes[axis]} {tokens}, {case.ranks} ranks): {listed}. "
        f"The busiest has {max(shares) * case.ranks:.2f}x an even share."
    )
    return Workload(case, shares, summary)

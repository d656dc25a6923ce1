"""How evenly a partition shares the work: the visible query-key pairs of the queries that each rank holds."""

from collections.abc import Iterable

import torch
from torch import Tensor

from ...fixtures import Case
from ...refs.band import Band
from ..numerics.sharding import Sharding
from ..spec.declaration import Declaration
from ..spec.op import Tensors

_MOST_LISTED = 8
_AMPLE_TOKENS = 32  # of a document on each rank
_ROWS_AT_ONCE = 256


def work_shares(declaration: Declaration, case: Case) -> list[float] | None:
    """Each rank's fraction, padding left out. None without a partition, or where no query sees a key."""
    op = declaration.op
    lists = [name for name, slot in op.inputs.items() if slot.positions_in]
    if declaration.partition is None or not (lists or "causal" in op.options):
        return None
    inputs = op.build(case, declaration.space()) if lists or case.options.get("mask") else {}
    sharding = Sharding(declaration, case, inputs)
    if lists:
        pairs = _listed_keys(case, inputs[lists[0]], inputs)
    else:
        pairs = torch.cat([_visible_keys(case, length, inputs.get("mask")) for length in sharding.lengths if length])
    work = torch.zeros(case.ranks, dtype=torch.int64).index_add_(0, sharding.owners, pairs)
    return (work.double() / work.sum()).tolist() if work.any() else None


def telling_case(declaration: Declaration, cases: Iterable[Case]) -> Case | None:
    """Causal if any is, then too long for padding to matter, then with the most ranks; None if none has several."""

    def merit(case: Case) -> tuple[bool, bool, int, int]:
        tokens = case.sizes[declaration.op.token_axes[0]]
        is_long = tokens >= _AMPLE_TOKENS * case.ranks * len(case.documents.get(declaration.op.token_axes[0], [1]))
        return bool(case.options.get("causal")), is_long, case.ranks, tokens

    return max((case for case in cases if case.ranks > 1), key=merit, default=None)


def work_note(declaration: Declaration, cases: Iterable[Case]) -> str | None:
    """A sentence on the most telling of `cases`."""
    if (case := telling_case(declaration, cases)) is None or (shares := work_shares(declaration, case)) is None:
        return None
    listed = " ".join(f"{share:.0%}" for share in shares)
    listed = listed if case.ranks <= _MOST_LISTED else f"{min(shares):.2%} to {max(shares):.2%}"
    tokens = f"{case.sizes[declaration.op.token_axes[0]]} {'causal ' * bool(case.options.get('causal'))}tokens"
    return (
        f"Each rank's share of the visible query-key pairs, by who holds the query ({tokens}, {case.ranks} ranks): "
        f"{listed}. The busiest has {max(shares) * case.ranks:.2f}x an even share."
    )


def _visible_keys(case: Case, length: int, mask: Tensor | None) -> Tensor:
    """Of each query of one document."""
    band = Band.of(length, length, case.causal, case.options.get("window"), "bottom_right")
    rows = torch.arange(length)
    if mask is None:
        return (rows + band.high).clamp(max=length - 1) - (rows + band.low).clamp(min=0) + 1
    mask = mask.expand(-1, -1, length, length)
    blocks = (slice(start, min(start + _ROWS_AT_ONCE, length)) for start in range(0, length, _ROWS_AT_ONCE))
    return torch.cat([(mask[:, :, rows] & band.visible(rows, slice(0, length))).sum((0, 1, 3)) for rows in blocks])


def _listed_keys(case: Case, indices: Tensor, inputs: Tensors) -> Tensor:
    """Of each query, from `indices [B,S,K]`."""
    counts = indices >= 0
    if "topk_length" in inputs:
        counts &= torch.arange(indices.shape[2]) < inputs["topk_length"][..., None]
    if case.options.get("causal"):
        counts &= indices <= torch.arange(indices.shape[1])[:, None]
    return counts.sum((0, 2))

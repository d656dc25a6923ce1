"""Saying where in a tensor something is: ranks, documents, tokens and heads."""

import torch
from torch import Tensor

from ..spec.mismatch import Mismatch
from .sharding import Sharding
from .spans import spans


def along(wrong: Tensor, axis: int) -> Tensor:
    """For each entry of `axis`, whether any of its elements is marked."""
    return wrong.movedim(axis, 0).reshape(wrong.shape[axis], -1).any(1)


def token_axis(sharding: Sharding, name: str, wrong: Tensor) -> tuple[str, Tensor] | None:
    """The first token axis of a result, and which of its tokens are marked."""
    for axis, size in enumerate(sharding.op.slot(name).axes):
        if size in sharding.op.token_axes and wrong.shape[axis] == sharding.case.sizes[size]:
            return size, along(wrong, axis)
    return None


def ranks_of(sharding: Sharding, name: str, wrong: Tensor) -> Tensor | None:
    """For each rank, whether it holds a marked element. None if the result is not split, or all ranks hold one."""
    tokens = token_axis(sharding, name, wrong)
    if tokens is None or sharding.case.ranks == 1 or sharding.op.slot(name).replicated:
        return None
    if (sharding.shared & tokens[1]).any():
        return None
    return torch.bincount(sharding.owners[tokens[1]], minlength=sharding.case.ranks) > 0


def place(sharding: Sharding, name: str, wrong: Tensor) -> str:
    """Says where the `wrong` elements lie. Tokens are counted through the whole sequence, without padding."""
    op, case, parts = sharding.op, sharding.case, []
    if (ranks := ranks_of(sharding, name, wrong)) is not None:
        parts.append(spans(ranks, ("rank", "ranks")))
    tokens = token_axis(sharding, name, wrong)
    if tokens and sharding.shared.any() and (sharding.shared & tokens[1]).any():
        parts.append("shared and other tokens" if (tokens[1] & ~sharding.shared).any() else "shared tokens only")
    if tokens and (lengths := case.documents.get(tokens[0])):
        *documents, spare = tokens[1].split([*lengths, len(tokens[1]) - sum(lengths)])
        hit = torch.tensor([bool(document.any()) for document in documents])
        parts += [spans(hit, op.document_words)] if hit.any() else []
        parts += ["the spare rows"] if spare.any() else []
    for axis, size in enumerate(op.slot(name).axes):
        marked = along(wrong, axis)
        text = spans(marked, op.axis_words[size])
        if axis == wrong.dim() - 1 > 0 and op.axis_words[size][0] == "channel":
            # Channels are worth naming only as one run that leaves most of them right.
            if _is_one_short_run(marked):
                parts.append(text)
        elif len(marked) > 1 or size not in ("batch", "1"):
            parts.append(text)
    return ", ".join(parts)


def _is_one_short_run(marked: Tensor) -> bool:
    entries = marked.nonzero()[:, 0]
    return 1 < len(entries) <= len(marked) / 2 and int(entries[-1] - entries[0]) + 1 == len(entries)


def describe(sharding: Sharding, mismatch: Mismatch) -> str:
    """Says which result is wrong, where, and by how much."""
    m = mismatch
    if m.detail:
        where = "" if m.wrong is None else f" on {place(sharding, m.output, m.wrong)}"
        return f"{m.output} is wrong{where}: {m.detail}"
    if not m.index:
        return f"{m.output} is {m.got:.6g}, expected {m.expected:.6g} ± {m.sigma:.2g}"
    worst = f"{m.output}{list(m.index)} is {m.got:.6g}, expected {m.expected:.6g} ± {m.sigma:.2g}"
    if m.wrong is None:
        return f"{m.output} is wrong all over ({m.sigmas:.2g} sigma on average): {worst}"
    size = f"wrong ({m.sigmas:.0f} sigma)" if m.sigmas < 1e5 else "wrong (far past rounding)"
    what = size if m.finite else "NaN" if m.got != m.got else "infinite"
    return f"{m.output} is {what} on {place(sharding, m.output, m.wrong)}: {worst}"

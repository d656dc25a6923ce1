"""Saying where in a tensor something is: ranks, documents, tokens and heads."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from .compare import Mismatch
    from .sharding import Sharding

_MOST_SPANS = 3


def spans(marked: Tensor, words: tuple[str, str]) -> str:
    """Such as "keys 3, 96..127" for a boolean vector."""
    one, many = words
    count = int(marked.sum())
    if count == len(marked) > 1:
        return f"every {one}"
    edges = torch.nn.functional.pad(marked.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    if len(edges) > _MOST_SPANS:
        return f"{count} {many} from {edges[0][0]} to {edges[-1][1] - 1}"
    runs = (str(start) if end == start + 1 else f"{start}..{end - 1}" for start, end in edges)
    return f"{one if count == 1 else many} {', '.join(runs)}"


def along(wrong: Tensor, axis: int) -> Tensor:
    return wrong.movedim(axis, 0).reshape(wrong.shape[axis], -1).any(1)


def token_axis(sharding: "Sharding", name: str, wrong: Tensor) -> tuple[str, Tensor] | None:
    """The first token axis of a result, and which of its tokens are marked."""
    for axis, size in enumerate(sharding.op.slot(name).axes):
        if size in sharding.op.token_axes and wrong.shape[axis] == sharding.case.sizes[size]:
            return size, along(wrong, axis)
    return None


def ranks_of(sharding: "Sharding", name: str, wrong: Tensor) -> Tensor | None:
    tokens = token_axis(sharding, name, wrong)
    if tokens is None or sharding.case.ranks == 1 or sharding.op.slot(name).replicated:
        return None
    return torch.bincount(sharding.owners[tokens[1]], minlength=sharding.case.ranks) > 0


def place(sharding: "Sharding", name: str, wrong: Tensor) -> str:
    """Tokens are counted through the whole sequence or pack, without padding."""
    op, case, parts = sharding.op, sharding.case, []
    if (ranks := ranks_of(sharding, name, wrong)) is not None:
        parts.append(spans(ranks, ("rank", "ranks")))
    tokens = token_axis(sharding, name, wrong)
    if tokens and (lengths := case.documents.get(tokens[0])):
        *documents, spare = tokens[1].split([*lengths, len(tokens[1]) - sum(lengths)])
        hit = torch.tensor([bool(document.any()) for document in documents])
        parts += [spans(hit, ("document", "documents"))] if hit.any() else []
        parts += ["the spare rows"] if spare.any() else []
    for axis, size in enumerate(op.slot(name).axes):
        marked = along(wrong, axis)
        text = spans(marked, op.axis_words[size])
        if axis == wrong.dim() - 1 > 0 and op.axis_words[size][0] == "channel":
            # Channels are worth naming only as one run that leaves most of them right.
            parts += [text] * (marked.sum() * 2 <= len(marked) and ".." in text and "," not in text)
        elif len(marked) > 1 or size != "batch":
            parts.append(text)
    return ", ".join(parts)


def describe(sharding: "Sharding", mismatch: "Mismatch") -> str:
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

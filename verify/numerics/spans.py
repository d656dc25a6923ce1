"""Naming the marked entries of an axis."""

import torch
from torch import Tensor

_MOST_SPANS = 3


def spans(marked: Tensor, words: tuple[str, str]) -> str:
    """Names the True entries of a vector, as in "keys 3, 96..127"."""
    one, many = words
    count = int(marked.sum())
    if count == len(marked) > 1:
        return f"every {one}"
    edges = torch.nn.functional.pad(marked.int(), (1, 1)).diff().nonzero().view(-1, 2).tolist()
    if len(edges) > _MOST_SPANS:
        return f"{count} {many} from {edges[0][0]} to {edges[-1][1] - 1}"
    runs = (str(start) if end == start + 1 else f"{start}..{end - 1}" for start, end in edges)
    return f"{one if count == 1 else many} {', '.join(runs)}"

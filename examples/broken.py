"""Causal attention, a tile of queries at a time, with a bug that touches one query in 64."""

import torch

from kernvet.verify import kernel

TILE = 64


@kernel("attention", layout="bhsd", options={"causal": [True]}, where=lambda c: c.q_len == c.kv_len)
def blockwise(q, k, v, *, scale):
    keys, values = (x.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    position, tiles = torch.arange(q.shape[2], device=q.device), []
    for start in range(0, q.shape[2], TILE):
        rows = slice(start, start + TILE)
        seen = slice(0, start + TILE - 1)  # the bug: this should end at start + TILE
        scores = q[:, :, rows].float() @ keys[:, :, seen].mT * scale
        scores = scores.masked_fill(position[seen] > position[rows, None], -torch.inf)
        tiles.append(scores.softmax(-1) @ values[:, :, seen])
    return torch.cat(tiles, 2).to(q.dtype)

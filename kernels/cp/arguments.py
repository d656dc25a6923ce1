"""Checks of what callers pass. They look only at what every rank knows, so all ranks refuse together."""

import itertools

import torch
from torch import Tensor


def check_inputs(q: Tensor, k: Tensor, v: Tensor, axes: str) -> None:
    """Checks the shapes and dtypes. `axes` has a letter for each axis, and ends with the heads and the channels."""
    got = f"got q {list(q.shape)}, k {list(k.shape)}, v {list(v.shape)}"
    if not q.dim() == k.dim() == v.dim() == len(axes):
        raise ValueError(f"q, k and v must each be [{','.join(axes)}]; {got}")
    if q.shape[:-2] != k.shape[:-2] or k.shape[:-1] != v.shape[:-1] or q.shape[-1] != k.shape[-1]:
        raise ValueError(f"q, k and v must hold the same tokens, k and v the same heads, q and k the same width; {got}")
    if not (q.numel() and v.numel()):
        raise ValueError(f"q, k and v must not be empty; {got}")
    if q.shape[-2] % k.shape[-2]:
        raise ValueError(f"q's {q.shape[-2]} heads must be a multiple of the {k.shape[-2]} KV heads")
    if not q.dtype == k.dtype == v.dtype or q.dtype not in (torch.float32, torch.bfloat16, torch.float16):
        raise ValueError(f"q, k and v must all be float32, bfloat16 or float16; got {q.dtype}, {k.dtype}, {v.dtype}")


def document_lengths(offsets: tuple[int, ...], multiple: int = 1, name: str = "") -> list[int]:
    """Returns the lengths of the documents that are not empty. Each must divide by `multiple`, `name` in messages."""
    lengths = [end - start for start, end in itertools.pairwise(offsets)]
    if offsets[:1] != (0,) or offsets[-1] == 0 or min(lengths) < 0:
        raise ValueError(f"cu_seqlens={list(offsets)} must start at 0, never decrease, and hold at least one token")
    for length in lengths:
        if length % multiple:
            raise ValueError(f"a document of {length} tokens does not split into {name} = {multiple} chunks; pad it")
    return [length for length in lengths if length]


def offsets_of(cu_seqlens: Tensor) -> tuple[int, ...]:
    """Returns `cu_seqlens` as a tuple, for a cache's key: the tensor itself may be changed in place."""
    if cu_seqlens.dim() != 1 or cu_seqlens.is_floating_point():
        raise ValueError(f"cu_seqlens must be a 1-D integer tensor; got {cu_seqlens.dtype} {list(cu_seqlens.shape)}")
    return tuple(cu_seqlens.tolist())


def check_share(total: int, share: int, ranks: int) -> None:
    """Checks that the ranks' shares add up to the tokens in `cu_seqlens`."""
    if share * ranks != total:
        raise ValueError(
            f"cu_seqlens holds {total} tokens, but {ranks} ranks with {share} each hold {share * ranks}: "
            "it must be the padded offsets of the whole pack"
        )


def whole_mask(mask: Tensor, batch: int, heads: int, length: int) -> Tensor:
    """Checks that `mask` covers the whole sequence, and returns a view of it that is `[B or 1, Hq or 1, S, S]`."""
    full = (batch, heads, length, length)
    if mask.dtype != torch.bool or mask.dim() != 4 or any(n not in (1, wanted) for n, wanted in zip(mask.shape, full)):
        raise ValueError(
            f"mask must be boolean and cover the whole sequence, {list(full)} or 1 along any axis; "
            f"got {mask.dtype} {list(mask.shape)}"
        )
    return mask.expand(-1, -1, length, length)

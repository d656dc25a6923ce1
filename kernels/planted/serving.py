"""Faults of paged, 8-bit and block-sparse attention, and of the promises that serving kernels make."""

import functools
import math

import torch
from torch import Tensor

from ..block_sparse import BlockSparse, Lists
from ..declared import serving
from ..declared.tiled import declare
from ..paged import Batch, Paged
from ..quantised import Quantised
from ..tiled import Packed, Problem
from .catalogue import CORRECT, plant
from .maths import EMPTY, OFFSETS, OPTION, TAILS
from .memory import MEMORY
from .state import HISTORY

_paged = functools.partial(plant, using=serving.declare_paged)
_sparse = functools.partial(plant, using=serving.declare_block_sparse)
_INT8_SCORES = {"q": "int8", "k": "int8"}
_FP8 = dict.fromkeys("qkvp", "float8_e4m3fn")


class WithWorkspace(Paged):
    """Keeps the splits' results in a workspace from call to call, and writes only those of splits that have keys."""

    def __init__(self) -> None:
        self.workspace: Tensor | None = None

    def split_size(self, b: Batch) -> int:
        return -(-b.block_table.shape[1] * b.page_size // 3)

    def merge(self, b: Batch, outs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
        if self.workspace is None or self.workspace.shape != lses.shape:
            self.workspace = torch.full_like(lses, -math.inf)
        self.clear(b, self.workspace)
        has_keys = b.arange(len(lses))[:, None] * self.split_size(b) < b.kv_lens
        self.workspace.copy_(lses.where(has_keys[..., None, None, None], self.workspace))
        return super().merge(b, outs, self.workspace)

    def clear(self, b: Batch, workspace: Tensor) -> None:
        workspace.fill_(-math.inf)


CORRECT |= {
    "split_paged_attention": serving.split_paged_attention,
    "tiled_block_sparse_attention": serving.tiled_block_sparse_attention,
    "correct_workspace": serving.declare_paged(WithWorkspace(), sizes={"doc_q_len": [1]}, promises=["cuda_graph"]),
    "correct_int8_scores": declare(Quantised(_INT8_SCORES), quantises=_INT8_SCORES, backward=False),
    "correct_fp8": declare(Quantised(_FP8), quantises=_FP8, backward=False),
    "correct_batch_invariant": declare(Packed(), promises=["batch_invariant"], backward=False),
}


@_paged(MEMORY, r"does not see keys? \d+", dtypes=["float16"])
class ScoresSizedByInputDtype(Paged):
    """The room for a request's float32 scores is worked out from the input's element size, so it holds half."""

    def exists(self, b: Batch, keys: Tensor) -> Tensor:
        padded = b.block_table.shape[1] * b.page_size
        room = max(padded * b.q.element_size() // 4, 2 * b.q.shape[-1])  # it is shared with the sum of the outputs
        return super().exists(b, keys) & (keys < room)


@_paged(MEMORY, r"unused memory of v_cache is loaded")
class UnusedValuesTimesZero(Paged):
    """Values past a request's length are loaded, and multiplied by a weight of zero."""

    def without_unused(self, b: Batch, v: Tensor, keys: Tensor) -> Tensor:
        return v.where(keys[:, None] // b.page_size * b.page_size < b.kv_lens[:, None, None, None], 0)


@_paged(EMPTY, r"split of the keys that lies wholly past")
class MaskedSplit(Paged):
    """A split of the keys that starts past a request's length subtracts -inf from -inf."""

    def attend(self, b: Batch, q: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
        out, lse = super().attend(b, q, keys)
        is_idle = (keys[0] > 0) & (keys[0] >= b.kv_lens[:, None, None, None]) & (b.kv_lens[:, None, None, None] > 0)
        return out.masked_fill(is_idle, math.nan), lse


@_paged(OFFSETS, r"in none of its pages")
class OnlyFirstPageLookedUp(Paged):
    """Only the first entry of a request's table row is read, as if its pages followed each other."""

    def pages(self, b: Batch, keys: Tensor) -> Tensor:
        return (b.block_table[:, :1] + keys // b.page_size) % len(b.k_cache)


@_paged(OPTION, r"k_scale and v_scale are read for the first KV head only", tensors=serving.EIGHT_BIT_CACHES)
class FirstHeadsScale(Paged):
    """Every head of an 8-bit cache is multiplied by the first one's scale."""

    def scale_of_heads(self, scale: Tensor) -> Tensor:
        return scale[:1]


@_paged(TAILS, r"also writes to slots")
class AppendClearsRestOfPage(Paged):
    """The append stores a whole page, so the slots after a new token become zeros."""

    def write(self, cache: Tensor, page: Tensor, slot: Tensor, new: Tensor) -> None:
        cache[page, (slot + 1).clamp(max=cache.shape[1] - 1)] = 0
        super().write(cache, page, slot, new)


@_paged(HISTORY, r"a replay repeats no host code", sizes={"doc_q_len": [1]}, promises=["cuda_graph"])
class StaleWorkspace(WithWorkspace):
    """The host clears the workspace only when it sees new lengths, which it never does in a graph's replay."""

    planned: tuple[Tensor, int] | None = None

    def clear(self, b: Batch, workspace: Tensor) -> None:
        if not self.planned or self.planned[0] is not b.kv_lens or self.planned[1] != b.kv_lens._version:
            self.planned = b.kv_lens, b.kv_lens._version
            super().clear(b, workspace)


@plant(HISTORY, r"depends on the (number of|other) documents", promises=["batch_invariant"], backward=False)
class TileChosenByBatch(Packed):
    """A batch of few documents gets smaller tiles, to fill the device, though the kernel promises invariance."""

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        self.tile = 32 if len(self.offsets(p)[0]) <= 8 else 64
        return super().forward(p)


class _Int8Scores(Quantised):
    def __init__(self) -> None:
        super().__init__(_INT8_SCORES)


@plant(TAILS, r"does not see key", quantises=_INT8_SCORES, backward=False)
class Int8DropsLastKey(_Int8Scores):
    """With int8 scores, the last key of a partial tile after the first is left out."""

    def visible(self, p: Problem, keys: slice, backward: bool) -> Tensor:
        last = torch.arange(keys.start, keys.stop, device=p.q.device) == p.k.shape[1] - 1
        return super().visible(p, keys, backward) & ~(last & (keys.start > 0 and keys.stop % self.tile > 0))


@_sparse(OPTION, r"causal is ignored")
class ListedBlocksIgnoreCausal(BlockSparse):
    """A listed block is taken whole, also where it crosses the diagonal."""

    def attend(self, p: Problem) -> tuple[Tensor, Tensor]:
        return super().attend(p.but(causal=False))


@_sparse(OFFSETS, r"located from the table's own strides")
class ListLocatedByKeyLength(BlockSparse):
    """A list is located from the call's numbers of blocks, not from the table's strides."""

    def rows(self, p: Problem, lists: Lists) -> tuple[Tensor, Tensor]:
        shape = torch.Size((*lists.counts.shape[:2], lists.blocks(p.q.shape[1]), lists.blocks(p.k.shape[1])))
        return lists.indices.flatten()[: shape.numel()].view(shape), super().rows(p, lists)[1]

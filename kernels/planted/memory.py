"""Faults in where memory is read and written: strides, bounds, budgets, overflowing offsets and crashes."""

import ctypes
import math
import time
from typing import Any

import torch
from torch import Tensor

from ...verify import kernel
from ..tiled import Gradients, Problem, Tiled
from .catalogue import plant

STRIDES, MEMORY, OVERFLOW, CRASHES = "strides", "memory", "32-bit overflow", "crashes and hangs"


def raw_memory(x: Tensor, start: int, count: int) -> Tensor:
    """Returns `count` elements from `x.data_ptr() + start`, with no bounds check, as a C kernel would see them."""
    memory = (ctypes.c_char * (count * x.element_size())).from_address(x.data_ptr() + start * x.element_size())
    return torch.frombuffer(memory, dtype=x.dtype)


def taken_as_contiguous(x: Tensor) -> Tensor:
    """Reads `x` from its storage as if it were contiguous, with zeros past the storage's end."""
    available = x.untyped_storage().nbytes() // x.element_size() - int(x.storage_offset())
    flat = x.as_strided([min(available, x.numel())], [1])
    return torch.nn.functional.pad(flat, (0, x.numel() - len(flat))).view(x.shape)


@plant(STRIDES, r"only on strided inputs: it mishandles the layout of k$")
class KeyStridesIgnored(Tiled):
    """K is read as if it were contiguous."""

    def operands(self, p: Problem) -> tuple[Tensor, Tensor, Tensor]:
        return super().operands(p.but(k=taken_as_contiguous(p.k)))


@plant(STRIDES, r"only on strided inputs: it mishandles the layout of grad_out$")
class ExpandedGradientMisread(Tiled):
    """The backward takes the incoming gradient's channels to be dense, which those of out.sum() are not."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        return super().backward(p, out, lse, taken_as_contiguous(grad_out) if grad_out.stride(-1) == 0 else grad_out)


@plant(MEMORY, r"writes out of bounds")
class HeadsRoundedUpToATile(Tiled):
    """Heads are processed 16 at a time and the tensors are not padded, so the last token's spill past the end."""

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        result, lse = super().forward(p)
        out = torch.empty_like(result, memory_format=torch.contiguous_format).copy_(result)
        if p.q.shape[2] % 16 == 8:
            count = 8 * min(out.shape[-1], 64)
            raw_memory(out, out.numel(), count).copy_(raw_memory(p.q, p.q.numel(), count))
        return out, lse


@plant(MEMORY, r"reads out of bounds")
class TailReadAndMultipliedByZero(Tiled):
    """The value tile is loaded past the end, and masked by multiplying with a zero weight."""

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        out, lse = super().forward(p)
        if p.v.shape[1] % self.tile and p.v.is_contiguous():
            out[-1, :, -1] += 0 * raw_memory(p.v, p.v.numel(), p.v.shape[-1])
        return out, lse


@plant(MEMORY, r"writes out of bounds")
class ZeroAddedBeforeTheStart(Tiled):
    """Hidden keys get index -1, and their zero gradient is added at that address."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        gradients["v"] = torch.zeros(gradients["v"].shape).add_(gradients["v"])
        if p.causal and gradients["v"].numel() > 1:
            row = raw_memory(gradients["v"], -4, 4)
            row[row.abs() < torch.finfo(torch.float32).tiny] = 0  # an atomic add flushes subnormals
        return gradients


@plant(MEMORY, r"dq depends on uninitialised memory")
class AccumulatorNotCleared(Tiled):
    """dQ is added into a buffer that was never zeroed."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        return gradients | {"q": torch.empty_like(gradients["q"]).add_(gradients["q"])}


@plant(MEMORY, r"writes to q in place")
class GradientsWrittenOverInputs(Tiled):
    """The backward writes dQ over the saved Q."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        if p.q.is_contiguous():
            p.q.data.copy_(gradients["q"])
        return gradients


@plant(MEMORY, r"only the second backward is wrong")
class SavedLseConvertedInPlace(Tiled):
    """The backward turns its private copy of lse to base 2 in place, and does so again the next time."""

    def __call__(self, problem: Problem) -> tuple[Tensor, Tensor]:
        out, lse = super().__call__(problem)
        return out, lse.clone()

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        lse.data /= math.log(2)
        return gradients


_SCRATCH = 2**24


def tiled_budget(case: Any) -> int:
    """Bounds the scratch memory: the scratch buffer, and generously the tiled kernel's float32 copies and tiles."""
    width, tokens = case.head_dim + case.value_dim + Tiled.tile, case.q_len + case.kv_len
    return _SCRATCH + 48 * case.batch * case.heads * (tokens * width + bool(case.bias) * case.q_len * case.kv_len)


class WithScratch(Tiled):
    """Holds a scratch buffer of `_SCRATCH` bytes during the backward, whatever the batch."""

    def scratch_rows(self, p: Problem) -> int:
        return _SCRATCH // len(p.q)

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        scratch = torch.empty(len(p.q), self.scratch_rows(p), dtype=torch.uint8)
        gradients = super().backward(p, out, lse, grad_out)
        del scratch
        return gradients


@plant(MEMORY, r"backward's scratch memory is (1\.9|2\.0)\dx its budget", memory=tiled_budget)
class ScratchBudgetForgetsTheBatch(WithScratch):
    """The scratch buffer's rows are budgeted as if there were one batch entry."""

    def scratch_rows(self, p: Problem) -> int:
        return _SCRATCH


@plant(CRASHES, r"SIGSEGV")
class NullPointerWithOneQuery(Tiled):
    """The decode path, taken for a single query, follows a null pointer."""

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        if p.q.shape[1] == 1:
            ctypes.string_at(0)
        return super().forward(p)


@plant(CRASHES, r"did not return")
class IdleWorkerNeverArrives(Tiled):
    """With a single query one worker has nothing to do and leaves; the others wait for it at a barrier."""

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        while p.q.shape[1] == 1:
            time.sleep(0.1)
        return super().forward(p)


def _declare_masked(implementation: Any) -> Any:
    @kernel(
        "attention",
        backward=False,
        sizes={"kv_len": [4096], "heads": [1], "head_dim": [8], "value_dim": [8]},
        options={"mask": [True]},
    )
    def masked(q: Tensor, k: Tensor, v: Tensor, *, scale: float, mask: Tensor) -> Tensor:
        return implementation(q, k, v, scale, mask.expand(len(q), 1, q.shape[1], k.shape[1]))

    return masked


@plant(OVERFLOW, r"overflows 32 bits", needs="huge", using=_declare_masked)
class MaskRowOffsetWraps:
    """The offset of a mask's row is computed in 32 unsigned bits."""

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, scale: float, mask: Tensor) -> Tensor:
        out, keys = q.new_empty(*q.shape[:3], v.shape[-1]), k.shape[1]
        for entry in range(len(q)):
            flat = mask[entry].contiguous().view(-1)
            for start in range(0, q.shape[1], 256):
                rows = torch.arange(start, min(start + 256, q.shape[1]))
                hidden = ~flat.unfold(0, keys, 1)[rows * keys % 2**32]
                scores = q[entry, rows, 0].float() * scale @ k[entry, :, 0].float().T
                result = scores.masked_fill_(hidden, -math.inf).softmax(-1) @ v[entry, :, 0].float()
                out[entry, rows, 0] = result.masked_fill(hidden.all(-1, True), 0).to(q.dtype)
        return out

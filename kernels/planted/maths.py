"""Faults in what is computed: tails, empty rows, value ranges, options and precision."""

import math
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import styles
from ..tiled import Gradients, Packed, Problem, Tiled
from .catalogue import plant

TAILS, EMPTY, RANGE, OPTION = "tile tails", "empty rows", "value range", "dropped term or option"
OFFSETS, PRECISION = "offsets", "precision"


class Misread(Tiled):
    """Changes the problem with `misread` before it solves it, in the forward and the backward alike."""

    def misread(self, p: Problem) -> Problem:
        return p

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        return super().forward(self.misread(p))

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        return super().backward(self.misread(p), out, lse, grad_out)


class OnePair(Tiled):
    """Flips the visibility of one key for some queries."""

    def flipped(self, p: Problem, backward: bool) -> tuple[slice, int, bool] | None:
        """Returns the queries, the key and whether they see it; or None to change nothing."""
        raise NotImplementedError

    def visible(self, p: Problem, keys: slice, backward: bool) -> Tensor:
        visible = super().visible(p, keys, backward)
        if (flip := self.flipped(p, backward)) and keys.start <= flip[1] < keys.stop:
            visible = visible.clone()
            visible[..., flip[0], flip[1] - keys.start] = flip[2]
        return visible


@plant(TAILS, r"query \d+ does not see key 127")
class KeyDroppedInLastRow(OnePair):
    """The last query does not see key 127."""

    def flipped(self, p: Problem, backward: bool) -> tuple[slice, int, bool]:
        return slice(-1, None), 127, False


@plant(TAILS, r"query \d+ does not see key 127")
class KeyDroppedInLastTile(OnePair):
    """The last 64 queries do not see key 127."""

    def flipped(self, p: Problem, backward: bool) -> tuple[slice, int, bool]:
        return slice(-64, None), 127, False


@plant(TAILS, r"query (\d+) also sees key \d+")
class FutureKeyLeaked(OnePair):
    """The query before the last tile also sees the next key."""

    def flipped(self, p: Problem, backward: bool) -> tuple[slice, int, bool] | None:
        row = p.q.shape[1] - 65
        return (slice(row, row + 1), row + self.diagonal(p) + 1, True) if p.causal and row >= 0 else None


@plant(TAILS, r"in the backward.* query \d+ does not see key 64")
class KeyDroppedInBackward(OnePair):
    """Only the backward's last query misses key 64."""

    def flipped(self, p: Problem, backward: bool) -> tuple[slice, int, bool] | None:
        return (slice(-1, None), 64, False) if backward else None


@plant(TAILS, r"in the backward \(dk\).* does not see key|never written")
class LastKeysGetNoGradient(Tiled):
    """dK of the last 16 keys is zero."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        gradients["k"][:, max(16, p.k.shape[1] - 16) :] = 0
        return gradients


@plant(TAILS, r"does not see key 64")
class PartialTileSkipped(Tiled):
    """The loop over key tiles rounds its count down."""

    def tiles(self, p: Problem, backward: bool) -> list[slice]:
        return super().tiles(p, backward)[: max(1, p.k.shape[1] // self.tile)]


@plant(TAILS, r"keys that do not exist")
class TailNotMasked(Tiled):
    """The zeros that pad the last key tile take part in the softmax."""

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        if p.causal or p.window or p.mask is not None or p.bias is not None:
            return super().forward(p)
        k, v = (F.pad(x, (0, 0, 0, 0, 0, -x.shape[1] % 16)) for x in (p.k, p.v))
        return super().forward(p.but(k=k, v=v))


@plant(TAILS)
class BackwardTailMaskedPerHalfTile(Tiled):
    """With a mask, the backward walks 128 keys at a time but masks a tail only if 64 does not divide the length."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        if p.mask is not None and p.k.shape[1] % 128 == 64:
            phantom_weight = (0 - self.shift(lse)).exp()  # of a zero key, which then multiplies it
            gradients["q"] += (phantom_weight * 0).transpose(1, 2)[..., None]
        return gradients


@plant(TAILS, r"in the backward.* does not see|never written")
class ScratchSizedByKeyLength(Tiled):
    """The backward's dQ scratch has a row for each key tile's worth of keys, but is indexed by query."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        gradients["q"][:, -(-p.k.shape[1] // self.tile) * self.tile :] = 0
        return gradients


@plant(EMPTY)
class InfinityMinusInfinity(Tiled):
    """The online softmax subtracts a maximum of minus infinity when a row's first tile is all hidden."""

    def shift(self, largest: Tensor) -> Tensor:
        return largest

    def __call__(self, problem: Problem) -> tuple[Tensor, Tensor]:
        sees_a_key = self.visible(problem, slice(0, problem.k.shape[1]), False).any(-1).all()
        return super().__call__(problem) if sees_a_key else Tiled()(problem)


@plant(EMPTY, r"a row that sees no key")
class EmptyRowDividesByZero(Tiled):
    """A row that sees no key divides 0 by 0."""

    def normalise(self, acc: Tensor, total: Tensor) -> Tensor:
        return acc / total


@plant(EMPTY, r"d[kv] depends on uninitialised memory")
class QuerylessDocumentNeverWritten(Packed):
    """dK and dV of a document with no queries are never written."""

    def blank(self, p: Problem, name: str) -> Tensor:
        gradient = super().blank(p, name)
        if name in "kv":
            end = self.offsets(p)[1][-1]
            gradient[:end] = torch.empty_like(gradient[:end])
        return gradient


@plant(EMPTY, r"dq depends on uninitialised memory", needs="fuzz")
class SpareRowsNeverWritten(Packed):
    """Rows after the last document get uninitialised gradients."""

    def blank(self, p: Problem, name: str) -> Tensor:
        gradient = super().blank(p, name)
        return torch.empty_like(gradient) if name == "q" else gradient


@plant(RANGE)
class MaximumStartsAtZero(Tiled):
    """The running maximum starts at 0, so very negative logits underflow."""

    def shift(self, largest: Tensor) -> Tensor:
        return largest.clamp(min=0)

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        q, k, v = self.operands(p)
        keys = slice(0, k.shape[2])
        s = self.scores(p, q, k, keys)[0].masked_fill(~self.visible(p, keys, False), -math.inf)
        sinks = (s.new_tensor(-math.inf) if p.sinks is None else p.sinks.view(-1, 1, 1)).expand_as(s[..., :1])
        largest = self.shift(torch.cat([s, sinks], -1).amax(-1, keepdim=True))
        total = (s - largest).exp().sum(-1, keepdim=True) + (sinks - largest).exp()
        out = self.normalise((s - largest).exp() @ v, total)
        return out.transpose(1, 2).to(p.q.dtype), (largest + total.log()).squeeze(-1)

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        return Tiled().backward(p, out, lse, grad_out)


@plant(RANGE, needs="fuzz")
class MaskedBeforeScaling(Tiled):
    """Hidden scores become minus infinity before the scale multiplies them, which a negative one turns round."""

    def forward(self, p: Problem) -> tuple[Tensor, Tensor]:
        out, lse = super().forward(p)
        hides_a_key = ~self.visible(p, slice(0, p.k.shape[1]), False).all(-1).expand_as(lse)
        return out.masked_fill(hides_a_key.transpose(1, 2)[..., None] & (p.scale <= 0), math.nan), lse


@plant(RANGE, r"swallows NaN", needs="fuzz")
class NanSwallowed(Tiled):
    """nan_to_num stands in for the handling of empty rows."""

    def normalise(self, acc: Tensor, total: Tensor) -> Tensor:
        return (acc / total).nan_to_num()


@plant(OPTION, r"GQA heads overwrite each other")
class GqaHeadsOverwrite(Tiled):
    """dK and dV of GQA heads overwrite each other instead of adding."""

    def over_heads(self, p: Problem, gradient: Tensor) -> Tensor:
        return gradient.unflatten(1, (p.k.shape[2], -1))[:, :, -1]


@plant(OPTION, r"mapped by modulo")
class GqaByModulo(Tiled):
    """Query head h uses KV head h % kv_heads."""

    def kv_head_of(self, head: Tensor, heads: int, kv_heads: int) -> Tensor:
        return head % kv_heads

    def over_heads(self, p: Problem, gradient: Tensor) -> Tensor:
        return gradient.unflatten(1, (-1, p.k.shape[2])).sum(1)


@plant(OPTION, r"aligned top_left")
class TopLeftCausal(Tiled):
    """Causal is aligned top left, and declared bottom right."""

    def diagonal(self, p: Problem) -> int:
        return 0


@plant(OPTION, r"one key too narrow on the left")
class WindowExcludesItsEdge(Misread):
    """The window leaves out its leftmost key."""

    def misread(self, p: Problem) -> Problem:
        return p.but(window=(p.window[0] - 1, p.window[1])) if p.window and p.window[0] > 0 else p


@plant(OPTION, r"softcap is ignored")
class SoftcapLostWithWindow(Misread):
    """The windowed path forgets the soft cap."""

    def misread(self, p: Problem) -> Problem:
        return p.but(softcap=None) if p.window else p


@plant(OPTION, r"lse is in base 2")
class LseInBaseTwo(Tiled):
    """lse is returned in base 2."""

    def __call__(self, problem: Problem) -> tuple[Tensor, Tensor]:
        out, lse = super().__call__(problem)
        return out, lse / math.log(2)


@plant(OPTION, r"in the backward, the sink is left out")
class BackwardIgnoresSink(Tiled):
    """The backward rebuilds its probabilities from an lse without the sink."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        without = p.but(sinks=None)
        return gradients | super().backward(without, out, super().forward(without)[1], grad_out)


@plant(OPTION, r"dq is exactly .* too large: the value of scale")
class DqLacksScale(Tiled):
    """dQ is not multiplied by the scale."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        return gradients | {"q": gradients["q"] / (p.scale or 1)}


@plant(OPTION, r"fails when only v requires")
class DvOnlyWithDk(Tiled):
    """dK and dV share a branch that only asks whether k requires a gradient."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        gradients = super().backward(p, out, lse, grad_out)
        return gradients if p.k.requires_grad else {name: x for name, x in gradients.items() if name not in "kv"}


@plant(OPTION, r"NotImplementedError")
class AcceptedPathHasNoBackward(Tiled):
    """A path that the forward accepts raises in its first backward."""

    def backward(self, p: Problem, out: Tensor, lse: Tensor, grad_out: Tensor) -> Gradients:
        if p.softcap:
            raise NotImplementedError("the soft-capped path has no backward")
        return super().backward(p, out, lse, grad_out)


@plant(OFFSETS, r"query \d+ (also sees|does not see) key")
class KeyOffsetsTakenFromQueries(Packed):
    """A document's keys start where its queries do."""

    def documents(self, p: Problem) -> Iterator[tuple[slice, slice, Problem]]:
        for rows, keys, document in super().documents(p):
            start = min(rows.start, len(p.k) - (keys.stop - keys.start))
            moved = slice(start, start + keys.stop - keys.start)
            yield rows, moved, document.but(k=p.k[None, moved], v=p.v[None, moved])


@plant(PRECISION, r"scale that is 1\.00[456]")
class ScaleSlightlyOff(Misread):
    """The scale is 0.5% too large."""

    def misread(self, p: Problem) -> Problem:
        return p.but(scale=p.scale * 1.005)


@plant(PRECISION, r"scores and their gradients are held", verdict="imprecise")
class SixteenBitScores(styles.NarrowScores):
    """Scores are rounded to 16 bits."""


@plant(PRECISION, r"running sums are held", verdict="imprecise")
class SixteenBitAccumulator(styles.NarrowAccumulator):
    """The accumulator is 16 bits wide."""


@plant(PRECISION, r"log-sum-exp is held", verdict="imprecise")
class SixteenBitLse(styles.NarrowLse):
    """lse is saved in 16 bits."""

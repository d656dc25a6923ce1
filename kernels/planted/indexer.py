"""Faults in the lightning indexer, and correct indexers."""

from torch import Tensor

from .. import indexer_styles as styles
from ..declared.indexer import declare_indexer, torch_indexer
from ..indexer import Indexer, IndexerProblem
from .catalogue import CORRECT, plant
from .maths import OFFSETS, OPTION, PRECISION, RANGE, TAILS

CORRECT |= {
    "torch_indexer": torch_indexer,
    "correct_indexer_by_head": declare_indexer(styles.HeadByHeadIndexer(), returns_scores=False),
    "correct_indexer_tf32": declare_indexer(styles.Tf32Indexer(), rounds=["tf32"]),
    "correct_indexer_eager": declare_indexer(styles.EagerIndexer(), rounds=["scaled_q", "scores"]),
}


@plant(OPTION, r"the scale is applied twice", using=declare_indexer)
class IndexerScaledTwice(Indexer):
    """The scale is folded into the weights, and applied to the products too. The same keys win."""

    def scores(self, p: IndexerProblem) -> Tensor:
        return super().scores(p.but(w=p.w * p.scale))


@plant(OPTION, r"relu is left out", using=declare_indexer, returns_scores=False)
class IndexerWithoutRelu(Indexer):
    """Negative products count."""

    def activate(self, products: Tensor) -> Tensor:
        return products


@plant(OFFSETS, r"the window is off by one", using=declare_indexer, returns_scores=False)
class IndexerWindowOffByOne(Indexer):
    """The window's oldest key is a candidate too, so it would be attended twice."""

    def ranges(self, p: IndexerProblem) -> tuple[Tensor, Tensor]:
        return super().ranges(p.but(window=max(p.window - 1, 0)))


@plant(OFFSETS, r"seen before all of its tokens have come", using=declare_indexer, returns_scores=False)
class IndexerSeesUnfinishedKey(Indexer):
    """A query may choose the compressed key that it is part of, which holds later tokens."""

    def keys_seen(self, p: IndexerProblem, query: Tensor) -> Tensor:
        return super().keys_seen(p, query + p.ratio - 1)


@plant(OFFSETS, r"starts is ignored", using=declare_indexer, returns_scores=False)
class IndexerCrossesDocuments(Indexer):
    """Keys of earlier documents are candidates."""

    def ranges(self, p: IndexerProblem) -> tuple[Tensor, Tensor]:
        return super().ranges(p.but(starts=None))


@plant(RANGE, r"0 may stand where minus infinity should", using=declare_indexer, returns_scores=False)
class IndexerMasksWithZero(Indexer):
    """Keys out of range score 0 and are removed after the choice, so they crowd out negative scores."""

    def __call__(self, p: IndexerProblem) -> tuple[Tensor, Tensor]:
        starts, ends = self.ranges(p)
        scores = self.scores(p) * self.select.candidates(starts, ends, p.k.shape[1])
        indices = self.select(scores, starts * 0, ends * 0 + p.k.shape[1], p.topk)
        return indices.masked_fill((indices < starts[..., None]) | (indices >= ends[..., None]), -1), scores


@plant(TAILS, using=declare_indexer, returns_scores=False)
class IndexerDropsLastHeads(Indexer):
    """Past one tile of 16 heads, a partial tile is skipped."""

    def scores(self, p: IndexerProblem) -> Tensor:
        heads = p.q.shape[2] // 16 * 16 or p.q.shape[2]
        return super().scores(p.but(q=p.q[:, :, :heads], w=p.w[:, :, :heads]))


@plant(
    PRECISION, r"scores and their gradients are held", verdict="imprecise", using=declare_indexer, returns_scores=False
)
class IndexerNarrowScores(Indexer):
    """The scores are stored in 16 bits, so near ties go either way."""

    def scores(self, p: IndexerProblem) -> Tensor:
        return p.rounded(super().scores(p))

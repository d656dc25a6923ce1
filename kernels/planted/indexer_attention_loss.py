"""Faults of the indexer's loss against the main attention."""

import functools
from dataclasses import replace

from torch import Tensor

from ..declared.indexer_attention_loss import blocked_indexer_loss, declare
from ..indexer_attention_loss import BlockedLoss, Distillation
from .catalogue import CORRECT, plant
from .maths import OPTION

_plant = functools.partial(plant, using=declare)

CORRECT |= {"blocked_indexer_loss": blocked_indexer_loss}


@_plant(OPTION)
class TargetFromMeanLogits(BlockedLoss):
    """The heads' logits are averaged before the softmax, and not their weights after it."""

    def target(self, logits: Tensor) -> Tensor:
        return logits.mean(2).softmax(2)


@_plant(OPTION, r"sparse is ignored")
class SparseLossIsDense(BlockedLoss):
    """Every earlier key counts, whatever `sparse` says."""

    def visible(self, p: Distillation, rows: slice) -> Tensor:
        return super().visible(replace(p, sparse=False), rows)

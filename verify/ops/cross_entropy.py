"""Cross-entropy from logits: for each token, and reduced to one number."""

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.defined.inputs import Input, indices
from ..defined.formula import define_op

_IGNORED = 0.25  # of the labels


def _labels(case: Case, generator: torch.Generator) -> Tensor:
    """One token always counts: libraries disagree on the mean of none."""
    labels, ignored = indices(case.vocab, [case.tokens], generator), case.options["ignore_index"]
    labels[torch.rand(case.tokens, generator=generator) < _IGNORED] = ignored
    if (labels == ignored).all():
        labels[case.seed % case.tokens] = 0
    return labels


_INPUTS: dict[str, str | Input] = {
    "logits": "tokens vocab",
    "labels": Input("tokens", index_of="vocab", values=_labels),
}
_OPTIONS: dict[str, list[object]] = {
    "ignore_index": [-100, 1, -1],
    "label_smoothing": [0.0, 0.1],
    "softcap": [None, 30.0, 3.0],
}


@define_op(inputs=_INPUTS, outputs={"losses": "tokens"}, options=_OPTIONS, split="tokens", causal=True)
def token_cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
) -> Tensor:
    """Each token's cross-entropy, as with reduction="none"; 0 where the label is `ignore_index`."""
    logits = softcap * torch.tanh(logits / softcap) if softcap else logits
    counts = labels != ignore_index
    picked = logits.gather(-1, labels.where(counts, 0)[:, None])[:, 0]
    target = (1 - label_smoothing) * picked + label_smoothing * logits.mean(-1) if label_smoothing else picked
    return (logits.logsumexp(-1) - target).where(counts, 0)


@define_op(inputs=_INPUTS, outputs={"loss": ""}, options=_OPTIONS | {"reduction": ["mean", "sum"]}, split="tokens")
def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The sum of the tokens' cross-entropies, or their mean over the labels that are not ignored."""
    losses = token_cross_entropy(
        logits, labels, ignore_index=ignore_index, label_smoothing=label_smoothing, softcap=softcap
    )
    return losses.sum() / ((labels != ignore_index).sum() if reduction == "mean" else 1)

"""The mistakes that authors of top-k and indexer kernels usually make."""

import dataclasses
import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ....fixtures import Case
from ....refs import Estimate
from ...numerics.sharding import Sharding
from ...spec.declaration import Declaration
from ...spec.op import Estimates, MixUp
from ...spec.slot import GRAD_OUT, Tensors


def of_topk(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    scores, starts, ends = inputs["scores"].nan_to_num(0, math.inf, -math.inf), inputs["starts"], inputs["ends"]
    yield _other_sentinel(declaration)
    yield from _ranges(case, starts, ends)
    shifted = scores.gather(1, (torch.arange(case.kv_len) + starts[:, None]) % case.kv_len)
    relative = {"scores": shifted, "starts": starts * 0, "ends": ends - starts}
    yield MixUp("the indices count from the range's start, but must count from the row's", relative)
    orders = {
        "the lowest scores are chosen, not the highest": -scores,
        "negative scores are ranked in reverse: their bits are compared as integers": scores.view(torch.int32).double(),
        "scores are ranked by their absolute value": scores.abs(),
        "scores are compared after rounding to float16": scores.half().float(),
        "scores are compared after rounding to bfloat16": scores.bfloat16().float(),
        "only the first 16 bits of a score are compared": (scores.view(torch.int32) >> 16 << 16).view(torch.float32),
    }
    yield from (MixUp(sentence, {"scores": ranked}) for sentence, ranked in orders.items())


def of_indexer(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    yield _other_sentinel(declaration)
    if case.causal or case.window or case.ratio:
        yield from _causal(declaration, case, inputs)
    else:
        yield MixUp("the kernel is causal even when not asked to be", {"causal": True}, 'options={"causal": [True]}')
    yield from _ranges(case, inputs.get("starts"), inputs.get("ends"))
    yield from _of_scores(case, inputs)
    yield MixUp("the lowest scores are chosen, not the highest", {"w": -inputs["w"]})


def _other_sentinel(declaration: Declaration) -> MixUp:
    if declaration.conventions["empty_index"] == -1:
        return MixUp("spare slots hold the number of keys, not -1", {"empty_index": "kv_len"}, 'empty_index="kv_len"')
    return MixUp("spare slots hold -1, not the number of keys", {"empty_index": -1}, "empty_index=-1")


def _ranges(case: Case, starts: Tensor | None, ends: Tensor | None) -> Iterator[MixUp]:
    if ends is not None:
        yield MixUp(
            "the range's end is taken as inclusive, but is exclusive", {"ends": (ends + 1).clamp(max=case.kv_len)}
        )
        yield MixUp("the range's last key is left out", {"ends": (ends - 1).clamp(min=0)})
        yield MixUp("ends is ignored", {"ends": torch.full_like(ends, case.kv_len)})
    if starts is not None:
        yield MixUp("the range's first key is left out", {"starts": (starts + 1).clamp(max=case.kv_len)})
        yield MixUp("the range starts one key too early", {"starts": (starts - 1).clamp(min=0)})
        yield MixUp("starts is ignored", {"starts": torch.zeros_like(starts)})


def _causal(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    align, window = declaration.conventions["causal_align"], case.window or 0
    other = "top_left" if align == "bottom_right" else "bottom_right"
    yield MixUp(
        f"queries are aligned {other}, but {align} is declared", {"causal_align": other}, f'causal_align="{other}"'
    )
    yield from (MixUp(f"{name} is ignored", {name: None}) for name in ("window", "ratio") if case.options[name])
    off = {"causal": False, "window": None, "ratio": None}
    yield MixUp("causal is ignored", off)

    def ending(sentence: str, ends: Tensor) -> MixUp:
        ends = ends.clamp(0, case.kv_len).expand(case.batch, -1)
        return MixUp(sentence, {**off, "ends": ends.minimum(inputs.get("ends", ends))})

    token, ratio = torch.arange(case.q_len), case.ratio or 1
    earlier = (case.kv_len - case.q_len // ratio if align == "bottom_right" else 0) - window
    if case.ratio:
        yield ending("a compressed key is seen before all of its tokens have come", earlier + token // ratio + 1)
        yield ending("a compressed key is seen one token too late", earlier + token // ratio)
    # A window only moves the causal limit. Both are offered, since shrinking drops a window that is not to blame.
    limits = ("the window", "the causal limit") if window else ("the causal limit",)
    for limit, (step, word) in itertools.product(limits, ((1, "many"), (-1, "few"))):
        yield ending(
            f"{limit} is off by one: each query has one candidate too {word}", earlier + (token + 1) // ratio + step
        )


def of_loss(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    indices, mask = inputs["indices"], inputs.get("loss_mask")
    kept = torch.ones(indices.shape[:2], dtype=torch.bool) if mask is None else mask
    count = max(int(kept.sum()), 1)
    if case.ranks > 1:
        yield from _counts_among_ranks(declaration, case, inputs, count)
    if mask is not None:
        yield MixUp("loss_mask is ignored", {"loss_mask": None})
        yield MixUp("rows that loss_mask leaves out are counted in N", {"coeff": case.coeff * count / mask.numel()})
        yield MixUp("loss_mask is inverted: True must mean kept", {"loss_mask": ~mask})
    yield MixUp("empty rows are left out of N, but must count", {"loss_mask": kept & (indices >= 0).any(-1)})
    yield MixUp("the rows are summed, but not divided by N", {"coeff": case.coeff * count})
    if case.coeff != 1:
        yield MixUp("coeff is ignored", {"coeff": 1.0})
    yield MixUp("the incoming gradient is ignored, so a loss scale would be lost", {GRAD_OUT: torch.tensor(1.0)})
    as_keys = inputs["target"].masked_fill(indices < 0, 0)
    for key, word in ((0, "first"), (case.kv_len - 1, "last")):
        filled = {"indices": indices.masked_fill(indices < 0, key), "target": as_keys}
        yield MixUp(f"empty slots take part in the softmax: -1 is read as the {word} key", filled)
    for eps in (x for x in (0, 1e-10, 1e-8, 1e-6) if x != case.eps):
        yield MixUp(
            f"the logarithms add {eps or 'nothing'} in place of eps", {"eps": eps}, f'options={{"eps": [{eps}]}}'
        )
    yield from _of_scores(case, inputs)


def _counts_among_ranks(declaration: Declaration, case: Case, inputs: Tensors, count: int) -> Iterator[MixUp]:
    sharding, whole = Sharding(declaration, case, inputs), case.coeff * count
    own = case.batch * torch.tensor(sharding.share_sizes)
    if case.loss_mask:
        own = torch.zeros_like(own).index_add_(0, sharding.owners, inputs["loss_mask"].sum(0))
    sentence = "the loss lacks its CP factor: N counts only a rank's own rows, but must count those of all ranks"
    yield MixUp(sentence, {"coeff": whole / own.clamp(min=1).double()[sharding.owners]})
    sentence = "the loss is a mean of the ranks' means, but N must count the rows of all ranks together"
    yield MixUp(sentence, {"coeff": whole / case.ranks / own.clamp(min=1).double()[sharding.owners]})
    yield MixUp("the loss is divided by the number of ranks once too often", {"coeff": case.coeff / case.ranks})
    yield MixUp("the partition's padding is counted in N", {"coeff": whole / (case.batch * sum(sharding.share_sizes))})

    def on_every_rank(results: Estimates) -> Estimates:
        return results | {"loss": results["loss"].map(lambda x: x * case.ranks)}

    yield MixUp("every rank returns the whole loss, but must return only its own rows' part", convert=on_every_rank)


def _of_scores(case: Case, inputs: Tensors) -> Iterator[MixUp]:
    q, w = inputs["q"], inputs["w"]

    def folded(results: Estimates) -> Estimates:
        """Sums the gradients of the heads and of their negatives into those of the heads."""
        halves = {name: results[name].map(lambda x: x.unflatten(2, (2, -1))) for name in results.keys() & {"dq", "dw"}}
        return results | {
            name: Estimate(x.value[:, :, 0] - x.value[:, :, 1], x.sigma.sum(2)) for name, x in halves.items()
        }

    # x = relu(x) - relu(-x)
    yield MixUp("relu is left out", {"q": torch.cat([q, -q], 2), "w": torch.cat([w, -w], 2)}, convert=folded)

    def signed(results: Estimates) -> Estimates:
        signs = {"dq": w.sign()[..., None], "dw": w.sign()}
        return results | {
            name: dataclasses.replace(x, value=x.value * signs[name].to(x.value))
            for name, x in results.items()
            if name in signs
        }

    weighted_first = {"q": q * w.sign()[..., None].to(q.dtype), "w": w.abs()}
    yield MixUp("relu comes after the weights, but must come before", weighted_first, convert=signed)
    yield MixUp("the weights are ignored", {"w": torch.ones_like(w)})
    scales = {
        "the scale is applied twice": case.scale**2,
        "scale is ignored: the kernel uses head_dim ** -0.5": case.head_dim**-0.5,
        "the products are not scaled": 1.0,
        "the scores are also scaled by heads ** -0.5, which belongs in w": case.scale * case.heads**-0.5,
    }
    yield from (MixUp(sentence, {"scale": scale}) for sentence, scale in scales.items() if scale != case.scale)

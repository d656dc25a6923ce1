"""The mistakes that authors of SwiGLU kernels usually make, and causes told from where an error lies."""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ....fixtures import Case
from ....fixtures.sizes import TILES
from ....fixtures.swiglu.inputs import group_count
from ....refs import Estimate
from ....refs.chunked.swiglu import Limits, live_rows
from ...checks.trial import Trial
from ...errors import CallFailed
from ...numerics.precision import ALL
from ...spec.declaration import Declaration
from ...spec.mismatch import Mismatch
from ...spec.op import Estimates, Hypothesis, MixUp
from ...spec.slot import GRAD_OUT, Tensors
from .conventions import GPT_OSS

LARGE_TILES = (*TILES, 512, 1024, 2048)
_EXP_OVERFLOWS = {"float16": 11.0, "bfloat16": 88.0, "float32": 88.0}
_OF_GPT_OSS = "gpt-oss's variant, gate * sigmoid(1.702 * gate) * (up + 1)"
_FORMULAS = {
    f"it is {_OF_GPT_OSS}": GPT_OSS,
    "it is gate * sigmoid(1.702 * gate) * up": GPT_OSS | {"up_offset": 0.0},
    "it is silu(gate) * (up + 1)": GPT_OSS | {"alpha": 1.0},
    "it is the plain silu(gate) * up": {"alpha": 1.0, "up_offset": 0.0},
}


def mix_ups(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    if case.weight:
        sentence = "dweight is summed from the weighted output, but needs the unweighted activation (y_origin)"
        yield MixUp(sentence, convert=_times("dweight", inputs["weight"].double()))
    yield from forward_mix_ups(declaration, case, inputs)
    gate, up = inputs["x"].chunk(2, -1)
    if case.clamp and not declaration.conventions["clamp_after_silu"]:
        gate, up = gate.clamp(max=case.clamp), up.clamp(-case.clamp, case.clamp)
        yield MixUp(
            "clamped elements get a gradient, but must get none", {"x": torch.cat([gate, up], -1), "clamp": None}
        )
    if case.group_counts:
        sentence = "group_counts is ignored: rows past its sum get gradients, but must get zeros"
        yield MixUp(sentence, {"group_counts": None})
    for tile in (tile for tile in reversed(LARGE_TILES) if case.hidden > tile and case.hidden % tile):
        cut = inputs[GRAD_OUT] * (torch.arange(case.hidden) < case.hidden // tile * tile)
        yield MixUp(
            f"the tail is mishandled: channels after the last whole tile of {tile} are left out", {GRAD_OUT: cut}
        )
    gate = gate.double() * declaration.conventions["alpha"]
    factor = torch.cat([1 / (1 + gate * (-gate).sigmoid()), torch.ones_like(gate)], -1)
    yield MixUp("silu's derivative lacks its second term: sigmoid is taken as a constant", convert=_times("dx", factor))


def forward_mix_ups(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    declared, channels = declaration.conventions, torch.arange(2 * case.hidden)

    def reading(order: Tensor, sentence: str, **conventions: object) -> MixUp:
        advice = ", ".join(f"{name}={value}" for name, value in conventions.items())
        conventions.pop("interleaved", None)
        return MixUp(sentence, {"x": inputs["x"][:, order], **conventions}, advice or None, _reordered(order.argsort()))

    yield reading(channels.roll(case.hidden), "the halves of x are swapped: the gate must come first")
    if declared["interleaved"]:
        sentence = "gates and values are read as the two halves of x, but are declared to be interleaved"
        yield reading(channels.view(2, -1).T.flatten(), sentence, interleaved=False)
    else:
        order = channels.view(-1, 2).T.flatten()
        yield reading(order, "gates and values are read interleaved, but must be the two halves of x", interleaved=True)
        yield reading(order, f"it is {_OF_GPT_OSS}, and reads them interleaved", **GPT_OSS, interleaved=True)
    for sentence, formula in _FORMULAS.items():
        if changed := {name: value for name, value in formula.items() if value != declared[name]}:
            yield reading(channels, sentence, **changed)
    if case.clamp:
        after = declared["clamp_after_silu"]
        sentence = f"the gate is clamped {'before the SiLU, not after' if after else 'after the SiLU, not before'} it"
        yield reading(channels, sentence, clamp_after_silu=not after)
        yield from _clamps(Limits.of(case.clamp, after))
    if case.weight:
        yield from _weights(inputs["weight"])


def _reordered(order: Tensor) -> Callable[[Estimates], Estimates]:
    return lambda results: {name: x.map(lambda y: y[:, order]) if name == "dx" else x for name, x in results.items()}


def _times(name: str, factor: Tensor) -> Callable[[Estimates], Estimates]:
    def scaled(x: Estimate) -> Estimate:
        by = factor.to(x.value.device)
        or_up_to = None if x.or_up_to is None else x.or_up_to * by
        return Estimate(x.value * by, 2 * x.sigma * by.abs().clamp(min=1), x.or_infinite, or_up_to)

    return lambda results: {key: scaled(x) if key == name else x for key, x in results.items()}


def _clamps(right: Limits) -> Iterator[MixUp]:
    free, from_above = Limits(), (-math.inf, right.up[1])
    wrong = {
        "clamp is ignored": free,
        "the gate is clamped from below too, but has only an upper limit": right._replace(gate=right.up),
        "the gate is not clamped": free._replace(up=right.up),
        "the second half of x is not clamped": right._replace(up=free.up),
        "the second half of x is clamped only from above, but has a lower limit too": right._replace(up=from_above),
    }
    yield from (MixUp(sentence, {"clamp": limits}) for sentence, limits in wrong.items())


def _weights(weight: Tensor) -> Iterator[MixUp]:
    yield MixUp("weight is ignored", {"weight": torch.ones_like(weight)})
    yield MixUp("weight is applied twice", {"weight": weight * weight})
    yield MixUp("every token uses the first one's weight", {"weight": weight[:1].expand_as(weight)})


def misread_counts(trial: Trial) -> str | None:
    """Tells how the kernel misreads `group_counts`, from counts on which each misreading stops at another row."""
    case = trial.case.replace(tokens=trial.space.nearest("tokens", 12), values=())
    if group_count(case) < 3 or case.tokens < 10 or not trial.op.family.admits(trial.space, case):
        return None
    twin, counts = trial.on(case), torch.zeros(group_count(case), dtype=torch.int64)
    counts[0], counts[-1] = 3, 7
    results = twin.run_on({**twin.oracle.inputs, "group_counts": counts})
    found = twin.oracle.mismatches(results, twin.oracle.compute(ALL, group_counts=counts))
    first = min((int(x.wrong.nonzero()[0, 0]) for x in found if x.wrong is not None), default=0)
    return {
        3: "the groups after the first one, or after the first empty one, are dropped",
        7: "group_counts is read as offsets, but holds counts",
    }.get(first)


def probe(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    case, inputs, name = trial.case, trial.oracle.inputs, mismatch.output
    if (wrong := mismatch.wrong) is None:
        return None
    live = live_rows(case.tokens, inputs.get("group_counts"))
    if not wrong[:live].any():
        return Hypothesis(
            "", seen=f"rows past the sum of group_counts must have a zero {name}, and some or all are not filled"
        )
    if cause := misread_counts(trial):
        return Hypothesis(cause)
    if wrong.dim() < 2:
        return None
    wrong = wrong.view(case.tokens, -1, case.hidden).any(1)
    if not mismatch.finite and inputs["x"][:, : case.hidden][wrong].abs().min() > _EXP_OVERFLOWS[case.dtype]:
        return Hypothesis(
            "an exponential overflows, and infinity meets zero or infinity", seen="only large gates are affected"
        )
    if case.dtype != "float32" and mismatch.finite and _right_in_float32(trial):
        return Hypothesis(
            "the fault is in code that only 16-bit inputs reach", seen="the same case is right in float32"
        )
    first = int(wrong.any(0).nonzero()[0])
    for tile in reversed(LARGE_TILES):
        if case.hidden % tile and 0 < case.hidden // tile * tile <= first:
            return Hypothesis(
                "the tail is mishandled", seen=f"only the channels after the last whole tile of {tile} are wrong"
            )
    return None


def _right_in_float32(trial: Trial) -> bool:
    if not trial.op.family.admits(trial.space, wide := trial.case.replace(dtype="float32")):
        return False
    twin = trial.on(wide)
    try:
        return not twin.judge("values", twin.open(twin.memory.zeroed).results)
    except CallFailed:
        return False

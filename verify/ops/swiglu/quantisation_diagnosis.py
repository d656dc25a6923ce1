"""Why quantised values or their scales are wrong."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from ....fixtures import Case
from ....fixtures.swiglu.quant import scheme_of
from ....refs.chunked.swiglu import live_rows
from ....refs.quantisation import FORMATS, Format
from ...checks.trial import Trial
from ...spec.declaration import Declaration
from ...spec.mismatch import Mismatch
from ...spec.op import Hypothesis, MixUp
from ...spec.slot import Tensors
from . import diagnosis

_MOSTLY = 0.9  # the rest may have tipped


def mix_ups(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    if case.weight:
        other = not case.weighted_origin
        sentence = "y_origin includes the weight, but must be unweighted" if other else "y_origin lacks the weight"
        yield MixUp(sentence, {"weighted_origin": other}, f'options={{"weighted_origin": [{other}]}}')
    yield from diagnosis.forward_mix_ups(declaration, case, inputs)
    if (scheme := scheme_of(case)).block is None and scheme.rows != "group":
        per, whole = ("tensor", "the whole tensor") if scheme.rows == "row" else ("row", "each row")
        yield MixUp(f"there is one scale for {whole}", {"scale_per": per}, f'options={{"scale_per": ["{per}"]}}')
    if case.static_scale:
        yield MixUp("static_scale divides, but must multiply", {"static_scale": 1 / inputs["static_scale"]})
        first = inputs["static_scale"][:1].expand_as(inputs["static_scale"])
        yield MixUp("every group uses the first one's static_scale", {"static_scale": first})
    if case.target_amax:
        yield MixUp("target_amax is ignored", {"target_amax": None})


def probe(trial: Trial, mismatch: Mismatch) -> Hypothesis | None:
    if not mismatch.detail:
        return None
    # A few values fit many hypotheses. The larger case keeps the smaller one's last, partial block.
    case, space = trial.case, trial.space
    hidden = space.nearest("hidden", case.hidden + 256 if case.hidden < 256 else case.hidden)
    larger = case.replace(tokens=space.nearest("tokens", max(16, case.tokens)), hidden=hidden)
    cause = _cause(trial.on(larger) if trial.op.family.admits(space, larger) else trial)
    if isinstance(cause, str):
        return Hypothesis(cause)
    cause = cause or _cause(trial)  # a floor is measured, so a small case can show it
    return cause if isinstance(cause, Hypothesis) else None


def _other_floor(trial: Trial, scheme: Format, amax: Tensor, scale: Tensor) -> Hypothesis | None:
    """Reads the kernel's floor off the scale that it gives to zeros. It must predict the wrong blocks' `scale`."""
    inputs = trial.oracle.inputs
    results = trial.run_on(inputs | {"x": torch.zeros_like(inputs["x"])})
    floor = float(f"{scheme.decode_scale(results['y_scale'])[0, 0].item() * scheme.target:.3g}")
    if scheme.power_of_two or not floor > 0 or floor == scheme.floor or (amax >= max(floor, scheme.floor)).any():
        return None
    if not torch.allclose(scale.double(), amax.double().clamp(min=floor) / scheme.target, rtol=0.02, atol=0):
        return None
    return Hypothesis(f"the floor under a block's amax is {floor:g}, not {scheme.floor:g}", f"amax_floor={floor:g}")


def _cause(trial: Trial) -> Hypothesis | str | None:
    case, inputs, scheme = trial.case, trial.oracle.inputs, scheme_of(trial.case)
    if (floor := trial.declaration.conventions["amax_floor"]) is not None:
        scheme = dataclasses.replace(scheme, floor=floor)
    results, expected = trial.open(trial.memory.zeroed).results, trial.oracle.expected(trial.runner.precision.needed)
    found = next(iter(trial.oracle.mismatches(results, expected)), None)
    if found is None or found.wrong is None or not found.detail:
        return None
    live = live_rows(case.tokens, inputs.get("group_counts"))
    y, wrong = expected["unquantised"].value[:live].cpu(), found.wrong[:live]
    every_scale, data = scheme.decode_scale(results["y_scale"]), results["y"].view(torch.uint8)[:live]
    scale, amax = every_scale[:live], scheme.largest_of_blocks(y.abs())
    if found.output == "y":
        wrong = scheme.largest_of_blocks(wrong.repeat_interleave(1 + scheme.element.packed, -1).double()) > 0
    if not case.static_scale and (other_floor := _other_floor(trial, scheme, amax[wrong], scale[wrong])):
        return other_floor
    if scheme.floor and (amax[wrong] < scheme.floor).all() and not case.static_scale:
        if (amax[wrong] < scheme.floor / 2).any() and (scale[wrong] <= scheme.scale(amax)[wrong] * 1.001).all():
            return f"a block's amax has no floor, or too low a one: under {scheme.floor:g} it must count as that"
        return f"only blocks whose amax is under the floor are wrong: the floor must be {scheme.floor:g}"
    if not data.any(-1)[wrong.any(-1)].any():
        return diagnosis.misread_counts(trial) or "the wrong rows of y are all zero, as if they were never written"

    if found.output == "y" and (tile := _overrun(found.wrong[:live])):
        return f"a row's last tile of {tile} is stored whole, so it runs on into the next row"
    if found.output == "y":
        hypotheses = _casts(scheme, data, y / scheme.per_channel(scale, case.hidden))
    else:
        right = expected["y_scale"].value.cpu()
        right = (right - 127).exp2() if scheme.e8m0 else right
        hypotheses = _scales(scheme, every_scale, right, y, inputs.get("weight"))
    for sentence, got, predicted in hypotheses:
        checked = found.wrong[:live].repeat_interleave(got.shape[1] // found.wrong.shape[1], -1)
        fits = torch.isclose(got[:live], predicted[:live], rtol=0.01, atol=0)
        if min(fits[checked].double().mean(), fits.double().mean()) > _MOSTLY:
            return sentence
    if scheme.block and case.hidden > scheme.block and case.hidden % scheme.block and not wrong[:, :-1].any():
        return f"only the last block, which has fewer than {scheme.block} channels, is wrong: the tail is mishandled"
    return None


def _overrun(wrong: Tensor) -> int | None:
    """The tile whose overhang covers just the wrong bytes `[rows, bytes]`: the first ones of all rows but the first."""
    reach = int(wrong.any(0).nonzero()[-1]) + 1
    overhangs = {tile: -wrong.shape[1] % tile for tile in diagnosis.LARGE_TILES}
    tiles = (tile for tile, overhang in overhangs.items() if _MOSTLY * overhang <= reach <= overhang)
    return None if wrong[0].any() or not wrong[1:].any(1).all() else next(tiles, None)


def _casts(scheme: Format, data: Tensor, scaled: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
    """Each hypothesis, with the values that it reads from the bytes and those that it expects."""
    element = scheme.element
    got, nearest = element.decode(data), element.nearest(scaled)
    yield "the cast truncates towards zero, but must round to the nearest value", got, element.truncated(scaled)
    if element.packed:
        swapped = element.decode(data >> 4 | data << 4)
        yield "the nibbles are swapped: the even channel belongs in the low one", swapped, nearest
    for name, other in FORMATS.items():
        if other.element != element and other.element.packed == element.packed:
            read = other.element.decode(data)
            yield f"the values are encoded as {name.rpartition('_')[2]}", read, other.element.nearest(scaled)
    past = scaled.abs() > element.largest
    if past.any() and torch.equal(got[~past], nearest[~past]):
        yield f"values past the largest, {element.largest:g}, must saturate", nearest, nearest


def _scales(
    scheme: Format, got: Tensor, right: Tensor, y: Tensor, weight: Tensor | None
) -> Iterator[tuple[str, Tensor, Tensor]]:
    amax = scheme.largest_of_blocks(y.abs())
    predicted = {"y_scale is inverted: it must be the factor that restores a stored value": 1 / right}
    if scheme.power_of_two:
        free = amax.clamp(min=scheme.floor) / scheme.target
        must = "amax's own, less the largest element's" if scheme.element.packed else "rounded up"
        predicted["the scale is not rounded to a power of two"] = free
        predicted[f"the scale's exponent is rounded up, but must be {must}"] = free.log2().ceil().exp2()
        predicted[f"the scale's exponent is rounded down, but must be {must}"] = free.log2().floor().exp2()
        predicted[f"the scale's exponent is rounded to the nearest, but must be {must}"] = free.log2().round().exp2()
        ocp = (amax.clamp(min=scheme.floor).log2().floor() - torch.tensor(scheme.target).log2().floor()).exp2()
        predicted[f"the scale's exponent is amax's own, less the largest element's, but must be {must}"] = ocp
    else:
        rounded = dataclasses.replace(scheme, power_of_two=True).scale(amax)
        predicted["the scale is rounded to a power of two, though round_scale is off"] = rounded
    signed, of_row = scheme.largest_of_blocks(y), amax.amax(-1, True)
    predicted["amax is the largest value, but must be the largest magnitude"] = scheme.scale(signed)
    predicted["each row has one scale of its own, from all its channels"] = scheme.scale(of_row).expand_as(amax)
    predicted["one scale serves the whole tensor"] = scheme.scale(amax.max()).expand_as(amax)
    if weight is not None:
        predicted["amax is taken before the weight is applied"] = scheme.scale(amax / weight[: len(y), None].abs())
    yield from ((sentence, got, scale) for sentence, scale in predicted.items())
    yield "y_scale is written block by block, but must be token by token", got.reshape(got.shape[::-1]).T, right
    if (ratio := (got / right)[: len(y)].median().item()) > 0:
        size = f"{ratio:.4g}x too large" if ratio > 1 else f"{1 / ratio:.4g}x too small"
        yield f"every scale is {size}", got, right * ratio

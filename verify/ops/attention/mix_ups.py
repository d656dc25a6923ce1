"""The mistakes that authors of attention kernels usually make."""

import dataclasses
import math
from collections.abc import Iterator

import torch

from ....fixtures import Case
from ...spec.declaration import Declaration
from ...spec.op import Estimates, MixUp
from ...spec.slot import GRAD_OUT, Tensors

HEADS_BY_MODULO = "GQA heads are mapped by modulo (h % kv_heads), but must be by group (h // (heads / kv_heads))"
_ALIGNED = {"causal", "window", "alibi_slopes"}  # the options that depend on a query's position


def mix_ups(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    yield from of_options(declaration, case, inputs)
    if case.heads != case.kv_heads:
        yield from _grouped_heads(case, inputs)
    if case.documents and case.batch > 1:
        whole = {name: inputs[name][[0, -1]] for name in ("cu_seqlens_q", "cu_seqlens_k")}
        yield MixUp("document borders are ignored: queries see keys of other documents", whole)


def of_options(declaration: Declaration, case: Case, inputs: Tensors) -> Iterator[MixUp]:
    """Those that do not depend on how the keys are stored."""
    yield from conventions(declaration, case)
    yield from dropped_options(case, inputs)
    yield from sink_of_zero(declaration, case)
    if case.window:
        yield from windows(*case.window)


def conventions(declaration: Declaration, case: Case) -> Iterator[MixUp]:
    declared = declaration.conventions
    if (align := declared.get("causal_align")) and case.active_options.keys() & _ALIGNED:
        other = "top_left" if align == "bottom_right" else "bottom_right"
        sentence = f"the causal mask or window is aligned {other}, but {align} is declared"
        yield MixUp(sentence, {"causal_align": other}, f'causal_align="{other}"')
    base, factor = ("2", 1 / math.log(2)) if declared["lse_base"] == "e" else ("e", math.log(2))

    def rebased(results: Estimates) -> Estimates:
        lse = results["lse"]
        return results | {"lse": dataclasses.replace(lse, value=lse.value * factor, sigma=2 * lse.sigma)}

    yield MixUp(
        f"lse is in base {base}, but base {declared['lse_base']} is declared", {}, f'lse_base="{base}"', rebased
    )
    if case.sinks:
        includes = not declared["lse_includes_sink"]
        sentence = "lse includes the sink" if includes else "the sink is left out of lse"
        yield MixUp(sentence, {"lse_includes_sink": includes}, f"lse_includes_sink={includes}")


def dropped_options(case: Case, inputs: Tensors) -> Iterator[MixUp]:
    for name, off in (("causal", False), ("window", None), ("mask", None), ("softcap", None)):
        if case.options.get(name):
            yield MixUp(f"{name} is ignored", {name: off})
    if not case.causal:
        yield MixUp("the kernel is causal even when not asked to be", {"causal": True}, 'options={"causal": [True]}')
    if "mask" in inputs:
        yield MixUp("the mask is inverted: True must mean visible", {"mask": ~inputs["mask"]})
        for axis, word in enumerate(("batch entry", "head")):
            yield MixUp(f"every {word} uses the first one's mask", {"mask": inputs["mask"].narrow(axis, 0, 1)})
    if "sinks" in inputs:
        yield MixUp("the sink is left out", {"sinks": torch.full_like(inputs["sinks"], -1e4)})
        yield MixUp("the sink is scaled like a score, but must not be", {"sinks": inputs["sinks"] * case.scale})
    if (slopes := inputs.get("alibi_slopes")) is not None:
        yield MixUp("alibi_slopes is ignored", {"alibi_slopes": None})
        yield MixUp("ALiBi has the wrong sign: distance must lower a score", {"alibi_slopes": -slopes})
        yield MixUp("ALiBi is added before scaling, not after", {"alibi_slopes": slopes * case.scale})
        yield MixUp(
            "ALiBi is added to base-2 scores without a factor of log2(e)", {"alibi_slopes": slopes * math.log(2)}
        )
        if case.heads > 1:
            yield MixUp("every head uses the first one's ALiBi slope", {"alibi_slopes": slopes[:1].repeat(case.heads)})
    if "bias" in inputs:
        yield MixUp("bias is ignored", {"bias": torch.zeros_like(inputs["bias"])})
        yield MixUp("bias is added before scaling, not after", {"bias": inputs["bias"].double() * case.scale})
    scales = {
        "scale is ignored: the kernel uses head_dim ** -0.5": case.head_dim**-0.5,
        "the scores are not scaled": 1.0,
        "the scale comes from value_dim, not head_dim": case.sizes.get("value_dim", case.head_dim) ** -0.5,
        "the scale is applied twice": case.scale**2,
        "exp2 is used without multiplying the scores by log2(e)": case.scale * math.log(2),
    }
    yield from (MixUp(sentence, {"scale": scale}) for sentence, scale in scales.items() if scale != case.scale)


def sink_of_zero(declaration: Declaration, case: Case) -> Iterator[MixUp]:
    if "sinks" in declaration.parameters.named and not case.sinks:
        yield MixUp("sinks=None acts as a sink of 0, but must mean no sink", {"sinks": torch.zeros(case.heads)})


def windows(left: int, right: int) -> Iterator[MixUp]:
    for step, word in ((-1, "narrow"), (1, "wide")):
        moved = [n + step if n >= 0 and n + step >= 0 else n for n in (left, right)]
        yield MixUp(f"the window is off by one: one key too {word} on the left", {"window": (moved[0], right)})
        yield MixUp(f"the window is off by one: one key too {word} on the right", {"window": (left, moved[1])})
        yield MixUp(f"the window is off by one: one key too {word} on both sides", {"window": tuple(moved)})
    yield MixUp("the window's left and right are swapped", {"window": (right, left)})


def _grouped_heads(case: Case, inputs: Tensors) -> Iterator[MixUp]:
    group = case.heads // case.kv_heads

    def summed(results: Estimates) -> Estimates:
        gradients = {name: results[name] for name in ("dk", "dv") if name in results}
        return results | {name: x.map(lambda y: y.unflatten(-2, (group, -1)).sum(-3)) for name, x in gradients.items()}

    by_modulo = {name: inputs[name][..., torch.arange(case.heads) % case.kv_heads, :] for name in "kv"}
    yield MixUp(HEADS_BY_MODULO, by_modulo, convert=summed)
    for word, kept in (("last", group - 1), ("first", 0)):
        grad = inputs[GRAD_OUT] * (torch.arange(case.heads) % group == kept)[:, None]
        yield MixUp(
            f"GQA heads overwrite each other instead of adding: only each group's {word} head counts", {GRAD_OUT: grad}
        )

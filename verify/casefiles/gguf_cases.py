"""Between InfiniCore's tests and kernvet's cases of `attention` and `swiglu`."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.case import DTYPES, dtype_name
from ...fixtures.casefiles.fields import BadField, Description
from ...fixtures.casefiles.files import BadFile
from ...fixtures.casefiles.infinicore import Test
from ...fixtures.strides import layout
from ...refs.band import Band
from ..numerics.oracle import Oracle
from ..numerics.precision import NONE
from ..spec.slot import GRAD_OUT, Tensors
from ..worker import conventions
from .describe import made, switched_on
from .file_run import Form
from .stored import Stored

FORWARD, BACKWARD, SWIGLU = "flash_attention", "flash_attention_backward", "swiglu"
_NO_MASK, _FULL_MASK, _CAUSAL_MASK = 0, 1, 2
_ANSWERS = {FORWARD: {"out": "ans"}, BACKWARD: {f"d{name}": f"ans_grad_{name}" for name in "qkv"}}
# The cases that the format can express, as keywords of a declaration.
EXPRESSIBLE: dict[str, dict[str, Any]] = {
    "attention": {
        "options": dict.fromkeys(("scale", "bias", "sinks", "softcap", "alibi_slopes"), (None,)),
        "where": lambda c: c.head_dim == c.value_dim and (not c.mask or c.mask[1] == "11qk"),
        "causal_align": "top_left",
        "empty_rows": False,
        "contiguous": True,
    },
    "swiglu": {"options": dict.fromkeys(("weight", "clamp", "group_counts"), (None,))},
}


def to_stored(name: str, test: Test) -> Stored:
    try:
        if test.op == SWIGLU:
            return _swiglu(name, test)
        if test.op in _ANSWERS:
            return _attention(name, test)
    except BadField as problem:
        raise BadFile(str(problem)) from problem
    raise NotImplementedError(f"its op is {test.op!r}; kernvet knows {FORWARD}, {BACKWARD} and {SWIGLU}")


def _inputs(test: Test, *names: str) -> Tensors:
    for name in names:
        if name not in test.tensors:
            raise BadFile(f"it has no tensor {name}")
    dtypes = {dtype_name(test.tensors[name].dtype) for name in names}
    if len(dtypes) > 1 or not dtypes <= set(DTYPES):
        raise BadFile(f"{', '.join(names)} must share one of {', '.join(DTYPES)}; they are {', '.join(sorted(dtypes))}")
    return {name: test.tensors[name] for name in names}


def _attention(name: str, test: Test) -> Stored:
    def batched(x: Tensor) -> Tensor:
        return x[None] if x.dim() == 3 else x

    inputs = _inputs(test, "q", "k", "v", *([GRAD_OUT] if test.op == BACKWARD else []))
    inputs = {name: batched(x) for name, x in inputs.items()}
    q, k, v = (inputs[name].shape for name in "qkv")
    if (
        not len(q) == len(k) == len(v) == 4
        or k != v
        or q[::3] != k[::3]
        or inputs.get(GRAD_OUT, inputs["q"]).shape != q
    ):
        shapes = ", ".join(f"{name} {list(x.shape)}" for name, x in inputs.items())
        raise BadFile(f"its shapes must be [B,Sq,Hq,D] and [B,Skv,Hkv,D], with B optional; they are {shapes}")
    sizes = {"batch": q[0], "q_len": q[1], "kv_len": k[1], "heads": q[2], "kv_heads": k[2], "head_dim": q[3]}
    plain = made(Description("attention", dtype_name(inputs["q"].dtype), sizes, {}, {}))
    visible, notes = _visible(test, plain)
    strides = {name: steps for name, steps in test.strides.items() if name in inputs}
    for tensor, steps in strides.items():  # a batch axis that was left out lies outermost
        strides[tensor] = (max(step * n for step, n in zip(steps, test.tensors[tensor].shape)), *steps)[-4:]

    def forms(align: str) -> Iterator[Form]:
        for options in _descriptions(visible, align):
            tensors = inputs | ({"mask": visible[None, None]} if "mask" in options else {})
            yield Form(plain.replace(**options), tensors.copy, strides)

    own = next(forms("top_left"))
    return Stored(
        name,
        own.case,
        own.inputs() if own.inputs else inputs,
        lambda declaration: forms(declaration.conventions["causal_align"]),
        {"causal_align": "top_left"},
        {ours: batched(test.tensors[x]) for ours, x in _ANSWERS[test.op].items() if x in test.tensors},
        notes=notes,
        needs_backward=test.op == BACKWARD,
    )


def _band(case: Case, align: str) -> Tensor:
    band = Band.of(case.q_len, case.kv_len, case.causal, case.window, align)
    return band.visible(slice(0, case.q_len), slice(0, case.kv_len))


def _visible(test: Test, case: Case) -> tuple[Tensor, list[str]]:
    if test.mask_type not in (_NO_MASK, _FULL_MASK, _CAUSAL_MASK):
        raise BadFile(f"its mask_type is {test.mask_type!r}; it must be 0 (none), 1 (full) or 2 (causal)")
    if test.mask_type != _FULL_MASK:
        return _band(case.replace(causal=test.mask_type == _CAUSAL_MASK), "top_left"), []
    if (mask := test.tensors.get("mask")) is None or mask.shape != (case.q_len, case.kv_len):
        raise BadFile(f"its mask_type is 1, which needs a mask of shape [{case.q_len}, {case.kv_len}]")
    if not mask.is_floating_point():
        return mask != 0, []
    visible = ~mask.isneginf()
    note = "The mask's finite values are ignored, as by InfiniCore's kernels."
    return visible, [note] if mask[visible].any() else []


def _descriptions(visible: Tensor, align: str) -> Iterator[dict[str, Any]]:
    """The options that give this mask, plainest first, so that a kernel that takes no mask may still run it."""
    q_len, kv_len = visible.shape
    diagonal, seen = kv_len - q_len if align == "bottom_right" else 0, visible.any(1)
    candidates: list[dict[str, Any]] = [{}, {"causal": True}]
    if seen.any():
        position = torch.arange(q_len)[seen] + diagonal
        first, last = visible[seen].byte().argmax(1), kv_len - 1 - visible[seen].flip(1).byte().argmax(1)
        window = max(0, int((position - first).max())), max(0, int((last - position).max()))
        candidates += [{"window": window}, {"window": window, "causal": True}]
    for options in candidates:
        band = Band.of(q_len, kv_len, options.get("causal", False), options.get("window"), align)
        if torch.equal(band.visible(slice(0, q_len), slice(0, kv_len)), visible):
            yield options
    yield {"mask": (switched_on("attention", "mask")[0], "11qk")}


def _swiglu(name: str, test: Test) -> Stored:
    """Reads a test of InfiniCore's a * silu(b), which has the gate second, and each half as a tensor of its own."""
    up, gate = _inputs(test, "a", "b").values()
    if up.shape != gate.shape or not up.dim():
        raise BadFile(f"a and b must have one shape; they are {list(up.shape)} and {list(gate.shape)}")
    tokens, hidden = math.prod(up.shape[:-1]), up.shape[-1]
    case = made(Description("swiglu", dtype_name(up.dtype), {"tokens": tokens, "hidden": hidden}, {}, {}))
    inputs = {"x": torch.cat([gate, up], -1).reshape(tokens, 2 * hidden)}
    strides, notes = {}, []
    if steps := {test.strides.get(name) for name in "ab"} - {None}:
        own = [test.strides.get(name, torch.empty(up.shape).stride()) for name in "ab"]
        if len(set(own)) == 1 and (joined := _joined_strides(up.shape, own[0])):
            strides["x"] = joined
        else:
            listed = " and ".join(sorted(str(list(x or ())) for x in steps))
            notes.append(f"The strides {listed} were not tried: no one tensor [gate | up] has them.")
    answer = test.tensors.get("ans")
    answers = {} if answer is None else {"y": answer.reshape(tokens, hidden) if answer.shape == up.shape else answer}
    forms = [Form(case, inputs.copy, strides)]
    return Stored(name, case, inputs, lambda _: forms, answers=answers, notes=notes)


def _joined_strides(shape: torch.Size, steps: tuple[int, ...]) -> tuple[int, int] | None:
    """The strides of `[tokens, 2 * hidden]`, with each half laid out as `steps` say, and rows wide enough for both."""
    try:
        row, column = torch.empty_strided(shape, steps, device="meta").view(-1, shape[-1]).stride()
    except RuntimeError:
        return None
    if not column:
        return None
    half = shape[-1] * column
    return (row + half if column < row < 2 * half else row), column


def inexpressible(oracle: Oracle) -> str | None:
    """What the format lacks for this case."""
    case, op, mask = oracle.case, oracle.op, oracle.inputs.get("mask")
    if op.name not in EXPRESSIBLE:
        return f"there is no op for {op.name}"
    off = op.family.make(case.dtype, case.sizes).options
    for name in EXPRESSIBLE[op.name]["options"]:
        if case.options[name] != off[name]:
            return "the scale is always head_dim ** -0.5" if name == "scale" else f"there is no {name}"
    other = [x.name for x, value in oracle.declaration.followed() if value != x.default]
    if op.name == "swiglu" and other:
        return f"there is no {other[0]}"
    if op.name == "attention" and case.head_dim != case.value_dim:
        return "values have the size of the keys"
    if mask is not None and not (mask == mask[:1, :1]).all():
        return "one mask serves every batch entry and head"
    return None


def to_tests(oracle: Oracle) -> list[Test]:
    return _swiglu_tests(oracle) if oracle.op.name == "swiglu" else _attention_tests(oracle)


def _strides(oracle: Oracle, name: str) -> tuple[int, ...]:
    """The strides that the `strides` check gives the kernel. The format has no offsets."""
    declaration = oracle.declaration
    x = conventions.to_kernel(declaration, name, oracle.inputs[name]).contiguous()
    steps, _ = layout(x, oracle.case.strides[name], declaration.space().contiguity(name) == "last")
    return conventions.from_kernel(declaration, name, torch.empty_strided(x.shape, steps, device="meta")).stride()


def _attention_tests(oracle: Oracle) -> list[Test]:
    case, inputs, expected = oracle.case, oracle.inputs, oracle.expected(NONE)
    visible = _band(case, oracle.declaration.conventions["causal_align"])
    visible = visible & inputs["mask"][0, 0] if case.mask else visible
    is_causal = torch.equal(visible, _band(case.replace(causal=True, window=None), "top_left"))
    mask_type = _NO_MASK if visible.all() else _CAUSAL_MASK if is_causal else _FULL_MASK
    shared = {name: inputs[name] for name in "qkv"}
    shared["mask"] = torch.zeros(visible.shape).masked_fill(~visible, -math.inf)
    outputs = {FORWARD: {"out": inputs["q"], "l": inputs["q"][..., 0]}}
    outputs |= {BACKWARD: {f"grad_{name}": inputs[name] for name in "qkv"}} if "dq" in expected else {}
    tests = []
    for op, results in outputs.items():
        tensors = shared | ({GRAD_OUT: inputs[GRAD_OUT]} if op == BACKWARD else {})
        blank = {name: torch.zeros(x.shape, dtype=x.dtype) for name, x in results.items()}
        strides = {name: _strides(oracle, name) for name in case.strides if name in tensors and name != "mask"}
        answers = {theirs: expected[ours].value.cpu() for ours, theirs in _ANSWERS[op].items()}
        tests.append(
            Test(op, tensors | blank | answers, strides | {n: x.stride() for n, x in blank.items()}, mask_type)
        )
    return tests


def _swiglu_tests(oracle: Oracle) -> list[Test]:
    gate, up = oracle.inputs["x"].chunk(2, -1)
    tensors = {"a": up, "b": gate, "c": torch.zeros(up.shape, dtype=up.dtype)}
    strides = dict.fromkeys("ab", _strides(oracle, "x")) if "x" in oracle.case.strides else {}
    strides = strides if all(steps[-1] for steps in strides.values()) else {}
    return [
        Test(SWIGLU, tensors | {"ans": oracle.expected(NONE)["y"].value.cpu()}, strides | {"c": tensors["c"].stride()})
    ]

"""A paged cache as a kernel gets it and leaves it: views of one buffer, and appended tokens."""

from collections.abc import Mapping

import torch
from torch import Tensor

from ....fixtures import Case, Space
from ....fixtures.paged.table import slots_by_request
from ....fixtures.strides import bits
from ....refs import pages
from ...numerics.oracle import Oracle
from ...spec.op import Hypothesis, Place, Update
from ...spec.slot import Tensors


def place_views(case: Case, space: Space, sources: Tensors, strides: Mapping[str, str], place: Place) -> Tensors:
    """Places V within K as MLA has it, or two sliced caches as the halves of one buffer."""
    k, v = sources["k_cache"], sources["v_cache"]
    if space.limits("v_cache").view_of:
        whole = place("k_cache", k, strides.get("k_cache"))
        return {"k_cache": whole, "v_cache": whole[..., : v.shape[-1]]}
    if not (strides.get("k_cache") == strides.get("v_cache") == "sliced" and k.dtype == v.dtype):
        return {}
    axis = 1 if k.shape == v.shape and case.seed % 2 else 3  # engines join them page by page, or channel by channel
    joined = place("the caches", torch.cat([bits(k), bits(v)], axis).view(k.dtype), None)
    return dict(zip(("k_cache", "v_cache"), joined.split([k.shape[axis], v.shape[axis]], axis)))


def new_slots(inputs: Tensors) -> Tensor:
    return pages.new_slots(inputs["block_table"], inputs["cu_seqlens_q"], inputs["kv_lens"], inputs["k_cache"].shape[1])


def appended(inputs: Tensors) -> Tensors:
    """The caches once they hold the new tokens. Empty if there are none."""
    if "k_new" not in inputs:
        return {}
    slots, caches = new_slots(inputs), {}
    for letter in "kv":
        cache, new = inputs[f"{letter}_cache"], inputs[f"{letter}_new"][: len(slots)]
        rows = pages.stored(new, cache.dtype, inputs.get(f"{letter}_scale"))
        caches[f"{letter}_cache"] = pages.written(cache, slots, rows)
    return caches


def slot_words(oracle: Oracle, slot: int) -> str:
    """Says where a slot is, and whose key it holds."""
    place = f"slot {slot % oracle.case.page_size} of page {slot // oracle.case.page_size}"
    for request, slots in enumerate(slots_by_request(oracle.inputs["block_table"], oracle.case)):
        if len(keys := (slots == slot).nonzero()):
            return f"{place} (key {int(keys[0])} of request {request})"
    return f"{place} (unused)"


def _describe(name: str, left: Tensor, oracle: Oracle) -> Hypothesis:
    def differs(other: Tensor) -> Tensor:
        return (bits(left.cpu()) != bits(other)).flatten(2).any(2).flatten()

    wrong, changed = differs(appended(oracle.inputs)[name]), differs(oracle.inputs[name])
    is_new = torch.zeros_like(wrong).index_fill_(0, new_slots(oracle.inputs), True)
    parts = {
        "was changed, though no new token belongs there": wrong & ~is_new,
        "did not get its new token": wrong & is_new & ~changed,
        "holds other values than its new token": wrong & is_new & changed,
    }
    found = {verb: slots for verb, slots in parts.items() if slots.any()}
    seen = (f"{slot_words(oracle, int(slots.nonzero()[0]))} {verb}" for verb, slots in found.items())
    strays, missing, _ = (bool(slots.any()) for slots in parts.values())
    cause = {
        (True, True): "new tokens are written to the wrong slots; they are the last of the kv_lens keys of a request",
        (True, False): "the append also writes to slots that are not the new tokens' own",
        (False, True): f"not every new token is written to {name}",
    }.get((strays, missing), "")
    return Hypothesis(
        cause, seen=f"in {name}, {', and '.join(seen)}; {int(wrong.sum())} of {len(wrong)} slots are wrong"
    )


APPEND = Update(appended, _describe)

"""Which keys each query may see, and inputs on which a kernel's results show the keys that it does see."""

import torch
from torch import Tensor

from ....fixtures.attention.inputs import bands
from ....refs.chunked.block_sparse import block_mask
from ...numerics.oracle import Oracle
from ...spec.slot import Tensors


def all_visible(oracle: Oracle) -> Tensor:
    """Boolean `[B,H,Sq,Sk]`, with one batch entry where documents are packed."""
    case, space = oracle.case, oracle.declaration.space()
    blocks = [band.visible(slice(0, band.q_len), slice(0, band.kv_len)) for band in bands(case, space)]
    visible = torch.block_diag(*(block.view(torch.uint8) for block in blocks)).bool()
    visible = torch.nn.functional.pad(visible, (0, case.kv_len - visible.shape[1], 0, case.q_len - visible.shape[0]))
    if (lists := oracle.inputs.get("block_indices")) is not None:
        visible = visible & block_mask(lists, oracle.inputs["block_counts"], case.q_len, case.kv_len, case.block_size)
    return (visible & oracle.inputs.get("mask", True)).expand(1 if case.documents else case.batch, case.heads, -1, -1)


def zero_scores(inputs: Tensors) -> Tensors:
    """Inputs of the same shapes on which all scores are zero, and the sink takes no weight."""
    zeros = {name: torch.zeros_like(x) if x.is_floating_point() else x for name, x in inputs.items()}
    return zeros | ({"sinks": zeros["sinks"] - 50} if "sinks" in zeros else {})

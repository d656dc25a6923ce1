"""How much the chunked references hold at once."""

from collections.abc import Mapping

import torch

# Elements in a block: what stays in a CPU's cache, or keeps a GPU busy.
BLOCK_ELEMENTS = {"cpu": 2**17, "cuda": 2**25}
ELEMENTWISE_BLOCK_ELEMENTS = {"cpu": 2**15, "cuda": 2**24}  # such a formula has more temporaries of the block's size


def block_elements(device: torch.device, table: Mapping[str, int] = BLOCK_ELEMENTS) -> int:
    """Returns the size of a block on `device`. A device that `table` lacks gets the CPU's."""
    return table.get(device.type, table["cpu"])

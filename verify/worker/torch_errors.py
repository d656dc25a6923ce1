"""Recognising errors of torch's. They have no classes of their own, so this one place reads their text."""

import re

import torch

from ..errors import TorchError

_TEXTS = {
    TorchError.LOST_PEER: re.compile("Connection (closed|reset) by peer|Broken pipe|remote process exited"),
    TorchError.FIXED_STORAGE: re.compile("not resizable"),
    TorchError.REENTRANT_CHECKPOINT: re.compile("use_reentrant=True"),
    TorchError.OUT_OF_MEMORY: re.compile(
        "can't allocate memory|std::bad_alloc|_ALLOC_FAILED|(?i:cuda.*out.of.memory)|Failed to CUDA calloc"
    ),
}


def recognise(error: BaseException) -> TorchError | None:
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return TorchError.OUT_OF_MEMORY
    return next((kind for kind, text in _TEXTS.items() if text.search(str(error))), None)

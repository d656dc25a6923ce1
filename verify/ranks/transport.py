"""Messages between the driver and its own workers. Tensors travel as raw bytes, which is quickest for small ones."""

import io
import pickle
from multiprocessing.connection import Connection
from typing import Any

import numpy
import torch
from torch import Tensor


def _tensor(data: numpy.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


class _Pickler(pickle.Pickler):
    def reducer_override(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return NotImplemented
        flat = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach()).view(-1)
        return _tensor, (flat.view(torch.uint8).numpy(), x.dtype, tuple(x.shape))


def encode(message: Any) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5).dump(message)
    return buffer.getvalue()


decode = pickle.loads


def receive(connection: Connection) -> Any:
    return decode(connection.recv_bytes())

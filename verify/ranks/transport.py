"""Messages between the driver and its own workers.

Tensors travel as raw bytes, which is quickest for small ones. Within a machine, a large one travels as a descriptor
of anonymous shared memory, so nothing is left behind if either side dies.
"""

import contextlib
import functools
import io
import mmap
import os
import pickle
import socket
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any

import numpy
import torch
from torch import Tensor

from ..accelerator import synchronize
from ..settings import cores

_MIN_SHARED_BYTES = 2**24  # a smaller tensor travels in the message itself
_COPY_BYTES = 2**24  # that a thread copies at a time


def _tensor(data: numpy.ndarray, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.from_numpy(data).view(dtype).view(shape) if data.size else torch.empty(shape, dtype=dtype)


def _shared(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    """Stands in the pickle for a tensor whose descriptor follows it. `receive` calls `_next_shared` instead."""
    raise pickle.UnpicklingError("a shared tensor can only be received from its connection")


def _mapped(descriptor: int, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.frombuffer(mmap.mmap(descriptor, 0), dtype=torch.uint8).view(dtype).view(shape)


def _share(x: Tensor, descriptor: int) -> None:
    """Copies `x` into the shared memory behind `descriptor`."""
    os.ftruncate(descriptor, x.nbytes)
    target, source = _mapped(descriptor, x.dtype, (x.numel(),)), x.detach().reshape(-1)
    step = _COPY_BYTES // x.element_size()
    synchronize(x.device)  # the threads do not use this one's stream

    def copy(start: int) -> None:
        target[start : start + step].zero_().copy_(source[start : start + step])

    with ThreadPoolExecutor(cores()) as pool:  # most of the time goes into the first touch of each page
        list(pool.map(copy, range(0, x.numel(), step)))


class _Pickler(pickle.Pickler):
    descriptors: list[int] | None = None

    def reducer_override(self, x: Any) -> Any:
        if not isinstance(x, Tensor):
            return NotImplemented
        if self.descriptors is not None and x.nbytes >= _MIN_SHARED_BYTES:
            self.descriptors.append(os.memfd_create("kernvet"))
            _share(x, self.descriptors[-1])
            return _shared, (x.dtype, tuple(x.shape))
        flat = torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach()).view(-1)
        return _tensor, (flat.view(torch.uint8).numpy(), x.dtype, tuple(x.shape))


class _Unpickler(pickle.Unpickler):
    connection: Connection

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        # Not a method: the memo would hold it, and that cycle would keep every tensor alive.
        return functools.partial(_next_shared, self.connection) if found is _shared else found


def _next_shared(connection: Connection, dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    with open(recv_handle(connection), "r+b", buffering=0) as file:
        return _mapped(file.fileno(), dtype, shape)


def encode(message: Any, descriptors: list[int] | None = None) -> bytes:
    """Pickles a message. Given `descriptors`, it puts large tensors in shared memory and appends their descriptors."""
    buffer = io.BytesIO()
    pickler = _Pickler(buffer, protocol=5)
    pickler.descriptors = descriptors
    pickler.dump(message)
    return buffer.getvalue()


decode = pickle.loads


def send(connection: Connection, message: Any) -> None:
    """Sends a message. Over a Unix socket, its large tensors go through shared memory."""
    with _encoded(message, _is_local(connection)) as parts:
        _deliver(connection, *parts)


def send_to_each(connections: Sequence[Connection], message: Any) -> None:
    """Encodes the message once. A peer that has died is left for the wait on its reply to notice."""
    with _encoded(message, len(connections) == 1 and _is_local(connections[0])) as parts:
        for connection in connections:
            with contextlib.suppress(OSError):
                _deliver(connection, *parts)


def _is_local(connection: Connection) -> bool:
    with socket.socket(fileno=os.dup(connection.fileno())) as sock:
        return sock.family == socket.AF_UNIX and hasattr(os, "memfd_create")


@contextlib.contextmanager
def _encoded(message: Any, shares: bool) -> Iterator[tuple[bytes, list[int]]]:
    descriptors: list[int] = []
    try:
        yield encode(message, descriptors if shares else None), descriptors
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def _deliver(connection: Connection, data: bytes, descriptors: Sequence[int]) -> None:
    connection.send_bytes(data)
    for descriptor in descriptors:
        send_handle(connection, descriptor, 0)


def receive(connection: Connection) -> Any:
    """Returns the next message from `send`, with its tensors on the CPU."""
    unpickler = _Unpickler(io.BytesIO(connection.recv_bytes()))
    unpickler.connection = connection
    return unpickler.load()

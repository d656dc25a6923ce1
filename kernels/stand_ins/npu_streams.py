"""`torch.npu`'s streams and events, as the CPU has them: all work is done at once, so there is nothing to wait for."""

import contextlib
from typing import Any

__all__ = ["Event", "Stream", "current_stream", "is_available", "stream", "synchronize"]


def synchronize(*_: Any, **__: Any) -> None:
    """Returns at once."""


class Event:
    __init__ = record = wait = synchronize = synchronize


class Stream:
    __init__ = wait_stream = wait_event = synchronize = synchronize

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


def current_stream(device: Any = None) -> Stream:
    return Stream()


def stream(stream: Stream | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def is_available() -> bool:
    """False, so that libraries keep their tensors off the device."""
    return False

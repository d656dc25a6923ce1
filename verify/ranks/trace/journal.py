"""What a rank has asked of the others, in memory that its supervisor can read while the rank is stuck or dead."""

import json
import mmap
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

OUTSIDER = -1  # a rank that is not in the group under test, and runs no kernel
NOTHING = -1

_HEADER = struct.Struct("qqq??")
_CAPACITY = 2**24  # only the pages in use cost memory


class Entry(NamedTuple):
    """One rank's side of an operation. The other sides have the same `channel` and `number`."""

    channel: str
    number: int
    title: str  # all_reduce, send, ...
    partners: Sequence[int]  # by their rank in the group under test; of a collective, the whole group in its order
    label: str  # such as "reduce_scatter #3 (ring.py:88)"
    terms: str  # on which all sides must agree, such as "of 256 bytes"; empty if they are not known
    amounts: Sequence[Sequence[int]] = ()  # of an all_to_all: the bytes sent to each partner, and expected from each


class Status(NamedTuple):
    request: int  # how many the rank has begun
    used: int  # bytes of entries
    waiting: int  # the index of the entry that it is blocked in
    threaded: bool  # another thread may act for it meanwhile
    overflowed: bool


class Page(NamedTuple):
    """The journal of one request."""

    status: Status
    text: bytes

    def entries(self) -> list[Entry]:
        return [Entry(*fields) for fields in json.loads(b"[" + self.text[:-1] + b"]")]


class Journal:
    """Made before the fork, written by the worker and read by its supervisor."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _HEADER.size + _CAPACITY)
        self._lock = threading.Lock()
        self.request = -1
        self.turn_page()

    def turn_page(self) -> None:
        self.request += 1
        self._used, self._count, self._overflowed = 0, 0, False
        self.post(NOTHING)

    def append(self, entry: Entry) -> int:
        """Returns its index, for `post` once the rank waits for it."""
        text = json.dumps(entry).encode() + b","
        with self._lock:
            index, start = self._count, _HEADER.size + self._used
            self._overflowed |= self._used + len(text) > _CAPACITY
            if self._overflowed:
                index = NOTHING
            else:
                self._memory[start : start + len(text)] = text
                self._used, self._count = self._used + len(text), index + 1
        self.post(NOTHING)
        return index

    def post(self, waiting: int) -> None:
        threaded = threading.active_count() > 1
        self._memory[: _HEADER.size] = _HEADER.pack(self.request, self._used, waiting, threaded, self._overflowed)

    def status(self) -> Status:
        while (header := self._memory[: _HEADER.size]) != self._memory[: _HEADER.size]:
            pass  # the worker is writing it
        return Status(*_HEADER.unpack(header))

    def page(self) -> Page:
        while True:
            status = self.status()
            text = self._memory[_HEADER.size : _HEADER.size + status.used]
            if self.status().request == status.request:
                return Page(status, text)

    def close(self) -> None:
        self._memory.close()

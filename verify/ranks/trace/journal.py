"""A rank's log of its collectives and messages, in memory that its supervisor can read while it is stuck or dead."""

import json
import mmap
import struct
import threading
from collections.abc import Sequence
from typing import NamedTuple

OUTSIDER = -1  # a rank that is not in the group under test, and runs no kernel
NO_ENTRY = -1  # in place of an entry's index

_HEADER = struct.Struct("qqq??")
_CAPACITY = 2**24  # bytes; memory is committed only as it is written


class Entry(NamedTuple):
    """One rank's call of an operation. The other ranks' calls of it have the same `channel` and `number`."""

    channel: str
    number: int
    kind: str  # all_reduce, send, ...
    peers: Sequence[int]  # by their rank in the group under test; of a collective, the whole group in its order
    label: str  # such as "reduce_scatter #3 (ring.py:88)"
    signature: str  # what all ranks must agree on, such as "of 256 bytes"; empty if it is not known
    split_bytes: Sequence[Sequence[int]] = ()  # of an all_to_all: the bytes sent to each peer, and expected from each
    strided: str = ""  # what NCCL would make of a tensor that is not contiguous
    group: str = ""  # these four are of a send or a receive
    tag: int = 0
    batched: bool = False
    connected: bool = False  # the set-up has made one like it, so NCCL does not wait for the peer to connect


class Status(NamedTuple):
    request: int  # how many the rank has begun
    used: int  # bytes of entries
    waiting: int  # the index of the entry that it is blocked in
    threaded: bool  # it has other threads, which may communicate while this one waits
    overflowed: bool


class Snapshot(NamedTuple):
    """A copy of the journal during one request."""

    status: Status
    text: bytes

    def entries(self) -> list[Entry]:
        return [Entry(*fields) for fields in json.loads(b"[" + self.text[:-1] + b"]")]


class Journal:
    """The log itself. It is made before the fork, written by the worker and read by its supervisor."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _HEADER.size + _CAPACITY)
        self._lock = threading.Lock()
        self.request = -1
        self.start_request()

    def start_request(self) -> None:
        """Starts the next request with an empty journal."""
        self.request += 1
        self._used, self._count, self._overflowed = 0, 0, False
        self.set_waiting(NO_ENTRY)

    def append(self, entry: Entry) -> int:
        """Adds an entry and returns its index, for `set_waiting`. Returns `NO_ENTRY` if the journal is full."""
        text = json.dumps(entry).encode() + b","
        with self._lock:
            index, start = self._count, _HEADER.size + self._used
            self._overflowed |= self._used + len(text) > _CAPACITY
            if self._overflowed:
                index = NO_ENTRY
            else:
                self._memory[start : start + len(text)] = text
                self._used, self._count = self._used + len(text), index + 1
        self.set_waiting(NO_ENTRY)
        return index

    def set_waiting(self, waiting: int) -> None:
        """Writes the header, with the index of the entry that the rank is blocked in, or `NO_ENTRY`."""
        threaded = threading.active_count() > 1
        self._memory[: _HEADER.size] = _HEADER.pack(self.request, self._used, waiting, threaded, self._overflowed)

    def status(self) -> Status:
        """Reads the header, again and again until two reads agree, since no lock spans the two processes."""
        while (header := self._memory[: _HEADER.size]) != self._memory[: _HEADER.size]:
            pass  # the worker is writing it
        return Status(*_HEADER.unpack(header))

    def snapshot(self) -> Snapshot:
        """Returns the header and the entries, both from the same request."""
        while True:
            status = self.status()
            text = self._memory[_HEADER.size : _HEADER.size + status.used]
            if self.status().request == status.request:
                return Snapshot(status, text)

    def close(self) -> None:
        self._memory.close()

"""How long a pool waits for the replies to one request."""

import math
import time

from ..worker.compilers.events import Compiling


class Deadline:
    """Allows `timeout` seconds beside the time that compilers take, and `compile_timeout` with it, if that is more."""

    def __init__(self, timeout: float, compile_timeout: float = 0.0) -> None:
        self._timeout, self._most = timeout, max(timeout, compile_timeout)
        self._start = self._cut = math.inf
        self.compiling: set[int] = set()  # the ranks that are in a compiler

    @property
    def seconds(self) -> float:
        return self._most if self.compiling else min(self._timeout, self._most)

    def start(self) -> None:
        self._start = time.monotonic()

    def hear(self, rank: int, event: Compiling) -> None:
        if event.seconds is None:
            self.compiling.add(rank)
        else:
            self.compiling.discard(rank)
            self._timeout += event.seconds

    def cut_to(self, seconds: float) -> None:
        """Leaves at most this long from now, whoever compiles."""
        self._cut = min(self._cut, time.monotonic() + seconds)

    def has_passed(self) -> bool:
        return time.monotonic() > min(self._cut, self._start + self.seconds)

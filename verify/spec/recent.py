"""Remembering what was built for the latest cases."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

from ...fixtures import Case
from .op import Op

T = TypeVar("T")


class Recent(Generic[T]):
    """`build(case)`, kept for the last `most` cases; a vast one first drops all the others."""

    def __init__(self, op: Op, build: Callable[[Case], T], most: int) -> None:
        def make_room_and_build(case: Case) -> T:
            if op.is_vast(case):
                self.cache_clear()
            return build(case)

        self._cached = functools.lru_cache(maxsize=most)(make_room_and_build)

    def __call__(self, case: Case) -> T:
        return self._cached(case)

    def cache_clear(self) -> None:
        self._cached.cache_clear()

"""Remembering what was built for the latest cases."""

from collections.abc import Callable
from typing import Generic, TypeVar

from ...fixtures import Case
from .op import Op

T = TypeVar("T")


class Recent(Generic[T]):
    """`build(case)`, kept for the last `most` cases; one that is held alone first drops all the others."""

    def __init__(self, op: Op, build: Callable[[Case], T], most: int) -> None:
        self._op, self._build, self._most = op, build, most
        self._kept: dict[Case, T] = {}  # the one used last comes last

    def __call__(self, case: Case, build: Callable[[Case], T] | None = None) -> T:
        """`build` stands in for the usual one."""
        if case in self._kept:
            self._kept[case] = self._kept.pop(case)
            return self._kept[case]
        if self._op.policy(case).held_alone:
            self.clear()
        self._kept[case] = built = (build or self._build)(case)
        if len(self._kept) > self._most:
            del self._kept[next(iter(self._kept))]
        return built

    def clear(self) -> None:
        self._kept.clear()

"""The state behind the hooks of one worker. Outside a request the hooks do nothing."""

import contextlib
import dataclasses
import fcntl
import hashlib
import os
import threading
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, ClassVar, TypeVar

import wrapt

from ....fixtures import Case
from .events import Choice, Compiling, Event

T = TypeVar("T")


class ChoicesSeen(BaseException):
    """Ends a call that was made only to see its autotuners' choices. No `except Exception` of a kernel's stops it."""


class Watch:
    """`locks` is a folder that all workers of the machine share."""

    active: ClassVar["Watch | None"] = None  # not per thread: a GPU's backward runs in a thread of its own

    def __init__(self, notify: Callable[[Event], None] = lambda event: None, locks: str | None = None) -> None:
        self._notify, self._locks, self._sending = notify, locks, threading.Lock()
        self._failed: dict[str, Exception] = {}
        self._told: set[Event] = set()
        self._is_compiling = False
        self._configs: Mapping[str, str] = {}  # these two are the request's case's
        self._seed = 0
        self._avoids_slow = False
        self.chooses = False  # False while a kernel is timed, which needs its autotuners' real choice
        self.choices: list[Choice] = []  # since the latest forward began
        self.tuned: dict[Any, dict[Any, Any]] = {}  # by autotuner, in place of its own cache
        self.keeps_choices = False  # from one forward to the next, as the autotuners themselves do
        self.awaited: Collection[str] = ()  # the call ends when these autotuners have been reached

    @contextlib.contextmanager
    def request(self, case: Case, chooses: bool, avoids_slow: bool) -> Iterator[None]:
        self._configs, self._seed, self._avoids_slow = case.configs, case.seed, avoids_slow
        self.chooses, self.keeps_choices, self.awaited = chooses, False, ()
        self._told.clear()
        before, Watch.active = Watch.active, self
        try:
            yield
        finally:
            Watch.active = before

    def begin_forward(self) -> None:
        self.choices = []
        if not self.keeps_choices:
            self.tuned.clear()

    def tell(self, event: Event) -> None:
        """Tells the driver, once in a request."""
        if event not in self._told:
            self._told.add(event)
            self._send(event)

    def _send(self, event: Event) -> None:
        with self._sending:
            self._notify(event)

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Times a compiler, unless another has called it."""
        if self._is_compiling:
            yield
            return
        self._is_compiling, start = True, time.monotonic()
        self._send(Compiling())
        try:
            yield
        finally:
            self._is_compiling = False
            self._send(Compiling(time.monotonic() - start))

    def compile(
        self, identity: str, run: Callable[[], T], lasting: type[Exception] = Exception, in_turn: bool = True
    ) -> T:
        """Returns `run()`, or raises the `lasting` error that it raised before for this identity.

        `in_turn`, workers with the same identity wait for each other, and all but one find it in the compiler's cache.
        """
        name = hashlib.sha256(identity.encode()).hexdigest()
        if name in self._failed:
            raise self._failed[name]
        locks = self._locks if in_turn else None
        with self.compiling(), open(os.path.join(locks, name) if locks else os.devnull, "a") as lock:
            if locks:
                fcntl.flock(lock, fcntl.LOCK_EX)
            try:
                return run()
            except lasting as error:
                self._failed[name] = error
                raise

    def candidates(
        self, tuner: str, key: object, offered: Collection[str], declared: int, prunes: bool, slow: tuple[str, ...] = ()
    ) -> Iterator[str]:
        """Yields the configuration to use, and another each time that one does not compile.

        First comes the case's own, or the one that the call has used already, or the one that the seed chooses.
        """
        avoided = slow if self._avoids_slow else ()
        names = sorted(offered, key=lambda x: x in avoided)
        used = next((x.config for x in self.choices if x.tuner == tuner), None)
        first = next((x for x in (self._configs.get(tuner), used) if x in offered), None)
        start = names.index(first) if first else self._seed % (len(names) - len(avoided))
        for config in names[start:] + names[:start]:
            self.choices.append(choice := Choice(tuner, str(key), config, tuple(names), declared, prunes, slow))
            if self.awaited and {x.tuner for x in self.choices}.issuperset(self.awaited):
                raise ChoicesSeen
            self.tell(choice)
            yield config
            self.choices.remove(choice)
            self.tell(dataclasses.replace(choice, fits=False))


def hook(module: str, name: str) -> Callable[[Callable[..., Any]], None]:
    """Has `function(watch, original, instance, args, kwargs)` stand in for a callable of `module` during requests.

    That takes effect when the module is imported, which may be in the middle of a kernel's first call.
    """

    def register(function: Callable[..., Any]) -> None:
        def wrapper(original: Callable[..., Any], instance: Any, args: Any, kwargs: Any) -> Any:
            watch = Watch.active
            return function(watch, original, instance, args, kwargs) if watch else original(*args, **kwargs)

        def patch(imported: Any) -> None:
            with contextlib.suppress(AttributeError):  # a release without it is verified all the same, unwatched
                wrapt.wrap_function_wrapper(imported, name, wrapper)

        wrapt.register_post_import_hook(patch, module)

    return register


def config_name(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value}" for name, value in values.items())

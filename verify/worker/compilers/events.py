"""What a worker tells the driver during a call. It is sent at once, so it outlives a crash."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Variant:
    """A compiled form of one device kernel was used."""

    kernel: str
    parts: tuple[tuple[str, str], ...]  # what it was compiled for, by argument
    on_disk: bool = True  # another process can load it without compiling


@dataclass(frozen=True)
class Compiling:
    """A compiler is at work; or, with `seconds`, has finished."""

    seconds: float | None = None


@dataclass(frozen=True)
class Choice:
    """An autotuner was given a configuration in place of timing them."""

    tuner: str
    key: str  # under which it remembers the choice
    config: str
    offered: tuple[str, ...]  # those that it would have timed for this call
    declared: int  # how many it has before pruning
    prunes: bool
    slow: tuple[str, ...] = ()  # those of the offered ones that should take long to compile, the slowest first
    fits: bool = True  # False if it then did not compile, which timing would have passed over too


Event = Variant | Compiling | Choice

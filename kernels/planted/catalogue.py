"""The list of planted faults. The harness reads it only to keep score."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ..declared.tiled import declare

T = TypeVar("T")


@dataclass(frozen=True)
class Fault:
    kernel: Callable[..., Any]
    kind: str
    story: str
    cause: str | None  # a pattern that a correct diagnosis matches; None where kernvet has no sentence for it
    needs: str  # check, fuzz or huge
    verdict: str  # the mildest that counts as caught: fail, or imprecise for a kernel that only rounds too much


FAULTS: dict[str, Fault] = {}
CORRECT: dict[str, Callable[..., Any]] = {}  # correct kernels: any complaint about one is a false alarm


def plant(
    kind: str,
    cause: str | None = None,
    *,
    needs: str = "check",
    verdict: str = "fail",
    using: Callable[..., Callable[..., Any]] = declare,
    **keywords: Any,
) -> Callable[[type[T]], type[T]]:
    """Declares an instance of the class through `using`. The docstring tells the fault's story."""

    def register(variant: type[T]) -> type[T]:
        name = re.sub(r"(?<=.)([A-Z])", r"_\1", variant.__name__).lower()
        FAULTS[name] = Fault(using(variant(), **keywords), kind, variant.__doc__ or "", cause, needs, verdict)
        return variant

    return register

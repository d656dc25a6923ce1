"""The lists of planted faults and of correct kernels. The harness reads them only to keep score."""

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
    description: str
    cause: str | None  # a pattern that a correct diagnosis matches; None where kernvet has no sentence for it
    needs: str  # check, fuzz, huge or gpu
    verdict: str  # the mildest that counts as caught: fail, or imprecise for a kernel that only rounds too much

    @property
    def story(self) -> str:
        """The former name of `description`."""
        return self.description


FAULTS: dict[str, Fault] = {}
GPU_FAULTS: dict[str, Fault] = {}  # apart, since the scorecard runs on the CPU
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
    """Adds a class to `FAULTS`, under its name in snake case. `using` declares an instance of it as a kernel.

    The class's docstring becomes the fault's description.
    """

    def register(variant: type[T]) -> type[T]:
        name = re.sub(r"(?<=.)([A-Z])", r"_\1", variant.__name__).lower()
        table = GPU_FAULTS if needs == "gpu" else FAULTS
        table[name] = Fault(using(variant(), **keywords), kind, variant.__doc__ or "", cause, needs, verdict)
        return variant

    return register

"""What an author says of a kernel."""

import importlib.util
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ... import refs
from ...fixtures import Case, Space
from ...fixtures.space import Padding, TensorLimits
from ..errors import UsageError
from .convention import Convention
from .look_alikes import meant_keyword
from .op import Op
from .signature import Parameters, keywords_of

PARTITIONS = {"zigzag": refs.zigzag, "striped": refs.striped, "contiguous": refs.contiguous}
DEFAULT_RANKS = (1, 2, 3, 4, 8)


@dataclass(frozen=True)
class Known:
    """A known bug: `check` may fail on the cases that it `applies` to."""

    applies: Callable[[Case], object]
    check: str
    reason: str


@dataclass(frozen=True)
class Declaration:
    """The keywords of `kernel`, normalised. docs/verify-your-kernel.md explains each."""

    function: Callable[..., Any]
    op: Op
    parameters: Parameters
    dtypes: Sequence[str]
    devices: Sequence[str] | None
    requires: Sequence[str]
    sizes: Mapping[str, Sequence[int]]
    options: Mapping[str, Sequence[Any]]
    where: Callable[[Case], object] | None
    backward: bool | Callable[..., Any]
    deterministic: Sequence[str]
    contiguous: bool | str
    layout: str
    conventions: Mapping[str, Any]  # each of the op's, with its declared or default value
    foreign_conventions: Sequence[str]  # declared, but of other ops
    context: Callable[..., Any] | None
    setup: Callable[..., Any] | None
    refuses: Sequence[tuple[type[Exception], str]]  # each with a part of the message
    partition: str | Callable[..., Any] | None
    partition_inputs: Sequence[str]  # that a partition function names
    pad_multiple: Callable[[int], int] | None
    mesh: Callable[[int], Mapping[str, int]] | None
    combine: Mapping[str, str]  # for each result that the ranks may have copies of: sum, mean or synced
    rounds: frozenset[str]  # with a term for each entry of `quantises`
    memory: Callable[[Case], float] | None
    known: Sequence[Known]
    skip: Mapping[str, str]
    tensors: Mapping[str, TensorLimits]
    params: Mapping[str, Sequence[Any]]
    promises: Sequence[str]

    @property
    def differentiated(self) -> list[str]:
        """The inputs that get a gradient, if there is a backward."""
        return [name for name in self.op.gradients.values() if name not in self.tensors or self.tensors[name].grad]

    @property
    def takes_mesh(self) -> bool:
        return "mesh" in self.parameters.named or any("mesh" in keywords_of(x) for x in (self.context, self.setup) if x)

    def setup_params(self, case: Case) -> tuple[tuple[str, Any], ...]:
        """The case's values of the params that the set-up names."""
        return tuple(x for x in sorted(case.params.items()) if self.setup and x[0] in keywords_of(self.setup))

    def is_refusal(self, error: BaseException) -> bool:
        return any(isinstance(error, kind) and text in str(error) for kind, text in self.refuses)

    def followed(self) -> list[tuple[Convention, Any]]:
        """Each of the op's conventions, with the value that the kernel follows."""
        return [(convention, self.conventions[convention.name]) for convention in self.op.conventions]

    @property
    def look_alikes(self) -> dict[str, str]:
        """The unknown parameters that look like a keyword which the kernel neither names nor fixes, each with it."""
        fixed_sizes = (name for name, size in self.op.size_keywords.items() if size in self.sizes)
        settled = {*self.parameters.named, *self.options, *fixed_sizes}
        meant = {name: meant_keyword(self.op, name) for name in self.parameters.left_alone}
        return {name: keyword for name, keyword in meant.items() if keyword and keyword not in settled}

    @property
    def missing_package(self) -> str | None:
        """The first required package that is not installed."""
        return next((name for name in self.requires if importlib.util.find_spec(name) is None), None)

    @property
    def padding(self) -> Padding | None:
        if self.partition is None:
            return None
        return Padding(self._multiple, self.partition == "contiguous", "seqlens" in self.parameters.named)

    def _multiple(self, ranks: int) -> int:
        needed = ranks if self.partition in ("striped", "contiguous") else 2 * ranks
        multiple = needed if self.pad_multiple is None else self.pad_multiple(ranks)
        if type(multiple) is not int or multiple < 1 or (isinstance(self.partition, str) and multiple % needed):
            wanted = f"a multiple of {needed}" if isinstance(self.partition, str) else "a positive integer"
            raise UsageError(f"pad_multiple({ranks}) returned {multiple!r}; this partition needs {wanted}")
        return multiple

    def mesh_shape(self, ranks: int) -> dict[str, int]:
        """The size of each axis of the device mesh."""
        shape = {"cp": ranks} if self.mesh is None else self.mesh(ranks)
        if not isinstance(shape, Mapping) or not all(type(n) is int for n in shape.values()):
            raise UsageError(
                f'mesh({ranks}) returned {shape!r}; it must name its axes, as in {{"ring": 2, "ulysses": 2}}'
            )
        return dict(shape)

    def space(self, ranks: Sequence[int] | None = None, **drawing: Any) -> Space:
        """The cases to verify, on those of `ranks` that the kernel takes."""
        counts: Sequence[int] = (1,)
        if self.partition is not None:
            allowed = self.sizes.get("ranks")
            counts = ranks or (allowed if allowed and len(allowed) <= 8 else DEFAULT_RANKS)
            counts = [n for n in counts if n in (allowed or [n]) and math.prod(self.mesh_shape(n).values()) == n]
        drawn = [name for name in self.op.options if name in self.parameters.named or name in self.options]
        drawn += [
            name for name, size in self.op.size_keywords.items() if name in self.parameters.named or size in self.sizes
        ]
        space = Space(
            dtypes=self.dtypes,
            sizes=self.sizes,
            options={name: self.options.get(name) for name in drawn},
            where=self.where,
            contiguous=self.contiguous,
            tensors=self.tensors,
            params=self.params,
            ranks=counts,
            padding=self.padding,
            **{x.name: value for x, value in self.followed() if x.in_space},
            **drawing,
        )
        return self.op.family.narrowed(space)

    def interpreted(self) -> "Declaration":
        """What is left for Triton's interpreter, which takes bfloat16's bits for integers in its arithmetic."""
        return replace(self, dtypes=[x for x in self.dtypes if x != "bfloat16"])

    def known_bug(self, case: Case, check: str) -> Known | None:
        return next((known for known in self.known if known.check == check and known.applies(case)), None)

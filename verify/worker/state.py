"""What a worker keeps from call to call."""

import contextlib
import dataclasses
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ...fixtures import Case
from ..accelerator import synchronize
from ..errors import BrokenContract
from ..numerics.compare import same_bits
from ..numerics.sharding import Sharding
from ..spec.amendment import amended
from ..spec.declaration import Declaration
from ..spec.op import Op
from ..spec.recent import Recent
from ..spec.signature import keywords_of
from ..spec.slot import Tensors
from . import conventions, torch_state
from .compilers import of_tilelang, of_torch, of_triton  # noqa: F401  each registers its hooks
from .compilers.watch import Watch
from .streams import Streams, Timing

Packed = dict[str, Tensor | None]  # None stands for the bits that the case's first call gave


@dataclass(frozen=True)
class Given:
    """Tensors in the reference's layout that are the inputs of `case`, in place of those built from its seed."""

    case: Case
    inputs: Tensors  # left out of a request if the workers have them already
    has_gradient: bool  # or else only the forward runs
    token: str = field(default_factory=lambda: uuid.uuid4().hex)


class Worker:
    """One rank of a kernel, for the life of its process. `distributed` has the `group` and the `mesh`, if any."""

    def __init__(
        self,
        declaration: Declaration,
        device: torch.device,
        rank: int = 0,
        distributed: Mapping[str, Any] | None = None,
        guard_fronts: bool = True,
    ) -> None:
        self.declaration, self.device, self.rank, self.guard_fronts = declaration, device, rank, guard_fronts
        self.distributed = distributed or {}
        self.watch, self.streams = Watch(), Streams()
        self.passes = 0
        self.changed_settings: set[str] = set()  # of torch's, by a pass of the kernel
        self.accumulates = False  # gradients go through .grad, as reentrant checkpoints demand
        self.first_results: tuple[Case, Tensors] | None = None
        self._built = Recent(declaration.op, self._build, most=3)
        self._given: Given | None = None  # with this rank's share
        self._declared, self._advice = declaration, ""
        self._set_up_with: object = None  # the params of the latest set-up

    def follow(self, advice: str) -> None:
        """Adds `advice` to the kernel's own declaration, in place of any earlier advice."""
        if advice != self._advice:
            self.declaration, self._advice = amended(self._declared, advice), advice
            self.forget()

    def set_up(self, case: Case) -> None:
        """Runs the declaration's set-up, unless it has run with this case's params."""
        if (setup := self.declaration.setup) and (params := self.declaration.setup_params(case)) != self._set_up_with:
            self._set_up_with = None
            setup(**self._named_by(setup), **dict(params))
            self._set_up_with = params

    def _named_by(self, function: Callable[..., Any]) -> dict[str, Any]:
        """Whichever of `group` and `mesh` it takes."""
        return {name: x for name, x in self.distributed.items() if name in keywords_of(function)}

    def begin(self, given: Given | None) -> None:
        """Starts a request, which may bring the inputs of a case."""
        self.passes = 0
        if given is None:
            self._given = None
        elif given.inputs:
            self._given = dataclasses.replace(given, inputs=self.share(given.case, given.inputs))

    @property
    def runs_backward(self) -> bool:
        return bool(self.declaration.backward) and (self._given is None or self._given.has_gradient)

    def inputs(self, case: Case) -> Tensors:
        """This rank's inputs, as the kernel takes them. Callers must not change them."""
        return self._given.inputs if self._given and self._given.case == case else self._built(case)

    def adopt(self, case: Case, whole: Tensors) -> None:
        """Takes the inputs that it would draw for `case`."""
        self._built(case, lambda case: self.share(case, whole))

    def forget(self) -> None:
        """Frees the tensors of earlier cases."""
        self.first_results = None
        self._built.clear()

    @torch_state.applied(torch_state.STANDARD)
    def _build(self, case: Case) -> Tensors:
        return self._share(case, self.declaration.op.family.inputs(case, self.declaration.space()))

    @torch_state.applied(torch_state.STANDARD)
    def share(self, case: Case, whole: Tensors) -> Tensors:
        """This rank's part of `whole`, on its device and in the kernel's layout."""
        return self._share(case, whole)

    def _share(self, case: Case, whole: Tensors) -> Tensors:
        sharding = Sharding(self.declaration, case, whole)
        local = {
            name: conventions.encoded(self.declaration, name, x, sharding.padded_extents)
            for name, x in sharding.local(self.rank).items()
        }
        return {
            name: conventions.to_kernel(self.declaration, name, x.to(self.device)).contiguous()
            for name, x in local.items()
        }

    def context(self) -> contextlib.AbstractContextManager[Any]:
        """The declaration's context, which surrounds a forward and its backward."""
        if (context := self.declaration.context) is None:
            return contextlib.nullcontext()
        manager = context(**self._named_by(context))
        if not isinstance(manager, contextlib.AbstractContextManager):
            raise BrokenContract("context", f"the declaration's context returned {manager!r}, not a context manager")
        return manager

    def pack(self, case: Case, results: Tensors) -> Packed:
        """Replaces the results that repeat the first call's bits by None: they need not travel or be judged again."""
        first = self.first_results[1] if self.first_results and self.first_results[0] == case else {}
        return {name: None if name in first and same_bits(x, first[name]) else x for name, x in results.items()}

    @contextlib.contextmanager
    def calling(self, timing: Timing = Timing.USUAL, inputs: Sequence[Tensor] = ()) -> Iterator[None]:
        """Surrounds a forward or a backward, counts it, notes which settings it changes, and waits for the device."""
        self.passes += 1
        before = torch_state.current()
        with self.streams.watching(self.device, timing, inputs):
            yield
        self.changed_settings.update(name for name, value in torch_state.current().items() if value != before[name])
        synchronize(self.device)  # an asynchronous error belongs to this call


def unpack(op: Op, packed: Sequence[Packed], first: Sequence[Packed]) -> list[Any]:
    """Undoes `Worker.pack` for the results that some rank did not repeat. Both lists are by rank."""
    changed = {name for share in packed for name, x in share.items() if x is not None}
    if op.judge and changed & op.outputs.keys():  # it reads them together
        changed |= op.outputs.keys()
    return [
        {name: first[rank][name] if x is None else x for name, x in share.items() if name in changed}
        for rank, share in enumerate(packed)
    ]

"""One call of the kernel: its inputs are placed in memory, and its results are collected."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ...fixtures import Case
from ...fixtures.strides import allowed_strides, layout
from ..errors import BrokenContract
from ..numerics.compare import same_bits
from ..spec.signature import keywords_of
from ..spec.slot import GRAD_OUT, Tensors, incoming_gradient
from . import contract, conventions
from .guarded_memory import ZERO, GuardedMemory, StrayWrite, overwrite
from .state import Packed, Worker
from .streams import Timing


@dataclass(frozen=True)
class Setup:
    """How the inputs of a call lie in memory and what is asked of it."""

    bands: int = ZERO
    fresh: int | None = None
    strided: bool = False
    needs_grad: tuple[str, ...] | None = None  # by default, every differentiable input
    timing: Timing = Timing.USUAL


@dataclass(frozen=True)
class Overwrite:
    """A tensor that a pass of the kernel changed, though it was not its to change."""

    phase: str  # forward or backward
    name: str

    def __str__(self) -> str:
        return f"the {self.phase} overwrote {self.name}"


@dataclass
class Observation:
    """What one rank saw of a call."""

    results: Packed
    overwrites: list[Overwrite] = field(default_factory=list)
    wrong_updates: Tensors = field(default_factory=dict)
    stray_writes: list[StrayWrite] = field(default_factory=list)
    unconnected: list[str] = field(default_factory=list)  # gradients that autograd gave as None
    strided: tuple[str, ...] = ()  # the arguments that were not contiguous
    with_history: tuple[str, ...] = ()  # the outputs that autograd can differentiate
    delays: Timing = Timing.USUAL  # that would have affected it


class Call:
    """One forward and its backwards, on tensors of its own."""

    def __init__(
        self, worker: Worker, case: Case, setup: Setup, inputs: Tensors | None = None, copy: bool = True
    ) -> None:
        self.worker, self.case, self.declaration = worker, case, worker.declaration
        self.timing = setup.timing
        self.sources = worker.inputs(case) if inputs is None else inputs
        self.memory = GuardedMemory(worker.device, setup.bands, setup.fresh, worker.guard_fronts)
        self.tensors = dict(self.sources) | (self._placed(setup) if copy else {})
        self.requested = {name: get(self.sources) for name, get in self.declaration.op.on_request.items()}
        offered = [name for name in self.declaration.differentiated if name in self.tensors]
        self.wanted = [name for name in offered if setup.needs_grad is None or name in setup.needs_grad]
        self.wanted = self.wanted if worker.runs_backward else []
        self.uses_autograd = self.declaration.backward is True and bool(self.wanted)
        for name in self.wanted if self.uses_autograd else ():
            self.tensors[name].requires_grad_()
        self.outputs: Tensors = {}
        self.gradients: Tensors = {}
        self.unconnected: list[str] = []

    def _placed(self, setup: Setup) -> Tensors:
        """Copies of the inputs in guarded memory."""
        space = self.declaration.space()
        strides = allowed_strides(space, self.case.strides) if setup.strided else {}

        def place(name: str, x: Tensor, kind: str | None) -> Tensor:
            return self.memory.place(name, x, *layout(x, kind, space.contiguity(name) == "last"))

        views = self.declaration.op.place_views(self.case, space, self.sources, strides, place)
        return {
            name: place(name, x, strides.get(name)) for name, x in self.sources.items() if name not in views
        } | views

    def refill(self, case: Case) -> None:
        """Puts another case's contents into the very same tensors."""
        self.case, self.sources = case, self.worker.inputs(case)
        for name, x in self.tensors.items():
            overwrite(x, self.sources[name])
        self.requested = {name: get(self.sources) for name, get in self.declaration.op.on_request.items()}

    def forward(self) -> "Call":
        self.positional, self.keywords = conventions.arguments(self.declaration, self.case, self.tensors)
        self.keywords |= {**self.requested, **self.case.params, "empty": self.memory.empty, **self.worker.distributed}
        keywords = {name: self.keywords[name] for name in self.declaration.parameters.named}
        self.worker.watch.begin_forward()
        with (
            self._seeded(),
            torch.set_grad_enabled(self.uses_autograd),
            self.memory.watching("forward"),
            self.worker.calling(self.timing, list(self.tensors.values())),
        ):
            self.returned = self.declaration.function(*self.positional, **keywords)
        self.outputs = contract.outputs_of(self.declaration, self.case, self.returned, self.tensors)
        return self

    @contextlib.contextmanager
    def _seeded(self) -> Iterator[None]:
        """Gives every forward of a case the same state of torch's generators, if the kernel draws from them."""
        device, random = self.worker.device, bool(self.declaration.op.random_option(self.case))
        devices, kind = ([], "cuda") if device.type == "cpu" else ([device], device.type)
        with torch.random.fork_rng(devices, enabled=random, device_type=kind):
            if random:
                torch.manual_seed(self.case.seed * self.case.ranks + self.worker.rank)
            yield

    def backward(self, retain: bool = False) -> "Call":
        wanted = {name: self.tensors[name] for name in self.wanted}
        if not wanted:
            return self
        calling = self.worker.calling(self.timing, [self.tensors[GRAD_OUT]])
        if callable(backward := self.declaration.backward):
            takes = keywords_of(backward)
            takes |= set(self.declaration.parameters.named) if "**" in takes else set()
            keywords = {name: x for name, x in self.keywords.items() if name in takes}
            with torch.no_grad(), self.memory.watching("backward"), calling:
                returned = backward(self.tensors[GRAD_OUT], self.returned, *self.positional, **keywords)
            self.gradients = contract.gradients_of(self.declaration, returned, wanted)
            return self

        main = self.declaration.op.main_output
        if not self.outputs[main].requires_grad:
            raise BrokenContract(
                "autograd",
                f"{main} has no autograd history, though {', '.join(wanted)} require gradients. For a forward-only "
                "kernel declare backward=False, or pass its backward function as backward=",
                f"d{self.wanted[0]}",
            )
        with self.memory.watching("backward"), calling:
            gradients = self._differentiate(list(wanted.values()), retain)
        self.unconnected = [f"d{name}" for name, x in zip(wanted, gradients) if x is None]
        self.gradients = {
            f"d{name}": torch.zeros_like(wanted[name]) if x is None else x for name, x in zip(wanted, gradients)
        }
        return self

    def _differentiate(self, inputs: list[Tensor], retain: bool) -> Sequence[Tensor | None]:
        incoming = {
            name: self.tensors[key] for name in self.outputs if (key := incoming_gradient(name)) in self.tensors
        }
        incoming[self.declaration.op.main_output] = self.tensors[GRAD_OUT]
        outputs, grads = [self.outputs[name] for name in incoming], list(incoming.values())
        if not self.worker.accumulates:
            return torch.autograd.grad(outputs, inputs, grads, retain_graph=retain, allow_unused=True)
        for x in inputs:
            x.grad = None
        torch.autograd.backward(outputs, grads, retain_graph=retain)
        return [x.grad for x in inputs]

    def results(self, copy: bool = True) -> Tensors:
        """The outputs and gradients as they stand now, in the reference's conventions."""
        results = {
            name: conventions.from_kernel(self.declaration, name, x)
            for name, x in (self.outputs | self.gradients).items()
        }
        return (
            {name: x.clone(memory_format=torch.contiguous_format) for name, x in results.items()} if copy else results
        )

    def changed_inputs(self) -> list[str]:
        """The inputs that have changed, apart from those that the op updates."""
        kept = self.tensors.keys() - self._updates.keys()
        return [x for x in self.tensors if x in kept and not same_bits(self.tensors[x].detach(), self.sources[x])]

    def wrong_updates(self) -> Tensors:
        """The inputs that the op updates, and that do not hold what they should."""
        return {name: self.tensors[name] for name, x in self._updates.items() if not same_bits(self.tensors[name], x)}

    @functools.cached_property
    def _updates(self) -> Tensors:
        return update.expected(self.sources) if (update := self.declaration.op.update) else {}


def forget(worker: Worker, case: Case) -> None:
    """The procedure that frees the tensors of earlier cases."""
    worker.forget()


def run_once(
    worker: Worker,
    case: Case,
    setup: Setup,
    inputs: Tensors | None = None,
    first: bool = False,
    inspect: bool = False,
    backward: bool = True,
) -> Observation:
    """Runs the forward and the backward. `inputs` stand in for the case's own; `inspect` looks for overwritten ones.

    The results of a `first` call are those that later calls are compared with.
    """
    if first:
        worker.first_results = None
    call = Call(worker, case, setup, None if inputs is None else worker.share(case, inputs))
    strided = tuple(name for name, x in call.tensors.items() if not x.is_contiguous())
    worker.streams.seen = Timing.USUAL
    with worker.context():
        outputs = call.forward().results()
        in_forward = call.changed_inputs() if inspect else []
        results = call.backward().results() if backward else outputs
    with_history = tuple(name for name, x in call.outputs.items() if x.requires_grad)
    seen = Observation({}, unconnected=call.unconnected, strided=strided, with_history=with_history)
    seen.delays = worker.streams.seen
    if inspect:
        in_backward = [name for name in call.changed_inputs() if name not in in_forward]
        in_backward += [name for name, x in outputs.items() if not same_bits(x, results[name])]
        seen.overwrites = [Overwrite("forward", name) for name in in_forward]
        seen.overwrites += [Overwrite("backward", name) for name in in_backward]
        seen.wrong_updates = call.wrong_updates()
    if setup.bands != ZERO:
        seen.stray_writes = call.memory.stray_writes(call.outputs | call.gradients)
    results |= outputs
    seen.results = worker.pack(case, results) if inputs is None else dict(results)
    if first:
        worker.first_results = case, results
    return seen

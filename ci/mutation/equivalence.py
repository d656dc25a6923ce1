"""Whether a mutant computes what the unmutated kernel does. Nothing here uses the pass rule or the noise model."""

import contextlib
import inspect
import itertools
import math
import multiprocessing
import random
import resource
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernvet.fixtures import Case, Space
from kernvet.fixtures.sampling import examples
from kernvet.verify.ops.catalogue import OPS
from kernvet.verify.spec.marker import MARKER
from kernvet.verify.spec.op import Op

from .meanings import Tensors, meaning
from .mutations import Mutation
from .subjects import KERNEL, SUBJECTS, load, widened

Kernel = Callable[..., Any]

DRAWS = {2**16: 400, 2**20: 160, 2**24: 16}  # cases by their work; a default check draws them at 2^24
_FIRST = 12  # inputs that tell whether a mutant runs at all
_SECONDS = 40  # of CPU time for one mutant
_TOLERANCE = 1e-6  # of a tensor's largest magnitude: about what float32 can tell apart
_FLOOR = 1e-11  # what float64 leaves of terms that cancel
_UNUSED = 0.125  # stands for NaN in a cache, which must stay there
_FACTORS = (None, 2**-12, 2**-5, 2**3)  # by which a tensor is scaled; None rounds it to whole numbers
_OWN_FACTORS = {"target": (), "static_scale": (2**13,)}  # one must sum to 1; the other then makes the cast saturate


class Verdict(NamedTuple):
    status: str  # crashes, equivalent or differs
    evidence: str


@dataclass
class _Input:
    case: Case
    tensors: Tensors
    change: str  # to the values that the case builds
    results: Tensors  # of the unmutated kernel
    lines: set[int]  # that it ran


class Comparison:
    """The inputs of one op, with the unmutated kernel's results. Without `fixed`, it has only drawn cases."""

    def __init__(self, op: str, seed: int, draws: dict[int, int] = DRAWS, fixed: bool = True) -> None:
        self.op, self.subject, self.inputs = OPS[op], SUBJECTS[op], []
        with _traced("original") as self._at_import:
            original = getattr(load(self.subject.program(None), "original"), KERNEL)
        self._wide = self._widened(None)
        declaration, rng = getattr(original, MARKER), random.Random(seed)
        for case in _cases(self.op, declaration.space, rng, draws, fixed):
            change, tensors = _changed(self.op.family.inputs(case, declaration.space()), rng)
            with _traced("original") as lines:
                results = _call(self.op, original, case, tensors)
            self.inputs.append(_Input(case, tensors, change, results, lines))

    def reaching(self, mutation: Mutation) -> list[_Input]:
        """Returns the inputs on which the mutated line runs."""
        return [x for x in self.inputs if mutation.line in x.lines or mutation.line in self._at_import]

    def verdict(self, mutation: Mutation) -> Verdict:
        """Compares in a child process, whose time is limited. A mutant that outlasts it is not set aside."""
        context = multiprocessing.get_context("fork")
        receiver, sender = context.Pipe(duplex=False)

        def compare() -> None:
            resource.setrlimit(resource.RLIMIT_CPU, (_SECONDS, _SECONDS))
            sender.send(self._compare(mutation))

        child = context.Process(target=compare)
        child.start()
        sender.close()
        try:
            return receiver.recv()
        except EOFError:
            return Verdict("differs", f"its process died, or took more than {_SECONDS} s")
        finally:
            child.join()

    def _widened(self, mutation: Mutation | None) -> Kernel:
        return getattr(load(widened(self.subject.program(mutation)), "wide"), KERNEL)

    def _compare(self, mutation: Mutation) -> Verdict:
        try:
            mutant, wide = getattr(load(self.subject.program(mutation), "mutant"), KERNEL), self._widened(mutation)
        except Exception as error:
            return Verdict("crashes", _named(error))
        inputs, errors, found = self.reaching(mutation), [], []
        for number, x in enumerate(inputs):
            if found and number >= _FIRST:
                break
            try:
                difference = self._difference(mutant, wide, x)
            except Exception as error:
                errors.append(difference := _named(error))
            if difference:
                unusual = "".join(f"; unusual: {what}" for what in self.op.family.unusual(x.case))
                found.append(f"{difference}, on {x.case}{x.change}{unusual}")
        if 2 * len(errors) > min(_FIRST, len(inputs)):
            return Verdict("crashes", errors[0])
        return Verdict("differs", found[0]) if found else Verdict("equivalent", f"{len(inputs)} inputs")

    def _difference(self, mutant: Kernel, wide: Kernel, x: _Input) -> str | None:
        """Says how the mutant's results differ on one input. Raises if they have other shapes or dtypes."""
        results = _call(self.op, mutant, x.case, x.tensors)
        for name, want in x.results.items():
            if (results[name].shape, results[name].dtype) != (want.shape, want.dtype):
                raise TypeError(f"{name} has another shape or dtype")
        if all(torch.equal(_bytes(results[name]), _bytes(want)) for name, want in x.results.items()):
            return None

        def differing(got: Tensors, want: Tensors, tolerance: float) -> str | None:
            return first_difference(*(meaning(x.case, x.tensors, y) for y in (got, want)), tolerance)

        if not self.subject.widens:  # the indexer sums in float32; the other two are exact
            return differing(results, x.results, 100 * _TOLERANCE if self.op.name == "indexer" else 0)
        # Other bits may be only other rounding, so float64 decides. It would hide an overflow, so that comes first.
        return differing(results, x.results, math.inf) or differing(
            *(_call(self.op, kernel, x.case, x.tensors, wide=True) for kernel in (wide, self._wide)), _TOLERANCE
        )


def first_difference(got: Tensors, want: Tensors, tolerance: float) -> str | None:
    """Names a result that is off by over `tolerance` times its largest magnitude. NaN in `want` allows anything."""
    for name, right in want.items():
        finite, error = right.isfinite(), (got[name] - right).abs()
        if (finite & ~error.isfinite()).any() or (right.isinf() & (got[name] != right)).any():
            return f"{name} is not finite in the same places"
        if finite.any() and tolerance < math.inf:
            worst, largest = float(error[finite].max()), float(right[finite].abs().max())
            if worst > (tolerance and tolerance * largest + _FLOOR):
                return f"{name} is off by {worst:.3g}, where its largest is {largest:.3g}"
    return None


def _cases(
    op: Op, space_of: Callable[..., Space], rng: random.Random, draws: dict[int, int], fixed: bool
) -> list[Case]:
    """Returns ordinary cases, then as many that may be unusual, then the fixed ones with other seeds."""
    cases: list[Case] = []
    for unusual, (work, count) in itertools.product((False, True), draws.items()):
        space = space_of(unusual=unusual, work=work)
        drawn = examples(op.family.strategy(space), rng.randrange(2**31))
        cases += itertools.islice((x for x in drawn if op.family.admits(space, x)), count // 2)
    if fixed:
        space = space_of()
        recipes: Sequence[Case] = [*op.family.named(space), *op.family.directed(space, "cpu")]
        admitted = (x.replace(seed=rng.randrange(2**31)) for x in recipes if op.family.admits(space, x))
        cases += sorted(admitted, key=op.family.work)
        cases += [op.family.make("float32", large)] if (large := SUBJECTS[op.name].large) else []
    return cases


def _changed(tensors: Tensors, rng: random.Random) -> tuple[str, Tensors]:
    """Gives one in three inputs values that no generator makes: a tensor of another size, or of whole numbers."""
    name = rng.choice([name for name, x in tensors.items() if _is_ordinary(x) and _OWN_FACTORS.get(name) != ()])
    factor = rng.choice(_OWN_FACTORS.get(name, _FACTORS))
    changed = tensors[name].round() if factor is None else tensors[name] * factor
    if rng.random() > 1 / 3 or not torch.equal(changed.isfinite(), tensors[name].isfinite()):
        return "", tensors
    return f", with {name} {f'times {factor:.3g}' if factor else 'rounded'}", tensors | {name: changed}


def _call(op: Op, kernel: Kernel, case: Case, tensors: Tensors, wide: bool = False) -> Tensors:
    """Returns the outputs and the gradients, computed on copies of the tensors."""
    given = {
        name: x.to(torch.float64 if wide and _is_ordinary(x) else x.dtype, copy=True) for name, x in tensors.items()
    }
    leaves = {gradient: given[name].requires_grad_() for gradient, name in op.gradients.items() if name in given}
    options = {name: value for name, value in case.options.items() if value is not None}
    arguments = {name: case.sizes[size] for name, size in op.size_keywords.items()} | options | given
    arguments |= {name: get(given) for name, get in op.on_request.items()}
    takes = inspect.signature(kernel).parameters
    with _poisoned(torch.float64 if wide else torch.float32):
        returned = kernel(**{name: x for name, x in arguments.items() if name in takes})
        results = dict(zip(op.outputs, returned if isinstance(returned, tuple) else [returned]))
        if leaves:
            main, inputs = results[op.main_output], list(leaves.values())
            results |= zip(leaves, torch.autograd.grad(main, inputs, given["grad_out"], materialize_grads=True))
    results |= {
        name: given[name].float().nan_to_num(_UNUSED) for name in (op.update.expected(tensors) if op.update else ())
    }
    return {name: x.detach() for name, x in results.items()}


def _is_ordinary(x: Tensor) -> bool:
    """Tells whether it holds real numbers, as against integers or 8-bit codes."""
    return x.is_floating_point() and x.element_size() > 1


@contextlib.contextmanager
def _poisoned(default_dtype: torch.dtype) -> Iterator[None]:
    """Has torch fill every `empty` tensor with NaN, or with the largest integer, as its deterministic mode does."""
    torch.set_default_dtype(default_dtype)
    torch.set_deterministic_debug_mode("error")
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode("default")
        torch.set_default_dtype(torch.float32)


@contextlib.contextmanager
def _traced(file: str) -> Iterator[set[int]]:
    """Collects the lines of `file` that run."""
    lines: set[int] = set()

    def trace(frame: Any, event: str, _: object) -> Any:
        if frame.f_code.co_filename != file:
            return None
        lines.add(frame.f_lineno)
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield lines
    finally:
        sys.settrace(before)


def _bytes(x: Tensor) -> Tensor:
    return x.flatten().contiguous().view(torch.uint8) if x.numel() > 1 else x.flatten().clone().double()


def _named(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:100]}"

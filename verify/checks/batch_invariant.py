"""A request's bits must not depend on its neighbours, on their number, or on its place among them.

A request is a document of a packed op, and otherwise an entry of the first axis of the first output.
"""

import contextlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from ...fixtures import Case, packing
from ...fixtures.space import offsets_of
from ...fixtures.strides import bits
from ..errors import CallFailed
from ..numerics.compare import same_bits
from ..numerics.oracle import Oracle
from ..numerics.precision import NONE
from ..spec.op import Op
from ..spec.slot import Tensors
from .check import Check, NotRun
from .finding import Finding
from .trial import Trial

_MOST_COPIES = 16  # of a batch: enough for a kernel to choose another tile or number of splits


class Requests:
    """Rearranges the requests of one case. An `order` lists them by number, and may repeat some or leave some out."""

    def __init__(self, op: Op, case: Case) -> None:
        self.op, self.case = op, case
        self.axis = packing.count_size(case.sizes) if case.documents else op.slot(op.main_output).axes[0]
        self.count = case.sizes[self.axis]

    def arranged(self, order: Sequence[int]) -> Case:
        documents = {size: tuple(lens[n] for n in order) for size, lens in self.case.documents.items()}
        totals = {size: sum(lens) for size, lens in documents.items()}
        return self.op.family.resized(self.case.replace(documents=documents), **{self.axis: len(order)}, **totals)

    def divides(self, name: str) -> bool:
        return bool({self.axis, *self.case.documents} & set(self.op.slot(name).axes))

    def select(self, name: str, x: Tensor, order: Sequence[int]) -> Tensor:
        slot = self.op.slot(name)
        if slot.offsets_of:
            return torch.tensor(offsets_of(x.diff()[list(order)].tolist()), dtype=x.dtype)
        for place, axis in enumerate(slot.axes):
            if (axis == self.axis or axis in self.case.documents) and x.shape[place] == self.case.sizes[axis]:
                starts = offsets_of(self.case.documents.get(axis, [1] * self.count))
                x = x.index_select(
                    place, torch.cat([torch.arange(starts[n], starts[n + 1]) for n in order]).to(x.device)
                )
        return x


def _orders(trial: Trial, requests: Requests) -> Iterator[tuple[list[int], str, str]]:
    """Each order with the words for it, and with what a difference then depends on."""
    everyone, word = list(range(requests.count)), _words(trial, requests)
    if requests.count > 1:
        yield everyone[1:] + everyone[:1], f"with the {word[1]} in another order", "its place in the batch"
        sizes = [sum(lens) for lens in zip(*trial.case.documents.values())] or everyone
        for number in dict.fromkeys((sizes.index(max(sizes)), sizes.index(min(filter(None, sizes))))):
            yield [number], f"with {word[0]} {number} alone", f"the other {word[1]} in the batch"
    copies = min(_MOST_COPIES, max(2, 4 * trial.space.work // trial.op.family.work(trial.case)))
    yield everyone * copies, f"with the batch repeated {copies} times", f"the number of {word[1]}"


def _words(trial: Trial, requests: Requests) -> tuple[str, str]:
    return trial.op.document_words if trial.case.documents else trial.op.axis_words[requests.axis]


def run(trial: Trial) -> Finding | None:
    op, requests, inputs = trial.op, Requests(trial.op, trial.case), trial.oracle.inputs
    gradients = [name for name in op.gradients if name in trial.declaration.deterministic]
    usual = trial.run_on(inputs, backward=bool(gradients))
    names = [name for name in usual if (name in op.outputs or name in gradients) and requests.divides(name)]
    tried = False
    for order, when, depends_on in _orders(trial, requests):
        case = requests.arranged(order)
        if not op.family.admits(trial.space, case) or any(bug.applies(case) for bug in trial.declaration.known):
            continue
        moved = {name: requests.select(name, x, order) for name, x in inputs.items()}
        other = Oracle(trial.declaration, case, trial.oracle.device, moved)
        expected = {name: requests.select(name, usual[name], order) for name in names}
        try:
            got = trial.runner.results_on(case, other.sharding, moved, bool(gradients), may_compile=True)
        except CallFailed as error:
            _require_independence(trial, requests, other, order)
            return Finding.of_failed_call("batch_invariant", trial.case, error, when=when)
        tried = True
        for name in (name for name in names if not same_bits(got[name], expected[name])):
            _require_independence(trial, requests, other, order)
            repeats = same_bits(trial.run_on(inputs, backward=bool(gradients))[name], usual[name])
            word = _words(trial, requests)[0]
            cause = f"the result of a {word} depends on {depends_on}" if repeats else "even equal calls differ"
            if repeats and not other.mismatches(got, other.expected(trial.runner.precision.needed)):
                cause += "; it is right either way, as when the batch decides how a sum is split or tiled"
            symptom = _differences(name, got[name], expected[name])
            return Finding("batch_invariant", trial.case, symptom, output=name, when=when, cause=cause)
    if not tried:
        raise NotRun("the declaration admits no other arrangement of the batch")
    return None


def _differences(name: str, got: Tensor, usual: Tensor) -> str:
    if got.shape != usual.shape:
        return f"{name} has another shape"
    differs = bits(got.contiguous()) != bits(usual.contiguous())
    first = tuple(differs.nonzero()[0].tolist())
    example = f"{name}{list(first)} is {got[first].item():.9g}, and was {usual[first].item():.9g}"
    return f"{int(differs.sum()):,} of {differs.numel():,} elements of {name} have other bits: {example}"


def _require_independence(trial: Trial, requests: Requests, other: Oracle, order: Sequence[int]) -> None:
    """Raises `NotRun` unless the reference's own results only move with their requests."""
    with contextlib.suppress(ValueError, IndexError, RuntimeError):  # the moved inputs may contradict each other
        before, after = trial.oracle.expected(NONE), other.expected(NONE)
        moved: Tensors = {x: requests.select(x, before[x].value, order) for x in before if x in trial.op.outputs}
        if all(x.allclose(after[name].value.to(x), 1e-9, 1e-12, equal_nan=True) for name, x in moved.items()):
            return
    raise NotRun(f"in {trial.op.name} with these options, a {_words(trial, requests)[0]} cannot be taken on its own")


def why_not(trial: Trial) -> str | None:
    op, case = trial.op, trial.case
    if trial.declaration.partition is not None:
        return "a request's ranks depend on its place"
    if option := op.random_option(case):
        return f"under {option}, the pattern depends on a request's place"
    if not case.documents and not set(op.slot(op.main_output).axes[:1]) & case.sizes.keys():
        return f"{op.main_output} has no axis of requests"
    return "it needs a larger batch, which is gigabytes at this size" if op.policy(case).held_alone else None


CHECK = Check(
    "batch_invariant",
    "a request keeps its bits when it is moved, alone, or among more (if promised)",
    run,
    why_not,
    takes_turns=True,
    is_promise=True,
)

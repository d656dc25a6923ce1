"""Trying a new op's function on small cases, so that a fault of the definition is never blamed on a kernel."""

import dataclasses
import functools
import itertools
from typing import NamedTuple, cast

import torch

from ...fixtures import Case, Space
from ...fixtures.defined.family import DefinedFamily, Growth
from ...fixtures.recipe import Recipe
from ...fixtures.sampling import examples
from ...refs.noise.arithmetic import Arithmetic
from ...refs.noise.sampled import SampledReference
from ..errors import UsageError
from ..spec.op import Op
from ..spec.slot import GRAD_OUT, Tensors

_DRAWS_FOR_ONE_CASE = 300
_PASSES = 3  # a backward costs about two forwards


class _Run(NamedTuple):
    results: Tensors
    steps: Arithmetic


def tried_out(op: Op) -> Op:
    """Runs the function with each value of each option, and returns the op with what that showed of it."""
    family = cast(DefinedFamily, op.family)
    usual = _usual_case(family)
    family.sizes = {name: usual.sizes[name] for name in family.sizes}
    others = [
        usual.replace(**{name: x}) for name, option in family.options.items() for x in option.drawn or [option.on]
    ]
    runs = [_run(op, case) for case in [usual, *others] if not family.malformed(case)]
    if broken := [name for run in runs for name, x in run.results.items() if not x.isfinite().all()]:
        raise UsageError(
            f"{op.name} gives NaN or infinity in {broken[0]} on ordinary inputs, so it can judge no kernel there; "
            "make it defined for all real numbers, or give an Input the values that it needs"
        )
    if not all(torch.allclose(x, runs[0].results[name], 1e-9, 1e-12) for name, x in _run(op, usual).results.items()):
        raise UsageError(
            f"{op.name} gives other results each time; pass random numbers in as an input, and let the values of an "
            "Input draw from the generator that they are given"
        )
    op = measured(op)
    family.growth()  # larger cases may show a fault of the definition too
    return op


def measured(op: Op) -> Op:
    """The op, which finds out from its function, when first asked, what a case costs and whether it may hide NaN."""
    cast(DefinedFamily, op.family).measure = functools.partial(_growth, op)
    return dataclasses.replace(op, may_hide_nan=lambda case, source, result: bool(_run(op, case).steps.branches))


def _growth(op: Op) -> Growth:
    """Doubles and triples each size in turn. Only the forward runs: a process cannot fork after a GPU backward."""
    family, found = cast(DefinedFamily, op.family), Growth({}, {})
    usual, passes = family.make("float32", {}), _PASSES if op.gradients else 1
    for name, n in family.sizes.items():
        cases = [family.settled(Space(), usual.replace(**{name: times * n})) for times in (1, 2, 3)]
        if not any(map(family.malformed, cases)):
            once, twice, thrice = (_run(op, case, backward=False).steps for case in cases)
            if (squares := (thrice.elements - 2 * twice.elements + once.elements) / 2) > 0:
                found.quadratic[name] = passes * squares
            if thrice.steps > twice.steps > once.steps:
                found.loops[name] = passes * (thrice.steps - once.steps) / (2 * n)
    return found


def _run(op: Op, case: Case, backward: bool = True) -> _Run:
    inputs, steps = op.family.build(case, Space()), Arithmetic()
    grad_out, reference = inputs.pop(GRAD_OUT, None), cast(SampledReference, op.reference)
    return _Run(reference.evaluate(steps, {**case.options, **inputs}, grad_out if backward else None), steps)


def _usual_case(family: DefinedFamily) -> Case:
    """A small case with ordinary values at which the op is defined."""
    space = family.narrowed(Space(dtypes=["float32"], contiguous=True, work=2**20))
    drawn = itertools.islice(examples(family.strategy(space), 0), _DRAWS_FOR_ONE_CASE)
    for case in itertools.chain([family.fit(space, Recipe(), 0)], drawn):
        if case and family.admits(space, case):
            return case.replace(values=())
    problem = family.malformed(family.make("float32", {}))
    raise UsageError(f"no case of {family.op} was found: {problem}. List values that suit `where` in `sizes`")

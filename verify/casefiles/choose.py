"""Which kernel runs a case that someone else has chosen, and why one cannot."""

from collections.abc import Sequence

from ...fixtures import Case
from ...fixtures.case import EIGHT_BITS
from ...fixtures.space import per_document
from ..engine.devices import choose_device, why_not_here
from ..settings import Settings
from ..spec.declaration import Declaration
from ..spec.discovery import Target, built_in


def for_kernel(declaration: Declaration, case: Case, ranks: Sequence[int] | None) -> Case:
    """The case on one rank; for a context-parallel kernel, on the most of `ranks` that fit, by default on few."""
    dtypes = {name: x for name, x in case.dtypes.items() if name in declaration.tensors or x in EIGHT_BITS}
    params = {name: x for name, x in case.params.items() if name in declaration.params}
    case = declaration.space().completed(case.replace(dtypes=dtypes, params=params))
    if declaration.partition is None:
        return case.replace(ranks=1, subgroup=False)
    counts = sorted(declaration.space(ranks).ranks, key=lambda n: -n if ranks else (n == 1, n))
    cases = [case] if case.ranks > 1 and not ranks else [case.replace(ranks=n) for n in counts or ranks or ()]
    return next((x for x in cases if not exclusion(declaration, x)), cases[0] if cases else case)


def exclusion(declaration: Declaration, case: Case) -> str | None:
    """Why the declaration does not admit the case."""
    op, space = declaration.op, declaration.space([case.ranks])
    if op.family.admits(space, case):
        return None
    if case.dtype not in space.dtypes:
        return f"it takes {' or '.join(space.dtypes)}, not {case.dtype}"
    if not space.ranks:
        return f"it does not run on {case.ranks} ranks"
    for name, size in case.sizes.items():
        if not space.allows(name, size):
            return f"its sizes exclude {name}={size}"
    for name, lens in case.documents.items():
        if barred := [n for n in lens if not space.allows(per_document(name), n)]:
            return f"its sizes exclude {per_document(name)}={barred[0]}"
    for name, dtype in case.dtypes.items():
        if dtype not in space.limits(name).dtypes:
            return f"it does not take {name} as {dtype}"
    off = op.family.make(case.dtype, case.sizes, None, case.documents).options
    for name, value in case.options.items():
        choices = space.choices(name)
        if value != off[name] and not space.offers(name):
            return f"it does not take {name}"
        if choices and not {value, bool(value), None if value == off[name] else value} & set(choices):
            return f"its options allow {name} to be only {' or '.join(map(str, choices))}"
    if space.where and not space.where(case):
        return "its `where` excludes the case"
    if space.padding:
        return f"its partition cannot share these lengths among {case.ranks} ranks"
    spared = [x.permits.name for x, permitted in declaration.followed() if x.permits and not permitted]
    return "its declaration excludes the case" + "".join(f", which may have {name}" for name in spared)


def device_for(target: Target, settings: Settings) -> tuple[str | None, str]:
    """The device, or why there is none."""
    device = choose_device(target.declaration, settings.device)
    return device, "" if device else why_not_here(target.declaration, settings.device)


def is_deterministic(target: Target) -> bool:
    declaration = target.declaration
    return {declaration.op.main_output, *declaration.op.gradients} <= set(declaration.deterministic)


def default_kernels(op_name: str, compiled_first: bool = False) -> list[Target]:
    """The built-in kernels of an op that run on one rank, best first: those without known bugs, and portable."""

    def rank(target: Target) -> tuple[bool, ...]:
        x = target.declaration
        return is_compiled(target) != compiled_first, bool(x.known), bool(x.devices), not x.backward

    kernels = [x for x in built_in() if x.declaration.op.name == op_name and x.declaration.partition is None]
    return sorted(kernels, key=rank)


def is_compiled(target: Target) -> bool:
    return "tilelang" in target.declaration.requires

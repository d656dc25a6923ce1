"""`@kernel` and `@layer`. Each checks a declaration against every op and every check, and so stands above both."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from .. import refs
from ..fixtures import Case
from ..fixtures.case import DTYPES, dtype_name
from ..fixtures.defined.inputs import Input
from .checks.catalogue import CHECKS
from .defined import definition
from .defined.formula import define_op
from .defined.layer import layer_op, passes
from .defined.modules import Builder
from .errors import UsageError
from .ops.catalogue import OPS
from .spec import keywords as valid
from .spec import tensors as per_input
from .spec.declaration import PARTITIONS, Declaration
from .spec.marker import MARKER
from .spec.op import Op
from .spec.registry import all_conventions, op_of
from .spec.signature import check_backward, keywords_of, read_parameters

__all__ = ["define_op", "kernel", "layer"]  # from here, so that the built-in ops take their names first

F = TypeVar("F", bound=Callable[..., Any])


def kernel(
    op: str | Callable[..., Any] | Op,
    *,
    dtypes: Iterable[Any] = DTYPES,
    devices: Iterable[Any] | None = None,
    requires: Iterable[str] | None = None,
    sizes: Mapping[str, Iterable[int]] | None = None,
    options: Mapping[str, Iterable[Any]] | None = None,
    where: Callable[[Case], object] | None = None,
    backward: bool | Callable[..., Any] = True,
    deterministic: bool | Iterable[str] = False,
    contiguous: bool | str = False,
    layout: str = "bshd",
    context: Callable[..., Any] | None = None,
    partition: str | Callable[..., Any] | None = None,
    pad_multiple: Callable[[int], int] | None = None,
    mesh: Callable[[int], Mapping[str, int]] | None = None,
    rounds: Iterable[str] | None = None,
    memory: Callable[[Case], float] | None = None,
    known: Iterable[tuple[Callable[[Case], object], str, str]] | None = None,
    skip: Mapping[str, str] | None = None,
    combine: str | Mapping[str, str] = "sum",
    tensors: Mapping[str, Mapping[str, Any]] | None = None,
    quantises: Mapping[str, Any] | None = None,
    promises: Iterable[str] | None = None,
    params: Mapping[str, Iterable[Any]] | None = None,
    setup: Callable[..., Any] | None = None,
    refuses: Iterable[type[Exception] | tuple[type[Exception], str]] | None = None,
    **conventions: Any,
) -> Callable[[F], F]:
    """Declares a function to be a kernel for `op`: a name, or a function under `@define_op`. It stays callable.

    Its signature says what it supports: tensors arrive by position, and the options that it names by keyword.
    `conventions` are keywords of the op's own. docs/verify-your-kernel.md explains every keyword. A declaration that
    makes no sense raises `UsageError`.
    """
    if not (record := op_of(op)):
        raise UsageError(
            f'@kernel needs the name of an op, as in @kernel("{next(iter(OPS))}"), or a function under @define_op. '
            f"Known: {', '.join(OPS)}"
        )
    followed = valid.conventions(record, conventions, _OWN_KEYWORDS)
    offered_to_partitions = {name for other in OPS.values() for name in other.partition_inputs}
    results = [*record.outputs, *record.gradients]
    sizes, options = dict(valid.table("sizes", sizes)), dict(valid.table("options", options))
    sized = {name: options.pop(name) for name in record.size_keywords if name in options}
    sizes |= {record.size_keywords[name]: values for name, values in sized.items()}
    names = [valid.one_of("dtype", dtype_name(dtype), DTYPES) for dtype in valid.listed("dtypes", dtypes)]
    limits, names = per_input.split_off_main_dtypes(record, per_input.checked(record, tensors), names)
    backward = backward if any(x not in limits or limits[x].grad for x in record.gradients.values()) else False
    if partition is None and (pad_multiple or mesh or "ranks" in sizes):
        raise UsageError("pad_multiple, mesh and the size 'ranks' are for context parallelism: declare a partition too")
    if partition is not None and not callable(partition):
        valid.one_of("partition", partition, PARTITIONS)
    keywords: dict[str, Any] = {
        "dtypes": names,
        "devices": None if devices is None else [valid.device_type(x) for x in valid.listed("devices", devices)],
        "requires": [valid.package(name) for name in (valid.listed("requires", requires) if requires else ())],
        "sizes": valid.sizes(record, sizes),
        "options": {name: valid.option_values(record, name, values) for name, values in options.items()},
        "where": valid.guarded("where", where),
        "backward": backward if callable(backward) else valid.one_of("backward", backward, (True, False)),
        "deterministic": results if deterministic is True else valid.some_of("result", deterministic, results),
        "contiguous": valid.one_of("contiguous", contiguous, (False, True, "last")),
        "layout": valid.one_of(f"layout for {record.name}", layout, record.layouts),
        "conventions": followed,
        "foreign_conventions": [name for name in conventions if name not in followed],
        "context": valid.function("context", context),
        "setup": valid.function("setup", setup),
        "refuses": valid.refusals(refuses),
        "partition": partition,
        "partition_inputs": sorted(offered_to_partitions & keywords_of(partition)) if callable(partition) else [],
        "pad_multiple": valid.guarded("pad_multiple", pad_multiple),
        "mesh": valid.guarded("mesh", mesh),
        "combine": valid.combine(record, combine, partition),
        "rounds": frozenset(valid.some_of("rounding term", rounds or (), refs.ROUNDING_TERMS))
        | valid.quantises(record, quantises),
        "promises": valid.some_of("promise", promises, [name for name, check in CHECKS.items() if check.is_promise]),
        "params": valid.params(record, params),
        "memory": valid.guarded("memory", memory),
        "known": [valid.known_bug(entry, CHECKS) for entry in (valid.listed("known", known) if known else ())],
        "skip": {
            valid.one_of("check", name, CHECKS): valid.reason(why) for name, why in valid.table("skip", skip).items()
        },
    }

    for name in keywords["skip"].keys() & keywords["promises"]:
        raise UsageError(f"{name} is both promised and skipped; take it out of promises, or out of skip")

    def declare(function: F) -> F:
        distributed, switches = partition is not None, keywords["params"]
        parameters = read_parameters(function, record, keywords["options"], distributed, context, setup, switches)
        keywords["tensors"] = per_input.settled(record, limits, parameters.named)
        for name in sized.keys() - parameters.named.keys():
            if len(keywords["sizes"][record.size_keywords[name]]) > 1:
                raise UsageError(f"options gives {name} several values, but the kernel has no parameter {name}")
        if callable(backward):
            check_backward(backward, record, distributed, switches)

        # A wrapper, so that one function can be declared twice and a library's own is left untouched.
        @functools.wraps(function)
        def declared(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        setattr(declared, MARKER, Declaration(function=function, op=record, parameters=parameters, **keywords))
        return cast(F, declared)

    return declare


def layer(
    *,
    inputs: Mapping[str, str | Input],
    outputs: Mapping[str, str],
    options: Mapping[str, Iterable[Any]] | None = None,
    sizes: Mapping[str, Iterable[int]] | None = None,
    where: Callable[[Case], object] | None = None,
    split: str | None = None,
    causal: bool = False,
    reference: Callable[..., Any] | None = None,
    **declared: Any,
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Declares a function that builds an `nn.Module` for a `group` of ranks, and returns a kernel like any other.

    Built with `group=None`, or by `reference`, the module is its own reference. The keywords are those of `define_op`,
    and `declared` are those of `kernel`. docs/own-op.md explains them.
    """
    of_the_op = {name: values for name, values in valid.table("sizes", sizes).items() if name != "ranks"}
    parts = definition.checked(inputs, outputs, options, of_the_op, where, split, causal)
    if (split is None) != (declared.get("partition") is None):
        raise UsageError('split and partition go together, as in split="tokens", partition="zigzag"')
    valid.function("reference", reference)

    def declare(build: Callable[..., Any]) -> Callable[..., Any]:
        if split and not keywords_of(build) & {"group", "mesh"}:
            raise UsageError(f"{build.__name__} must take a parameter group, and build the layer for those ranks")
        op = layer_op(build.__name__, Builder(reference or build), parts)
        forward, backward = passes(op, Builder(build), split is not None)
        # A module holds its steps in its dtype, and gets its inputs from another module.
        keywords: dict[str, Any] = {"rounds": ["intermediates", "partials"], "contiguous": True, "sizes": sizes}
        keywords |= declared | {"backward": declared.get("backward", True) and backward}
        return kernel(op, **keywords)(forward)

    return declare


_OWN_KEYWORDS = list(inspect.signature(kernel).parameters)[1:-1]


def _signature_with_conventions() -> inspect.Signature:
    """The signature of `kernel` that `help` and editors show: with the conventions of the built-in ops spelt out."""
    signature = inspect.signature(kernel)
    *named, rest = signature.parameters.values()
    conventions = (
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=convention.default)
        for name, convention in all_conventions().items()
    )
    return signature.replace(parameters=[*named, *conventions, rest.replace(name="misspelt")])


kernel.__signature__ = _signature_with_conventions()  # type: ignore[attr-defined]

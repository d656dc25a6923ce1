"""`@kernel`. It checks a declaration against every op and every check, and so stands above both."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

from .. import refs
from ..fixtures import Case
from ..fixtures.case import DTYPES, dtype_name
from .checks.catalogue import CHECKS
from .errors import UsageError
from .ops.catalogue import OPS
from .spec import keywords as valid
from .spec.declaration import PARTITIONS, Declaration
from .spec.marker import MARKER
from .spec.registry import all_conventions
from .spec.signature import check_backward, keywords_of, read_parameters

F = TypeVar("F", bound=Callable[..., Any])


def kernel(
    op: str,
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
    **conventions: Any,
) -> Callable[[F], F]:
    """Declares a function to be a kernel for `op`. The function stays callable as it was.

    Its signature says what it supports: tensors arrive by position, and the options that it names by keyword.
    `conventions` are keywords of the op's own. docs/verify-your-kernel.md explains every keyword. A declaration that
    makes no sense raises `UsageError`.
    """
    if callable(op):
        raise UsageError(
            f'@kernel needs the name of an op, as in @kernel("{next(iter(OPS))}"). Known: {", ".join(OPS)}'
        )
    record = OPS[valid.one_of("op", op, OPS)]
    followed = valid.conventions(record, conventions, _OWN_KEYWORDS)
    offered_to_partitions = {name for other in OPS.values() for name in other.partition_inputs}
    results = [*record.outputs, *record.gradients]
    sizes, options = dict(valid.table("sizes", sizes)), dict(valid.table("options", options))
    sized = {name: options.pop(name) for name in record.size_keywords if name in options}
    sizes |= {record.size_keywords[name]: values for name, values in sized.items()}
    backward = backward if record.gradients else False
    if partition is None and (pad_multiple or mesh or "ranks" in sizes):
        raise UsageError("pad_multiple, mesh and the size 'ranks' are for context parallelism: declare a partition too")
    keywords: dict[str, Any] = {
        "dtypes": [valid.one_of("dtype", dtype_name(dtype), DTYPES) for dtype in valid.listed("dtypes", dtypes)],
        "devices": None
        if devices is None
        else [valid.device_type(device) for device in valid.listed("devices", devices)],
        "requires": [valid.package(name) for name in (valid.listed("requires", requires) if requires else ())],
        "sizes": {name: valid.size_values(record, name, values) for name, values in sizes.items()},
        "options": {name: valid.option_values(record, name, values) for name, values in options.items()},
        "where": valid.guarded("where", where),
        "backward": backward if callable(backward) else valid.one_of("backward", backward, (True, False)),
        "deterministic": results if deterministic is True else valid.some_of("result", deterministic, results),
        "contiguous": valid.one_of("contiguous", contiguous, (False, True, "last")),
        "layout": valid.one_of(f"layout for {op}", layout, record.layouts),
        "conventions": followed,
        "foreign_conventions": [name for name in conventions if name not in followed],
        "context": valid.function("context", context),
        "partition": partition
        if partition is None or callable(partition)
        else valid.one_of("partition", partition, PARTITIONS),
        "partition_inputs": sorted(offered_to_partitions & keywords_of(partition)) if callable(partition) else [],
        "pad_multiple": valid.guarded("pad_multiple", pad_multiple),
        "mesh": valid.guarded("mesh", mesh),
        "rounds": frozenset(valid.some_of("rounding term", rounds or (), refs.ROUNDING_TERMS)),
        "memory": valid.guarded("memory", memory),
        "known": [valid.known_bug(entry, CHECKS) for entry in (valid.listed("known", known) if known else ())],
        "skip": {
            valid.one_of("check", name, CHECKS): valid.reason(why) for name, why in valid.table("skip", skip).items()
        },
    }

    def declare(function: F) -> F:
        parameters = read_parameters(function, record, keywords["options"], partition is not None, context)
        for name in sized.keys() - parameters.named.keys():
            if len(keywords["sizes"][record.size_keywords[name]]) > 1:
                raise UsageError(f"options gives {name} several values, but the kernel has no parameter {name}")
        if callable(backward):
            check_backward(backward, record, partition is not None)

        # A wrapper, so that one function can be declared twice and a library's own is left untouched.
        @functools.wraps(function)
        def declared(*args: Any, **kwargs: Any) -> Any:
            return function(*args, **kwargs)

        setattr(declared, MARKER, Declaration(function=function, op=record, parameters=parameters, **keywords))
        return cast(F, declared)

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

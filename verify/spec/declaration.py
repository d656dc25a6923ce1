"""`@kernel`: what an author says of a kernel, checked for sense when it is said."""

import functools
import importlib.util
import inspect
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from ... import refs
from ...fixtures import Case, Space
from ...fixtures.case import DTYPES, dtype_name
from ...fixtures.space import Padding
from ...refs.band import ALIGNMENTS
from ..errors import UsageError, unknown
from ..ops.catalogue import OPS
from .marker import MARKER
from .op import Op
from .signature import Parameters, check_backward, read_parameters

F = TypeVar("F", bound=Callable[..., Any])

PARTITIONS = {"zigzag": refs.zigzag, "striped": refs.striped, "contiguous": refs.contiguous}
DEFAULT_RANKS = (1, 2, 3, 4, 8)


@dataclass(frozen=True)
class Known:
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
    causal_align: str
    lse_base: str
    lse_includes_sink: bool
    empty_index: int | str
    empty_rows: bool
    context: Callable[..., Any] | None
    partition: str | Callable[..., Any] | None
    pad_multiple: Callable[[int], int] | None
    mesh: Callable[[int], Mapping[str, int]] | None
    rounds: frozenset[str]
    memory: Callable[[Case], float] | None
    known: Sequence[Known]
    skip: Mapping[str, str]

    @property
    def missing_package(self) -> str | None:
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
        return Space(
            dtypes=self.dtypes,
            sizes=self.sizes,
            options={name: self.options.get(name) for name in drawn},
            where=self.where,
            contiguous=self.contiguous,
            causal_align=self.causal_align,
            empty_rows=self.empty_rows,
            ranks=counts,
            padding=self.padding,
            **drawing,
        )

    def known_bug(self, case: Case, check: str) -> Known | None:
        return next((known for known in self.known if known.check == check and known.applies(case)), None)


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
    causal_align: str = "bottom_right",
    lse_base: str = "e",
    lse_includes_sink: bool = True,
    empty_index: int | str = -1,
    empty_rows: bool = True,
    context: Callable[..., Any] | None = None,
    partition: str | Callable[..., Any] | None = None,
    pad_multiple: Callable[[int], int] | None = None,
    mesh: Callable[[int], Mapping[str, int]] | None = None,
    rounds: Iterable[str] | None = None,
    memory: Callable[[Case], float] | None = None,
    known: Iterable[tuple[Callable[[Case], object], str, str]] | None = None,
    skip: Mapping[str, str] | None = None,
    **misspelt: Any,
) -> Callable[[F], F]:
    """Declares a function to be a kernel for `op`. The function stays callable as it was.

    Its signature says what it supports: tensors arrive by position, and the options that it names by keyword.
    docs/verify-your-kernel.md explains every keyword. A declaration that makes no sense raises `UsageError`.
    """
    from ..checks.catalogue import CHECKS  # they are written against Declaration

    if callable(op):
        raise UsageError(f'@kernel needs the name of an op, as in @kernel("attention"). Known: {", ".join(OPS)}')
    record = OPS[_one_of("op", op, OPS)]
    for name in misspelt:
        raise unknown("keyword of @kernel", name, list(inspect.signature(kernel).parameters)[1:-1])
    results = [*record.outputs, *record.gradients]
    sizes, options = dict(_table("sizes", sizes)), dict(_table("options", options))
    sized = {name: options.pop(name) for name in record.size_keywords if name in options}
    sizes |= {record.size_keywords[name]: values for name, values in sized.items()}
    backward = backward if record.gradients else False
    if partition is None and (pad_multiple or mesh or "ranks" in sizes):
        raise UsageError("pad_multiple, mesh and the size 'ranks' are for context parallelism: declare a partition too")
    keywords: dict[str, Any] = {
        "dtypes": [_one_of("dtype", dtype_name(dtype), DTYPES) for dtype in _listed("dtypes", dtypes)],
        "devices": None if devices is None else [_device_type(device) for device in _listed("devices", devices)],
        "requires": [_package(name) for name in (_listed("requires", requires) if requires else ())],
        "sizes": {name: _size_values(record, name, values) for name, values in sizes.items()},
        "options": {name: _option_values(record, name, values) for name, values in options.items()},
        "where": _guarded("where", where),
        "backward": backward if callable(backward) else _one_of("backward", backward, (True, False)),
        "deterministic": results * deterministic
        if isinstance(deterministic, bool)
        else _names("result", deterministic, results),
        "contiguous": _one_of("contiguous", contiguous, (False, True, "last")),
        "layout": _one_of(f"layout for {op}", layout, record.layouts),
        "causal_align": _one_of("causal_align", causal_align, ALIGNMENTS),
        "lse_base": _one_of("lse_base", str(lse_base), ("e", "2")),
        "lse_includes_sink": _one_of("lse_includes_sink", lse_includes_sink, (True, False)),
        "empty_index": _one_of("empty_index", empty_index, (-1, "kv_len")),
        "empty_rows": _one_of("empty_rows", empty_rows, (True, False)),
        "context": _function("context", context),
        "partition": partition
        if partition is None or callable(partition)
        else _one_of("partition", partition, PARTITIONS),
        "pad_multiple": _guarded("pad_multiple", pad_multiple),
        "mesh": _guarded("mesh", mesh),
        "rounds": frozenset(_names("rounding term", rounds or (), refs.ROUNDING_TERMS)),
        "memory": _guarded("memory", memory),
        "known": [_known(entry, CHECKS) for entry in (_listed("known", known) if known else ())],
        "skip": {_one_of("check", name, CHECKS): _reason(why) for name, why in _table("skip", skip).items()},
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


def _one_of(what: str, value: Any, choices: Iterable[Any]) -> Any:
    if value not in list(choices):
        raise unknown(what, value, map(str, choices))
    return value


def _listed(keyword: str, values: Any) -> list[Any]:
    listed = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else [values]
    if not listed:
        raise UsageError(f"{keyword} is empty, so no case could be drawn; list at least one value")
    return listed


def _names(what: str, names: Any, choices: Iterable[str]) -> list[str]:
    return [_one_of(what, name, choices) for name in (_listed(what, names) if names else ())]


def _table(keyword: str, table: Any) -> Mapping[str, Any]:
    if table is not None and not isinstance(table, Mapping):
        raise UsageError(f"{keyword}={table!r} must be a dict")
    return table or {}


def _device_type(device: Any) -> str:
    return str(_one_of("device", str(device).partition(":")[0], ("cpu", "cuda")))


def _package(name: Any) -> str:
    if not isinstance(name, str) or not name.isidentifier():
        raise UsageError(f'requires holds {name!r}; it must list packages as they are imported, such as "flash_attn"')
    return name


def _size_values(op: Op, name: str, values: Any) -> Sequence[int]:
    _one_of(f"size of {op.name}", name, op.sizes)
    if isinstance(values, range) and values and min(values[0], values[-1]) > 0:
        return values if values.step > 0 else values[::-1]
    listed = _listed(f"sizes[{name!r}]", values)
    if not all(type(n) is int and n > 0 for n in listed):
        raise UsageError(f"sizes[{name!r}]={values!r} must be a list or a range of positive integers")
    return sorted(set(listed))


def _option_values(op: Op, name: str, values: Any) -> list[Any]:
    _one_of(f"option of {op.name}", name, op.options)
    listed = [tuple(value) if isinstance(value, list) else value for value in _listed(f"options[{name!r}]", values)]
    for value in listed:
        if wanted := op.option_problem(name, value):
            raise UsageError(f"options[{name!r}] holds {value!r}; it must be a list, each entry {wanted}")
    return listed


def _function(keyword: str, function: Any) -> Any:
    if function is not None and not callable(function):
        raise UsageError(f"{keyword}={function!r} must be a function")
    return function


def _guarded(keyword: str, function: Any) -> Any:
    """An error in a declaration's own function is the author's to fix, and no failure of the kernel."""
    if _function(keyword, function) is None:
        return None

    def guarded(argument: Any) -> Any:
        try:
            return function(argument)
        except Exception as error:
            raise UsageError(
                f"the declaration's {keyword} raised {type(error).__name__}: {error} (on {argument})"
            ) from error

    return guarded


def _reason(reason: Any) -> str:
    if not isinstance(reason, str) or not reason.strip():
        raise UsageError(f"a skipped check or a known bug needs a reason in words; got {reason!r}")
    return reason


def _known(entry: Any, checks: Iterable[str]) -> Known:
    if not isinstance(entry, tuple | list) or len(entry) != 3 or not callable(entry[0]):
        raise UsageError(f'each entry of known must be (predicate, "check name", "reason"); got {entry!r}')
    return Known(_guarded("known", entry[0]), _one_of("check", entry[1], checks), _reason(entry[2]))

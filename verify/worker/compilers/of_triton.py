"""Triton's compiler, autotuner and interpreter."""

import math
import statistics
import traceback
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy

from .events import Variant
from .watch import Watch, config_name, hook

_UNFIT = ("OutOfResources", "CompileTimeAssertionFailure", "PTXASError")  # the autotuner passes over these
_SLOW = 4  # times the median tile of a warp; Triton unrolls it, and compiles in about the square of its size
_variants: dict[str, Variant] = {}  # by the compiled kernel's hash


@hook("triton.compiler", "compile")
def _compile(watch: Watch, original: Callable[..., Any], _: None, args: Any, kwargs: Any) -> Any:
    if not args or not hasattr(args[0], "hash"):  # a file of IR
        return original(*args, **kwargs)
    return watch.compile(f"{args[0].hash()} {args[1:]} {kwargs}", lambda: original(*args, **kwargs))


@hook("triton.compiler.compiler", "CompiledKernel._init_handles")
def _load(watch: Watch, original: Callable[..., Any], kernel: Any, args: Any, kwargs: Any) -> Any:
    if kernel.module is not None:
        return original(*args, **kwargs)
    with watch.compiling():  # it builds a launcher in C
        return original(*args, **kwargs)


@hook("triton.runtime.jit", "JITFunction.run")
def _launch(watch: Watch, original: Callable[..., Any], function: Any, args: Any, kwargs: Any) -> Any:
    kernel = original(*args, **kwargs)
    if hasattr(kernel, "src"):
        if kernel.hash not in _variants:
            _variants[kernel.hash] = _variant(function, kernel)
        watch.tell(_variants[kernel.hash])
    return kernel


@hook("triton.runtime.interpreter", "GridExecutor.__call__")
def _interpret(watch: Watch, original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    with numpy.errstate(all="ignore"):  # right kernels overflow on purpose, and a GPU does not warn of it
        return original(*args, **kwargs)


def _variant(function: Any, kernel: Any) -> Variant:
    """Each argument's type, with its value if that is a constant, and whether it is a multiple of 16."""
    source, parts = kernel.src, {}
    for place, name in enumerate(function.arg_names):
        tables = [x for x in (source.constants, source.attrs) if isinstance(x, dict)]
        facts = [value for table in tables for path, value in table.items() if _is_of(path, place, name)]
        parts[name] = " ".join(map(_stable, [source.signature.get(name), *facts]))
    parts |= {name: str(getattr(kernel.metadata, name, None)) for name in ("num_warps", "num_stages")}
    return Variant(function.__name__, tuple(parts.items()))


def _is_of(path: Any, place: int, name: str) -> bool:
    return (path[0] if isinstance(path, tuple) else path) in (place, name)


def _stable(value: Any) -> str:
    """Names a value alike in every process."""
    return getattr(value, "__name__", None) or str(value).partition(" at 0x")[0]


class _Cache:
    """Stands in for an autotuner's cache. A key that it lacks gets a configuration at once, so nothing is timed."""

    def __init__(self, watch: Watch, tuner: Any, kwargs: Any) -> None:
        self._watch, self._tuner, self._kwargs = watch, tuner, kwargs
        self._chosen = watch.tuned.setdefault(tuner, {})
        self._key: Any = None
        self._others: Iterator[Any] = iter(())

    def __contains__(self, key: Any) -> bool:
        if key not in self._chosen:
            tuner = self._tuner
            offered = {_name(config): config for config in tuner.prune_configs(self._kwargs)}
            if not offered:
                return False  # the autotuner raises its own error
            prunes = bool(tuner.early_config_prune or tuner.perf_model)
            declared, slow = len(tuner.configs), _slow_to_compile(offered)
            names = self._watch.candidates(tuner.base_fn.__name__, key, offered, declared, prunes, slow)
            self._key, self._others = key, (offered[name] for name in names)
            self.take_next()
        return True

    def __getitem__(self, key: Any) -> Any:
        return self._chosen[key]

    def take_next(self) -> bool:
        """Replaces the configuration that this launch chose, and tells whether there was another."""
        if (config := next(self._others, None)) is not None:
            self._chosen[self._key] = config
        return config is not None


@hook("triton.runtime.autotuner", "Autotuner.run")
def _tune(watch: Watch, original: Callable[..., Any], tuner: Any, args: Any, kwargs: Any) -> Any:
    if not watch.chooses:
        return original(*args, **kwargs)
    own, tuner.cache = tuner.cache, (cache := _Cache(watch, tuner, kwargs))
    try:
        while True:
            try:
                return original(*args, **kwargs)
            except Exception as error:
                if not (_is_unfit(error) and cache.take_next()):
                    raise
    finally:
        tuner.cache = own


def _name(config: Any) -> str:
    return config_name({name: x for name, x in config.all_kwargs().items() if (name, x) != ("num_ctas", 1)})


def _slow_to_compile(configs: Mapping[str, Any]) -> tuple[str, ...]:
    """The configurations with far more elements for each warp than is usual among them, the largest first."""
    tiles = {
        name: math.prod(n for n in x.kwargs.values() if type(n) is int and n > 0) / x.num_warps
        for name, x in configs.items()
    }
    most = _SLOW * statistics.median(tiles.values())
    return tuple(sorted((name for name in tiles if tiles[name] > most), key=lambda name: -tiles[name]))


def _is_unfit(error: BaseException) -> bool:
    """Whether the configuration does not compile. The interpreter meets `static_assert` only as it runs."""
    if error.__cause__ and type(error).__name__ == "InterpreterError":
        frames = traceback.extract_tb(error.__cause__.__traceback__)
        return frames[-1].name.endswith("static_assert") or _is_unfit(error.__cause__)
    return type(error).__name__ in _UNFIT

"""TileLang's compiler and autotuner."""

import hashlib
from collections.abc import Callable
from typing import Any

from .events import Variant
from .watch import Watch, config_name, hook


@hook("tilelang.cache.kernel_cache", "KernelCache.cached")
def _compile(watch: Watch, original: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    function = args[0] if args else kwargs["func"]
    text = function.script()
    options = {name: x for name, x in kwargs.items() if name not in ("func", "backend_context")}
    kernel = watch.compile(f"{text} {args[1:]} {options}", lambda: original(*args, **kwargs))
    parts = {"program": hashlib.sha256(text.encode()).hexdigest()}
    for buffer in function.buffer_map.values():
        parts |= {f"{buffer.name}[{axis}]": _text(n) for axis, n in enumerate(buffer.shape)}
    kernel.kernvet_variant = Variant(_text((function.attrs or {}).get("global_symbol", "main")), tuple(parts.items()))
    return kernel


def _text(value: Any) -> str:
    """TVM's own subclass of `str` crashes the process that unpickles it."""
    return "".join(str(value))


@hook("tilelang.jit.kernel", "JITKernel.__call__")
def _launch(watch: Watch, original: Callable[..., Any], kernel: Any, args: Any, kwargs: Any) -> Any:
    if variant := vars(kernel).get("kernvet_variant"):
        watch.tell(variant)
    return original(*args, **kwargs)


@hook("tilelang.autotuner.tuner", "AutoTuneImpl.__call__")
def _without_its_cache(watch: Watch, original: Callable[..., Any], tuner: Any, args: Any, kwargs: Any) -> Any:
    if not watch.chooses:
        return original(*args, **kwargs)
    own, tuner._tuner_cache = tuner._tuner_cache, watch.tuned.setdefault(id(tuner), {})
    try:
        return original(*args, **kwargs)
    finally:
        tuner._tuner_cache = own


@hook("tilelang.autotuner.tuner", "AutoTuner.run")
def _tune(watch: Watch, original: Callable[..., Any], tuner: Any, args: Any, kwargs: Any) -> Any:
    from tilelang.autotuner.tuner import _PASS_CONFIGS_KEY, AutotuneResult

    given, named = tuner._kernel_parameters or ((), ())
    prunes = callable(tuner.configs)
    configs = watch.chooses and (tuner.configs(*given, **dict(named)) if prunes else tuner.configs)
    passed = {*dict(named), *list(tuner._function_parameters or ())[: len(given)]}
    if not configs or passed & configs[0].keys():  # the caller has chosen
        return original(*args, **kwargs)
    offered, (build, _) = {config_name(config): config for config in configs}, tuner._ensure_jit_functions()
    name = getattr(tuner.fn, "orig_func", tuner.fn).__name__
    failures = []
    for chosen in watch.candidates(name, (given, named), offered, len(offered), prunes):
        config = dict(offered[chosen])
        passes = config.pop("pass_configs", None)
        try:
            kernel = build(**config, **{_PASS_CONFIGS_KEY: passes})
        except Exception as error:  # the autotuner passes over any
            failures.append(error)
            continue
        return AutotuneResult(latency=0.0, config=config, func=kernel.prim_func, kernel=kernel)
    raise failures[0]
